"""What each of vLLM's kernels makes of a layer's weights after loading. A kernel that is not named here is unknown."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from snapshot.engines.rollout import RELOAD, Invariant, LiveRollout
from snapshot.weights.reordered import ReorderedTensor
from snapshot.weights.torch import TorchTensor

_PLAIN_METHODS = {"UnquantizedLinearMethod", "UnquantizedEmbeddingMethod", "BaseKVCacheMethod"}
_PLAIN_LINEARS = {
    "CutlassFp8BlockScaledMMKernel",
    "TritonFp8BlockScaledMMKernel",
    "BlockWiseTorchFP8ScaledMMLinearKernel",
}
_DEEP_GEMM_LINEARS = {"DeepGemmFp8BlockScaledMMKernel", "FlashInferFp8DeepGEMMDynamicBlockScaledKernel"}
_PLAIN_EXPERTS = {"TRITON", "BATCHED_TRITON", "VLLM_CUTLASS", "BATCHED_VLLM_CUTLASS"}
_CUTE_DSL_ROWS = 32  # of up, and then as many of gate
_CUTLASS_LEAST_SCALE = 1e-10
_FP8_LARGEST, _FP8_SMALLEST_RANGE = 448.0, 1e-4
_MANTISSA = (1 << 23) - 1  # of float32


class UnknownLayout(Exception):
    """It is raised before anything is added for the layer."""


def add_kernel(rollout: LiveRollout, layer: Any, prefixes: Sequence[str]) -> None:
    """`prefixes` start the keys of the layer's tensors."""
    method = vars(layer).get("quant_method", layer._modules.get("quant_method"))
    method = getattr(method, "old_quant_method", method)  # LoRA and expert parallelism wrap that of the experts
    if method is None or not layer._parameters:
        return
    kinds = {kind.__name__ for kind in type(method).__mro__}
    if "UnquantizedFusedMoEMethod" in kinds:
        _add_experts(rollout, layer, prefixes, method, method.unquantized_backend.name)
    elif type(method).__name__ == "Fp8MoEMethod" and method.block_quant:
        _add_experts(rollout, layer, prefixes, method, method.fp8_backend.name)
    elif type(method).__name__ == "Fp8LinearMethod" and method.block_quant:
        _add_fp8_linear(rollout, layer, prefixes, method.fp8_linear)
    elif not kinds & _PLAIN_METHODS:
        raise UnknownLayout(f"the layout of vLLM's {type(method).__name__} is not known")
    elif hasattr(layer, "cpu_linear") and not layer.weight.numel():
        raise UnknownLayout("vLLM's CPU kernel has packed the weight where it cannot be read")


def _add_fp8_linear(rollout: LiveRollout, layer: Any, prefixes: Sequence[str], kernel: Any) -> None:
    name = type(kernel).__name__
    if name in _DEEP_GEMM_LINEARS:
        _add_deep_gemm(rollout, layer, prefixes, ["weight"], getattr(kernel, "fallback", kernel).use_deep_gemm_e8m0)
    elif name.startswith("CPU") and not hasattr(layer, "input_scale"):
        pass  # post-processing, which sets input_scale, has not packed it yet
    elif name not in _PLAIN_LINEARS or layer.weight.dtype != torch.float8_e4m3fn:
        raise UnknownLayout(f"the layout of vLLM's {name} is not known. That of its Triton kernel is")


def _add_experts(rollout: LiveRollout, layer: Any, prefixes: Sequence[str], method: Any, backend: str) -> None:
    config, is_fp8 = layer.moe_config, hasattr(method, "fp8_backend")
    is_processed = getattr(method, "moe_kernel", None) is not None
    if config.moe_parallel_config.enable_eplb:
        raise UnknownLayout("with enable_eplb, vLLM moves experts between ranks as it runs")
    if backend.startswith("CPU") and not is_processed:
        return
    if is_fp8 and layer.w13_weight.dtype != torch.float8_e4m3fn:
        raise UnknownLayout(f"vLLM has converted the experts to {layer.w13_weight.dtype}")
    if backend in _PLAIN_EXPERTS:
        return
    if backend in ("DEEPGEMM", "BATCHED_DEEPGEMM"):
        from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

        _add_deep_gemm(rollout, layer, prefixes, ["w13_weight", "w2_weight"], is_deep_gemm_e8m0_used())
        return
    if backend == "FLASHINFER_CUTLASS":
        _add_cutlass(rollout, layer, prefixes, is_fp8=is_fp8)
    elif backend == "FLASHINFER_CUTEDSL" and not is_fp8:
        _add_cute_dsl(rollout, layer, prefixes)
    else:
        raise UnknownLayout(
            f"the layout of vLLM's {backend} experts is not known. Start the engine with moe_backend='triton'"
        )
    if config.is_act_and_mul:
        rollout.notices.append(
            f"vLLM's {backend} experts keep the rows of w13_weight in an order of their own, in which they were "
            "compared. A bare load_weights, or a copy into the state dict, undoes that order and corrupts the "
            f"experts. If w13_weight differs and w2_weight does not, that is the cause. {RELOAD}"
        )
        rollout.unprocessed += [] if is_processed else [f"{prefixes[0]}w13_weight"]


def _reorder(rollout: LiveRollout, layer: Any, prefixes: Sequence[str], name: str, rows: Any) -> None:
    tensor = ReorderedTensor(getattr(layer, name).detach(), rows)
    rollout.tensors |= {prefix + name: tensor for prefix in prefixes}


