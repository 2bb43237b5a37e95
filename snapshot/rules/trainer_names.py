"""`--trainer`: does every rollout tensor have a source, and does every trained tensor reach a rank?"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import combinations
from typing import Any

from snapshot.core.findings import Finding, Outcome
from snapshot.core.manifest import names_in
from snapshot.core.patterns import fold, split_indices
from snapshot.core.settings import Conventions
from snapshot.rules.missing_names import MissingCause, explain_missing
from snapshot.sync.descriptions import model_field, ties_head
from snapshot.sync.fitting import is_quantized
from snapshot.sync.plan import QUANTIZATION_SCALE, Plan, Supply
from snapshot.sync.trainer_formats import HEAD
from snapshot.tensors.metadata import dtype_of, is_lazy, number_name

_LEFT_BEHIND = "trained, but no rollout tensor is fed from it, so the rollout model computes without it"
_PARTLY_LEFT = "a part of it reaches no rank, since not every rank holds the tensor that it feeds"
_PARTLY_READ = "the loader reads only a part of it, and does not say so"
_OVERWRITTEN = (
    "the trainer holds these apart, but their keys share one tensor in the rollout model, so one overwrites the "
    "other. Tie them on both sides or on neither"
)
_SWITCHED_OFF = "a part of a draft (MTP) layer, which is switched off"
_ADAPTERS = "these LoRA adapters reach no rank; merge them into their base weights as you send"

# What a trainer may hold that a rollout model has no use for.
_NOT_NEEDED = {
    "optimizer state": r"(^|\.)(optimizer|master_weights?|LR_Scheduler|exp_avg(_sq)?)(\.|$)"
    r"|[._](moment[12]|beta[12]_pow)",
    "a buffer that is not trained": r"(inv_freq|(cos|sin)_cached|position_ids|causal_mask|num_batches_tracked"
    r"|expert_usage|_extra_state)$",
}
_VALUE_HEAD = re.compile(r"(^|\.)(v_head|value_head|value_net|score|critic|reward_head|reward_model)\.")
_DRAFT_MODULE = re.compile(r"\.[0-9]+\.(eh_proj|enorm|hnorm|shared_head|(mtp|nextn)(_\w+)?)\.")  # of a layer
_DRAFT = re.compile(r"(^|[._])(mtp|nextn|draft)[._]|(^|\.)(eh_proj|enorm|hnorm|shared_head)\.")
_DRAFTS_COPY = re.compile(r"\.(embed_tokens|shared_head\.head)\.weight$")
_TOWER = re.compile(r"(^|\.)(visual|vision_model|vision_tower|resampler_model|audio_tower|multi_modal_projector)\.")
_LANGUAGE_MODEL = re.compile(r"(^|\.)(lm_head|embed_tokens|layers|norm)\.")


def check_names(plan: Plan, declared: Conventions) -> Outcome:
    held = plan.trainer.headers
    asking = [supply for supply in plan if supply.names and not supply.second_name]
    used = {name for supply in plan for name in supply.names if name in held}
    unnamed = [name for name in held if name not in used and name not in plan.explained]
    # A second name of a tensor needs no use of its own, unless it shows a layer that the rollout model lacks.
    second_names = {name for name in unnamed if not used.isdisjoint(plan.trainer.ties.get(name, ()))}
    second_names -= _in_other_layers(second_names, used)
    unused = [name for name in unnamed if name not in second_names]

    missing_names = {name for supply in asking for name in supply.missing}
    causes, suggested = explain_missing(missing_names, unnamed, some_found=bool(used))
    keys_by_cause: dict[MissingCause, dict[str, None]] = defaultdict(dict)
    for supply in asking:
        explained = [causes.get(name) for name in supply.missing]
        for cause in sorted({cause for found in explained for cause in found or ()}):
            keys_by_cause[cause][supply.key] = None
        if not all(explained):
            keys_by_cause[MissingCause(_plain_cause(supply))][supply.key] = None
    widest_first = sorted(keys_by_cause.items(), key=lambda item: (-len(item[1]), item[0]))

    outcome = Outcome(compared=len({supply.key for supply in asking}), notices=_rewrite_notices(plan, declared))
    outcome.findings = [Finding("missing-in-trainer", tuple(keys), cause.message) for cause, keys in widest_first]
    if unused:
        excuses = _Excuses(plan, used | missing_names)
        outcome.findings += excuses.findings([name for name in unused if name not in suggested])
        outcome.echoes = list(excuses.findings([name for name in unused if name in suggested]))
    outcome.findings += [*_partly_read(plan), *_overwritten(plan)]
    if not used:
        outcome.undecided.append("no trainer names could be compared")
    return outcome


def _plain_cause(supply: Supply) -> str:
    if len(supply.missing) == len(supply.names):
        return "the trainer has no tensor of that training name, and none like it"
    # Without the layer's number, so that layers with the same gap make one finding.
    ends = [re.sub(r"^.*?\.[0-9]+\.(?=.*\.[0-9]+\.)", "", name) for name in supply.missing]
    lacking = ", ".join(f"`{pattern.text}`" for pattern in fold(set(ends))[:3])
    return f"the trainer lacks {len(supply.missing)} of the {len(supply.names)} listed names: {lacking}"


class _Excuses:
    """Sorts the trainer's unused tensors. One is left behind unless the rollout model has no use for it."""

    def __init__(self, plan: Plan, wanted: set[str]) -> None:
        manifest = plan.manifest
        both_sides = [*wanted, *manifest.parameters]
        self.roots = {_root(name) for name in both_sides}
        self.has_draft, self.has_tower = (any(map(part.search, both_sides)) for part in (_DRAFT, _TOWER))
        self.tied_heads = tied_heads(plan)
        self.running_layers = set(filter(None, map(_layer, wanted)))
        # A whole layer is a draft only after the last one that runs.
        last = dict(sorted(self.running_layers))
        drafts = filter(None, map(_layer, filter(_DRAFT_MODULE.search, plan.trainer.headers)))
        self.draft_layers = {(stack, index) for stack, index in drafts if index > last.get(stack, -1)}
        # FastDeploy puts a draft's modules into the first layer. There, only a draft with its projection is one.
        self.projecting_layers = {_layer(name) for name in plan.trainer.headers if ".eh_proj." in name}
        quantized = [name for name, header in plan.trainer.headers.items() if is_quantized(header.dtype)]
        quantized += [name for supply in plan if is_quantized(supply.parameter.dtype) for name in supply.names]
        self.quantized_modules = set(map(_module, quantized))
        layers, tail = (model_field(manifest, name) for name in ("num_hidden_layers", "remove_tail_layer"))
        self.removed_layers = (
            range(layers - tail, layers) if type(layers) is int and isinstance(tail, int) else range(0)
        )

    def findings(self, names: list[str]) -> Iterator[Finding]:
        groups: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name in names:
            if excuse := self._excuse(name):
                groups["unused-by-rollout", f"no rollout tensor is fed from it; it is {excuse}"].append(name)
            else:
                groups["left-behind", _ADAPTERS if "lora_" in name else _LEFT_BEHIND].append(name)
        return (Finding(rule, tuple(group), message) for (rule, message), group in groups.items())

    def _excuse(self, name: str) -> str | None:
        for what, pattern in _NOT_NEEDED.items():
            if re.search(pattern, name):
                return what
        if QUANTIZATION_SCALE.search(name) and (_module(name) in self.quantized_modules or "cache_" in name):
            return "a quantization scale"
        layer = _layer(name)
        if self.has_draft and layer and _DRAFTS_COPY.search(name):
            return "a draft (MTP) layer's copy of the embedding or the head, where the rollout model uses the main one"
        # Within what the rollout model runs, a name that only sounds like something else is no excuse.
        if layer in self.running_layers or (self.has_tower and _TOWER.search(name)):
            is_draft = _DRAFT_MODULE.search(name) and layer in self.projecting_layers
            return _SWITCHED_OFF if is_draft and not self.has_draft else None
        if _VALUE_HEAD.search(name):
            return "a value or reward head"
        if not self.has_draft and (_DRAFT.search(name) or layer in self.draft_layers):
            return _SWITCHED_OFF
        if _TOWER.search(name):
            return "a part of a tower that the rollout model does not have"
        if layer and layer[0].endswith("layers.") and layer[1] in self.removed_layers:
            return "in a layer that the config's remove_tail_layer takes away"
        if name in self.tied_heads:
            return "the head, which the config ties to the embedding"
        if _root(name) not in self.roots and not _LANGUAGE_MODEL.search(name) and "lora_" not in name:
            return "in a module that the rollout model does not have"
        return None


