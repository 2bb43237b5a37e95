"""One step of a sync: a box of a trainer's tensor goes to a box of a rank's."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from snapshot.core.manifest import Shape

Box = tuple[tuple[int, int], ...]  # one [start, stop) for each axis


class Copy(NamedTuple):
    """Take `trainer[name][source]`, swap its last two axes if `transpose`, multiply by `scale` if there is one,
    reshape it to the target box, and cast. For a quantized key, the target is the tensor before it is quantized.
    """

    rank: int
    key: str
    target: Box
    name: str
    source: Box
    transpose: bool = False
    scale: float | None = None


def whole_box(shape: Shape) -> Box:
    return tuple((0, length) for length in shape)


def box_shape(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)


def common_box(one: Box, other: Box) -> Box | None:
    box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return None if any(start >= stop for start, stop in box) else box


def uncovered(shape: Shape, boxes: Iterable[Box]) -> list[Box]:
    """The parts of a tensor that lie in none of the boxes."""
    left = [] if 0 in shape else [whole_box(shape)]
    for box in sorted(set(boxes)):
        left = [part for rest in left for part in _without(rest, box)]
    return left


def _without(box: Box, hole: Box) -> list[Box]:
    if (common := common_box(box, hole)) is None:
        return [box]
    return [
        (*common[:axis], side, *box[axis + 1 :])
        for axis, (start, stop) in enumerate(box)
        for side in ((start, common[axis][0]), (common[axis][1], stop))
        if side[0] < side[1]
    ]


def box_size(box: Box) -> int:
    return math.prod(box_shape(box))


def show_box(box: Box) -> str:
    return ", ".join(f"{start}:{stop}" for start, stop in box)


@lru_cache(maxsize=256)  # every layer asks the same
def overlap(boxes: tuple[Box, ...]) -> bool:
    around = tuple(max(stop for _, stop in axis) for axis in zip(*boxes, strict=True))
    return len(boxes) > 1 and sum(map(box_size, [*boxes, *uncovered(around, boxes)])) != math.prod(around)
