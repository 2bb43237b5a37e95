"""One rank's matrix in the quantized form that FastDeploy stores: its quantized values and their scales."""

from __future__ import annotations

from typing import Any

import numpy as np

from snapshot.core.dtypes import FP8
from snapshot.core.errors import SnapshotError
from snapshot.core.quantization import BITS, FP8_LARGEST, why_not_packed
from snapshot.weights.numbers import Array, cast, number_type


def quantize(
    matrix: Array, method: str, block: tuple[int, int] | None, scale_dtype: str, *, arch: int = 80
) -> tuple[Array, Array]:
    """`matrix` is [out, in]; of a stack, it is one expert's, as FastDeploy quantizes each expert by itself."""
    if method in BITS:
        return _weight_only(matrix, method, scale_dtype, arch)
    if method != "block_wise_fp8" or block is None:
        raise SnapshotError(f"weights cannot be quantized as {method} with block {block}")
    quantized, scales = _block_wise_fp8(matrix, block)
    return quantized, cast(scales, scale_dtype)


def _weight_only(matrix: Array, method: str, dtype: str, arch: int) -> tuple[Array, Array]:
    """The scales have the model's dtype, which is also what the weight is when FastDeploy quantizes it."""
    if reason := why_not_packed(method, matrix.shape[0], matrix.shape[1], arch):
        raise SnapshotError(reason)
    if dtype not in ("bfloat16", "float16"):
        raise SnapshotError(f"Paddle makes {method} weights for a bfloat16 or float16 model, but this one is {dtype}")
    values = np.ascontiguousarray(cast(matrix, dtype).T)
    _require_finite(values)
    paddle = _paddle(method)
    if not paddle.in_dynamic_mode():
        raise SnapshotError(f"{method} weights cannot be made while Paddle is in static mode")
    weight = paddle.to_tensor(values.view(np.uint16) if dtype == "bfloat16" else values, place=paddle.CPUPlace())
    quantized, scales = paddle.nn.quant.weight_quantize(weight, algo=f"weight_only_int{BITS[method]}", arch=arch)
    return quantized.numpy(), scales.numpy().view(number_type(dtype))


def _paddle(method: str) -> Any:
    try:
        import paddle
        import paddle.nn.quant
    except ImportError as error:
        raise SnapshotError(
            f"{method} weights are made by Paddle's own quantizer, and Paddle cannot be imported ({error}); its CPU "
            "build is enough: pip install paddlepaddle"
        ) from error
    return paddle


def _block_wise_fp8(matrix: Array, block: tuple[int, int]) -> tuple[Array, Array]:
    """Each block is scaled so that its largest magnitude becomes FP8's largest, in the steps of 2026's FastDeploy."""
    height, width = block
    starts = np.arange(0, matrix.shape[1], width)
    quantized = np.empty(matrix.shape, number_type(FP8))
    factors = np.empty((-(-len(matrix) // height), len(starts)), np.float32)
    for index, top in enumerate(range(0, len(matrix), height)):
        band = matrix[top : top + height].astype(np.float32)
        largest = np.maximum.reduceat(np.abs(band).max(axis=0), starts)
        _require_finite(largest)
        with np.errstate(divide="ignore", over="ignore"):
            factors[index] = np.where(largest == 0, 1, np.minimum(FP8_LARGEST / largest, np.finfo(np.float32).max))
        band *= factors[index].repeat(width)[: matrix.shape[1]]
        quantized[top : top + height] = band
    return quantized, 1 / factors


def _require_finite(values: Array) -> None:
    """Quantizing would turn a NaN into an ordinary value, or spoil all the values that share its scale."""
    if not np.isfinite(values).all():
        raise SnapshotError("the weight contains NaN or infinity, which cannot be quantized")
