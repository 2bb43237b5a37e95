"""`assert_matches`: a live model against a baseline, with one verdict for all ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from snapshot.compare.advice import with_advice
from snapshot.compare.comparison import compare
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, RequestedPrediction
from snapshot.core.settings import Settings
from snapshot.distributed.group import on_every_rank
from snapshot.engines.live import capture_model
from snapshot.launch.places import local_rank
from snapshot.report.reports import DiffReport
from snapshot.workflows.sources import Source, as_source

_ONE_RANK = "To compare rank N, pass snapshot.load(NAME).rank(N) as the baseline"


def guard_report(
    model: Any,
    baseline: Any,
    read_settings: Callable[[], Settings],
    *,
    trainer_degree: int | None,
    group: Any,
    fail_on: str,
    allow_partial: bool,
) -> DiffReport:
    def read() -> tuple[Source, Settings, str, bool]:
        if isinstance(model, list | tuple):
            raise SnapshotError(f"assert_matches takes one rank's model or dict of tensors, not a list. {_ONE_RANK}")
        settings = read_settings()
        return as_source(baseline, settings.baselines_dir, "baseline"), settings, fail_on, allow_partial

    if group is None:
        source, settings, *_ = read()
    else:
        # A file that one node lacks must stop every rank, and all must then judge by the same terms.
        terms = on_every_rank(read, group)
        source, settings, fail_on, allow_partial = terms[0]
        if others := [rank for rank, (other, *_) in enumerate(terms) if other.manifest != source.manifest]:
            raise SnapshotError(f"rank {others[0]} and rank 0 read different baselines for {source.name}")
    expected, name = source.manifest, source.name
    if group is None and len(expected.views) > 1:
        rank = local_rank(model, len(expected.views), _ONE_RANK)
        expected, name = expected.rank(rank), f"{name} (rank {rank})"
    if isinstance(model, Manifest):
        actual = model
    else:
        digests = "digests" in expected.holds
        actual = capture_model(
            model,
            trainer_degree=trainer_degree,
            digests=digests,
            group=group,
            refuse_stale=True,
            trace_like=next(iter(expected.traces), None),
        )
    comparison = compare(expected, actual, old_name=name, new_name="model")
    return DiffReport(
        [with_advice(replace(comparison, baseline=source.baseline_name), expected, actual, settings)],
        fail_on=fail_on,
        allow_partial=allow_partial,
        allow_prediction=isinstance(actual, RequestedPrediction),
        known=settings.known,
    )
