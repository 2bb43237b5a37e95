"""`--trainer`: does every rollout tensor have a source, and does every trained tensor reach a rank?"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from snapshot.core.dtypes import is_quantized
from snapshot.core.findings import Causes, Finding, Outcome
from snapshot.core.manifest import names_in
from snapshot.core.patterns import fold, split_indices
from snapshot.core.settings import Conventions
from snapshot.planning.plan import QUANTIZATION_SCALE, Plan, Target
from snapshot.planning.ties import are_one, sources_of_aliases, unused_heads
from snapshot.rules.missing_names import MissingCause, explain_missing
from snapshot.trainers.views import Views, stored_names

_LEFT_BEHIND = (
    "the tensor is trained, but no rollout tensor is filled from it, so the rollout model computes without it"
)
_UNUSED = "no rollout tensor is filled from this tensor, which is {}"
_PARTLY_LEFT = "part of the tensor reaches no rank, because some ranks lack the rollout tensor that it fills"
_PARTLY_READ = "the loader reads only part of the tensor, and raises no error"
_OVERWRITTEN = (
    "these are separate tensors in the trainer but tied in the rollout model, so one overwrites the other. Tie them "
    "on both sides or on neither"
)
_SWITCHED_OFF = "part of a draft (MTP) layer, which is switched off"
_ADAPTERS = "these LoRA adapters reach no rank; merge them into their base weights as you send"

# What a trainer may hold that a rollout model has no use for.
_NOT_NEEDED = {
    "optimizer state": r"(^|\.)(optimizer|master_weights?|LR_Scheduler|exp_avg(_sq)?)(\.|$)"
    r"|[._](moment[12]|beta[12]_pow)",
    "a buffer that is not trained": r"(inv_freq|(cos|sin)_cached|position_ids|causal_mask|num_batches_tracked"
    r"|expert_usage|_extra_state|weight_shape)$",
}
_VALUE_HEAD = re.compile(r"(^|\.)(v_head|value_head|value_net|score|critic|reward_head|reward_model)\.")
_DRAFT_MODULE = re.compile(r"\.[0-9]+\.(eh_proj|enorm|hnorm|shared_head|(mtp|nextn)(_\w+)?)\.")  # of a layer
_DRAFT = re.compile(r"(^|[._])(mtp|nextn|draft)[._]|(^|\.)(eh_proj|enorm|hnorm|shared_head)\.")
_DRAFTS_COPY = re.compile(r"\.(embed_tokens|shared_head\.head)\.weight$")
_TOWER = re.compile(r"(^|\.)(visual|vision_model|vision_tower|resampler_model|audio_tower|multi_modal_projector)\.")
_LANGUAGE_MODEL = re.compile(r"(^|\.)(lm_head|embed_tokens|layers|norm)\.")


def check_names(plan: Plan, declared: Conventions) -> Outcome:
    tensors = plan.trainer.tensors
    asking = [target for target in plan if target.sources and not target.is_alias]
    used = {name for target in plan for name in target.sources if name in tensors}
    unnamed = [name for name in tensors if name not in used and name not in plan.loader.may_use]
    # An alias needs no use of its own, unless it shows a layer that the rollout model lacks.
    aliases = {name for name in unnamed if not used.isdisjoint(plan.trainer.ties.get(name, ()))}
    aliases -= _in_other_layers(aliases, used)
    unused = [name for name in unnamed if name not in aliases]

    missing_names = {name for target in asking for name in target.missing}
    causes, suggested = explain_missing(missing_names, unnamed, some_found=bool(used))
    keys_by_cause: dict[MissingCause, dict[str, None]] = defaultdict(dict)
    for target in asking:
        explained = [causes.get(name) for name in target.missing]
        for cause in sorted({cause for of_name in explained for cause in of_name or ()}):
            keys_by_cause[cause][target.key] = None
        if not all(explained):
            keys_by_cause[MissingCause(_plain_cause(target))][target.key] = None
    widest_first = sorted(keys_by_cause.items(), key=lambda item: (-len(item[1]), item[0]))

    outcome = Outcome(compared=len({target.key for target in asking}), notices=_rewrite_notices(plan, declared))
    outcome.findings = [Finding("missing-in-trainer", tuple(keys), cause.message) for cause, keys in widest_first]
    if unused:
        unused_tensors = _UnusedTensors(plan, used | missing_names)
        outcome.findings += unused_tensors.findings([name for name in unused if name not in suggested])
        outcome.secondary = unused_tensors.findings([name for name in unused if name in suggested])
    outcome.findings += [*_partly_read(plan), *_overwritten(plan)]
    outcome.findings = _as_stored(outcome.findings, plan.trainer.views)
    outcome.secondary = _as_stored(outcome.secondary, plan.trainer.views)
    if not used:
        outcome.undecided.append("no trainer names could be compared")
    return outcome


def _as_stored(findings: list[Finding], views: Views) -> list[Finding]:
    """With the trainer's own names, where the plan knows its tensors by others."""
    return [
        finding if finding.rule == "missing-in-trainer" else replace(finding, keys=stored_names(finding.keys, views))
        for finding in findings
    ]