def tied_heads(plan: Plan) -> dict[str, str]:
    """The trainer's heads that feed nothing and hold what the embedding does, each with the embedding's name.

    A model that has no head computes with the embedding, whatever the trainer's head holds.
    """
    if not plan.manifest.traces and not ties_head(plan.manifest):
        return {}
    trainer, found = plan.trainer, {}
    used = {name for supply in plan for name in supply.names} & trainer.headers.keys()
    for head in filter(HEAD.search, trainer.headers.keys() - used):
        shapes = {turned for shape in trainer.possible_shapes(head) for turned in (shape, shape[::-1])}
        alike = [name for name in used if not shapes or trainer.headers[name].shape in shapes]
        for name in sorted(alike, key=lambda name: ("embed" not in name, name)):
            if are_one(plan, head, name):
                found[head] = name
                break
    return found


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
    for supplies in plan.supplies.values():
        by_names: dict[tuple[str, ...], list[Supply]] = defaultdict(list)
        for supply in supplies:
            by_names[supply.names].append(supply)
        for names, alike in by_names.items():
            route, unread = alike[0].route, {}
            if route and not any(supply.gap for supply in alike):
                shapes = {name: plan.trainer.headers[name].shape or () for name in names}
                unread = route.unread([rank for supply in alike for rank in supply.ranks], shapes)
            for name in names:
                left[name] = left.get(name, True) and bool(unread.get(name))
    if names := tuple(name for name, is_left in left.items() if is_left):
        yield Finding("left-behind", names, _PARTLY_READ if plan.manifest.traces else _PARTLY_LEFT)


