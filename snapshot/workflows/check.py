"""A whole check: the stages that were asked for, and what each leaves unchecked."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from snapshot.checkpoints.delivery import open_sent, sent_weights
from snapshot.core import progress
from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Causes, Outcome
from snapshot.core.manifest import Manifest
from snapshot.core.settings import Conventions, Settings
from snapshot.core.verdict import Judged
from snapshot.distributed.group import Group
from snapshot.engines.fastdeploy.predictor.layout import loads_torch_layout
from snapshot.engines.rollout import KernelFacts, is_vllm_model, open_rollout
from snapshot.planning.plan import Plan
from snapshot.report.reports import CheckReport
from snapshot.rules.expert_lists import with_whole_lists
from snapshot.rules.load_weights import check_as_loaded
from snapshot.rules.receivers import LOAD_WEIGHTS, STRATEGIES
from snapshot.rules.sent import check_delivery
from snapshot.rules.verdict import JudgedChecks
from snapshot.store.baseline import matching
from snapshot.weights.tensor import Weights
from snapshot.workflows.checked_plan import check_mapping, check_trainer, require_mapping
from snapshot.workflows.sources import Source, open_baseline, open_source, other_baselines, stands_for_several
from snapshot.workflows.trainers import OpenTrainer, open_for_loader, open_trainer, plan_for, ties_by_value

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
        raise SnapshotError(
            "--values compares the trainer's tensors with those sent: give both --trainer and --sent "
            "(trainer= and sent= in Python)"
        )
    if trainer is None and trainer_format is not None:
        raise SnapshotError("--trainer_format says how to read the trainer: give --trainer too (trainer= in Python)")
    if trainer is None and adapter is not None:
        raise SnapshotError("--adapter needs the base weights: give them as --trainer (trainer= in Python)")
    if strategy is not None:
        _require_strategy(strategy, manifest, sent)
    plan = loaded = None
    ranks = len(manifest.views)
    if trainer is not None:
        opened = open_trainer(trainer, settings, adapter)
        trainer_format = trainer_format or settings.trainer.format or ("auto" if values else None)
        plan = _plan(manifest, opened, settings, trainer_format)
    if strategy == LOAD_WEIGHTS:
        for_loader = open_for_loader(sent, settings)
        loaded = _plan(manifest, for_loader, _settings_of_loader(manifest, settings), "huggingface")
    outcomes = {"mapping entries": check_mapping(manifest, loaded or plan, settings)}
    if plan is not None:
        outcomes |= check_trainer(plan, settings, warns_of_casts=not values)
    if loaded is not None:
        outcomes |= check_as_loaded(loaded, settings.families)
    elif sent is not None:
        kernels: dict[int, KernelFacts] = {}
        delivered = open_sent(sent, len(manifest.views), partial(_read_sent_model, kernels))
        ranks, from_files = len(delivered), isinstance(sent, str | os.PathLike)
        outcomes["sent tensors"] = check_delivery(manifest, delivered, strategy, from_files=from_files)
        causes = Causes(len(manifest.views))
        for rank, facts in kernels.items():
            facts.add_to(outcomes["sent tensors"], causes, rank)
        outcomes["sent tensors"].findings += causes.findings()
    if values and plan is not None:
        arrived = _after_loading(loaded, for_loader) if loaded is not None else delivered
        outcomes["values"] = _check_values(plan, opened, arrived)
    stages = {"the trainer (--trainer)": trainer is not None, "a sync (--sent)": sent is not None, "values": values}
    left_out = ", ".join(stage for stage, asked in stages.items() if not asked)
    return CheckReport(
        source.name,
        outcomes,
        ranks=ranks,
        predicted=manifest.predicted or (plan is not None and plan.trainer.origin.predicted),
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


def _read_sent_model(kernels: dict[int, KernelFacts], rank: int, given: Any) -> Weights:
    """Bare tensors are what is sent, before any engine has them. Of an engine, `kernels` gets what it shows."""
    if not is_vllm_model(given):
        return sent_weights(rank, given)
    whose = f"rank {rank}'s sent model"
    live = open_rollout(given, whose)
    live.give_up_on_requantized()
    kernels[rank] = live.inspect()
    live.require_known(f"{whose} cannot be checked")
    return live.weights


def _plan(manifest: Manifest, opened: OpenTrainer, settings: Settings, trainer_format: str | None) -> Plan:
    plan = plan_for(manifest, [opened.trainer], settings, trainer_format)
    return replace(plan, equal_by_value=ties_by_value(plan, opened.weights, Group()))


def _require_strategy(strategy: str, manifest: Manifest, sent: Any) -> None:
    if strategy not in STRATEGIES:
        raise SnapshotError(f"strategy is {strategy!r}, but must be one of {', '.join(STRATEGIES)}")
    if sent is None:
        raise SnapshotError("--strategy says how a sync is received: give --sent too (sent= in Python)")
    if manifest.provenance.engine == "vllm" and strategy != LOAD_WEIGHTS:
        raise SnapshotError(f"{strategy} is one of FastDeploy's strategies; a vLLM model takes {LOAD_WEIGHTS}")


def _settings_of_loader(manifest: Manifest, settings: Settings) -> Settings:
    """`load_weights` takes full tensors as a checkpoint has them. What is declared about the trainer has no say."""
    paddle_layout = manifest.provenance.engine != "vllm" and manifest.recipe and not loads_torch_layout(manifest.recipe)
    return replace(settings, trainers=(_PADDLE_LAYOUT,) if paddle_layout else ())


def _after_loading(loaded: Plan, sent: OpenTrainer) -> dict[int, Weights]:
    from snapshot.sending.converting import as_converted  # these need numpy
    from snapshot.sending.reader import TrainerReader
    from snapshot.workflows.verification import require_whole_trainer

    weights = sent.require_weights("--values")
    require_whole_trainer(loaded)
    reader = TrainerReader(loaded, weights)
    return {rank: as_converted(reader, rank) for rank in range(len(loaded.manifest.views))}


def _check_values(plan: Plan, trainer: OpenTrainer, arrived: Mapping[int, Weights]) -> Outcome:
    from snapshot.verify.values import RowSample  # these need numpy
    from snapshot.workflows.verification import Verification

    weights = trainer.require_weights("--values")
    rollouts = {rank: arrived[rank] for rank in range(len(plan.manifest.views)) if rank in arrived}
    return Verification(plan, explains_all=True).run(weights, rollouts, Group(), RowSample())
