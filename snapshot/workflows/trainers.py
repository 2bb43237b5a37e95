"""What a user gives as the trainer, to the plan for it."""

from __future__ import annotations

import os
from typing import Any

from snapshot.checkpoints import manifest_of, read_checkpoint
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest
from snapshot.core.settings import Settings
from snapshot.engines.live import capture_model, tensors_of
from snapshot.sync.plan import Plan, make_plan
from snapshot.sync.traced import traced_plan
from snapshot.sync.trainer import Trainer, trainer_of
from snapshot.workflows.sources import checkpoint_path, open_source


def plan_for(manifest: Manifest, trainer: Any, settings: Settings, trainer_format: str | None) -> Plan:
    if manifest.traces:
        if trainer_format not in (None, "auto", "huggingface"):
            raise SnapshotError(f"vLLM's loader takes Hugging Face's names and layouts, not those of {trainer_format}")
        return traced_plan(manifest, open_trainer(trainer, settings))
    return make_plan(manifest, open_trainer(trainer, settings), settings, trainer_format)


def open_trainer(given: Any, settings: Settings) -> Trainer:
    """`given` is a checkpoint, any other source, a manifest, or a live model."""
    if isinstance(given, Manifest):
        return trainer_of(given)
    if not isinstance(given, str | os.PathLike):
        tensors = tensors_of(given)
        return trainer_of(capture_model(tensors), tensors)
    if (path := checkpoint_path(given, settings.baselines_dir)) is None:
        return trainer_of(open_source(given, settings.baselines_dir).manifest)
    checkpoint = read_checkpoint(path)
    return trainer_of(manifest_of(checkpoint), checkpoint.tensors or None)


def tensors_of_trainer(plan: Plan, needed_by: str) -> Any:
    if plan.trainer.tensors is None:
        raise SnapshotError(
            f"{needed_by} needs the trainer's tensors, and a manifest has none: give a checkpoint or the model"
        )
    return plan.trainer.tensors
