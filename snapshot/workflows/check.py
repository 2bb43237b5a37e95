"""A whole check: the stages that were asked for, and what each leaves unchecked."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snapshot.compare.coverage import built_ranks
from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Finding, Outcome
from snapshot.core.manifest import Manifest
from snapshot.core.patterns import show_ids
from snapshot.core.settings import Settings
from snapshot.report.reports import CheckReport
from snapshot.rules.lint import lint
from snapshot.workflows.sources import Source, as_source

if TYPE_CHECKING:
    from snapshot.core.roles import Role


def run_check(
    source: Source, trainer: Any, sent: Any, *, values: bool, settings: Settings, fail_on: str, allow_partial: bool
) -> CheckReport:
    """`trainer` and `sent` are paths or live tensors, or None to leave that stage out."""
    manifest = source.manifest
    if not manifest.mapping:
        raise SnapshotError(
            f"{source.name} has no name mapping, so there is nothing to check. "
            "Check a rollout model's manifest; a checkpoint goes to --trainer or --sent"
        )
    if values and (trainer is None or sent is None):
        raise SnapshotError("--values compares the trainer's tensors with those sent: give both --trainer and --sent")
    outcomes = {"mapping entries": lint(manifest)}
    notices: list[str] = []
    partial: list[str] = []
    undecided: list[str] = []
    predicted = manifest.predicted
    roles = _roles(manifest, notices) if trainer is not None else {}
    if trainer is not None:
        trainer_manifest = as_source(trainer, settings.baselines_dir, "trainer").manifest
        predicted = predicted or trainer_manifest.predicted
        if trainer_manifest.predicted:
            notices.append("the trainer given is itself a predicted rollout layout, not a training model")
        notices += [f"the trainer: {note}" for note in trainer_manifest.provenance.notes]
        outcomes |= _against_trainer(manifest, trainer_manifest, roles, settings)
    if sent is not None:
        from snapshot.rules.sent import check_sent, open_sent

        delivered = open_sent(sent, len(manifest.views))
        outcomes["sent tensors"] = check_sent(manifest, delivered)
        if absent := [rank for rank in range(max(len(manifest.views), delivered.ranks)) if rank not in delivered]:
            partial.append(f"what is sent to rank {show_ids(absent)} was not given")
        if len(manifest.views) < (size := built_ranks(manifest) or 0):
            # A rank that hands over its own tensors means to check itself alone. Files stand for the whole sync.
            gaps = partial if isinstance(sent, str | os.PathLike) else notices
            gaps.append(
                f"the manifest holds {len(manifest.views)} of its model's {size} ranks, and only that is checked"
            )
    if values:
        from snapshot.rules.values import check_values

        outcome = outcomes["values"] = check_values(manifest, _tensors(trainer), delivered, roles, settings.trainer)
        skipped = {key for finding in outcome.findings if finding.rule == "not-checked" for key in finding.keys}
        if not outcome.compared:
            undecided.append("no tensor's values could be compared")
        elif skipped:
            partial.append(f"the values of {len(skipped)} tensor(s) could not be compared")
    for stage in ("trainer names", "sent tensors"):
        if stage in outcomes and not outcomes[stage].compared:
            undecided.append(f"no {stage} could be compared")
    notices += manifest.provenance.notes
    stages = {"the trainer (--trainer)": trainer is not None, "a sync (--sent)": sent is not None, "values": values}
    if left_out := [stage for stage, asked in stages.items() if not asked]:
        notices.append(f"not checked: {', '.join(left_out)}")
    return CheckReport(
        source.name,
        outcomes,
        predicted=predicted,
        notices=notices,
        partial=partial,
        undecided=undecided,
        fail_on=fail_on,
        allow_partial=allow_partial,
        known=settings.known,
        source_file=source.file,
    )


def _roles(manifest: Manifest, notices: list[str]) -> Mapping[str, Role]:
    from snapshot.engines.fastdeploy.predictor import describe

    recipe = manifest.provenance.recipe
    try:
        return describe(recipe, keys=manifest.parameters) if recipe else {}
    except SnapshotError as error:
        notices.append(f"there is no description of this model's parameters: {error}")
        return {}


def _against_trainer(
    manifest: Manifest, trainer: Manifest, roles: Mapping[str, Role], settings: Settings
) -> dict[str, Outcome]:
    from snapshot.rules.shapes import check_shapes
    from snapshot.rules.trainer_names import check_names

    if "shapes" in manifest.holds & trainer.holds:
        shapes = check_shapes(manifest, trainer, roles, settings.trainer)
    else:
        side = "trainer" if "shapes" in manifest.holds else "manifest"
        keys = tuple(key for key in manifest.mapping if key in manifest.parameters)
        shapes = Outcome([Finding("not-checked", keys, f"shapes and dtypes: the {side} holds none")])
    return {"trainer names": check_names(manifest, trainer, settings.trainer), "trainer shapes": shapes}


def _tensors(trainer: Any) -> Mapping[str, Any]:
    if isinstance(trainer, str | os.PathLike):
        from snapshot.checkpoints import open_checkpoint
        from snapshot.formats.loading import is_checkpoint

        if is_checkpoint(path := Path(trainer).expanduser()):
            return open_checkpoint(path)
    elif not isinstance(trainer, Manifest):
        tensors: Mapping[str, Any] = trainer.state_dict() if hasattr(trainer, "state_dict") else trainer
        return tensors
    raise SnapshotError("--values needs the trainer's tensors, and a manifest has none: give a checkpoint or the model")
