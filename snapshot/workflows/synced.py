"""`assert_synced`: do the live rollout ranks hold what the live trainer's ranks do? One report for all ranks."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Outcome
from snapshot.core.settings import Settings
from snapshot.distributed.cache import SharedCache
from snapshot.distributed.group import Group
from snapshot.formats.manifest_writer import to_json
from snapshot.launch.places import launcher_place
from snapshot.report.reports import CheckReport
from snapshot.trainers.trainer import Trainer
from snapshot.verify.values import RowSample
from snapshot.weights.tensor import Weights
from snapshot.workflows.carried import carried_report
from snapshot.workflows.checked_plan import CheckedPlan, require_mapping
from snapshot.workflows.checksums import ChecksumOptions, is_checksums
from snapshot.workflows.rollouts import Rollout, RolloutRank, join_rollouts, read_rollouts
from snapshot.workflows.sources import Source, baseline_of_job
from snapshot.workflows.trainers import open_trainer, plan_for, ties_by_value
from snapshot.workflows.verification import History, Verification


class _Layouts(NamedTuple):
    """All that one rank brings to the plan. The plan may depend on nothing else."""

    rollouts: list[RolloutRank]
    trainer: Trainer | None
    baseline: Source | None
    context: list[Any]  # what the equality of its manifests leaves out
    settings: Settings
    trainer_format: str | None
    world_size: int


@dataclass
class _Prepared:
    """What follows from the layouts alone. It keeps no tensor."""

    name: str
    rollout: Rollout
    checked: CheckedPlan
    verification: Verification
    predicted_baseline: bool
    absent_ranks: int  # of the job, which are not in this call
    sampled_calls: int = 0


_prepared: SharedCache[_Layouts, _Prepared] = SharedCache()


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
    ranks = Group(group)
    with ranks.together():
        step, settings = _step(sample), read_settings()
        source = baseline_of_job(baseline, settings.baselines_dir)
        is_carried = is_checksums(rollout_model) or is_checksums(trainer)
        posts = ranks.gather((step, bool(allow_partial), is_carried))
        _require_same("sample or allow_partial", [post[:2] for post in posts])
        if any(post[2] for post in posts):
            options = ChecksumOptions(source, settings, trainer_format, trainer_degree)
            return carried_report(rollout_model, trainer, options, ranks, allow_partial=allow_partial)
        opened = open_trainer(trainer, settings)  # first, since FSDP1 makes it a collective
        models = read_rollouts(rollout_model, trainer_degree, plans_for_it=True)
        weights = opened.require_weights("assert_synced")

        manifests = [*(model.manifest for model, _ in models), *([source.manifest] if source else [])]
        layouts = _Layouts(
            [model for model, _ in models],
            opened.trainer,
            source and source._replace(baseline=None),
            [(manifest.provenance, manifest.recipe) for manifest in manifests],
            replace(settings, baselines_dir=Settings.baselines_dir),  # it may differ from node to node
            trainer_format,
            (launcher_place() or (0, 1))[1],
        )
        prepared = _prepared.get(ranks, layouts, lambda: _prepare(_gather(layouts, ranks), ranks))
        outcomes = _layout_outcomes(prepared, weights, ranks)
        row_sample = RowSample(step, prepared.sampled_calls)
        prepared.sampled_calls += step > 1
        rollouts = prepared.rollout.by_rank(ranks.rank, [tensors for _, tensors in models])
        values = prepared.verification.run(weights, rollouts, ranks, row_sample, history := History())
        report = _report(prepared, outcomes | {"values": values}, allow_partial=allow_partial)
    if report.ok:
        history.remember()
    return report


def _step(sample: Any) -> int:
    if sample is None:
        return 1
    if isinstance(sample, bool) or not isinstance(sample, Real) or not 0 < float(sample) <= 1:
        raise SnapshotError(
            f"sample is the fraction of rows to compare, and must be above 0 and at most 1; found {sample!r}"
        )
    return int(min(1 / float(sample) + 1e-6, 2**31))


def _require_same(what: str, of_ranks: Sequence[Any]) -> None:
    given = {rank: value for rank, value in enumerate(of_ranks) if value is not None}
    first = next(iter(given), 0)
    if others := [rank for rank, value in given.items() if value != given[first]]:
        raise SnapshotError(f"rank {others[0]} was given a different {what} from rank {first}")


def _gather(own: _Layouts, group: Group) -> list[_Layouts]:
    """Every rank's layouts. A manifest can have a hundred thousand names, so one that ranks share travels once."""
    if group.size == 1:
        return [own]
    manifests = [*(model.manifest for model in own.rollouts), *([own.baseline.manifest] if own.baseline else [])]
    digests = {id(manifest): hashlib.sha256(to_json(manifest).encode()).digest() for manifest in manifests}
    by_digest = {digests[id(manifest)]: manifest for manifest in manifests}
    earlier = {digest for of_rank in group.gather(list(by_digest))[: group.rank] for digest in of_rank}
    new = {digest: manifest for digest, manifest in by_digest.items() if digest not in earlier}
    posts = group.gather((_with_manifests(own, lambda manifest: digests[id(manifest)]), new))
    by_digest = {digest: manifest for _, sent in posts for digest, manifest in sent.items()} | by_digest
    return [_with_manifests(layouts, by_digest.__getitem__) for layouts, _ in posts]


