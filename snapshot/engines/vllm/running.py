"""A vLLM model as it runs. Post-processing has put each layer into its kernel's layout, and derived tensors from it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from snapshot.core.copies import Box, with_side
from snapshot.core.trace import Trace
from snapshot.engines.rollout import Invariant, LiveRollout, without_lora
from snapshot.engines.vllm.derived import add_derived
from snapshot.engines.vllm.kernels import UnknownLayout, add_kernel
from snapshot.engines.vllm.tracer import trace_loader


def add_layers(rollout: LiveRollout, model: Any) -> None:
    paths: dict[Any, dict[str, None]] = {}  # a layer that several others hold has a key under each
    for path, layer in model.named_modules(remove_duplicate=False):
        paths.setdefault(layer, {})[without_lora(f"{path}.") if path else ""] = None
    # A LoRA wrapper answers for the layer inside it, which comes by itself.
    layers = {layer: list(prefixes) for layer, prefixes in paths.items() if "base_layer" not in layer._modules}
    unknown = set()
    for layer, prefixes in layers.items():
        try:
            add_kernel(rollout, layer, prefixes)
        except UnknownLayout as reason:
            unknown.add(layer)
            for prefix in prefixes:
                rollout.unknown[prefix.removesuffix(".")] = str(reason)
                for name in (*layer._parameters, *layer._buffers):
                    rollout.tensors.pop(prefix + name, None)
    if _experts_under_lora(model):
        rollout.notices.append(
            "with enable_lora, vLLM's load_weights silently skips an expert's tensor unless its name has base_layer, "
            "as in experts.0.up_proj.base_layer.weight. plan.load needs no such names"
        )
    loaded = (tensor for key, tensor in model.state_dict().items() if not key.endswith((".W_UV", ".W_UK_T")))
    storages = {tensor.untyped_storage()._cdata for tensor in loaded}
    for layer, prefixes in layers.items():
        if layer not in unknown:
            add_derived(rollout, layer, prefixes, storages, unknown)
    # An engine's tensors may have been made in inference mode, and can be written only in it.
    inference = torch.inference_mode()
    rollout.invariants = [
        Invariant(key, fault, inference(holds), inference(restore)) for key, fault, holds, restore in rollout.invariants
    ]


def _experts_under_lora(model: Any) -> dict[Any, str]:
    """Their loader wants this prefix before `weight` in each name."""
    return {layer: prefix for layer in model.modules() if (prefix := vars(layer).get("lora_base_layer_prefix"))}


@contextmanager
def _saved_expert_names(model: Any) -> Iterator[None]:
    prefixes = _experts_under_lora(model)
    try:
        for layer in prefixes:
            layer.lora_base_layer_prefix = ""
        yield
    finally:
        for layer, prefix in prefixes.items():
            layer.lora_base_layer_prefix = prefix


def trace_running(model: Any, rollout: LiveRollout, like: Trace) -> Trace:
    """What the loader does, in the layout of `rollout`. It writes [gate; up] whatever the kernel, but with padding."""

    def as_loaded(state: dict[str, Any]) -> dict[str, Any]:
        """The real tensors under the keys of `rollout`, so without those that are derived."""
        renamed = {key if key in rollout.tensors else without_lora(key): tensor for key, tensor in state.items()}
        return {key: tensor for key, tensor in renamed.items() if key in rollout.tensors}

    with _saved_expert_names(model):
        trace = trace_loader(model, like.fed, like.origin, as_loaded)
    writes, zeroed = dict(trace.writes), dict(trace.zeroed)
    for key, (width, padded) in rollout.padded.items():

        def unpadded(box: Box, width: int = width, padded: int = padded) -> Box:
            start, stop = box[1]
            return with_side(box, 1, start - padded + width, stop - padded + width) if start >= padded else box

        is_gate_and_up = key.endswith(".w13_weight")
        if key in writes and is_gate_and_up:
            writes[key] = tuple(write._replace(target=unpadded(write.target)) for write in writes[key])
        # Zeros in the padding are the kernel's matter, and `rollout` does not show it.
        axis = 1 if is_gate_and_up else 2
        boxes = [box for box in zeroed.pop(key, ()) if box[axis][0] % padded < width]
        zeroed |= {key: tuple(boxes)} if boxes else {}
    return replace(trace, writes=writes, zeroed=zeroed)
