"""The tensors that transformers would save for a config: what a trainer is taken to send unless one is given."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Parameter, Recipe


def saved_tensors(recipe: Recipe, folder: str, dtype: Any) -> dict[str, Parameter]:
    model_class = getattr(transformers, recipe.architecture or "", None)
    if model_class is None:
        raise SnapshotError(
            f"transformers {transformers.__version__} has no {recipe.architecture}, so the names to trace are not "
            "known. Give a checkpoint of the model with --trainer"
        )
    with torch.device("meta"):
        model = model_class._from_config(transformers.AutoConfig.from_pretrained(folder), dtype=dtype)
    firsts = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    state = {name: tensor.detach() for name, tensor in firsts.values()}  # a tied tensor is saved once
    in_float32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    state |= {name: tensor.float() for name, tensor in state.items() if any(part in name for part in in_float32)}
    tensors = {name: _parameter(tensor) for name, tensor in _as_saved(model, state).items()}
    if quantization := recipe.config.get("quantization_config"):
        tensors |= _in_block_fp8(_as_saved(model, _projections(model, state)), quantization)
    return tensors


def _as_saved(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 holds experts stacked, and some towers under other names than it saves them."""
    revert = getattr(transformers.modeling_utils, "revert_weight_conversion", None)
    return dict(revert(model, state)) if revert else state


def _parameter(tensor: Any) -> Parameter:
    return Parameter(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


def _projections(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """The matrices that an FP8 checkpoint quantizes: those of linears and experts, but no head and no router."""
    head = model.get_output_embeddings()
    names = set()
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and module is not head and not path.endswith(".gate"):
            names.add(f"{path}.weight")
        elif path.endswith(".experts"):
            names.update(name for name, tensor in module.named_parameters(path, recurse=False) if tensor.ndim == 3)
    return {name: tensor for name, tensor in state.items() if name in names}


def _in_block_fp8(projections: Mapping[str, Any], quantization: Mapping[str, Any]) -> dict[str, Parameter]:
    rows, columns = quantization["weight_block_size"]
    kept = [
        f".{module}."
        for field in ("modules_to_not_convert", "ignored_layers")
        for module in quantization.get(field) or ()
    ]
    tensors = {}
    for name, tensor in projections.items():
        if not any(module in f".{name}" for module in kept):
            *stack, height, width = tensor.shape
            blocks = (*stack, math.ceil(height / rows), math.ceil(width / columns))
            tensors[name] = Parameter(tuple(tensor.shape), "float8_e4m3fn")
            tensors[f"{name}_scale_inv"] = Parameter(blocks, "float32")
    return tensors
