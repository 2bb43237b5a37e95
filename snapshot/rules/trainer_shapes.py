"""`--trainer`: do the trainer's shapes, dtypes and config give the rollout model's tensors, and by which steps?"""

from __future__ import annotations

from collections import defaultdict

from snapshot.core.dtypes import is_quantized, is_wide_integer
from snapshot.core.findings import Causes, Finding, Outcome
from snapshot.core.model_fields import config_field, contradictions
from snapshot.planning.plan import Cause, Plan, Target, casts_of


def check_shapes(plan: Plan, *, warns_of_casts: bool) -> Outcome:
    """A cast needs no warning where the plan or the engine's loader makes it, or where its result is compared."""
    outcome = Outcome(notices=[*plan.notices, *plan.trainer.notices], undecided=list(plan.trainer.undecided))
    causes = Causes(len(plan.manifest.views))
    compared: set[str] = set()
    unchecked: dict[Cause, set[str]] = defaultdict(set)
    conversions: dict[str, dict[str, None]] = defaultdict(dict)
    effect = "FastDeploy's receiver rejects another dtype, so the sync must convert"
    effect = "the loader casts it" if plan.loader.casts else effect
    for target in plan:
        key, unresolved = target.key, target.unresolved
        for mismatch in target.mismatches:
            causes.add("shape-mismatch", mismatch, key, target.ranks)
        if not target.source_dtypes or target.is_alias:  # unmapped keys and missing names have rules of their own
            continue
        if target.route or target.mismatches:
            compared.add(key)
        elif unresolved:
            causes.add("not-checked", f"shapes: {unresolved.message}", key, target.ranks)
            unchecked[unresolved.cause].add(key)
        if warns_of_casts:
            for cast in casts_of(target):
                message = f"the trainer has {cast.source}, the rollout model {cast.target}; {effect}"
                causes.add("dtype-mismatch", message, key, target.ranks)
        if not _integers_for_floats(target):
            for step in target.steps:
                conversions[str(step)][key] = None
    outcome.findings, outcome.compared = causes.findings(), len(compared)
    outcome.conversions = {step: list(keys) for step, keys in conversions.items()}
    if keys := unchecked[Cause.TRAINER_NOT_WHOLE]:
        outcome.undecided.append(
            f"the trainer is incomplete: it has only one rank's shard of {len(keys)} tensor(s). Give the shards of "
            "all its ranks"
        )
    if bare := _quantized_without_scales(plan):
        outcome.undecided.append(f"{len(bare)} quantized tensor(s) of the trainer have no scales, such as {min(bare)}")
    if integers := [target.sources[0] for target in plan if _integers_for_floats(target)]:
        outcome.undecided.append(
            f"the trainer stores {len(integers)} weight(s) as integers, such as {min(integers)}. Give floating-point "
            'weights; if int8 stands for FP8, view it as float8 or state quant_method "fp8" in the trainer\'s config'
        )
    if keys := unchecked[Cause.UNKNOWN_LAYOUT]:
        outcome.partial.append(f"the shapes of {len(keys)} tensor(s) could not be checked")
    return outcome


def config_mismatches(plan: Plan) -> list[Finding]:
    recipe = plan.manifest.recipe
    phrases = contradictions(recipe.config, plan.trainer.config) if recipe else []
    has_more_rows = any(target.route and target.route.copies_with_padding(target.ranks[0]) for target in plan)
    if has_more_rows and config_field(plan.trainer.config, "vocab_size") is None:
        phrases.append(
            "vocab_size in the baseline's config leaves out the trainer's last rows, and no config of the trainer "
            "shows that they are untrained. If they are only padding, declare this finding in [[tool.snapshot.known]]"
        )
    return [Finding("config-mismatch", (phrase.split()[0],), phrase) for phrase in phrases]


def _integers_for_floats(target: Target) -> bool:
    """An integer buffer is fine where the rollout model holds integers too."""
    dtype = target.parameter.dtype
    if target.unresolved is None or dtype is None or is_wide_integer(dtype):
        return False
    return any(is_wide_integer(one) or (one in ("int8", "uint8") and one != dtype) for one in target.source_dtypes)


def _quantized_without_scales(plan: Plan) -> set[str]:
    """They stand for no values, so the input is at fault. Those that are copied as they are need none."""
    tensors = plan.trainer.tensors
    sources = {name for target in plan if target.unresolved for name in target.sources if name in tensors}
    quantized = {name for name in sources if is_quantized(tensors[name].dtype)}
    return quantized - {name.rpartition("_scale")[0] for name in tensors} if quantized else set()
