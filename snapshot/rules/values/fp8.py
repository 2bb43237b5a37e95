"""Block-wise FP8: a code times its block's scale must be the nearest that FP8 can come to the trainer's value."""

from __future__ import annotations

import numpy as np

from snapshot.rules.values.received import Received, Window
from snapshot.tensors.data import Array
from snapshot.tensors.numbers import cast, number_type

DTYPE = "float8_e4m3fn"

_LARGEST = 448.0
_VALUES = np.arange(256, dtype=np.uint8).view(number_type(DTYPE)).astype(np.float32)
_IS_NORMAL = np.abs(_VALUES) >= 2.0**-6
# Rounding moves a value by at most half the step between codes, and there are 8 codes to each power of two.
_HALF_STEP = np.where(_IS_NORMAL, np.ldexp(1.0, np.frexp(_VALUES)[1] - 5), 0.0)
_SUBNORMAL_HALF_STEP = 2.0**-10
# A sync may round twice to bfloat16 on the way: the weight, and its product with the scale.
_TOLERANCES = (_HALF_STEP + 2.0**-7 * np.abs(_VALUES)).astype(np.float32)
# FastDeploy's quantizer takes a block's largest magnitude to be at least this.
_SMALLEST_RANGE = 1e-4


class ReceivedFp8(Received):
    def __init__(self, codes: Array, scales: Array, block: tuple[int, int]) -> None:
        super().__init__(codes.view(np.uint8), DTYPE)
        self.scales = scales.astype(np.float32)
        self.block = block
        # A scale far too large would round a whole block to zero, within its own half step. So near zero the
        # allowance is that of a fitting scale, which is at most twice the tightest (when rounded to a power of two).
        ranges = np.fmax(_VALUES[_largest_codes(self.bits, block)] * np.abs(self.scales), _SMALLEST_RANGE)
        self.floors = np.minimum(np.abs(self.scales), 2 * ranges / _LARGEST) * (_SUBNORMAL_HALF_STEP * (1 + 2.0**-7))

    def _agrees(self, window: Window, tile: Array, dtype: str) -> bool:
        return not self._compare(window, tile, dtype)[2].any()

    def _compare(self, window: Window, tile: Array, dtype: str) -> tuple[Array, Array, Array]:
        codes = self.bits[window].astype(np.intp)
        scales = self._spread(self.scales, window)
        found = _VALUES.take(codes) * scales
        wanted = cast(tile, dtype, "float32")
        allowed = _TOLERANCES.take(codes) * np.abs(scales) + self._spread(self.floors, window)
        return found, wanted, ~(np.abs(found - wanted) < allowed) & (found != wanted)

    def _spread(self, of_blocks: Array, window: Window) -> Array:
        """Each element's entry in a table that has one for each block."""
        rows, columns = (
            np.arange(span.start, span.stop) // side for span, side in zip(window, self.block, strict=True)
        )
        spread: Array = of_blocks[rows[0] : rows[-1] + 1].take(columns, axis=1)[rows - rows[0]]
        return spread


def _largest_codes(codes: Array, block: tuple[int, int]) -> Array:
    """For each block, the code of the largest magnitude. Without their sign bit, codes ascend with it."""
    bands = [(codes[row : row + block[0]] & 0x7F).max(axis=0) for row in range(0, len(codes), block[0])]
    return np.maximum.reduceat(np.array(bands), range(0, codes.shape[1], block[1]), axis=1)
