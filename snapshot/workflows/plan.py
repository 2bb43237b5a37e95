"""A plan as callers get it: checked first, so that it hands out no copies unless they are the whole sync."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from snapshot.core.copies import Copy
from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Causes, Outcome
from snapshot.core.settings import Settings
from snapshot.distributed.cache import SharedCache
from snapshot.distributed.group import Group
from snapshot.engines.rollout import open_rollout
from snapshot.planning.plan import Cause, Plan
from snapshot.planning.ties import Pair
from snapshot.report.plan_report import plan_text
from snapshot.report.reports import CheckReport
from snapshot.trainers.trainer import Trainer
from snapshot.workflows.checked_plan import CheckedPlan, require_mapping
from snapshot.workflows.sources import Source
from snapshot.workflows.trainers import OpenTrainer, open_trainer, plan_for, ties_by_value

if TYPE_CHECKING:
    from snapshot.sending.loading import Loader
    from snapshot.sending.reader import TrainerReader
    from snapshot.weights.numbers import Array


@dataclass
class _Planned:
    """The plan for one layout of the trainer, with all that follows from it alone."""

    checked: CheckedPlan
    loaders: dict[int, Loader] = field(default_factory=dict)
    dtypes_to_fit: dict[str, set[str]] | None = None


class SyncPlan:
    """What a sync must copy, as `snapshot.plan` returns it. `str()` shows the plan, or why there is none.

    `apply` and `load` take the trainer again at each step. They plan anew only if its names, shapes, shards, tied
    weights or adapters have changed.

    Attributes:
        ok (bool): Whether the plan fills every rollout tensor and has no errors.
        report (CheckReport): The findings of checking the trainer against the rollout model.
    """

    def __init__(
        self, source: Source, trainer: Any, settings: Settings, trainer_format: str | None, adapter: Any, group: Group
    ) -> None:
        require_mapping(source)
        self._source, self.settings, self._adapter = source, settings.for_baseline(source.baseline_name), adapter
        self._format = trainer_format or self.settings.trainer.format or "auto"
        self._cache: SharedCache[Trainer | None, _Planned] = SharedCache()
        group.gather(None)  # FSDP1's `state_dict()` is a collective, which a rank that has failed would never join
        opened = open_trainer(trainer, self.settings, adapter)
        planned, self.report = self._planned(opened, group, None)
        self.plan = planned.checked.plan
        # A checkpoint's tensors hold no memory. A live model is not kept, so that it can be freed or offloaded.
        self.checkpoint = opened if self.plan.trainer.origin.in_files else OpenTrainer(opened.trainer)

    @property
    def ok(self) -> bool:
        return self.report.ok

    def copies(self, rank: int) -> list[Copy]:
        """List the copies that fill one rollout rank.

        In a tensor that they fill, whatever none of them writes is zero padding. Leave a tensor that the engine fills
        by itself as it is, such as vLLM's `_k_scale`: it has no copies.

        Args:
            rank: The rollout rank.

        Returns:
            One `Copy` for each slice.

        Raises:
            SnapshotError: The plan is not `ok`, or there is no such rank.

        Examples:
            >>> copies = snapshot.plan("tiny", trainer).copies(0)
            >>> [copy.name for copy in copies if copy.key == "model.norm.weight"]
            ['model.norm.weight']
        """
        _require_ok(self.report)
        return self.plan.for_sender(self.plan.copies(rank))

    def apply(self, trainer_tensors: Any, rank: int | None, group: Any = None) -> Generator[tuple[str, Array]]:
        """Make one rollout rank's tensors, one at a time, for your own transport to send.

        Args:
            trainer_tensors: A live model, its sharded state dict, a dict of tensors or a checkpoint's path.
            rank: The rollout rank, or None in a process that only supplies its shards.
            group: The process group of a sharded trainer. With one, every rank must call, and take all its pairs.

        Returns:
            Pairs of a rollout key and a numpy array, which is already sharded, cast and quantized.

        Raises:
            SnapshotError: The plan is not `ok`, a shard is missing, or a value is NaN or infinite.

        Examples:
            >>> arrays = dict(snapshot.plan("tiny", trainer).apply(trainer, rank=0))
            >>> arrays.keys() == rollout_model.state_dict().keys()
            True
        """
        pairs = self._converted(trainer_tensors, rank, Group(group))
        # Once it has started, a generator that is dropped can tell the other ranks. Faults of the plan raise here.
        next(pairs, None)
        return pairs

    def _converted(self, trainer: Any, rank: int | None, ranks: Group) -> Generator[Any]:
        """It yields None when it is ready, and then the pairs. Without a rank, it only serves the others."""
        from snapshot.sending.converting import convert_tensors  # it needs numpy

        with ranks.together():
            reader = self.reader(open_trainer(trainer, self.settings, self._adapter), rank, ranks, "apply")[1]
            ranks.gather(None)  # no rank hands out a tensor until all have found no fault
            if rank is not None:
                yield None
                yield from convert_tensors(reader, reader.plan.of_rank(rank), rank)
            reader.transfer.finish()

    def load(self, rollout_model: Any, trainer: Any, rank: int | None, group: Any = None) -> None:
        """Write the trainer's values into one rollout rank, in place and on its device. Addresses stay the same.

        Args:
            rollout_model: This process's rollout model or dict of tensors, or None if it only supplies its shards.
            trainer: A live model, its sharded state dict, a dict of tensors or a checkpoint's path.
            rank: The rank of `rollout_model`, or None if there is none.
            group: The process group of a sharded trainer. With one, every rank must call; all return or all raise.

        Raises:
            SnapshotError: The plan does not fit either side, or a value is NaN or infinite. Nothing has been written.

        Examples:
            >>> snapshot.plan("tiny", trainer).load(rollout_model, trainer, rank=0)
        """
        from snapshot.sending.loading import (  # it needs numpy
            Loader,
            dtypes_to_fit,
            require_own_tensors,
            require_sendable,
        )

        ranks = Group(group)
        with ranks.together():
            opened = open_trainer(trainer, self.settings, self._adapter)  # first, since FSDP1 makes it a collective
            if (rollout_model is None) != (rank is None):
                raise SnapshotError("give both rollout_model and rank, or None for both")
            planned, reader = self.reader(opened, rank, ranks, "load")
            if rank is not None:
                if rank not in planned.loaders:
                    planned.loaders[rank] = Loader(planned.checked.plan, rank)
                rollout = open_rollout(rollout_model)
                require_own_tensors(rollout_model)
                rollout.require_loadable()
                weights = rollout.weights
                planned.loaders[rank].require_fit(weights)
                in_place = planned.loaders[rank].require_own_memory(weights, opened.weights or {}, reader)
            planned.dtypes_to_fit = planned.dtypes_to_fit or dtypes_to_fit(planned.checked.plan)
            require_sendable(reader, planned.dtypes_to_fit)
            if not any(ranks.gather(rank is not None)):  # no rank writes until all have found no fault
                raise SnapshotError("no process was given a rollout model, so nothing was loaded")
            if rank is not None:
                planned.loaders[rank].write(reader, weights, in_place)
                rollout.post_process()
            reader.transfer.finish()

    def reader(
        self, opened: OpenTrainer, rank: int | None, group: Group, needed_by: str
    ) -> tuple[_Planned, TrainerReader]:
        """A collective. It raises unless the trainer, as it is now, is whole and has a plan that passes."""
        from snapshot.sending.reader import TrainerReader  # these need numpy
        from snapshot.verify.zeros import zero_weights
        from snapshot.workflows.verification import require_whole_trainer

        _require_ok(self.report)
        if rank is not None or group.size == 1:
            self.plan.manifest.rank(rank)  # type: ignore[arg-type]
        weights = opened.require_weights(needed_by)
        planned, report = self._planned(opened, group, self.plan.trainer)
        _require_ok(report)
        require_whole_trainer(planned.checked.plan)
        reader = TrainerReader(planned.checked.plan, weights, group)
        if reason := zero_weights(planned.checked.plan, reader.weights):
            raise SnapshotError(reason)
        reader.require_equal_replicas()
        return planned, reader

    def _planned(self, opened: OpenTrainer, group: Group, first: Trainer | None) -> tuple[_Planned, CheckReport]:
        planned = self._cache.get(group, opened.trainer, lambda: self._make(group.gather(opened.trainer), first))
        return planned, self._report(planned.checked, ties_by_value(planned.checked.plan, opened.weights, group))

    def _make(self, of_ranks: Sequence[Trainer | None], first: Trainer | None) -> _Planned:
        if first is not None:
            of_ranks = [trainer and _like_first(trainer, first) for trainer in of_ranks]
        adapters = first.adapters if first else ()
        plan = plan_for(self._source.manifest, of_ranks, self.settings, self._format, adapters)
        return _Planned(CheckedPlan(plan, self.settings, lists_conversions=True))

    def _report(self, checked: CheckedPlan, equal_by_value: Mapping[Pair, bool]) -> CheckReport:
        plan, outcomes = checked.plan, checked.outcomes(equal_by_value)
        shapes = replace(outcomes["trainer shapes"], partial=[])  # no option allows an unresolved key in a plan
        return CheckReport(
            self._source.name,
            outcomes | {"trainer shapes": shapes, "planned keys": _unresolved_keys(plan, shapes)},
            ranks=len(plan.manifest.views),
            predicted=plan.manifest.predicted or plan.trainer.origin.predicted,
            notices=plan.manifest.provenance.notes,
            known=self.settings.known,
            allow_partial=None,
            source_file=self._source.file,
        )

    def __str__(self) -> str:
        return plan_text(self.plan, self.report) if self.ok else str(self.report)

    def __bool__(self) -> bool:
        raise TypeError("a plan has no truth value; use plan.ok")


def _require_ok(report: CheckReport) -> None:
    if not report.ok:
        raise SnapshotError(f"the plan is incomplete, so it cannot be run:\n{report}")


def _like_first(trainer: Trainer, first: Trainer) -> Trainer:
    """What bare tensors cannot tell is as it was for the plan's own trainer: their config, and their framework."""
    if trainer.origin.in_files:
        return trainer
    origin = trainer.origin
    if origin.is_bare and first.is_tensor_parallel:  # then they may have been gathered from its shards
        origin = origin._replace(under_tensor_parallelism=True)
    shapes = {name: meta.shape for name, meta in trainer.tensors.items()}
    # Under other names or shapes, they may well be another framework's.
    if origin.framework is None and all(shapes.get(name) == meta.shape for name, meta in first.tensors.items()):
        origin = origin._replace(framework=first.origin.framework, evidence=first.origin.evidence)
    return replace(trainer, origin=origin, config=trainer.config or first.config)


def _unresolved_keys(plan: Plan, shapes: Outcome) -> Outcome:
    """No declaration allows one: a sender would fill that tensor with zeros."""
    reported = {key for finding in shapes.findings if finding.rule == "not-checked" for key in finding.keys}
    causes = Causes(len(plan.manifest.views))
    keys = {target.key for target in plan if target.unresolved}
    for target in plan:
        if target.unresolved and target.unresolved.cause is not Cause.FAULT and target.key not in reported:
            causes.add("not-checked", f"not planned: {target.unresolved.message}", target.key, target.ranks)
    outcome = Outcome(causes.findings(), len(plan.targets) - len(keys))
    if keys:
        outcome.undecided.append(f"the plan cannot say how {len(keys)} tensor(s) are filled, such as {min(keys)}")
    return outcome
