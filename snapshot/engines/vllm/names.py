"""The tensors of a config's checkpoint: what a trainer is taken to send unless one is given."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

from snapshot.core.dtypes import dtype_name
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Parameter, Recipe
from snapshot.engines.vllm.quantized import Quantization, quantization_of

# By model type, the published names that transformers changes as it loads and does not change back as it saves.
_NOT_RESTORED = {
    "deepseek_v4": {
        r"^model\.": "",
        r"^embed_tokens\.": "embed.",
        r"^hc_head\.hc_": "hc_head_",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    },
    "kimi_linear": {r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)": ".mlp."},  # its dense layers
    "kimi_k25": {
        r"^model\.": "",
        r"^language_model\.model\.blocks\.": "language_model.model.layers.",
        r"\.encoder\.patch_embed\.": ".patch_embed.",
    },
}


def checkpoint_tensors(recipe: Recipe, folder: str, dtype: Any) -> Iterator[tuple[str, dict[str, Parameter]]]:
    """What transformers saves for a model made from the config, and then the published names, each with its origin.

    They differ where it drops a prefix as it loads, such as the `vision_model.` of Gemma 3.
    """
    model_class = _model_class(recipe.architecture or "")
    with torch.device("meta"):  # not AutoConfig, in which vLLM has put classes of its own
        model = model_class._from_config(model_class.config_class.from_pretrained(folder), dtype=dtype)
    quantization = quantization_of(recipe.config)
    renames = _NOT_RESTORED.get(model.config.model_type, {})
    if not renames:
        yield "those that transformers saves for the config", _saved_tensors(model, quantization)
    if conversions := getattr(transformers.modeling_utils, "get_model_conversion_mapping", None):
        model._weight_conversions = conversions(model, add_legacy=False)
    published = _saved_tensors(model, quantization)
    for pattern, replacement in renames.items():
        published = {re.sub(pattern, replacement, name): tensor for name, tensor in published.items()}
    yield "the published ones; the loader rejects some that transformers saves", published


def _model_class(architecture: str) -> Any:
    """transformers may spell it with underscores that the published config lacks, as in Kimi_K25."""
    for name in (architecture, *(name for name in dir(transformers) if name.replace("_", "") == architecture)):
        if model_class := getattr(transformers, name, None):
            return model_class
    raise SnapshotError(
        f"transformers {transformers.__version__} has no {architecture}, so the names to trace are not "
        "known. Give a checkpoint of the model with --trainer (trainer= in Python)"
    )


def _saved_tensors(model: Any, quantization: Quantization | None) -> dict[str, Parameter]:
    firsts = {id(tensor): (name, tensor) for name, tensor in reversed(model.state_dict(keep_vars=True).items())}
    state = {name: tensor.detach() for name, tensor in firsts.values()}  # a tied tensor is saved once
    in_float32 = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    state |= {name: tensor.float() for name, tensor in state.items() if any(part in name for part in in_float32)}
    if quantization is None:
        return _as_saved(model, state)
    projections = _projections(model, state, quantization.text_only)
    tensors = _as_saved(model, {name: tensor for name, tensor in state.items() if name not in projections})
    for name, matrix in _as_saved(model, projections).items():
        tensors |= quantization.stored(name, matrix)
    return tensors


def _as_saved(model: Any, state: dict[str, Any]) -> dict[str, Parameter]:
    """transformers 5 holds experts stacked, and some towers under other names than it saves them."""
    revert = getattr(transformers.modeling_utils, "revert_weight_conversion", None)
    return {
        name: Parameter(tuple(tensor.shape), dtype_name(tensor.dtype))
        for name, tensor in (revert(model, state) if revert else state).items()
    }


def _projections(model: Any, state: Mapping[str, Any], text_only: bool) -> dict[str, Any]:
    """The matrices that a checkpoint may quantize: those of linears and experts, but no head and no router."""
    head, unquantized = model.get_output_embeddings(), getattr(model, "_keep_in_fp32_modules", None) or ()
    modules = set((model.get_decoder() if text_only else model).modules())
    names = set()
    for path, module in model.named_modules():
        if module not in modules or any(path.endswith(f".{end}") for end in ("gate", *unquantized)):
            continue
        if isinstance(module, torch.nn.Linear) and module is not head:
            names.add(f"{path}.weight")
        elif path.endswith(".experts"):
            names.update(name for name, tensor in module.named_parameters(path, recurse=False) if tensor.ndim == 3)
    return {name: tensor for name, tensor in state.items() if name in names}
