"""`--strategy load_weights`: the plan understands every trainer's names, but FastDeploy's loader takes only some."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from snapshot.core.findings import Causes, Outcome
from snapshot.core.settings import Conventions
from snapshot.engines.fastdeploy.predictor import Loader, family_of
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
    family = recipe and family_of(recipe, families)
    if not family:
        outcome.notices.append("the model is of no known family, so which spellings its loader takes was not checked")
    causes = Causes(len(plan.manifest.views))
    doubted = set()
    for supply in plan:
        if supply.route is None:  # another rule says why
            continue
        for name in supply.names:
            if family and (why := _why_skipped(family.loader, name, supply)):
                causes.add("unknown-to-rollout", why, name, supply.ranks)
        route = supply.route
        takes_stacks = family and family.loader.stacked_experts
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
    if family and ties_head(plan.manifest):
        ends = {supply.role.kind: supply for supply in plan if supply.role and supply.route}
        head, embedding = ends.get("head"), ends.get("embedding")
        if head and embedding and not are_one(plan, head.names[0], embedding.names[0]):
            causes.add("left-behind", _TIED, head.names[0], head.ranks)
    outcome.findings += causes.findings()
    if doubted:
        outcome.partial.append(f"how the loader fills {len(doubted)} quantized tensor(s) is not known")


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
