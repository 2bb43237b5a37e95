"""`--strategy load_weights`: the plan understands every trainer's names, but FastDeploy's loader takes only some."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from snapshot.core.dtypes import is_quantized, is_wide_integer
from snapshot.core.findings import Causes, Outcome
from snapshot.core.settings import Conventions
from snapshot.engines.fastdeploy.predictor.families import loader_of
from snapshot.engines.fastdeploy.predictor.layout import Loader
from snapshot.planning.plan import Cause, Plan, Target
from snapshot.planning.steps import PadVocabulary
from snapshot.planning.ties import are_one
from snapshot.rules.receivers import LOAD_WEIGHTS
from snapshot.rules.trainer_names import check_names
from snapshot.rules.trainer_shapes import check_shapes
from snapshot.trainers.naming import plain_name

_STACK = re.compile(r"\.experts\.(gate_up_proj|down_proj)$")
_FUSED_EXPERT = re.compile(r"\.experts\.[0-9]+\.up_gate_proj\.")

_SKIPPED = "the loader does not know this name, and skips it silently; use the name of the published checkpoint"
_UNSTACK = "the loader skips stacked or fused experts silently; send each expert's gate_proj, up_proj and down_proj"
_TURN = "the loader takes stacked experts as [experts, in, out], and these are [experts, out, in]"
_TIED = (
    "the config ties the head, so the loader fills it from the embedding, and ignores the different head that is sent"
)
_UNTIED = "this family's loader never copies a tied embedding to the head; send it as lm_head.weight too"
_PADDED_HEAD = "the loader raises, since it does not pad the head; use a tensor-parallel size that divides vocab_size"
_PADDED_EMBEDDING = "the loader raises when it copies the padded embedding to the tied head, which is not padded"
_ALL_RANKS = "the loader raises: it slices this by the tensor-parallel size, but the model splits it over all ranks"
_SEQUENCE_PARALLEL = (
    "sequence-parallel MoE does not shard this tensor, and some versions of the loader slice it and raise"
)
_UNSCALED = "the config says that checkpoints are quantized, so the loader only casts this, and keeps the old scales"
_ONLY_CAST = (
    "the tensor is sent as {}, and the loader only casts: it applies no scales, and does not reinterpret integers"
)
_UNQUANTIZED = "the tensor is sent unquantized, and it is not known whether the loader quantizes it"


def check_as_loaded(loaded: Plan, families: Mapping[str, str]) -> dict[str, Outcome]:
    """The names and shapes of what is sent, which is the trainer of the plan `loaded`."""
    outcomes = {
        "sent names": check_names(loaded, Conventions()),
        "sent shapes": check_shapes(loaded, warns_of_casts=False),
    }
    if not loaded.loader.casts:
        _check_loadable(loaded, families, outcomes["sent names"])
    for outcome in outcomes.values():
        outcome.findings = [
            replace(finding, message=f"as sent to {LOAD_WEIGHTS}: {finding.message}") for finding in outcome.findings
        ]
        outcome.conversions.clear()  # the loader makes them
    return outcomes


def _check_loadable(plan: Plan, families: Mapping[str, str], outcome: Outcome) -> None:
    """Adds to the outcome of the sent names. `plan` has what is sent as its trainer."""
    recipe = plan.manifest.recipe
    loader = loader_of(recipe, families) if recipe else None
    if loader is None:
        outcome.notices.append("the architecture is unknown, so the names that its loader accepts were not checked")
    causes = Causes(len(plan.manifest.views))
    unchecked = set()
    for target in plan:
        if target.route is None:  # another rule says why
            continue
        for name in target.sources:
            if loader and (why := _why_skipped(loader, name, target)):
                causes.add("unknown-to-rollout", why, name, target.ranks)
            if target.spec and target.spec.split_replicas > 1:
                causes.add("rejected-by-loader", _ALL_RANKS, name, target.ranks)
        is_whole = target.spec is not None and target.spec.split_axis is None
        if is_whole and ".o_proj." in target.key and recipe and recipe.settings["tensor_parallel_size"] > 1:
            causes.add("not-checked", _SEQUENCE_PARALLEL, target.key, target.ranks)
            unchecked.add(target.key)
        takes_stacks = loader and loader.stacked_experts
        if takes_stacks and target.source_layout and target.source_layout.slots and target.source_layout.out_in:
            causes.add("sent-mismatch", _TURN, target.key, target.ranks)
        raw_dtypes = [dtype for dtype in target.source_dtypes if is_quantized(dtype) or is_wide_integer(dtype)]
        if raw_dtypes and target.unresolved and target.unresolved.cause is Cause.UNKNOWN_LAYOUT:
            if "float" in (wanted := target.parameter.dtype or "") and not is_quantized(wanted):
                causes.add("sent-mismatch", _ONLY_CAST.format(raw_dtypes[0]), target.key, target.ranks)
            else:
                causes.add("not-checked", target.unresolved.message, target.key, target.ranks)
                unchecked.add(target.key)
        elif is_quantized(target.parameter.dtype) and not all(
            is_quantized(plan.trainer.stored(name).dtype) for name in target.sources
        ):
            if plan.manifest.config_field("quantization_config"):
                causes.add("sent-mismatch", _UNSCALED, target.key, target.ranks)
            else:
                causes.add("not-checked", _UNQUANTIZED, target.key, target.ranks)
                unchecked.add(target.key)
    if loader:
        _check_head(plan, loader, causes)
    outcome.findings += causes.findings()
    if unchecked:
        outcome.partial.append(f"how the loader fills {len(unchecked)} tensor(s) is not known")


def _check_head(plan: Plan, loader: Loader, causes: Causes) -> None:
    """The plan pads the head and fills a tied one from the embedding. The loader does not always."""
    ends = {target.spec.kind: target for target in plan if target.spec and target.route}
    head, embedding = ends.get("head"), ends.get("embedding")
    if not (head and head.spec and embedding and embedding.spec):
        return
    is_sent, vocabulary = head.sources != embedding.sources, head.spec.full_shape[1]
    head_length = head.spec.padded_to or vocabulary
    if is_sent and head.step(PadVocabulary):
        causes.add("rejected-by-loader", _PADDED_HEAD, head.sources[0], head.ranks)
    if not plan.manifest.ties_head:
        return
    if not loader.copies_tied_head:
        if not is_sent:
            causes.add("never-sent", _UNTIED, head.key, head.ranks)
    elif head_length != (embedding.spec.padded_to or vocabulary):
        causes.add("rejected-by-loader", _PADDED_EMBEDDING, embedding.sources[0], embedding.ranks)
    elif not are_one(plan, head.sources[0], embedding.sources[0]):
        causes.add("left-behind", _TIED, head.sources[0], head.ranks)


def _why_skipped(loader: Loader, name: str, target: Target) -> str | None:
    is_stack = target.source_layout is not None and target.source_layout.slots is not None
    if name == target.key and not is_stack:
        return None
    if is_stack and not (loader.stacked_experts and _STACK.search(name)):
        return _UNSTACK
    if _FUSED_EXPERT.search(name) and not loader.fused_experts:
        return _UNSTACK
    text, tower = r"(?=(layers|embed_tokens|norm)\.)", r"(?=(visual|vision_model|resampler_model)\.)"
    root = re.match(rf"{loader.text_root}{text}|{loader.tower_root}{tower}|(?=lm_head\.)", name)
    if root is None:
        # A fork's own module keeps whatever name its mapping gives.
        return None if target.spec is None else _SKIPPED
    rest = name[root.end() :]
    return None if is_stack or plain_name(rest) == rest.replace("qk_norm.", "") else _SKIPPED
