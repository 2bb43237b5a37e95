"""A whole check: the stages that were asked for, and what each leaves unchecked."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from snapshot.checkpoints.delivery import open_sent
from snapshot.core import progress
from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Finding, Outcome
from snapshot.core.manifest import Manifest
from snapshot.core.model_fields import contradictions
from snapshot.core.settings import Conventions, Settings
from snapshot.core.verdict import Judged
from snapshot.engines.fastdeploy.predictor import loads_torch_layout
from snapshot.report.reports import CheckReport
from snapshot.rules.expert_lists import with_whole_lists
from snapshot.rules.lint import lint, missing_on_ranks
from snapshot.rules.load_weights import check_as_loaded
from snapshot.rules.loader import check_loader
from snapshot.rules.receivers import LOAD_WEIGHTS, STRATEGIES
from snapshot.rules.remedies import advise
from snapshot.rules.sent import check_delivery
from snapshot.rules.trainer_names import check_names
from snapshot.rules.trainer_shapes import check_shapes
from snapshot.rules.verdict import JudgedChecks
from snapshot.store import matching
from snapshot.sync.plan import Plan
from snapshot.workflows.sources import Source, open_baseline, open_source, other_baselines, stands_for_several
from snapshot.workflows.trainers import plan_as_loaded, plan_for, tensors_of_trainer

# How FastDeploy's loader reads a checkpoint whose config is in Paddle's format.
_PADDLE_LAYOUT = Conventions(orientation="in_out", head_orientation="in_out", router_orientation="in_out")


def run_check(
    source: Source,
    trainer: Any,
    sent: Any,
    *,
    values: bool,
    settings: Settings,
    fail_on: str,
    allow_partial: bool,
    trainer_format: str | None = None,
    strategy: str | None = None,
    adapter: Any = None,
) -> CheckReport:
    """`trainer` and `sent` are paths or live tensors, or None to leave that stage out."""
    manifest, settings = with_whole_lists(source.manifest), settings.for_baseline(source.baseline_name)
    require_mapping(source)
    if values and (trainer is None or sent is None):
        raise SnapshotError("--values compares the trainer's tensors with those sent: give both --trainer and --sent")
    if trainer is None and trainer_format is not None:
        raise SnapshotError("--trainer_format says how to read the trainer: give --trainer too")
    if trainer is None and adapter is not None:
        raise SnapshotError("--adapter goes over a base: give that as --trainer")
    if strategy is not None:
        _require_strategy(strategy, manifest, sent)
    plan = loaded = None
    if trainer is not None:
        trainer_format = trainer_format or settings.trainer.format or ("auto" if values else None)
        plan = plan_for(manifest, trainer, settings, trainer_format, adapter)
    if strategy == LOAD_WEIGHTS:
        loaded = _plan_of_loader(manifest, sent, settings)
    outcomes = {"mapping entries": check_mapping(manifest, loaded or plan, settings)}
    if plan is not None:
        outcomes |= against_trainer(plan, settings, already_cast=values)
    if loaded is not None:
        outcomes |= check_as_loaded(loaded, settings.families)
    elif sent is not None:
        delivered = open_sent(sent, len(manifest.views))
        from_files = isinstance(sent, str | os.PathLike)
        outcomes["sent tensors"] = check_delivery(manifest, delivered, strategy, from_files=from_files)
    if values and plan is not None:
        from snapshot.rules.values.checking import check_values  # these need numpy
        from snapshot.sync.zeros import zero_weights

        arrived = _after_loading(loaded) if loaded is not None else delivered
        tensors = tensors_of_trainer(plan, "--values", allow_zeros=True)
        outcomes["values"] = check_values(plan, tensors, arrived)
        if reason := zero_weights(plan, tensors):
            outcomes["values"].undecided.append(reason)
    stages = {"the trainer (--trainer)": trainer is not None, "a sync (--sent)": sent is not None, "values": values}
    left_out = ", ".join(stage for stage, asked in stages.items() if not asked)
    return CheckReport(
        source.name,
        outcomes,
        predicted=manifest.predicted or (plan is not None and plan.trainer.predicted),
        notices=[*manifest.provenance.notes, *([f"not checked: {left_out}"] if left_out else [])],
        fail_on=fail_on,
        allow_partial=allow_partial,
        known=settings.known,
        source_file=source.file,
    )


def check_sources(word: str, root: Path, check: Callable[[Source], CheckReport]) -> Judged:
    """`snapshot check`, of one source or of each baseline that matches. One that fails does not hide the others."""
    report: Judged
    if stands_for_several(word):
        baselines = matching(root, word)
        checks: dict[str, CheckReport | SnapshotError] = {}
        for number, baseline in enumerate(baselines, 1):
            progress.notice(f"[{number}/{len(baselines)}] {baseline.name}")
            try:
                checks[baseline.name] = check(open_baseline(baseline))
            except SnapshotError as error:
                checks[baseline.name] = error
        report = JudgedChecks(word, checks)
        report.other_baselines = other_baselines(root, checks)
    else:
        source = open_source(word, root)
        report = check(source)
        report.other_baselines = other_baselines(root, [source.baseline_name])
    return report


def require_mapping(source: Source) -> None:
    if not source.manifest.mapping and not source.manifest.traces:
        raise SnapshotError(
            f"{source.name} has no name mapping, so there is nothing to check. "
            "Check a rollout model's manifest; a checkpoint goes to --trainer or --sent"
        )


def check_mapping(manifest: Manifest, plan: Plan | None, settings: Settings) -> Outcome:
    outcome = check_loader(manifest, plan) if manifest.traces else lint(manifest, settings.families)
    outcome.findings += missing_on_ranks(manifest)
    if not any(manifest.mapping.get(key) and 0 not in (one.shape or ()) for key, one in manifest.parameters.items()):
        outcome.undecided.append("every rollout tensor is empty or has no training name, so nothing was compared")
    return outcome


def against_trainer(plan: Plan, settings: Settings, *, already_cast: bool = False) -> dict[str, Outcome]:
    """`already_cast` is for a sync whose result is compared, which needs no warning that it must cast."""
    names, shapes = check_names(plan, settings.trainer), check_shapes(plan)
    if already_cast:
        shapes.findings = [finding for finding in shapes.findings if finding.rule != "dtype-mismatch"]
    advise(plan, settings, names, shapes)
    if recipe := plan.manifest.recipe:
        for phrase in contradictions(recipe.config, plan.trainer.config):
            message = f"{phrase}. Capture the baseline from the config of the model that is trained"
            shapes.findings.append(Finding("config-mismatch", (phrase.split()[0],), message))
    return {"trainer names": names, "trainer shapes": shapes}


def _require_strategy(strategy: str, manifest: Manifest, sent: Any) -> None:
    if strategy not in STRATEGIES:
        raise SnapshotError(f"strategy is {strategy!r}, but must be one of {', '.join(STRATEGIES)}")
    if sent is None:
        raise SnapshotError("--strategy says how a sync is received: give --sent too")
    if manifest.provenance.engine == "vllm" and strategy != LOAD_WEIGHTS:
        raise SnapshotError(f"{strategy} is one of FastDeploy's strategies; a vLLM model takes {LOAD_WEIGHTS}")


def _plan_of_loader(manifest: Manifest, sent: Any, settings: Settings) -> Plan:
    """`load_weights` takes whole tensors as a checkpoint has them. What is declared about the trainer has no say."""
    paddle_layout = manifest.provenance.engine != "vllm" and manifest.recipe and not loads_torch_layout(manifest.recipe)
    return plan_as_loaded(manifest, sent, replace(settings, trainers=(_PADDLE_LAYOUT,) if paddle_layout else ()))


def _after_loading(loaded: Plan) -> dict[int, Mapping[str, Any]]:
    from snapshot.sync.applying import Converted  # it needs numpy

    tensors = tensors_of_trainer(loaded, "--values", allow_zeros=True)
    return {rank: Converted(loaded, tensors, rank) for rank in range(len(loaded.manifest.views))}
