"""`assert_synced`: do the live rollout ranks hold what the live trainer's ranks do? One report for all ranks."""

from __future__ import annotations

import hashlib
import io
import os
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Outcome
from snapshot.core.manifest import Manifest
from snapshot.core.settings import Settings
from snapshot.launch.exchange import Exchange
from snapshot.launch.group import launcher_place
from snapshot.report.reports import CheckReport
from snapshot.rules.values.across_ranks import SpreadCheck
from snapshot.rules.values.by_digest import RowSample
from snapshot.sync.plan import Plan
from snapshot.sync.shards import TrainerRank, join_trainer, read_trainer
from snapshot.sync.zeros import require_nonzero_weights
from snapshot.workflows.check import against_trainer, check_mapping, require_mapping
from snapshot.workflows.rollouts import Rollout, RolloutRank, join_rollouts, read_rollouts
from snapshot.workflows.sources import Source, as_source
from snapshot.workflows.trainers import plan_for

_MOST_KEPT = 2  # preparations; a job may sync a second model, such as a draft


class _Layouts(NamedTuple):
    """All that one rank brings to the plan. The plan may depend on nothing else."""

    rollouts: list[RolloutRank]
    trainer: TrainerRank | None
    baseline: Source | None
    settings: Settings
    trainer_format: str | None
    world_size: int


@dataclass
class _Prepared:
    name: str
    rollout: Rollout
    settings: Settings
    outcomes: dict[str, Outcome]  # of all but the values
    check: SpreadCheck
    predicted_baseline: bool


# By the fingerprints of every rank's layouts, so that no change on any rank is served an old plan. No tensor is kept.
_prepared: dict[bytes, _Prepared] = {}
_turns: Counter[bytes] = Counter()


def synced_report(
    rollout_model: Any,
    trainer: Any,
    baseline: Any,
    read_settings: Callable[[], Settings],
    *,
    group: Any,
    sample: float | None,
    allow_partial: bool,
    trainer_format: str | None,
    trainer_degree: int | None,
) -> CheckReport:
    exchange = Exchange(group)

    def job() -> CheckReport:
        if any(isinstance(side, str | os.PathLike) for side in (rollout_model, trainer)):
            raise SnapshotError("assert_synced takes live tensors; for files, use check(..., values=True)")
        step, settings = _step(sample), read_settings()
        source = None if baseline is None else as_source(baseline, settings.baselines_dir, "baseline")
        models = read_rollouts(rollout_model, trainer_degree)
        shares, tensors = (None, {}) if trainer is None else read_trainer(trainer)
        settings = replace(settings, baselines_dir=Settings.baselines_dir)  # it may differ from node to node
        world_size = (launcher_place() or (0, 1))[1]
        layouts = _Layouts([model for model, _ in models], shares, source, settings, trainer_format, world_size)

        posts = exchange.gather((_fingerprint(layouts), step, bool(allow_partial)))
        _require_same("sample or allow_partial", [post[1:] for post in posts])
        key = hashlib.sha256(b"%d " % exchange.rank + b"".join(post[0] for post in posts)).digest()
        prepared = _prepared.get(key)
        kept, turns = zip(*exchange.gather((prepared is not None, _turns[key])), strict=True)
        if prepared is None or not all(kept):
            for old in list(_prepared)[: 1 - _MOST_KEPT]:
                _prepared.pop(old, None)
            prepared = _prepared[key] = _prepare(exchange.gather(layouts), exchange)
        turn = max(turns)
        _turns[key] = turn + (step > 1)

        rollouts = prepared.rollout.tensors(exchange.rank, [held for _, held in models])
        require_nonzero_weights(prepared.check.plan, tensors)
        values = prepared.check.run(exchange, tensors, rollouts, RowSample(step, turn))
        return _report(prepared, {"values": values}, allow_partial=allow_partial)

    return exchange.run(job)


def _step(sample: Any) -> int:
    if sample is None:
        return 1
    if isinstance(sample, bool) or not isinstance(sample, Real) or not 0 < float(sample) <= 1:
        raise SnapshotError(f"sample is the share of rows to compare, above 0 and at most 1; found {sample!r}")
    return int(min(1 / float(sample) + 1e-6, 2**31))


