"""A plan as callers get it: checked first, so that it hands out no copies unless they are the whole sync."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from snapshot.core.copies import Copy
from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Causes, Outcome
from snapshot.core.settings import Settings
from snapshot.report.plan_report import plan_text
from snapshot.report.reports import CheckReport
from snapshot.rules.expert_lists import with_whole_lists
from snapshot.sync.derived import labelled
from snapshot.sync.plan import Plan
from snapshot.workflows.check import against_trainer, check_mapping, require_mapping
from snapshot.workflows.sources import Source
from snapshot.workflows.trainers import live_trainer, plan_for, tensors_of_trainer

if TYPE_CHECKING:
    from snapshot.tensors.data import Array


class SyncPlan:
    """What a sync must copy. `str()` is the plan, folded; or, unless it is `ok`, what stands in its way."""

    def __init__(self, plan: Plan, report: CheckReport, plan_again: Callable[[Any], SyncPlan]) -> None:
        self.plan, self.report = plan, report
        self._plan_again = plan_again  # for another trainer, with the same options

    @property
    def ok(self) -> bool:
        return self.report.ok

    def copies(self, rank: int) -> list[Copy]:
        """Every copy for the rank's tensors. What none of them writes is zero."""
        self.require_ok()
        return labelled(self.plan.copies(rank), self.plan.trainer.derived)

    def apply(self, trainer_tensors: Any, rank: int) -> Iterator[tuple[str, Array]]:
        """Each key of the rank with its numpy array, cast and quantized, one at a time.

        `trainer_tensors` is a model, a mapping of name to tensor, or a checkpoint's path. It is planned anew, since
        its names, shards, ties and adapters need not be those of this plan's trainer, or of the step before.
        """
        from snapshot.sync.applying import apply_plan  # it needs numpy

        self.require_ok()
        self.plan.manifest.rank(rank)  # a rank that does not exist is refused now, and not at the first array
        is_path = isinstance(trainer_tensors, str | os.PathLike)
        own = self._plan_again(trainer_tensors if is_path else live_trainer(trainer_tensors, self.plan.trainer))
        own.require_ok()
        return apply_plan(own.plan, tensors_of_trainer(own.plan, "apply"), rank)

    def require_ok(self) -> None:
        if not self.ok:
            raise SnapshotError(f"the plan is not whole, so it cannot be carried out:\n{self.report}")

    def __str__(self) -> str:
        return plan_text(self.plan, self.report) if self.ok else str(self.report)

    def __bool__(self) -> bool:
        raise TypeError("a plan is neither true nor false; use its `ok`")


def make_sync_plan(
    source: Source, trainer: Any, settings: Settings, trainer_format: str | None, adapter: Any = None
) -> SyncPlan:
    plan_again = partial(make_sync_plan, source, settings=settings, trainer_format=trainer_format, adapter=adapter)
    manifest, settings = with_whole_lists(source.manifest), settings.for_baseline(source.baseline_name)
    require_mapping(source)
    plan = plan_for(manifest, trainer, settings, trainer_format or settings.trainer.format or "auto", adapter)
    outcomes = {"mapping entries": check_mapping(manifest, plan, settings), **against_trainer(plan, settings)}
    outcomes["trainer shapes"].partial.clear()  # no option excuses a gap in a plan
    outcomes["planned keys"] = _planned(plan, outcomes["trainer shapes"])
    report = CheckReport(
        source.name,
        outcomes,
        predicted=manifest.predicted or plan.trainer.predicted,
        notices=manifest.provenance.notes,
        known=settings.known,
        source_file=source.file,
    )
    return SyncPlan(plan, report, plan_again)


def _planned(plan: Plan, shapes: Outcome) -> Outcome:
    """A gap is never excused, not even by a declaration: a sender would fill that tensor with zeros."""
    said = {key for finding in shapes.findings if finding.rule == "not-checked" for key in finding.keys}
    causes = Causes(len(plan.manifest.views))
    gaps = {supply.key for supply in plan if supply.gap}
    for supply in plan:
        if supply.gap and supply.gap.cause != "fault" and supply.key not in said:
            causes.add("not-checked", f"not planned: {supply.gap.message}", supply.key, supply.ranks)
    outcome = Outcome(causes.findings(), len(plan.supplies) - len(gaps))
    if gaps:
        outcome.undecided.append(f"the plan cannot say how {len(gaps)} tensor(s) are filled, such as {min(gaps)}")
    return outcome