def _plain_cause(target: Target) -> str:
    if len(target.missing) == len(target.sources):
        return "the trainer has no tensor of that training name, and none like it"
    # Without the layer's number, so that layers with the same gap make one finding.
    ends = [re.sub(r"^.*?\.[0-9]+\.(?=.*\.[0-9]+\.)", "", name) for name in target.missing]
    lacking = ", ".join(f"`{pattern.text}`" for pattern in fold(set(ends))[:3])
    return f"the trainer lacks {len(target.missing)} of the {len(target.sources)} listed names: {lacking}"


class _UnusedTensors:
    """Sorts the trainer's unused tensors. One is left behind unless the rollout model has no use for it."""

    def __init__(self, plan: Plan, wanted: set[str]) -> None:
        manifest = plan.manifest
        both_sides = [*wanted, *manifest.parameters]
        self.roots = {_root(name) for name in both_sides}
        self.has_draft, self.has_tower = (any(map(part.search, both_sides)) for part in (_DRAFT, _TOWER))
        self.tied_heads = {head for head, name in unused_heads(plan) if are_one(plan, head, name)}
        self.running_layers = set(filter(None, map(_layer, wanted)))
        # A whole layer is a draft only after the last one that runs.
        last = dict(sorted(self.running_layers))
        drafts = filter(None, map(_layer, filter(_DRAFT_MODULE.search, plan.trainer.tensors)))
        self.draft_layers = {(stack, index) for stack, index in drafts if index > last.get(stack, -1)}
        # FastDeploy puts a draft's modules into the first layer. There, only a draft with its projection is one.
        self.projecting_layers = {_layer(name) for name in plan.trainer.tensors if ".eh_proj." in name}
        quantized = [name for name, meta in plan.trainer.tensors.items() if is_quantized(meta.dtype)]
        quantized += [name for target in plan if is_quantized(target.parameter.dtype) for name in target.sources]
        self.quantized_modules = set(map(_module, quantized))
        layers, tail = (manifest.config_field(name) for name in ("num_hidden_layers", "remove_tail_layer"))
        self.removed_layers = (
            range(layers - tail, layers) if type(layers) is int and isinstance(tail, int) else range(0)
        )

    def findings(self, names: list[str]) -> list[Finding]:
        causes = Causes()
        for name in names:
            if reason := self._why_not_needed(name):
                causes.add("unused-by-rollout", _UNUSED.format(reason), name)
            else:
                causes.add("left-behind", _ADAPTERS if "lora_" in name else _LEFT_BEHIND, name)
        return causes.findings()

    def _why_not_needed(self, name: str) -> str | None:
        for what, pattern in _NOT_NEEDED.items():
            if re.search(pattern, name):
                return what
        if QUANTIZATION_SCALE.search(name) and (_module(name) in self.quantized_modules or "cache_" in name):
            return "a quantization scale"
        layer = _layer(name)
        if self.has_draft and layer and _DRAFTS_COPY.search(name):
            return "a draft (MTP) layer's copy of the embedding or the head, where the rollout model uses the main one"
        # Within what the rollout model runs, a name that only sounds like something else is still left behind.
        if layer in self.running_layers or (self.has_tower and _TOWER.search(name)):
            is_draft = _DRAFT_MODULE.search(name) and layer in self.projecting_layers
            return _SWITCHED_OFF if is_draft and not self.has_draft else None
        if _VALUE_HEAD.search(name):
            return "a value or reward head"
        if not self.has_draft and (_DRAFT.search(name) or layer in self.draft_layers):
            return _SWITCHED_OFF
        if _TOWER.search(name):
            return "part of a tower that the rollout model does not have"
        if layer and layer[0].endswith("layers.") and layer[1] in self.removed_layers:
            return "in a layer that the config's remove_tail_layer takes away"
        if name in self.tied_heads:
            return "the head, which the config ties to the embedding"
        if _root(name) not in self.roots and not _LANGUAGE_MODEL.search(name) and "lora_" not in name:
            return "in a module that the rollout model does not have"
        return None


