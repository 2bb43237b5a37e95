"""`--trainer`: do the trainer's shapes and dtypes give the rollout model's, and by which conversions?"""

from __future__ import annotations

from collections.abc import Iterator

from snapshot.core.findings import Causes, Outcome
from snapshot.sync.fitting import is_quantized, is_wide_integer
from snapshot.sync.plan import Plan, Supply
from snapshot.tensors.metadata import number_name


def check_shapes(plan: Plan) -> Outcome:
    outcome = Outcome(notices=[*plan.notices, *plan.trainer.notices], undecided=list(plan.trainer.doubts))
    causes = Causes(len(plan.manifest.views))
    compared: set[str] = set()
    unjudged: dict[str, set[str]] = {}
    conversions: dict[str, dict[str, None]] = {}
    effect = "FastDeploy's receiver rejects another dtype, so the sync must convert"
    if plan.manifest.traces:
        effect = "the loader casts it"
    for supply in plan:
        key, gap = supply.key, supply.gap
        for misfit in supply.misfits:
            causes.add("shape-mismatch", misfit, key, supply.ranks)
        if not supply.source_dtypes or supply.second_name:  # unmapped keys and missing names have rules of their own
            continue
        if supply.route or supply.misfits:
            compared.add(key)
        elif gap:
            causes.add("not-checked", f"shapes: {gap.message}", key, supply.ranks)
            unjudged.setdefault(gap.cause, set()).add(key)
        for source in _other_dtypes(supply):
            message = f"the trainer has {source}, the rollout model {supply.parameter.dtype}; {effect}"
            causes.add("dtype-mismatch", message, key, supply.ranks)
        for step in conversions_of(plan, supply):
            conversions.setdefault(step, {})[key] = None
    outcome.findings, outcome.compared = causes.findings(), len(compared)
    outcome.conversions = {step: list(keys) for step, keys in conversions.items()}
    if keys := unjudged.get("trainer not whole"):
        outcome.undecided.append(f"the trainer is not whole: of {len(keys)} tensor(s) it holds only a rank's part")
    if bare := _codes_without_scales(plan):
        outcome.undecided.append(f"{len(bare)} quantized tensor(s) of the trainer have no scales, such as {min(bare)}")
    if integers := [supply.names[0] for supply in plan if _integers_for_floats(supply)]:
        outcome.undecided.append(
            f"the trainer holds {len(integers)} weight(s) as integers, such as {min(integers)}. Give floating-point "
            'weights; if int8 stands for FP8, view it as float8 or state quant_method "fp8" in the trainer\'s config'
        )
    if keys := unjudged.get("unknown layout"):
        outcome.partial.append(f"the shapes of {len(keys)} tensor(s) could not be judged")
    return outcome


def _integers_for_floats(supply: Supply) -> bool:
    """An integer buffer is fine where the rollout model holds integers too."""
    target = supply.parameter.dtype
    if supply.gap is None or target is None or is_wide_integer(target):
        return False
    return any(
        is_wide_integer(source) or (source in ("int8", "uint8") and source != target) for source in supply.source_dtypes
    )


def _codes_without_scales(plan: Plan) -> set[str]:
    """They stand for no values, so the input is at fault. Those that are copied as they are need none."""
    headers = plan.trainer.headers
    codes = {name for supply in plan if supply.gap for name in supply.names if name in headers}
    codes = {name for name in codes if is_quantized(headers[name].dtype)}
    scales = {name.rpartition("_scale")[0] for name in headers} if codes else set()
    return {name for name in codes if name not in scales}


def conversions_of(plan: Plan, supply: Supply) -> Iterator[str]:
    """What a sync must do to the trainer's tensors for this key."""
    if supply.route is None or _integers_for_floats(supply):
        return
    derived = [plan.trainer.derived.get(name) for name in supply.names] if plan.trainer.derived else []
    if any(one and one.scales for one in derived):
        yield "multiply FP8 by its scales"
    if any(one and one.merges for one in derived):
        yield "merge LoRA adapters"
    yield from supply.route.conversions()
    if supply.role and any(_quantizes(supply, source) for source in supply.source_dtypes):
        yield f"quantize to {supply.role.quantization}"
    for source in _other_dtypes(supply):
        yield f"cast {source} to {supply.parameter.dtype}"


def _quantizes(supply: Supply, source: str | None) -> bool:
    quantized = bool(supply.role and supply.role.quantization) and is_quantized(supply.parameter.dtype)
    return quantized and not is_quantized(source)


def _other_dtypes(supply: Supply) -> list[str]:
    target = supply.parameter.dtype
    return [
        source
        for source in supply.source_dtypes
        if source and target and number_name(source) != number_name(target) and not _quantizes(supply, source)
    ]
