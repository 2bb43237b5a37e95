"""A whole check: the stages that were asked for, and what each leaves unchecked."""

from __future__ import annotations

import os
from typing import Any

from snapshot.checkpoints.delivery import Delivery, open_sent
from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Outcome
from snapshot.core.manifest import Manifest
from snapshot.core.patterns import show_ids
from snapshot.core.settings import Settings
from snapshot.report.reports import CheckReport
from snapshot.rules.lint import lint
from snapshot.rules.loader import check_loader
from snapshot.rules.sent import check_sent
from snapshot.rules.trainer_names import check_names
from snapshot.rules.trainer_shapes import check_shapes
from snapshot.sync.plan import Plan
from snapshot.workflows.sources import Source
from snapshot.workflows.trainers import plan_for, tensors_of_trainer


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
) -> CheckReport:
    """`trainer` and `sent` are paths or live tensors, or None to leave that stage out."""
    manifest, settings = source.manifest, settings.for_baseline(source.baseline_name)
    require_mapping(source)
    if values and (trainer is None or sent is None):
        raise SnapshotError("--values compares the trainer's tensors with those sent: give both --trainer and --sent")
    if trainer is None and trainer_format is not None:
        raise SnapshotError("--trainer_format says how to read the trainer: give --trainer too")
    plan = None
    if trainer is not None:
        plan = plan_for(manifest, trainer, settings, trainer_format or settings.trainer.format)
    outcomes = {"mapping entries": check_mapping(manifest, plan), **(against_trainer(plan, settings) if plan else {})}
    if sent is not None:
        delivered = open_sent(sent, len(manifest.views))
        outcomes["sent tensors"] = _against_sent(manifest, delivered, isinstance(sent, str | os.PathLike))
        if values and plan is not None:
            from snapshot.rules.values.checking import check_values  # it needs numpy

            outcomes["values"] = check_values(plan, tensors_of_trainer(plan, "--values"), delivered)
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


def require_mapping(source: Source) -> None:
    if not source.manifest.mapping and not source.manifest.traces:
        raise SnapshotError(
            f"{source.name} has no name mapping, so there is nothing to check. "
            "Check a rollout model's manifest; a checkpoint goes to --trainer or --sent"
        )


def check_mapping(manifest: Manifest, plan: Plan | None) -> Outcome:
    return check_loader(manifest, plan) if manifest.traces else lint(manifest)


def against_trainer(plan: Plan, settings: Settings) -> dict[str, Outcome]:
    return {"trainer names": check_names(plan, settings.trainer), "trainer shapes": check_shapes(plan)}


def _against_sent(manifest: Manifest, delivered: Delivery, from_files: bool) -> Outcome:
    outcome = check_sent(manifest, delivered)
    if not outcome.compared:
        outcome.undecided.append("no sent tensors could be compared")
    if absent := [rank for rank in range(max(len(manifest.views), delivered.ranks)) if rank not in delivered]:
        outcome.partial.append(f"what is sent to rank {show_ids(absent)} was not given")
    if manifest.recipe and len(manifest.views) < (size := manifest.recipe.ranks):
        # A rank that hands over its own tensors means to check itself alone. Files stand for the whole sync.
        gaps = outcome.partial if from_files else outcome.notices
        gaps.append(f"the manifest holds {len(manifest.views)} of its model's {size} ranks, and only that is checked")
    return outcome
