"""`assert_matches`: a live model against a baseline, with one verdict for all ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, RequestedPrediction
from snapshot.core.settings import Settings
from snapshot.distributed.group import on_every_rank
from snapshot.engines.live import capture_model
from snapshot.launch.places import local_rank
from snapshot.report.reports import DiffReport
from snapshot.workflows.gate import compare_with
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
    if group is None and len(source.manifest.views) > 1:
        rank = local_rank(model, len(source.manifest.views), _ONE_RANK)
        source = source._replace(name=f"{source.name} (rank {rank})", manifest=source.manifest.rank(rank))
    if isinstance(model, Manifest):
        actual = model
    else:
        actual = capture_model(
            model,
            trainer_degree=trainer_degree,
            digests="digests" in source.manifest.holds,
            group=group,
            refuse_stale=True,
            trace_like=next(iter(source.manifest.traces), None),
        )
    return DiffReport(
        [compare_with(source, actual, "model", settings)],
        fail_on=fail_on,
        allow_partial=allow_partial,
        allow_prediction=isinstance(actual, RequestedPrediction),
        known=settings.known,
    )
