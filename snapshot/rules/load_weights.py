"""`--strategy load_weights`: the plan understands every trainer's names, but FastDeploy's loader takes only some."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from snapshot.core.findings import Causes, Outcome
from snapshot.core.settings import Conventions
from snapshot.engines.fastdeploy.predictor import Loader, loader_of
from snapshot.rules.receivers import LOAD_WEIGHTS
from snapshot.rules.trainer_names import are_one, check_names
from snapshot.rules.trainer_shapes import check_shapes
from snapshot.sync.descriptions import model_field, ties_head
from snapshot.sync.fitting import is_quantized, is_wide_integer
from snapshot.sync.plan import Plan, Supply
from snapshot.sync.routes import CutRoute
from snapshot.sync.spellings import plain_name

_STACK = re.compile(r"\.experts\.(gate_up_proj|down_proj)$")
_FUSED_EXPERT = re.compile(r"\.experts\.[0-9]+\.up_gate_proj\.")

_SKIPPED = "the loader does not know this name, and skips it silently; use the name of the published checkpoint"
_UNSTACK = "the loader skips stacked or fused experts silently; send each expert's gate_proj, up_proj and down_proj"
_TURN = "the loader takes stacked experts as [experts, in, out], and these are [experts, out, in]"
_TIED = "the config ties the head, so the loader fills it from the embedding, and this one differs"
_UNTIED = "this family's loader never copies a tied embedding to the head; send it as lm_head.weight too"
_PADDED_HEAD = "the loader raises, since it does not pad the head; use a tensor-parallel size that divides vocab_size"
_PADDED_EMBEDDING = "the loader raises when it copies the padded embedding to the tied head, which is not padded"
_ALL_RANKS = "the loader raises: it slices this by the tensor-parallel size, but the model splits it over all ranks"
_SEQUENCE_PARALLEL = "sequence-parallel MoE keeps this whole, and some versions of the loader slice it and raise"
_UNSCALED = "the config says that checkpoints are quantized, so the loader only casts this, and keeps the old scales"
_ONLY_CAST = "it comes as {}, and the loader only casts: it applies no scales, and reads no integers as bits"
_UNQUANTIZED = "it is sent unquantized, and whether the loader quantizes a tensor again is not known"


def check_as_loaded(loaded: Plan, families: Mapping[str, str]) -> dict[str, Outcome]:
    """The names and shapes of what is sent, which is the trainer of the plan `loaded`."""
    outcomes = {"sent names": check_names(loaded, Conventions()), "sent shapes": check_shapes(loaded)}
    if not loaded.manifest.traces:
        _check_loadable(loaded, families, outcomes["sent names"])
    for outcome in outcomes.values():
        outcome.findings = [
            replace(finding, message=f"as sent to {LOAD_WEIGHTS}: {finding.message}")
            for finding in outcome.findings
            if finding.rule != "dtype-mismatch"  # the loader casts
        ]
        outcome.conversions.clear()  # and converts
    return outcomes


def _check_loadable(plan: Plan, families: Mapping[str, str], outcome: Outcome) -> None:
    """Adds to the outcome of the sent names. `plan` has what is sent as its trainer."""
    recipe = plan.manifest.recipe
    loader = loader_of(recipe, families) if recipe else None
    if loader is None:
        outcome.notices.append("the model is of no known family, so which spellings its loader takes was not checked")
    causes = Causes(len(plan.manifest.views))
    doubted = set()
    for supply in plan:
        if supply.route is None:  # another rule says why
            continue
        for name in supply.names:
            if loader and (why := _why_skipped(loader, name, supply)):
                causes.add("unknown-to-rollout", why, name, supply.ranks)
            if supply.role and supply.role.split_replicas > 1:
                causes.add("rejected-by-loader", _ALL_RANKS, name, supply.ranks)
        route = supply.route
        if isinstance(route, CutRoute) and ".o_proj." in supply.key and route.size < route.tensor_parallel_size:
            causes.add("not-checked", _SEQUENCE_PARALLEL, supply.key, supply.ranks)
            doubted.add(supply.key)
        takes_stacks = loader and loader.stacked_experts
        if takes_stacks and isinstance(route, CutRoute) and route.holding.slots and route.holding.out_in:
            causes.add("sent-mismatch", _TURN, supply.key, supply.ranks)
        codes = [dtype for dtype in supply.source_dtypes if is_quantized(dtype) or is_wide_integer(dtype)]
        if codes and supply.gap and supply.gap.cause == "unknown layout":
            if "float" in (wanted := supply.parameter.dtype or "") and not is_quantized(wanted):
                causes.add("sent-mismatch", _ONLY_CAST.format(codes[0]), supply.key, supply.ranks)
            else:
                causes.add("not-checked", supply.gap.message, supply.key, supply.ranks)
                doubted.add(supply.key)
        elif is_quantized(supply.parameter.dtype) and not all(
            is_quantized(plan.trainer.stored(name).dtype) for name in supply.names
        ):
            if model_field(plan.manifest, "quantization_config"):
                causes.add("sent-mismatch", _UNSCALED, supply.key, supply.ranks)
            else:
                causes.add("not-checked", _UNQUANTIZED, supply.key, supply.ranks)
                doubted.add(supply.key)
    if loader:
        _check_head(plan, loader, causes)
    outcome.findings += causes.findings()
    if doubted:
        outcome.partial.append(f"how the loader fills {len(doubted)} tensor(s) is not known")


def _check_head(plan: Plan, loader: Loader, causes: Causes) -> None:
    """The plan pads the head and fills a tied one from the embedding. The loader does not always."""
    ends = {supply.role.kind: supply for supply in plan if supply.role and supply.route}
    head, embedding = ends.get("head"), ends.get("embedding")
    if not (head and head.role and embedding and embedding.role and isinstance(head.route, CutRoute)):
        return
    is_sent, vocabulary = head.names != embedding.names, head.role.whole_shape[1]
    head_length = head.role.padded_to or vocabulary
    if is_sent and head_length > vocabulary and not head.route.trainer_pads:
        causes.add("rejected-by-loader", _PADDED_HEAD, head.names[0], head.ranks)
    if not ties_head(plan.manifest):
        return
    if not loader.copies_tied_head:
        if not is_sent:
            causes.add("never-sent", _UNTIED, head.key, head.ranks)
    elif head_length != (embedding.role.padded_to or vocabulary):
        causes.add("rejected-by-loader", _PADDED_EMBEDDING, embedding.names[0], embedding.ranks)
    elif not are_one(plan, head.names[0], embedding.names[0]):
        causes.add("left-behind", _TIED, head.names[0], head.ranks)


def _why_skipped(loader: Loader, name: str, supply: Supply) -> str | None:
    route = supply.route
    is_stack = isinstance(route, CutRoute) and route.holding.slots is not None
    if name == supply.key and not is_stack:
        return None
    if is_stack and not (loader.stacked_experts and _STACK.search(name)):
        return _UNSTACK
    if _FUSED_EXPERT.search(name) and not loader.fused_experts:
        return _UNSTACK
    text, tower = r"(?=(layers|embed_tokens|norm)\.)", r"(?=(visual|vision_model|resampler_model)\.)"
    root = re.match(rf"{loader.text_root}{text}|{loader.tower_root}{tower}|(?=lm_head\.)", name)
    if root is None:
        # A fork's own module keeps whatever name its mapping gives.
        return None if supply.role is None else _SKIPPED
    rest = name[root.end() :]
    return None if is_stack or plain_name(rest) == rest.replace("qk_norm.", "") else _SKIPPED
