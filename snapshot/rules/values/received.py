"""A matrix that a rank received, held against what it should be, one cache-sized tile at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snapshot.core.manifest import Shape
from snapshot.tensors.data import Array
from snapshot.tensors.numbers import all_finite, cast, number_type, overflowed, same_bits, where_overflowed, widen

Window = tuple[slice, slice]

_TILE = 1 << 18
_TRANSPOSED_SIDE = 384
_CORNER = 8


class Piece(NamedTuple):
    """Values, in a true number dtype, that a matrix should hold from row `top` and column `left` on."""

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
    """Compared exactly, after the cast."""

    def __init__(self, bits: Array, dtype: str) -> None:
        self.bits = bits
        self.dtype = dtype

    def fits(self, expected: Expected) -> bool:
        tiles = self._nearest(expected)
        return all(all_finite(tile) and self._agrees(window, tile, tile.dtype.name) for window, tile in tiles)

    def starts_like(self, expected: Expected) -> bool:
        """A quick look that rules out nearly every wrong guess."""
        return self.fits(corner(expected))

    def difference(self, expected: Expected) -> Difference:
        difference = Difference()
        for window, tile in self._nearest(expected):
            found, wanted, wrong = self._compare(window, tile, tile.dtype.name)
            wrong = wrong | ~np.isfinite(wanted)
            difference.total += wrong.size
            if wrong.any():
                difference.wrong += np.count_nonzero(wrong)
                errors = np.abs(np.subtract(found, wanted, dtype=np.result_type(found, np.float32))) * wrong
                difference.largest = max(difference.largest, float(np.fmax.reduce(errors, axis=None, initial=0)))
                difference.nan_sent += np.count_nonzero(~np.isfinite(found))
                difference.nan_in_trainer += np.count_nonzero(~np.isfinite(wanted))
        return difference

    def is_zero(self) -> bool:
        return not self.bits[:1].any() and not self.bits.any()

    def _nearest(self, expected: Expected) -> Iterator[tuple[Window, Array]]:
        """Tiles of the expected values. Of a piece with bounds, the right values that are nearest to those received."""
        for piece in expected:
            for window, tile in _tiles(piece):
                if piece.bounds is None:
                    yield window, tile
                    continue
                own = tuple(slice(side.start - at, side.stop - at) for side, at in zip(window, piece[:2], strict=True))
                low, high = (bound[own] for bound in piece.bounds)
                found = self._compare(window, tile, tile.dtype.name)[0]
                yield window, np.clip(np.where(np.isnan(found), tile, found), low, high)

    def _agrees(self, window: Window, tile: Array, dtype: str) -> bool:
        found = self.bits[window].view(number_type(self.dtype))
        wanted = cast(tile, dtype, self.dtype)
        if same_bits(found, wanted) and not overflowed(tile, wanted):
            return True
        return not self._compare(window, tile, dtype)[2].any()  # 0.0 and -0.0 are one number

    def _compare(self, window: Window, tile: Array, dtype: str) -> tuple[Array, Array, Array]:
        """The numbers received, the numbers wanted, and where they disagree. NaN agrees with nothing."""
        found = widen(self.bits[window].view(number_type(self.dtype)))
        rounded = cast(tile, dtype, self.dtype)
        wanted = widen(rounded)
        if overflowed(tile, rounded):
            wanted = np.where(where_overflowed(tile, rounded), widen(tile), wanted)
        return found, wanted, found != wanted


def corner(expected: Expected) -> Expected:
    return [piece._replace(values=piece.values[:_CORNER, :_CORNER].copy()) for piece in expected[:1]]


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """A vector is one row. Further axes fold into the columns."""
    rows, *rest = shape if len(shape) > 1 else (1, *shape)
    return rows, math.prod(rest)


def _tiles(piece: Piece) -> Iterator[tuple[Window, Array]]:
    top, left, values, _ = piece
    rows, columns = values.shape
    if not values.size:
        return
    transposed = min(values.shape) > 1 and 0 < abs(values.strides[0]) < abs(values.strides[1])
    width = min(columns, _TRANSPOSED_SIDE if transposed else _TILE)
    height = _TRANSPOSED_SIDE if transposed else _TILE // width
    for row in range(0, rows, height):
        for column in range(0, columns, width):
            tile = values[row : row + height, column : column + width]
            first_row, first_column = top + row, left + column
            window = slice(first_row, first_row + len(tile)), slice(first_column, first_column + tile.shape[1])
            yield window, _by_rows(tile) if transposed else tile


def _by_rows(tile: Array) -> Array:
    """Transposing in place would step by a power of two, which the cache handles worst. So go through an odd step."""
    rows, columns = tile.shape
    staged = np.empty((columns, rows | 8), tile.dtype)[:, :rows]
    staged[...] = tile.T
    return staged.T.copy()
