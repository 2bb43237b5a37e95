"""A matrix that a rank received, compared with the values that it should have, one cache-sized tile at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snapshot.core.copies import box_at, full_box, slices, tiles
from snapshot.core.manifest import Shape
from snapshot.weights.numbers import Array, assign, cast, widen

Window = tuple[slice, ...]
_TILE = 1 << 18
_CORNER = 8


class Piece(NamedTuple):
    """Values that a matrix should hold from row `top` and column `left` on."""

    top: int
    left: int
    values: Array
    bounds: tuple[Array, Array] | None = None  # where rounding leaves room: the least and the greatest right values


Expected = list[Piece]


@dataclass
class Difference:
    wrong: int = 0
    total: int = 0
    largest: float = 0.0  # NaN apart
    nan_sent: int = 0  # infinity counts too
    nan_in_trainer: int = 0


class Received:
    """Compared exactly, after the cast. A quantized matrix overrides `numbers` and `_disagrees`."""

    def __init__(self, stored: Array) -> None:
        self.stored = stored

    def fits(self, expected: Expected) -> bool:
        return not any(wrong.any() for *_, wrong in self._compare(expected))

    def difference(self, expected: Expected) -> Difference:
        difference = Difference()
        for actual, wanted, wrong in self._compare(expected):
            difference.total += wrong.size
            if wrong.any():
                difference.wrong += np.count_nonzero(wrong)
                errors = np.abs(np.subtract(actual, wanted, dtype=np.result_type(actual, np.float32))) * wrong
                difference.largest = max(difference.largest, float(np.fmax.reduce(errors, axis=None, initial=0)))
                difference.nan_sent += np.count_nonzero(~np.isfinite(actual))
                difference.nan_in_trainer += np.count_nonzero(~np.isfinite(wanted))
        return difference

    def is_zero(self) -> bool:
        bits = self.stored.view(f"u{min(self.stored.itemsize, 8)}")
        return not bits[:1].any() and not bits.any()

    def numbers(self, window: Window) -> Array:
        return widen(self.stored[window])

    def _disagrees(self, window: Window, actual: Array, wanted: Array) -> Array:
        """A value that the cast loses, to infinity or by wrapping, agrees with nothing."""
        is_integer = self.stored.dtype.kind in "biu"
        rounded = widen(wanted if is_integer else cast(wanted, self.stored.dtype.name))
        return np.asarray((actual != rounded) | ~np.isfinite(actual))

    def _compare(self, expected: Expected) -> Iterator[tuple[Array, Array, Array]]:
        """For each tile: the numbers received, the numbers wanted, and where they disagree."""
        for top, left, values, bounds in expected:
            for tile in tiles(full_box(values.shape), _TILE):
                in_piece, wanted = slices(tile), values[slices(tile)]
                if not wanted.flags.c_contiguous:
                    wanted = np.empty(wanted.shape, wanted.dtype)
                    assign(wanted, values[in_piece])
                window = slices(box_at((top + tile[0][0], left + tile[1][0]), wanted.shape))
                actual = self.numbers(window)
                if bounds is not None:  # the right values that are nearest to those received
                    wanted = np.clip(
                        np.where(np.isnan(actual), wanted, actual), bounds[0][in_piece], bounds[1][in_piece]
                    )
                wrong = self._disagrees(window, actual, wanted)
                yield actual, widen(wanted), wrong | ~np.isfinite(widen(wanted))


def corner(expected: Expected) -> Expected:
    """Enough of it to rule out nearly every wrong guess."""
    return [piece._replace(values=piece.values[:_CORNER, :_CORNER].copy()) for piece in expected[:1]]


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """A vector is one row. Further axes fold into the columns."""
    rows, *rest = shape if len(shape) > 1 else (1, *shape)
    return rows, math.prod(rest)