def _add_cutlass(rollout: LiveRollout, layer: Any, prefixes: Sequence[str], *, is_fp8: bool) -> None:
    """[up; gate], and so are the scales."""
    swapped = ["w13_weight", "w13_weight_scale_inv"][: 1 + is_fp8] if layer.moe_config.is_act_and_mul else []
    for name in swapped:
        height = getattr(layer, name).shape[1]
        _reorder(rollout, layer, prefixes, name, torch.arange(height, device="cpu").roll(height // 2))
    for name in ("w13_weight_scale_inv", "w2_weight_scale_inv") if is_fp8 else ():
        scales, fault = getattr(layer, name), "a scale is below 1e-10, for which FlashInfer CUTLASS gives NaN"
        holds = partial(lambda scales: not (scales < _CUTLASS_LEAST_SCALE).any(), scales)
        restore = partial(scales.clamp_, min=_CUTLASS_LEAST_SCALE)
        rollout.invariants.append(Invariant(prefixes[0] + name, fault, holds, restore))
        rollout.clamped |= {prefix + name: partial(_why_clamped, scales) for prefix in prefixes}


def _why_clamped(scales: Any) -> str | None:
    reason = "FlashInfer CUTLASS has raised a scale to 1e-10, so the trainer's cannot be compared with it"
    return reason if (scales == _CUTLASS_LEAST_SCALE).any() else None


def _add_cute_dsl(rollout: LiveRollout, layer: Any, prefixes: Sequence[str]) -> None:
    """The experts' width is padded with zeros to a multiple of 32. Then up and gate take turns."""
    config, w13, w2 = layer.moe_config, layer.w13_weight.detach(), layer.w2_weight.detach()
    width, padded = config.intermediate_size_per_partition_unpadded, w2.shape[2]
    loaded_by_turns = config.activation.name == "SWIGLUOAI"  # gpt-oss: a row of gate, and then one of up
    if width != padded and (loaded_by_turns or "w13_bias" in layer._parameters):
        raise UnknownLayout("the padding of vLLM's FLASHINFER_CUTEDSL experts is not known for this model")
    rows = torch.arange(width, device="cpu")
    if config.is_act_and_mul:
        up = rows + rows // _CUTE_DSL_ROWS * _CUTE_DSL_ROWS
        rows = torch.stack([up + _CUTE_DSL_ROWS, up], dim=int(loaded_by_turns)).flatten()
    _reorder(rollout, layer, prefixes, "w13_weight", rows)
    if width == padded:
        return
    unused = torch.ones(w13.shape[1], dtype=torch.bool, device="cpu").index_fill(0, rows, False).nonzero().flatten()
    unused, fault = unused.to(w13.device), "the padding that vLLM's FLASHINFER_CUTEDSL experts compute with is not zero"
    for name, holds, restore in (
        ("w13_weight", lambda: not w13[:, unused].any(), lambda: w13.index_fill_(1, unused, 0)),
        ("w2_weight", lambda: not w2[:, :, width:].any(), w2[:, :, width:].zero_),
    ):
        rollout.invariants.append(Invariant(prefixes[0] + name, fault, holds, restore))
        rollout.padded |= {prefix + name: (width, padded) for prefix in prefixes}
    rollout.tensors |= {f"{prefix}w2_weight": TorchTensor(w2[:, :, :width]) for prefix in prefixes}


def _add_deep_gemm(
    rollout: LiveRollout, layer: Any, prefixes: Sequence[str], names: Sequence[str], requantizes: bool
) -> None:
    """Unless VLLM_USE_DEEP_GEMM_E8M0=0, each block is quantized anew, with a scale that is a power of two."""
    height, width = layer.weight_block_size
    pairs = {name: (getattr(layer, name).detach(), getattr(layer, f"{name}_scale_inv").detach()) for name in names}
    for weight, scales in pairs.values():
        *stack, rows, columns = weight.shape
        blocks = (*stack, -(-rows // height), -(-columns // width))
        if getattr(layer, "is_bmm", False) or scales.dtype != torch.float32 or scales.shape != blocks:
            raise UnknownLayout(
                "DeepGEMM has packed the scales, as it does on Blackwell, in a layout that is not known"
            )
    fault = "DeepGEMM was set up for scales that are powers of two, and a sync in place has written others"
    for name, (weight, scales) in pairs.items() if requantizes else ():
        holds = partial(lambda scales: not (scales.view(torch.int32) & _MANTISSA).any(), scales)
        restore = partial(_requantize, weight, scales, (height, width))
        rollout.invariants.append(Invariant(f"{prefixes[0]}{name}_scale_inv", fault, holds, restore))
        rollout.requantized |= {prefix + name: (height, width) for prefix in prefixes}


def dequantized(weight: Any, scales: Any, block: Sequence[int]) -> Any:
    """A matrix in block FP8, as float32."""
    spread = scales.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return weight.float() * spread[: weight.shape[0], : weight.shape[1]]


def _requantize(weight: Any, scales: Any, block: tuple[int, int]) -> None:
    """As vLLM's `requant_weight_ue8m0_inplace`, which would compile a kernel. One matrix is widened at a time."""
    for matrix, own in zip(weight, scales, strict=True) if weight.ndim == 3 else [(weight, scales)]:
        (rows, columns), (height, width) = matrix.shape, block
        values = torch.nn.functional.pad(dequantized(matrix, own, block), (0, -columns % width, 0, -rows % height))
        blocks = values.view(own.shape[0], height, own.shape[1], width)
        largest = blocks.abs().amax(dim=(1, 3), keepdim=True).clamp(_FP8_SMALLEST_RANGE)
        new = torch.pow(2.0, torch.ceil(torch.log2(largest / _FP8_LARGEST)))
        matrix.copy_((blocks / new).view_as(values)[:rows, :columns])
        own.copy_(new.view_as(own))
