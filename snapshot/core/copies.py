"""One step of a sync: a box of a trainer's tensor goes to a box of a rank's."""

from __future__ import annotations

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
