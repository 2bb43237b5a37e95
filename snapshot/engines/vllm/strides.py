"""From a view's offset, shape and strides to a box of the tensor that it looks into. Plain arithmetic."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from snapshot.core.copies import Box, box_shape
from snapshot.core.manifest import Shape


class Walk(NamedTuple):
    """The places in a storage that a view visits, in order."""

    offset: int
    shape: Shape
    strides: tuple[int, ...]

    def reordered(self, axes: list[int]) -> Walk:
        return Walk(self.offset, tuple(self.shape[axis] for axis in axes), tuple(self.strides[axis] for axis in axes))

    def rows(self) -> list[Walk]:
        step, shape, strides = self.strides[0], self.shape[1:], self.strides[1:]
        return [Walk(self.offset + row * step, shape, strides) for row in range(self.shape[0])]

    def part(self, box: Box, transpose: bool) -> Walk:
        offset = self.offset + sum(start * stride for (start, _), stride in zip(box, self.strides, strict=True))
        part = Walk(offset, box_shape(box), self.strides)
        return part.reordered([*range(len(box) - 2), -1, -2]) if transpose else part

    def steps(self) -> list[tuple[int, int]]:
        """Lengths and strides with no axis that could be left out, so that equal walks have equal steps."""
        steps: list[tuple[int, int]] = []
        for length, stride in zip(self.shape, self.strides, strict=True):
            if steps and steps[-1][1] == length * stride:
                steps[-1] = (steps[-1][0] * length, stride)
            elif length > 1:
                steps.append((length, stride))
        return steps


def row_by_row(shape: Shape) -> Walk:
    return Walk(0, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


@lru_cache(maxsize=1 << 14)  # every layer asks the same
def find_box(walk: Walk, shape: Shape) -> tuple[Box, bool] | None:
    """The box of a contiguous tensor that `walk` visits, and whether with its last two axes swapped."""
    whole = row_by_row(shape)
    end = walk.offset + sum((length - 1) * stride for length, stride in zip(walk.shape, walk.strides, strict=True))
    if walk.offset < 0 or end >= math.prod(shape):
        return None
    box = tuple(
        (walk.offset // stride % length, end // stride % length + 1)
        for length, stride in zip(shape, whole.strides, strict=True)
    )
    if all(start < stop for start, stop in box):
        for transpose in (False, True)[: 2 if len(shape) > 1 else 1]:
            if whole.part(box, transpose).steps() == walk.steps():
                return box, transpose
    return None
