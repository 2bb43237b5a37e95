"""Tensors that vLLM derives from the weights after loading, and then computes with. No sync sends them."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from snapshot.engines.rollout import Invariant, LiveRollout
from snapshot.engines.vllm.kernels import dequantized

# What a layer keeps beside its weights, and does not derive from them.
_NOT_DERIVED = re.compile(r"kv_cache|workspace|buffer|alibi_slopes|^_?(q|k|v|prob)_(scale|range)")
_BFLOAT16_STEP = 2.0**-7


class _Derived(NamedTuple):
    tensor: Any
    source: str
    compute: Callable[[], Any] | None  # None if the source's own layout is unknown
    tolerance: float = 0.0


def add_derived(
    rollout: LiveRollout, layer: Any, prefixes: Sequence[str], storages: Collection[int], unknown: Collection[Any]
) -> None:
    """`storages` are those of the loaded tensors, and `unknown` the layers whose layout is not known."""
    has_hook = hasattr(type(layer), "process_weights_after_loading")
    if not has_hook and "quant_method" not in {*vars(layer), *layer._modules}:
        return
    known = dict(_known(layer, unknown))
    for name, (tensor, source, compute, tolerance) in known.items():
        for prefix in prefixes:
            rollout.tensors.pop(prefix + name, None)
        if compute is not None:
            fault = f"it is stale: vLLM derives it from {source} after loading, and computes with it"
            holds, restore = partial(_is_current, tensor, compute, tolerance), partial(_refresh, tensor, compute)
            rollout.invariants.append(Invariant(prefixes[0] + name, fault, holds, restore))
    for name, tensor in _suspects(layer, storages):
        if name not in known and not _NOT_DERIVED.search(name.removeprefix("impl.")) and tensor.numel() > 1:
            for prefix in prefixes:
                reason = f"vLLM's {type(layer).__name__} may derive {name} from the weights, in a way that is not known"
                rollout.give_up(prefix + name, reason)


def _suspects(layer: Any, storages: Collection[int]) -> Iterator[tuple[str, Any]]:
    """Those of a layer's tensors that no loader writes, and that are no views of any that it does."""
    impl = vars(layer).get("impl")
    hidden = {name: layer._buffers.get(name) for name in layer._non_persistent_buffers_set}
    hidden |= vars(layer) | {f"impl.{name}": value for name, value in getattr(impl, "__dict__", {}).items()}
    for name, value in hidden.items():
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        if is_float and value.untyped_storage()._cdata not in storages:
            yield name, value
    for name, value in layer._parameters.items() if impl is not None else ():  # attention has no weights of its own
        if value is not None and not hasattr(value, "weight_loader"):
            yield name, value


def _known(layer: Any, unknown: Collection[Any]) -> Iterator[tuple[str, _Derived]]:
    for name in ("W_UV", "W_UK_T"):
        if isinstance(tensor := getattr(layer, name, None), torch.Tensor) and hasattr(layer, "kv_b_proj"):
            linear = getattr(layer.kv_b_proj, "base_layer", layer.kv_b_proj)
            compute = None if linear in unknown else partial(_mla_half, layer, linear, name)
            # With DeepGEMM, vLLM dequantizes by multiplying with the identity, which may round the other way.
            tolerance = _BFLOAT16_STEP if getattr(linear.quant_method, "use_deep_gemm", False) else 0.0
            yield name, _Derived(tensor, "kv_b_proj", compute, tolerance)
    impl = vars(layer).get("impl")
    if (sinks := getattr(impl, "_sinks_source", None)) is not None:  # FlashInfer's are float32
        yield "impl.sinks", _Derived(getattr(impl, "sinks"), "the attention's sinks", lambda: sinks)  # noqa: B009
    if (tensor := vars(layer).get("_combined_gate_weight")) is not None:
        gates = layer.gate.weight, layer.shared_expert_gate.weight
        yield "_combined_gate_weight", _Derived(tensor, "the router and the shared gate", partial(torch.cat, gates))


def _mla_half(layer: Any, linear: Any, name: str) -> Any:
    """For each head, kv_b_proj has the rows that give its key, and then those that give its value."""
    weight = linear.weight.detach()
    if hasattr(linear, "weight_scale_inv"):
        weight = dequantized(weight, linear.weight_scale_inv.detach(), linear.weight_block_size)
    keys, values = weight.unflatten(0, (layer.num_heads, -1)).split([layer.qk_nope_head_dim, layer.v_head_dim], dim=1)
    return values.mT if name == "W_UV" else keys


def _is_current(tensor: Any, compute: Callable[[], Any], tolerance: float) -> bool:
    wanted = compute().to(tensor.dtype)
    return wanted.shape == tensor.shape and bool(torch.allclose(tensor, wanted, tolerance, 0, equal_nan=True))


def _refresh(tensor: Any, compute: Callable[[], Any]) -> None:
    tensor.copy_(compute().clone())  # it may be a view of its source
