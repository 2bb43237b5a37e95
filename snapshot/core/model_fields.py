"""The fields of config.json that the sync plan reads, and where two configs disagree on them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

# Each row is one field. "|" separates the names that different libraries give it; the first one stated counts.
# Fields that a trainer may rightly set otherwise, such as its dtype and its quantization, are not listed.
_TEXT_FIELDS = """
    hidden_size intermediate_size num_hidden_layers vocab_size tie_word_embeddings
    num_attention_heads num_key_value_heads head_dim attention_bias use_qk_norm
    moe_num_experts|num_experts|n_routed_experts|num_local_experts moe_num_shared_experts|n_shared_experts
    moe_intermediate_size moe_use_aux_free moe_layer_start_index moe_layer_end_index
    first_k_dense_replace decoder_sparse_step mlp_only_layers spatial_conv_size temporal_conv_size
"""
_VISION_FIELDS = """
    depth num_heads hidden_size embed_dim intermediate_size mlp_ratio out_hidden_size in_chans|in_channels
    patch_size temporal_patch_size spatial_merge_size num_position_embeddings deepstack_visual_indexes
"""


def config_field(config: Mapping[str, Any], name: str) -> Any:
    """A field of the language model, or None. As in FastDeploy, its own section fills in for the top level."""
    text = _section(config, "text_config") or _section(config, "llm_config") or _section(config, "language_config")
    return config.get(name, text.get(name))


def contradictions(baseline_config: Mapping[str, Any], trainer_config: Mapping[str, Any]) -> list[str]:
    """One phrase for each field that the plan reads and that both configs state, with different values."""
    return [
        f"{name} is {json.dumps(expected)} in the baseline's config and {json.dumps(actual)} in the trainer's"
        + ("" if trainer_name == name else f" (as {trainer_name})")
        for name, trainer_name, expected, actual in differing_fields(baseline_config, trainer_config)
    ]


def differing_fields(first: Mapping[str, Any], second: Mapping[str, Any]) -> Iterator[tuple[str, str, Any, Any]]:
    """For each field that both configs state with different values: its name in each, and then its value in each."""
    others = _stated_fields(second)
    for field, (name, value) in _stated_fields(first).items():
        other_name, other_value = others.get(field, (name, value))
        if _comparable(name, value) != _comparable(name, other_value):
            yield name, other_name, value, other_value


def _stated_fields(config: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
    """For each field that the config states: the name that it has there, and its value."""
    vision = _section(config, "vision_config")
    stated: dict[str, tuple[str, Any]] = {}
    for field in _TEXT_FIELDS.split():
        for name in field.split("|"):
            if (value := config_field(config, name)) is not None:
                stated.setdefault(field, (name, value))
    for field in _VISION_FIELDS.split():
        for name in field.split("|"):
            if vision.get(name) is not None:
                stated.setdefault(f"vision_config.{field}", (f"vision_config.{name}", vision[name]))
    if not vision:  # only ERNIE-VL reads it, and for the text model PaddleFormers rewrites -1 as the last layer
        stated.pop("moe_layer_end_index", None)
    return stated


def _comparable(name: str, value: Any) -> Any:
    """The value, without the differences in spelling that mean nothing."""
    if name.startswith("moe_layer_") and not isinstance(value, list):
        return [value, value]  # one index stands for both the text experts and the image experts
    if name == "mlp_only_layers" and isinstance(value, list):
        return set(map(str, value))
    return value


def _section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    section = config.get(name)
    return section if isinstance(section, Mapping) else {}