def _with_manifests(layouts: _Layouts, exchange: Callable[[Any], Any]) -> _Layouts:
    rollouts = [model._replace(manifest=exchange(model.manifest)) for model in layouts.rollouts]
    baseline = layouts.baseline and layouts.baseline._replace(manifest=exchange(layouts.baseline.manifest))
    return layouts._replace(rollouts=rollouts, baseline=baseline, context=[])


def _prepare(of_ranks: Sequence[_Layouts], group: Group) -> _Prepared:
    baselines = [one.baseline and (one.baseline.manifest, one.baseline.manifest.recipe) for one in of_ranks]
    _require_same("baseline", baselines)
    first = next((one for one in of_ranks if one.baseline), of_ranks[0])
    baseline = first.baseline
    # A rank that names no baseline has not read the project's settings, so it only must not differ from them.
    given = [
        one.settings if one.baseline or not baseline else first.settings.extended(one.settings) for one in of_ranks
    ]
    _require_same("settings or trainer_format", list(zip(given, (one.trainer_format for one in of_ranks), strict=True)))
    settings = first.settings.for_baseline(baseline.baseline_name if baseline else None)

    rollout = join_rollouts([one.rollouts for one in of_ranks], baseline, settings)
    require_mapping(Source(baseline.name if baseline else "the rollout model", rollout.manifest))
    trainer_format = first.trainer_format or settings.trainer.format or "auto"
    plan = plan_for(rollout.manifest, [one.trainer for one in of_ranks], settings, trainer_format)
    return _Prepared(
        f"rollout model against {baseline.name}" if baseline else "rollout model",
        rollout,
        CheckedPlan(plan, settings),
        Verification(plan, group.rank),
        baseline is not None and baseline.manifest.predicted,
        max(first.world_size - group.size, 0),
    )


def _layout_outcomes(prepared: _Prepared, weights: Weights, group: Group) -> dict[str, Outcome]:
    """A collective. One rank words the findings, so that every rank has the same to the letter."""
    equal = ties_by_value(prepared.checked.plan, weights, group)
    outcomes = group.gather(prepared.checked.outcomes(equal) if group.rank == 0 else {})[0]
    outcomes = {"layout": prepared.rollout.layout, **outcomes}
    if prepared.absent_ranks:  # nothing in a pipeline stage's or an expert rank's tensors shows that there are others
        report = _report(prepared, outcomes, allow_partial=True)
        if any(finding.rule == "missing-in-trainer" for finding in report.findings):
            raise SnapshotError(
                f"the trainer may be incomplete: this call spans {group.size} of the job's "
                f"{group.size + prepared.absent_ranks} ranks, and the others may have the missing tensors. Give the "
                f"group of all the trainer's ranks\n\n{report}"
            )
    return outcomes


def _report(prepared: _Prepared, outcomes: dict[str, Outcome], *, allow_partial: bool) -> CheckReport:
    return CheckReport(
        prepared.name,
        outcomes,
        ranks=len(prepared.rollout.manifest.views),
        predicted=prepared.predicted_baseline,
        notices=prepared.rollout.manifest.provenance.notes,
        allow_partial=allow_partial,
        known=prepared.checked.settings.known,
    )
