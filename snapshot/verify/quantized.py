"""A quantized value times its scale must be as near as the format can come to the trainer's value."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from snapshot.core.dtypes import FP8
from snapshot.core.errors import SnapshotError
from snapshot.core.quantization import BITS, FP8_LARGEST, TILE_INPUTS, why_not_packed
from snapshot.verify.received import Received, Window
from snapshot.weights.numbers import Array, cast, number_type

_BFLOAT16_ROUNDING = 2.0**-8  # the most that it changes a value, as a part of the value
FP8_SMALLEST_RANGE = 1e-4  # 2025's FastDeploy takes a block's largest magnitude to be at least this

_VALUES = np.arange(256, dtype=np.uint8).view(number_type(FP8)).astype(np.float32)
_IS_NORMAL = np.abs(_VALUES) >= 2.0**-6
# Rounding moves a value by at most half a step, and there are 8 steps to each power of two.
_HALF_STEP = np.where(_IS_NORMAL, np.ldexp(1.0, np.frexp(_VALUES)[1] - 5), 0.0)
_SUBNORMAL_HALF_STEP = 2.0**-10
# A sync may round twice to bfloat16 on the way: the weight, and its product with the scale.
_TOLERANCES = (_HALF_STEP + 2 * _BFLOAT16_ROUNDING * np.abs(_VALUES)).astype(np.float32)


def received_quantized(
    quantized: Array, scales: Array, method: str, block: tuple[int, int] | None, arch: int = 80
) -> Received:
    """One matrix as it was sent, with its scales as float32."""
    if method not in BITS:
        if block is None:
            raise SnapshotError(f"cannot compare: the block size of {method} is not known")
        return ReceivedFp8(quantized, scales, block)
    if reason := why_not_packed(method, len(quantized) * 8 // BITS[method], quantized.shape[1], arch):
        raise SnapshotError(f"cannot compare: {reason}")
    return ReceivedIntegers(quantized, scales, BITS[method])


class ReceivedIntegers(Received):
    """wint8 and wint4, which have one scale for each output."""

    def __init__(self, packed: Array, scales: Array, width: int) -> None:
        super().__init__(unpack(packed, width))
        self.packed = packed
        self.scales = scales.astype(np.float32).reshape(-1, 1)
        # A fitting scale takes its row's largest magnitude to the largest integer. One that is too large leaves some
        # unused, and the step that is allowed stays that of the fitting one.
        used = np.maximum(self.stored.max(axis=1), -self.stored.min(axis=1).astype(np.float32))
        with np.errstate(invalid="ignore"):
            self.steps = np.abs(self.scales) * np.minimum(used / (2 ** (width - 1) - 1), 1).reshape(-1, 1)

    def is_zero(self) -> bool:
        return not (self.packed.any() and self.scales.any() and self.stored.any())

    def numbers(self, window: Window) -> Array:
        numbers: Array = self.stored[window] * self.scales[window[0]]
        return numbers

    def _disagrees(self, window: Window, actual: Array, wanted: Array) -> Array:
        # Paddle's GPU kernel rounds the scale after it has chosen the integers. A wider weight is rounded before that.
        roundings = 1 if wanted.dtype.name == "bfloat16" else 2
        allowed = self.steps[window[0]] * 0.5 + np.abs(actual) * (roundings * _BFLOAT16_ROUNDING)
        return _beyond(allowed * (1 + 2.0**-7), actual, wanted)


def _beyond(allowed: Array, actual: Array, wanted: Array) -> Array:
    wanted = cast(wanted, "float32")
    return np.asarray(~(np.abs(actual - wanted) < allowed) & (actual != wanted))


def unpack(packed: Array, width: int) -> Array:
    """The signed integers as [out, in], from the order in which the GPU kernel reads them."""
    inputs = packed.shape[1]
    unsigned = packed.view(np.uint8)
    if width == 4:
        unsigned = np.stack([unsigned & 15, unsigned >> 4], axis=-1)
    order = packing_order(inputs, width)
    quantized = unsigned.reshape(-1, order.size).take(order, axis=1).reshape(-1, inputs)
    quantized -= 2 ** (width - 1)
    return quantized.view(np.int8)


@lru_cache(maxsize=16)
def packing_order(inputs: int, width: int) -> Array:
    """For each value of a group of neighbouring outputs, in turn, where it lies in the group's two stored rows."""
    # The outputs take turns, a tile of inputs at a time, so that one turn of each fills 128 bytes.
    outputs = pairs = 16 // width
    # Within a tile, each of four 32-bit words holds every fourth pair of inputs: first halves, then second halves.
    places = np.arange(outputs * inputs).reshape(inputs // TILE_INPUTS, outputs, -1, 4, 2, pairs)
    return places.transpose(1, 0, 2, 5, 3, 4).ravel()


class ReceivedFp8(Received):
    def __init__(self, quantized: Array, scales: Array, block: tuple[int, int]) -> None:
        super().__init__(quantized.view(np.uint8))
        self.scales = scales.astype(np.float32)
        self.block = block
        # A scale far too large would round a whole block to zero, within its own half step. So near zero the
        # allowance is that of a fitting scale, which is at most twice the tightest (when rounded to a power of two).
        ranges = np.fmax(_VALUES[_largest_bits(self.stored, block)] * np.abs(self.scales), FP8_SMALLEST_RANGE)
        self.floors = np.minimum(np.abs(self.scales), 2 * ranges / FP8_LARGEST) * (_SUBNORMAL_HALF_STEP * (1 + 2.0**-7))

    def numbers(self, window: Window) -> Array:
        numbers: Array = _VALUES.take(self.stored[window]) * self._spread(self.scales, window)
        return numbers

    def _disagrees(self, window: Window, actual: Array, wanted: Array) -> Array:
        steps = _TOLERANCES.take(self.stored[window]) * self._spread(np.abs(self.scales), window)
        return _beyond(steps + self._spread(self.floors, window), actual, wanted)

    def _spread(self, of_blocks: Array, window: Window) -> Array:
        """Each element's entry in a table that has one for each block."""
        rows, columns = (
            np.arange(span.start, span.stop) // side for span, side in zip(window, self.block, strict=True)
        )
        spread: Array = of_blocks[rows[0] : rows[-1] + 1].take(columns, axis=1)[rows - rows[0]]
        return spread


def _largest_bits(quantized: Array, block: tuple[int, int]) -> Array:
    """For each block, the bits of the largest magnitude. Without their sign, they ascend with it."""
    bands = [(quantized[row : row + block[0]] & 0x7F).max(axis=0) for row in range(0, len(quantized), block[0])]
    return np.maximum.reduceat(np.array(bands), range(0, quantized.shape[1], block[1]), axis=1)
