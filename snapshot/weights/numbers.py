"""Arrays of numbers: casts, fast copies, and the few operations that every framework spells differently."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from functools import cache
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from snapshot.core.copies import Box, box_shape, full_box, relative_to, slices, tiles
from snapshot.core.dtypes import number_name
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.weights.tensor import Tensor

Array = NDArray[Any]
# The bits of these are a sign and a magnitude, and the largest magnitudes are infinity and NaN.
SIGN_MAGNITUDE = ("bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")
_READABLE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)|bfloat16|float8_\w+")
_TRANSPOSED_TILE = (1024, 256)


@cache
def number_type(dtype: str) -> np.dtype[Any]:
    name = number_name(dtype)
    if not _READABLE.fullmatch(name) or not (hasattr(ml_dtypes, name) or name in np.sctypeDict):
        raise SnapshotError(f"values of dtype {dtype} cannot be read")
    return np.dtype(getattr(ml_dtypes, name, name))


def integer_name(dtype: str) -> str:
    """The signed integer dtype of the same size."""
    return f"int{8 * number_type(dtype).itemsize}"


def empty(shape: Shape, dtype: str) -> Array:
    return np.empty(shape, number_type(dtype))


def as_numbers(bits: Array, shape: Shape, dtype: str) -> Array:
    """`bits` is what a framework or a file gave for a tensor of this shape and dtype."""
    if bits.shape != shape or bits.itemsize != number_type(dtype).itemsize or bits.dtype.hasobject:
        raise SnapshotError(f"the tensor is {dtype} {list(shape)}, but its values are {bits.dtype} {list(bits.shape)}")
    native = bits if bits.dtype.isnative else bits.astype(bits.dtype.newbyteorder("="))
    return native.view(number_type(dtype))


def window(array: Array, box: Box) -> Array:
    return array[(*slices(box), ...)]  # the ellipsis keeps a scalar an array


def assemble(box: Box, pieces: Collection[tuple[Box, Array]], dtype: str) -> Array:
    """A box from pieces that cover it."""
    if len(pieces) == 1:
        return next(iter(pieces))[1].view(number_type(dtype))
    array = empty(box_shape(box), dtype)
    for piece, values in pieces:
        assign(window(array, relative_to(piece, box)), values)
    return array


def as_target(values: Array, shape: Shape, transpose: bool, scale: float | None) -> Array:
    """The values of a copy's source box as they go into its target box, before the cast."""
    if transpose:
        values = values.swapaxes(-1, -2)
    if scale is not None:
        values = values.astype(np.float32) * np.float32(scale)
    return values.reshape(shape)


def assign(target: Array, values: Array) -> None:
    """`target[...] = values` for arrays of one item size, several times as fast where `values` is transposed."""
    if values.itemsize <= 8:  # numpy copies its own integers far faster than the types of ml_dtypes
        target, values = target.view(f"u{values.itemsize}"), values.view(f"u{values.itemsize}")
    while values.ndim > 2 and len(values) == 1:  # one expert of a stack
        target, values = target[0], values[0]
    if values.ndim != 2 or values.strides[0] >= values.strides[1]:
        target[...] = values
        return
    # Transposing steps by the length of a row, often a power of two, which the cache handles worst. So each tile
    # goes through a buffer with rows of another length.
    height, width = map(min, _TRANSPOSED_TILE, values.shape)
    staging = np.empty((width, height | 32), values.dtype)
    for left, top in product(range(0, values.shape[1], width or 1), range(0, len(values), height or 1)):
        rows_and_columns = slice(top, top + height), slice(left, left + width)
        tile = values[rows_and_columns].T
        staged = staging[: tile.shape[0], : tile.shape[1]]
        staged[...] = tile
        target[rows_and_columns] = staged.T


def cast(values: Array, dtype: str) -> Array:
    """Rounds to nearest, ties to even, as torch and Paddle do."""
    if values.dtype == number_type(dtype):
        return values
    with np.errstate(all="ignore"):  # `lost_in_cast` finds an overflow
        return widen(values).astype(number_type(dtype), copy=False)  # the narrow types have no casts between them


def widen(values: Array) -> Array:
    return values.astype(np.float32) if values.itemsize < 4 else values


def lost_in_cast(given: Array, values: Array) -> bool:
    """True when `values`, which is `given` after a cast, holds NaN or infinity, or an integer that has wrapped."""
    if values.dtype.kind in "biu":
        return given.dtype != values.dtype and bool((widen(values) != widen(given)).any())
    if values.dtype.name not in SIGN_MAGNITUDE:
        return not np.isfinite(values).all()
    return not math.isfinite(magnitude_bound(values))


