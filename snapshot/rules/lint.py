"""The rules that need the manifest alone."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from snapshot.core.findings import Causes, Finding, Outcome
from snapshot.core.manifest import Manifest, View, names_in
from snapshot.core.patterns import split_indices
from snapshot.engines.fastdeploy.predictor.families import is_draft, known_aliases
from snapshot.planning.plan import QUANTIZATION_SCALE
from snapshot.rules.crossed_names import check_crossed
from snapshot.rules.expert_lists import check_expert_lists

_OWN_EXPERT = re.compile(r"experts?\.\d+\.")


def lint(manifest: Manifest, families: Mapping[str, str] | None = None) -> Outcome:
    findings = [*_dangling(manifest), *_unmapped(manifest), *check_expert_lists(manifest), *_other_layers(manifest)]
    return Outcome([*findings, *check_crossed(manifest, families)], compared=len(manifest.mapping))


def missing_on_ranks(manifest: Manifest) -> list[Finding]:
    """The ranks of one pipeline stage hold the same keys, apart from experts that have a key each."""
    recipe, count = manifest.recipe, len(manifest.views)
    stages = recipe.settings.get("pipeline_parallel_size", 1) if recipe else 1
    size = recipe.settings.get("tensor_parallel_size", 1) if recipe else 1
    causes = Causes()
    for key, variants in manifest.variants.items():
        holders = {rank for variant in variants for rank in variant.ranks}
        if len(holders) < count and not _OWN_EXPERT.search(key):
            own_stages = {rank // size % stages for rank in holders}
            peers = {rank for rank in range(count) if rank // size % stages in own_stages}
            if lacking := peers - holders:
                causes.add("missing-on-rank", "the rank lacks a tensor that the other ranks have", key, lacking)
    return causes.findings()


def _dangling(manifest: Manifest) -> list[Finding]:
    union = manifest.union
    keys = tuple(key for key in union.mapping if key not in union.parameters)
    message = (
        "the key is in the name mapping, but the rollout model has no such tensor, so the receiver skips what is "
        "sent for it"
    )
    return [Finding("dangling-mapping", keys, message)] if keys else []


def _unmapped(manifest: Manifest) -> list[Finding]:
    message = "the tensor has no training name, so a sync that follows the mapping never updates it"
    causes = Causes(len(manifest.views))
    ties = manifest.union.ties()
    for key, variants in manifest.variants.items():
        other_names = ties.get(key, ()) if "ties" in manifest.holds else known_aliases(key)
        for variant in variants:
            if variant.names or QUANTIZATION_SCALE.search(key):
                continue
            for rank in variant.ranks:
                view = manifest.views[rank]
                if not any(_feeds(view, other, key, "ties" in manifest.holds) for other in other_names):
                    causes.add("unmapped-parameter", message, key, [rank])
    return causes.findings()


def _feeds(view: View, other: str, key: str, knows_ties: bool) -> bool:
    """True when `other` is mapped, and is the same tensor as `key` on this rank."""
    if not view.mapping.get(other) or other not in view.parameters:
        return False
    return not knows_ties or (view.parameters[other].same_as or other) == (view.parameters[key].same_as or key)


def _layer_of(name: str) -> tuple[str, int] | None:
    """The stack of layers that the name is in, such as `model.layers.`, and its layer."""
    template, indices = split_indices(name)
    return (template[0], indices[0]) if indices and not template[0].endswith(("experts.", "expert.")) else None


def _other_layers(manifest: Manifest) -> list[Finding]:
    # Siblings are the keys of one stack of layers: key -> its layer, and its training names' offsets from that.
    stacks: dict[str, dict[str, tuple[int, set[int]]]] = defaultdict(dict)
    for key, variants in manifest.variants.items():
        if own := _layer_of(key):
            stack, layer = own
            names = (name for variant in variants for name in names_in(variant.names))
            if offsets := {other[1] - layer for other in map(_layer_of, names) if other}:
                stacks[stack][key] = layer, offsets
    return [finding for siblings in stacks.values() for finding in _against_siblings(siblings)]


def _against_siblings(siblings: dict[str, tuple[int, set[int]]]) -> list[Finding]:
    votes = Counter(offset for _, offsets in siblings.values() for offset in offsets)
    usual = max(votes, key=lambda offset: (votes[offset], -abs(offset), offset))
    last_target = usual + max(layer for layer, _ in siblings.values())
    keys_by_offset: dict[int, list[str]] = defaultdict(list)
    for key, (layer, offsets) in siblings.items():
        if offsets != {usual} and not (layer + min(offsets) > last_target and is_draft(key)):
            keys_by_offset[min(offsets - {usual})].append(key)
    return [
        Finding(
            "layer-mismatch",
            tuple(keys),
            f"layer n maps to a name of layer {_shifted(offset)}, while the same key in other layers maps to layer "
            f"{_shifted(usual)}",
        )
        for offset, keys in sorted(keys_by_offset.items())
    ]


def _shifted(offset: int) -> str:
    return f"n{offset:+}" if offset else "n"