def _require_same(what: str, of_ranks: Sequence[Any]) -> None:
    given = {rank: value for rank, value in enumerate(of_ranks) if value is not None}
    first = next(iter(given), 0)
    if others := [rank for rank, value in given.items() if value != given[first]]:
        raise SnapshotError(f"rank {others[0]} was given another {what} than rank {first}")


class _ByValue(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Manifest):  # without what it has cached, and with all that its equality leaves out
            return Manifest, (value.views, sorted(value.holds), value.provenance, value.recipe)
        return NotImplemented


def _fingerprint(layouts: _Layouts) -> bytes:
    stream = io.BytesIO()
    pickler = _ByValue(stream)
    pickler.fast = True  # else the bytes would depend on which equal values are one object
    pickler.dump(layouts)
    return hashlib.sha256(stream.getbuffer()).digest()


def _prepare(of_ranks: Sequence[_Layouts], exchange: Exchange) -> _Prepared:
    _require_same(
        "baseline", [one.baseline and (one.baseline.manifest, one.baseline.manifest.recipe) for one in of_ranks]
    )
    first = next((one for one in of_ranks if one.baseline), of_ranks[0])
    baseline = first.baseline
    # A rank that names no baseline has not read the project's settings, so it only must not differ from them.
    settings_of_ranks = [
        one.settings if one.baseline or not baseline else first.settings.extended(one.settings) for one in of_ranks
    ]
    formats = [one.trainer_format for one in of_ranks]
    _require_same("settings or trainer_format", list(zip(settings_of_ranks, formats, strict=True)))
    name = f"rollout model against {baseline.name}" if baseline else "rollout model"
    settings = first.settings.for_baseline(baseline.baseline_name if baseline else None)

    trainer, held = join_trainer([one.trainer for one in of_ranks])
    rollout = join_rollouts([one.rollouts for one in of_ranks], baseline, settings)
    require_mapping(Source(baseline.name if baseline else "the rollout model", rollout.manifest))
    plan = plan_for(rollout.manifest, trainer, settings, first.trainer_format or settings.trainer.format or "auto")
    # One rank words the findings, so that every rank has the same to the letter.
    outcomes = exchange.gather(_judge_layouts(plan, rollout, settings) if exchange.rank == 0 else {})[0]
    own_ranks = [rank for rank in rollout.ranks[exchange.rank] if rank is not None]
    check = SpreadCheck(plan, held, exchange.rank, own_ranks)
    prepared = _Prepared(name, rollout, settings, outcomes, check, baseline is not None and baseline.manifest.predicted)
    if len(of_ranks) < first.world_size:
        _require_every_name(_report(prepared, {}, allow_partial=True), len(of_ranks), first.world_size)
    return prepared


def _judge_layouts(plan: Plan, rollout: Rollout, settings: Settings) -> dict[str, Outcome]:
    outcomes = {"mapping entries": check_mapping(rollout.manifest, plan, settings)}
    outcomes |= against_trainer(plan, settings, already_cast=True)
    shapes = outcomes["trainer shapes"]
    shapes.conversions = {}  # the sync has already made them
    if rollout.layout.compared or rollout.layout.undecided:
        return {"layout": rollout.layout, **outcomes}
    shapes.notices += rollout.layout.notices
    return outcomes


def _require_every_name(report: CheckReport, group_size: int, world_size: int) -> None:
    """Nothing in a pipeline stage's or an expert rank's tensors shows that there are others."""
    if any(finding.rule == "missing-in-trainer" for finding in report.findings):
        raise SnapshotError(
            f"the trainer may not be whole: this call spans {group_size} of the job's {world_size} ranks, and the "
            f"others may hold what these lack. Give the group of all the trainer's ranks\n\n{report}"
        )


def _report(prepared: _Prepared, more: dict[str, Outcome], *, allow_partial: bool) -> CheckReport:
    return CheckReport(
        prepared.name,
        prepared.outcomes | more,
        predicted=prepared.predicted_baseline,
        notices=prepared.rollout.manifest.provenance.notes,
        allow_partial=allow_partial,
        known=prepared.settings.known,
    )
