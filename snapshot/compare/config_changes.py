"""Changes of config.json that alter the sync plan, although every key keeps its shape."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from snapshot.compare.join import former_keys
from snapshot.core.changes import Change
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, Recipe
from snapshot.core.model_fields import config_field, differing_fields

_VISION = r".*\b(visual|vision_model|vision_tower)\."
_ATTENTION = re.compile(rf"(?!{_VISION}).*\b(qkv|q|k|v)_proj\.")
_EMBEDDING = re.compile(r".*\bembed_tokens\.")
_HEAD = re.compile(r".*\blm_head\.")

# The fields that a tensor's shape need not show: the keys that depend on each, and why its change breaks a sync.
_HEADS = "the attention heads are sharded differently"
_KEYS_OF_FIELD = {
    "num_attention_heads": (_ATTENTION, _HEADS),
    "num_key_value_heads": (_ATTENTION, _HEADS),
    "head_dim": (_ATTENTION, _HEADS),
    "vision_config.num_heads": (re.compile(rf"{_VISION}.*\bqkv"), _HEADS),
    "vocab_size": (
        re.compile(f"{_EMBEDDING.pattern}|{_HEAD.pattern}"),
        "the vocabulary's padding starts at a different row",
    ),
    "tie_word_embeddings": (_HEAD, "the head is filled from another tensor"),
}


def with_config_changes(changes: list[Change], old: Manifest, new: Manifest) -> list[Change]:
    """`changes`, and a breaking one wherever a field that the plan reads has changed and no change shows it."""
    if old.recipe is None or new.recipe is None or old.recipe.config == new.recipe.config:
        return changes
    differing = {name: (was, now) for name, _, was, now in differing_fields(old.recipe.config, new.recipe.config)}
    before = _effective_fields(old.recipe, old.provenance.engine)
    after = _effective_fields(new.recipe, new.provenance.engine)
    differing |= {name: (before[name], after[name]) for name in before if name in after and before[name] != after[name]}
    details = {name: f"{name} {' -> '.join(map(json.dumps, values))}" for name, values in differing.items()}
    changes = [*changes, *_key_changes(changes, old, new, details)]
    if all(change.impact == "compatible" for change in changes):
        # No key in particular depends on these fields, so each is listed under its own name.
        reason = "the sync plan reads this field of the config"
        for name, detail in details.items():
            changes.append(Change("resharded", "breaking", reason, (f"config.{name}",), (f"config.{name}",), detail))
    return changes


def _effective_fields(recipe: Recipe, engine: str) -> dict[str, Any]:
    """What the plan takes from the config even if a field is absent, or only from the rollout model's config."""
    from snapshot.engines.fastdeploy.predictor.layout import loads_torch_layout  # most diffs need no predictor

    config = recipe.config
    hidden, heads, quantization = (
        config_field(config, name) for name in ("hidden_size", "num_attention_heads", "quantization_config")
    )
    fields = {
        "architectures": recipe.architecture,
        "tie_word_embeddings": config_field(config, "tie_word_embeddings") is True,
        "remove_tail_layer": config_field(config, "remove_tail_layer") or 0,
    }
    if type(hidden) is int and type(heads) is int and heads > 0:
        fields["num_key_value_heads"] = config_field(config, "num_key_value_heads") or heads
        fields["head_dim"] = config_field(config, "head_dim") or hidden // heads
    if isinstance(quantization, dict):
        fields["quantization_config.weight_block_size"] = quantization.get("weight_block_size")
    if engine not in ("vllm", "paddleformers"):
        with suppress(SnapshotError):  # early releases of FastDeploy do not ask a config to name its layout
            fields["checkpoint_layout"] = "Hugging Face" if loads_torch_layout(recipe) else "Paddle"
    return fields


def _key_changes(changes: list[Change], old: Manifest, new: Manifest, details: dict[str, str]) -> Iterator[Change]:
    old_keys = former_keys(changes)
    reported = {(change.kind, key) for change in changes for key in change.new_keys}
    groups: dict[tuple[re.Pattern[str], str], list[str]] = {}
    for name in details:
        if name in _KEYS_OF_FIELD:
            groups.setdefault(_KEYS_OF_FIELD[name], []).append(name)
    for (pattern, reason), names in groups.items():
        kind = "retied" if names == ["tie_word_embeddings"] else "resharded"
        for key in filter(pattern.match, new.parameters):
            old_key = old_keys.get(key, key)
            if old_key not in old.parameters or (kind, key) in reported:
                continue
            change = Change(kind, "breaking", reason, (old_key,), (key,), ", ".join(details[name] for name in names))
            if kind == "retied":
                change.old, change.new = _tied_embeddings(old), _tied_embeddings(new)
            elif ("reshaped", key) in reported:
                continue
            yield change


def _tied_embeddings(manifest: Manifest) -> tuple[str, ...]:
    return tuple(filter(_EMBEDDING.match, manifest.parameters)) if manifest.ties_head else ()