def _root(name: str) -> str:
    return name.partition(".")[0] if "." in name else ""


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _layer(name: str) -> tuple[str, int] | None:
    template, indices = split_indices(name)
    return (template[0], indices[0]) if indices else None


def _in_other_layers(names: set[str], used: set[str]) -> set[str]:
    layers = [(name, layer) for name in names for layer in _nested_layers(name)]
    running = {layer for name in used for layer in _nested_layers(name)} if layers else set()
    stacks = {stack for stack, _ in running}
    return {name for name, layer in layers if layer[0] in stacks and layer not in running}


def _nested_layers(name: str) -> Iterator[tuple[Hashable, Hashable]]:
    """Each numbered module that the name lies in, such as a layer and then an expert: its stack and its numbers."""
    template, indices = split_indices(name)
    return ((template[:depth], indices[:depth]) for depth in range(1, len(indices) + 1))


def _partly_read(plan: Plan) -> Iterator[Finding]:
    """Trainer tensors of which some part reaches no rank through any of the keys that they feed."""
    left: dict[str, bool] = {}
    for targets in plan.targets.values():
        by_names: dict[tuple[str, ...], list[Target]] = defaultdict(list)
        for target in targets:
            by_names[target.sources].append(target)
        for names, alike in by_names.items():
            route = alike[0].route
            unread: Mapping[str, object] = {}
            if route and not any(target.unresolved for target in alike):
                shapes = {name: plan.trainer.tensors[name].shape or () for name in names}
                unread = route.unread([rank for target in alike for rank in target.ranks], shapes)
            for name in names:
                left[name] = left.get(name, True) and bool(unread.get(name))
    if names := tuple(name for name, is_left in left.items() if is_left):
        yield Finding("left-behind", names, _PARTLY_READ if plan.loader.casts else _PARTLY_LEFT)


def _overwritten(plan: Plan) -> Iterator[Finding]:
    """Trainer tensors that differ, and feed two keys of one rollout tensor."""
    if names := {name for pair in sources_of_aliases(plan) if not are_one(plan, *pair) for name in pair}:
        yield Finding("left-behind", tuple(names), _OVERWRITTEN)


def _rewrite_notices(plan: Plan, declared: Conventions) -> list[str]:
    notices = []
    names = [name for value in plan.manifest.mapping.values() for name in names_in(value)] if declared.rewrites else []
    for rewrite in declared.rewrites:
        rewritten = list(map(rewrite.apply, names))
        # One that matches nothing is for another model.
        if count := sum(before != after for before, after in zip(names, rewritten, strict=True)):
            notices.append(f"the declared rewrite `{rewrite.mapping}` -> `{rewrite.trainer}` renames {count} name(s)")
        names = rewritten
    return notices
