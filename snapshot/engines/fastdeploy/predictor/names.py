"""The building blocks of a mapping to training names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import TrainingNames
from snapshot.engines.fastdeploy.predictor.config import MAX_EXPERTS_IN_MODEL

Names = dict[str, TrainingNames]


def complete(keys: Iterable[str], root: str, renamed: Names) -> Names:
    """FastDeploy maps every key without a rule to itself, scales aside. Its rules never look at the tensors."""
    return {
        **{key: key for key in keys if "_scale" not in key},
        f"{root}.embed_tokens.embeddings.weight": f"{root}.embed_tokens.weight",
        "lm_head.linear.weight": "lm_head.weight",
        **renamed,
    }


def unchanged(prefix: str, *suffixes: str) -> Names:
    return {f"{prefix}.{suffix}": f"{prefix}.{suffix}" for suffix in suffixes}


def expert_lists(stacks: str, trainer: str, ids: Sequence[int]) -> Names:
    """The two stacks under `stacks`, each to the names of the experts `ids` under `trainer`."""
    return {
        f"{stacks}.experts.{name}_weight": tuple(f"{trainer}.experts.{expert}.{name}.weight" for expert in ids)
        for name in ("up_gate_proj", "down_proj")
        if ids
    }


def moe_names(root: str, layers: range, experts: int, *, moe_statics: bool = False) -> Names:
    """For each layer its router and every expert, under expert parallelism too."""
    limit_experts(len(layers), experts)
    names: Names = {}
    for index in layers:
        mlp = f"{root}.layers.{index}.mlp"
        names |= unchanged(mlp, "gate.weight") | expert_lists(mlp, mlp, range(experts))
        if moe_statics:
            names[f"{mlp}.experts.gate_correction_bias"] = f"{mlp}.moe_statics.e_score_correction_bias"
    return names


def limit_experts(layers: int, experts: int) -> None:
    if layers * experts > MAX_EXPERTS_IN_MODEL:
        raise SnapshotError(
            f"config.json: {layers:,} layers of {experts:,} experts pass the limit of {MAX_EXPERTS_IN_MODEL:,} "
            "experts in one model"
        )
