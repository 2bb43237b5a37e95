"""Boxes, which are rectangular slices of a tensor, and the copy of a box of a trainer's tensor to a rollout rank's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from snapshot.core.manifest import Shape

Box = tuple[tuple[int, int], ...]  # one [start, stop) for each axis


class Copy(NamedTuple):
    """One slice of a trainer's tensor, and where it goes in a rollout tensor.

    Take `trainer[name][source]`, swap its last two axes if `transpose`, multiply by `scale` if there is one, reshape
    it to `target`, and cast. For a quantized key, the target is the tensor before it is quantized.

    Attributes:
        rank (int): The rollout rank.
        key (str): The rollout tensor.
        target (tuple[tuple[int, int], ...]): The slice to write, as `(start, stop)` for each axis.
        name (str): The trainer's tensor.
        source (tuple[tuple[int, int], ...]): The slice to read from the full tensor, as `(start, stop)` for each axis.
        transpose (bool): Whether the last two axes are swapped.
        scale (float | None): A factor to multiply by.
    """

    rank: int
    key: str
    target: Box
    name: str
    source: Box
    transpose: bool = False
    scale: float | None = None


def paired_axes(copy: Copy) -> list[tuple[int, int]] | None:
    """Each source axis that is longer than 1 with the target axis that it becomes, in the target's order.

    None for a copy that merges or splits axes, which cannot be cut into smaller copies.
    """
    source, target = box_shape(copy.source), box_shape(copy.target)
    order = list(range(len(source)))
    if copy.transpose:
        order[-2:] = order[-2:][::-1]
    source_axes = [axis for axis in order if source[axis] != 1]
    target_axes = [axis for axis, length in enumerate(target) if length != 1]
    if [source[axis] for axis in source_axes] != [target[axis] for axis in target_axes]:
        return None
    return list(zip(source_axes, target_axes, strict=True))


def with_source(copy: Copy, source: Box) -> Copy:
    """The part of the copy that reads a box within its source. The copy must have paired axes."""
    if source == copy.source:
        return copy
    target = _follow(source, copy.source, copy.target, paired_axes(copy) or ())
    return copy._replace(source=source, target=target)


def parts_within(copy: Copy, boxes: Iterable[Box]) -> Iterator[Copy]:
    """The part of the copy that reads each box, such as a shard, that it meets. The copy must have paired axes."""
    for box in boxes:
        if (source := common_box(copy.source, box)) is not None:
            yield with_source(copy, source)


def with_target(copy: Copy, target: Box) -> Copy:
    """The part of the copy that writes a box within its target. The copy must have paired axes."""
    if target == copy.target:
        return copy
    source = _follow(target, copy.target, copy.source, [pair[::-1] for pair in paired_axes(copy) or ()])
    return copy._replace(source=source, target=target)


def _follow(part: Box, full: Box, other: Box, axes: Iterable[tuple[int, int]]) -> Box:
    """The box that lies in `other` as `part` lies in `full`."""
    sides = list(other)
    for axis, other_axis in axes:
        shift = other[other_axis][0] - full[axis][0]
        sides[other_axis] = part[axis][0] + shift, part[axis][1] + shift
    return tuple(sides)


def full_box(shape: Shape) -> Box:
    return tuple((0, length) for length in shape)


def box_at(offset: Iterable[int], shape: Shape) -> Box:
    return tuple((int(start), int(start) + length) for start, length in zip(offset, shape, strict=True))


def box_shape(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def box_size(box: Box) -> int:
    return math.prod(box_shape(box))


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)


def show_box(box: Box) -> str:
    return ", ".join(f"{start}:{stop}" for start, stop in box)


def lies_in(box: Box, shape: Shape) -> bool:
    return len(box) == len(shape) and all(0 <= a <= b <= length for (a, b), length in zip(box, shape, strict=True))


def with_side(box: Box, axis: int, start: int, stop: int) -> Box:
    return (*box[:axis], (start, stop), *box[axis + 1 :])


def relative_to(box: Box, around: Box) -> Box:
    """The box, counted from the corner of one around it."""
    return tuple((start - corner, stop - corner) for (start, stop), (corner, _) in zip(box, around, strict=True))


def common_box(one: Box, other: Box) -> Box | None:
    box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return None if any(start >= stop for start, stop in box) else box


def tiles(box: Box, most_elements: int, axis: int = 0) -> Iterator[Box]:
    """The box in row-major order, as boxes of at most `most_elements` each. An empty box has none."""
    size = box_size(box)
    if size <= most_elements:
        if size:
            yield box
        return
    first, last = box[axis]
    height = max(1, most_elements * (last - first) // size)
    for start in range(first, last, height):
        yield from tiles(with_side(box, axis, start, min(start + height, last)), most_elements, axis + 1)


@lru_cache(maxsize=256)  # every layer asks the same
def overlap(boxes: tuple[Box, ...]) -> bool:
    if len(boxes) < 2 or not boxes[0]:
        return len(boxes) > 1
    # Sweep along the axis that is split most often, so that the usual split costs one comparison for each box.
    axis = max(range(len(boxes[0])), key=lambda axis: len({box[axis] for box in boxes}))
    reaching: list[Box] = []
    for box in sorted(boxes, key=lambda box: box[axis]):
        reaching = [other for other in reaching if other[axis][1] > box[axis][0]]
        if any(all(a < d and c < b for (a, b), (c, d) in zip(box, other, strict=True)) for other in reaching):
            return True
        reaching.append(box)
    return False


def uncovered(shape: Shape, boxes: Iterable[Box]) -> list[Box]:
    """The parts of a tensor that lie in none of the boxes."""
    left = [] if 0 in shape else [full_box(shape)]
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
