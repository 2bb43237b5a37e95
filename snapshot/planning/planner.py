"""Makes the plan. This is the last place that knows whether it comes from parameter specs or from a traced loader."""

from __future__ import annotations

from dataclasses import replace

from msgspec import structs

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest
from snapshot.core.settings import Settings
from snapshot.planning.from_specs import plan_from_specs
from snapshot.planning.from_trace import plan_from_trace
from snapshot.planning.key_specs import specs_of_keys
from snapshot.planning.plan import Plan
from snapshot.trainers.assembling import dequantize, join_rank_files, needs_assembling
from snapshot.trainers.derived import Derivation
from snapshot.trainers.detection import check_format_name, choose_format
from snapshot.trainers.formats import FORMATS
from snapshot.trainers.merging import merge_adapters
from snapshot.trainers.trainer import Trainer
from snapshot.trainers.usage import usages_of


def make_plan(manifest: Manifest, trainer: Trainer, settings: Settings, trainer_format: str | None) -> Plan:
    """The trainer has its views already. Without a `trainer_format`, the mapping's names are taken literally."""
    check_format_name(trainer_format)
    declared = settings.trainer
    if trainer.views and FORMATS[trainer_format or ""].suits_loader:  # they have put gate and up in order
        declared = structs.replace(declared, fused_shards=1)
    if manifest.traces:
        if trainer_format in FORMATS and not FORMATS[trainer_format].suits_loader:
            raise SnapshotError(f"vLLM's loader takes Hugging Face's names and layouts, not those of {trainer_format}")
        trainer = replace(trainer, origin=trainer.origin._replace(framework="torch"))
        translates = trainer_format is not None and not trainer.origin.for_loader
        return plan_from_trace(manifest, *merge_adapters(trainer, {}, {}, declared), declared, translates=translates)
    specs = specs_of_keys(manifest, settings)
    locator, notices = choose_format(manifest, specs.specs, trainer, settings.trainer, trainer_format)
    derived: dict[str, Derivation] = {}
    usages = {}
    if trainer.adapters or needs_assembling(trainer):
        usages = usages_of(locator, manifest, specs.specs, sample=False)
        trainer = join_rank_files(trainer, usages)
        if locator.format.translates:
            trainer, derived = dequantize(trainer, usages, manifest.recipe.config if manifest.recipe else {})
    specs = specs._replace(notices=specs.notices + notices)
    return plan_from_specs(manifest, *merge_adapters(trainer, derived, usages, declared), specs, locator)