def _overwritten(plan: Plan) -> Iterator[Finding]:
    """Trainer tensors that differ, and feed two keys of one rollout tensor."""
    names: set[str] = set()
    # In a pipeline, only the last stage ties its head.
    for keys in {keys for view in plan.manifest.distinct_views for keys in view.ties().values()}:
        supplies = [supply for key in sorted(keys) for supply in plan.supplies.get(key, ())]
        for one, other in combinations([supply for supply in supplies if not supply.missing], 2):
            if one.key != other.key and not set(one.ranks).isdisjoint(other.ranks):
                for pair in zip(one.names, other.names, strict=False):
                    names.update(() if are_one(plan, *pair) else pair)
    if names:
        yield Finding("left-behind", tuple(names), _OVERWRITTEN)


def are_one(plan: Plan, name: str, other: str) -> bool:
    trainer = plan.trainer
    if name == other:
        return True
    if any(one in trainer.derived and trainer.derived[one].merges for one in (name, other)):
        return False  # an adapter sets them apart, whatever their bases hold
    if other in trainer.ties.get(name, ()) or name in trainer.ties.get(other, ()):
        return True
    # A checkpoint may store a tie twice, and only the values tell. Without them, the config has the word.
    tensors = trainer.tensors or {}
    if name in trainer.parts and other in trainer.parts:
        return all(map(_hold_the_same, trainer.parts[name], trainer.parts[other]))
    if any(one not in tensors or is_lazy(tensors[one]) for one in (name, other)):
        return ties_head(plan.manifest) and any(map(HEAD.search, (name, other)))
    return _hold_the_same(tensors[name], tensors[other])


def _hold_the_same(one: Any, other: Any) -> bool:
    from snapshot.tensors.data import read_array  # it needs numpy
    from snapshot.tensors.numbers import number_type, widen

    first, second = read_array(one), read_array(other)
    first_type, second_type = (number_type(number_name(dtype_of(tensor))) for tensor in (one, other))
    if first_type != second_type:
        first, second = widen(first.view(first_type)), widen(second.view(second_type))
    return any(first.shape == turned.shape and bool((first == turned).all()) for turned in (second, second.T))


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