def magnitude_bound(values: Array) -> float:
    """The largest magnitude among floating-point values, or 2 if all are below that. It is NaN if any value is."""
    if values.dtype.name not in SIGN_MAGNITUDE:
        return float(np.abs(widen(values)).max(initial=0))
    bits = values.view(f"i{values.itemsize}")
    # The exponent's top bit is set from 2 on. Few tensors have such a weight, and one fast pass shows that.
    if not int(np.bitwise_or.reduce(bits, axis=None)) & 1 << 8 * values.itemsize - 2:
        return 2.0
    return magnitude_of(NUMPY.largest_magnitude(bits, values.itemsize), values.dtype.name)


def magnitude_of(bits: Any, dtype: str) -> float:
    with np.errstate(invalid="ignore"):
        return float(np.array(bits, integer_name(dtype)).view(number_type(dtype)).astype(np.float64))


def largest_magnitude(tensor: Tensor) -> float:
    dtype, largest = number_name(tensor.dtype), 0
    if dtype not in SIGN_MAGNITUDE:
        return magnitude_bound(tensor.read())
    for tile in tiles(full_box(tensor.shape), Operations.tile_elements):
        operations, values = tensor.native(tile)
        bits = operations.bitcast(values, integer_name(dtype))
        largest = max(largest, int(operations.largest_magnitude(bits, number_type(dtype).itemsize)))
    return magnitude_of(largest, dtype)


class Operations:
    """Computing on one device. Python's operators, `reshape` and `sum` are spelled alike everywhere; these are not."""

    tile_elements = 1 << 23  # how many to take at a time, at up to 32 bytes of temporaries for each

    def constant(self, array: Array) -> Any:
        raise NotImplementedError

    def cast(self, values: Any, dtype: str) -> Any:
        raise NotImplementedError

    def bitcast(self, values: Any, dtype: str) -> Any:
        """The same bits as another dtype of the same size."""
        raise NotImplementedError

    def to_host(self, results: Sequence[Any]) -> Array:
        """Results of one shape, stacked, so that the device is waited for once."""
        raise NotImplementedError

    def integers(self, bits: Any) -> Any:
        """Signed integers in a dtype for which every operation exists. Paddle has few for those below 64 bits."""
        return self.cast(bits, "int64")

    def largest_magnitude(self, bits: Any, item_size: int) -> Any:
        """The largest of these signed integers, without their sign bit."""
        return (self.integers(bits) & self._scalar((1 << 8 * item_size - 1) - 1)).max()

    def without_negative_zero(self, bits: Any, item_size: int) -> Any:
        """The bits of floats as `integers`, with those of -0.0, which is only a sign bit, as those of 0.0."""
        integers = self.integers(bits)
        return integers * self.integers(integers != self._scalar(-(1 << 8 * item_size - 1)))

    def bit_field(self, integers: Any, shift: int, width: int) -> Any:
        return (integers >> self._scalar(shift)) & self._scalar((1 << width) - 1)

    @cache  # noqa: B019 - there is one object for each device, and it is kept anyway
    def _scalar(self, value: int) -> Any:
        """Paddle would round a Python integer to a float."""
        return self.constant(np.array(value, np.int64))

    def weighted_sum(self, integers: Any, weights: Any) -> Any:
        """Along the last axis, modulo 2 ** 64."""
        return (integers * weights).sum(-1)


class _NumpyOperations(Operations):
    """The same results with fewer passes over memory, since the host's is slow."""

    tile_elements = 1 << 20

    def constant(self, array: Array) -> Array:
        return array

    def cast(self, values: Array, dtype: str) -> Array:
        return cast(values, dtype)

    def bitcast(self, values: Array, dtype: str) -> Array:
        return values.view(number_type(dtype))

    def to_host(self, results: Sequence[Any]) -> Array:
        return np.array(results)

    def integers(self, bits: Array) -> Array:
        return bits

    def largest_magnitude(self, bits: Array, item_size: int) -> int:
        sign = 1 << 8 * item_size - 1
        return max(int(bits.max(initial=0)), int(bits.view(f"u{item_size}").max(initial=0)) - sign)

    def without_negative_zero(self, bits: Array, item_size: int) -> Array:
        negative_zero = -(1 << 8 * item_size - 1)
        return bits * (bits != negative_zero) if bits.min() == negative_zero else bits

    def bit_field(self, integers: Array, shift: int, width: int) -> Array:
        return (integers >> shift) & ((1 << width) - 1)

    def weighted_sum(self, integers: Array, weights: Array) -> Any:
        return np.einsum("...j,j->...", integers, weights)


NUMPY = _NumpyOperations()
