"""The rules that need the manifest alone."""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from snapshot.core.findings import Causes, Finding, Outcome
from snapshot.core.manifest import Manifest, names_in
from snapshot.core.patterns import split_indices
from snapshot.rules.expert_lists import check_expert_lists

# By its last segment. FastDeploy leaves out any key with `_scale` in it, a learned `logit_scale` too.
_QUANTIZATION_SCALE = re.compile(
    r"(weight_scale(_inv|_2)?|(^|[._])(in|input|act|activation)_scale|(^|\.)cache_[kv]_(out_)?(scale|zp))$"
)
# A draft (MTP) model numbers its layers from 0, while the trainer appends them to the main model's.
_DRAFT = re.compile(r"mtp|draft|nextn|\.(eh_proj|enorm|hnorm|shared_head)\.")
# A text baseline cannot show that GLM's two names are one tensor.
_GLM_BIAS_NAMES = ("experts.gate_correction_bias", "gate.e_score_correction_bias")


def lint(manifest: Manifest) -> Outcome:
    findings = [*_dangling(manifest), *_unmapped(manifest), *check_expert_lists(manifest), *_other_layers(manifest)]
    return Outcome(findings, compared=len(manifest.mapping))


def known_twins(key: str) -> list[str]:
    """The keys that FastDeploy is known to share this one's tensor with, for a source that does not record ties."""
    second, first = _GLM_BIAS_NAMES
    return [key.removesuffix(second) + first] if key.endswith(second) else []


def _dangling(manifest: Manifest) -> list[Finding]:
    union = manifest.union
    keys = tuple(key for key in union.mapping if key not in union.parameters)
    message = "mapped, but the rollout model has no such tensor; its receiver skips what is sent under these names"
    return [Finding("dangling-mapping", keys, message)] if keys else []


def _unmapped(manifest: Manifest) -> list[Finding]:
    message = "no training name, so a sync that follows the mapping never updates it"
    causes = Causes(len(manifest.distinct_views))
    for rank, view in enumerate(manifest.distinct_views):
        ties = view.ties()
        for key in view.parameters:
            if view.mapping.get(key) or _QUANTIZATION_SCALE.search(key):
                continue
            other_names = ties.get(key, ()) if "ties" in manifest.holds else known_twins(key)
            if not any(view.mapping.get(other) and other in view.parameters for other in other_names):
                causes.add("unmapped-parameter", message, key, [rank])
    return causes.findings()


def _layer_of(name: str) -> tuple[str, int] | None:
    """The stack of layers that the name is in, such as `model.layers.`, and its layer."""
    template, indices = split_indices(name)
    return (template[0], indices[0]) if indices and not template[0].endswith(("experts.", "expert.")) else None


def _other_layers(manifest: Manifest) -> list[Finding]:
    # Siblings are the keys of one stack of layers: key -> its layer, and its training names' offsets from that.
    stacks: dict[str, dict[str, tuple[int, set[int]]]] = defaultdict(dict)
    for view in manifest.distinct_views:
        for key, names in view.mapping.items():
            if key in view.parameters and (own := _layer_of(key)):
                stack, layer = own
                offsets = {other[1] - layer for other in map(_layer_of, names_in(names)) if other}
                if offsets:
                    stacks[stack].setdefault(key, (layer, set()))[1].update(offsets)
    return [finding for siblings in stacks.values() for finding in _against_siblings(siblings)]


def _against_siblings(siblings: dict[str, tuple[int, set[int]]]) -> list[Finding]:
    votes = Counter(offset for _, offsets in siblings.values() for offset in offsets)
    usual = max(votes, key=lambda offset: (votes[offset], -abs(offset), offset))
    last_target = usual + max(layer for layer, _ in siblings.values())
    keys_by_offset: dict[int, list[str]] = defaultdict(list)
    for key, (layer, offsets) in siblings.items():
        if offsets != {usual} and not (layer + min(offsets) > last_target and _DRAFT.search(key)):
            keys_by_offset[min(offsets - {usual})].append(key)
    return [
        Finding(
            "layer-mismatch",
            tuple(keys),
            f"layer n maps to a name of layer {_shifted(offset)}, while its siblings map to layer {_shifted(usual)}",
        )
        for offset, keys in sorted(keys_by_offset.items())
    ]


def _shifted(offset: int) -> str:
    return f"n{offset:+}" if offset else "n"
