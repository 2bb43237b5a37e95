"""What is particular to ERNIE, which its published files, PaddleFormers and transformers all name differently."""

from __future__ import annotations

import re
from collections.abc import Collection

from snapshot.core.manifest import Manifest, names_in

MODALITIES = ("text_moe", "vision_moe")
# ERNIE-VL's names in a live transformers model, and the published ones.
RENAMES = {
    "vision_tower.": "vision_model.",
    "text_moe.gate.weight": "gate.weight",
    "vision_moe.gate.weight": "gate.weight_1",
    **{
        f"{stage}_linear.{layer}.": f"{stage}_linear.{index}."
        for stage in ("spatial", "temporal")
        for layer, index in (("fc1", 0), ("fc2", 2), ("ln", 3))
    },
}
_EXPERT_ID = re.compile(r"\bexperts\.([0-9]+)\.[^.]+\.weight$")


def has_ernie_root(name: str) -> bool:
    return ".ernie.layers." in f".{name}"


def is_ernie_vl(rollout_keys: Collection[str]) -> bool:
    return any(".image_fused_moe." in key for key in rollout_keys)


def text_experts_first(manifest: Manifest) -> dict[int, int]:
    """For each expert id of the mapping, its id in an unsharded model. Empty where the two agree.

    ERNIE-VL's mapping numbers experts as a trainer's ranks do, text and image in turns. An unsharded model has all text
    experts first.
    """
    ids = []
    for modality in ("text", "image"):
        stacks = (key for key in manifest.mapping if key.endswith(f".{modality}_fused_moe.experts.down_proj_weight"))
        matches = (_EXPERT_ID.search(name) for key in stacks for name in names_in(manifest.mapping[key]))
        ids += sorted({int(match[1]) for match in matches if match})
    is_reordering = sorted(ids) == list(range(len(ids))) != ids
    return {expert: position for position, expert in enumerate(ids)} if is_reordering else {}
