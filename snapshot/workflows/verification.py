"""Verifies values for `check --values` and `assert_synced` alike, and carries the verifier's inputs between ranks."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from snapshot.core.findings import Outcome
from snapshot.core.patterns import natural_key, split_indices
from snapshot.core.shards import require_complete
from snapshot.distributed.group import Group, name_ranks
from snapshot.planning.plan import Plan
from snapshot.sending.reader import TrainerReader
from snapshot.verify.checksums import (
    RolloutChecksums,
    rollout_checksums,
    trainer_checksums,
    trainer_share,
    with_aliases,
)
from snapshot.verify.faults import Fault
from snapshot.verify.parts import Parts
from snapshot.verify.result import Replica, Result
from snapshot.verify.stale import MOST_REMEMBERED, MOST_REMEMBERED_BYTES, Passed, find_stale
from snapshot.verify.values import RowSample, ValueComparer
from snapshot.verify.verifier import NOT_THE_TRAINERS, verify
from snapshot.weights.tensor import Weights

_MOST_EXPLAINED = 8  # keys, in a running job
_LARGEST_EXPLAINED = 1 << 26  # elements of one matrix
_GIVE_THE_GROUP = "Give the group of all its ranks to plan.apply, plan.load or assert_synced"
_FEW_FAULTS = 16  # with more, the whole sync is likely stale, and no other tensor would explain them


def require_whole_trainer(plan: Plan, remedy: str = _GIVE_THE_GROUP) -> None:
    stored = {name: plan.trainer.stored(name) for name in plan.stored_sources}
    require_complete(stored, stored, remedy)


@dataclass
class _Steps:
    """A step lasts for as long as the rollout model's values stay the same."""

    latest: deque[Passed] = field(default_factory=lambda: deque(maxlen=MOST_REMEMBERED))
    count: int = 0
    of_calls: dict[str, int] = field(default_factory=dict)  # the step at which each list of checksums passed


class History:
    """The calls that have passed in this process, for each layout of a rollout model. It keeps checksums alone."""

    _passed: ClassVar[dict[str, _Steps]] = {}

    def __init__(self, call: str | None = None) -> None:
        """`call` identifies the rollout model's checksums, if they were carried here."""
        self._call = call
        self._pending: tuple[_Steps, Passed] | None = None

    def find_stale(
        self, result: Result, parts: Parts, rollouts: Sequence[RolloutChecksums], group: Group
    ) -> Container[tuple[Replica, str]]:
        """A collective, which adds to the result. Rank 0's history counts, so that all ranks agree."""
        post = None
        if group.rank == 0:
            steps = self._passed.setdefault(parts.fingerprint, _Steps())
            staleness = find_stale(result, parts, rollouts, steps.latest)
            post, self._pending = staleness[:2], (steps, staleness.state)
            if self._call in steps.of_calls:
                again = "the rollout model's checksums were compared before"
                if steps.of_calls[self._call] < steps.count:
                    result.undecided.append(f"{again}, at an earlier step. Take new checksums after each sync")
                else:
                    result.notices.append(f"{again}, so this call says nothing about any sync since then")
        faults, notices = group.gather(post)[0]  # type: ignore[misc]
        result.faults |= faults
        result.notices += notices
        return set(faults)

    def remember(self) -> None:
        """The call has passed."""
        if self._pending is None:
            return
        steps, state = self._pending
        last = steps.latest[0] if steps.latest else {}
        if all(rank in last and np.array_equal(last[rank].sums, state[rank].sums) for rank in state):
            steps.latest[0] = state
        else:
            steps.latest.appendleft(state)
            steps.count += 1
        size = sum(of_rank.nbytes for of_rank in state.values())
        while len(steps.latest) > max(1, MOST_REMEMBERED_BYTES // size):
            steps.latest.pop()
        if self._call is not None:
            steps.of_calls[self._call] = steps.count


class Verification:
    """One process's share of the work. It follows from the layouts alone, so it serves every step."""

    def __init__(self, plan: Plan, process: int = 0, *, explains_all: bool = False) -> None:
        require_whole_trainer(plan)
        self.plan, self.explains_all = plan, explains_all
        self.parts = Parts(plan)
        self.computed = {target.key for target in plan if target.is_computed and target.resolved_route}
        self.share = trainer_share(plan, self.parts, process)

    def run(
        self,
        trainer: Weights,
        rollouts: Mapping[int, Weights],
        group: Group,
        sample: RowSample,
        history: History | None = None,
    ) -> Outcome:
        """A collective. It takes this process's own tensors, and gives every rank the same outcome."""
        plan, parts, reader = self.plan, self.parts, TrainerReader(self.plan, trainer, group)
        rollouts = {rank: with_aliases(plan.manifest.views[rank], weights) for rank, weights in rollouts.items()}
        with np.errstate(all="ignore"):  # NaN and overflow are findings, not warnings
            local = [rollout_checksums(parts, rollouts[rank], rank, group.rank, self.computed) for rank in rollouts]
            posts = group.gather((trainer_checksums(reader, parts, self.share), local))
            of_rollouts = [one for _, of_process in posts for one in of_process]
            result = verify(plan, parts, [of_trainer for of_trainer, _ in posts], of_rollouts)
            comparer = ValueComparer(reader, rollouts)
            present = {one.rank: rollouts[one.rank].keys() - one.absent.keys() for one in local}
            self._compare_values(result, comparer, present, sample)
            stale = history.find_stale(result, parts, of_rollouts, group) if history else set()
            self._explain(result, comparer, stale)
        if result.faults and group.size > 1:
            processes = sorted({replica.process for replica, _ in result.faults})
            result.notices.append(f"the wrong values are on the group's {name_ranks(processes)}")
        return result.outcome()

    def _compare_values(
        self, result: Result, comparer: ValueComparer, present: Mapping[int, set[str]], sample: RowSample
    ) -> None:
        """Of the keys that checksums left unchecked, and those that only projections were compared for."""
        group = comparer.reader.group
        comparable: dict[str, list[int]] = defaultdict(list)
        unresolved: dict[str, list[int]] = defaultdict(list)
        for rank, keys in present.items():
            for key in sorted(keys & {*result.unchecked(Replica(rank, group.rank)), *self.computed}):
                (comparable if self.plan.target(key, rank).resolved_route else unresolved)[key].append(rank)
        agreement = comparer.compare(comparable, sample)
        suspects = {
            (key, rank): faults
            for key, ranks in unresolved.items()
            for target in self.plan.targets[key]
            for rank, faults in comparer.look_at_unresolved(target, [n for n in ranks if n in target.ranks]).items()
        }
        comparer.reader.transfer.finish()
        posts = group.gather((agreement, suspects))
        result.like_frozen.clear()
        result.by_projection.clear()
        for process, (agreement, suspects) in enumerate(posts):
            result.like_frozen |= agreement.like_frozen
            for (key, rank), agrees in agreement.agrees.items():
                replica = Replica(rank, process)
                if not agrees:
                    result.record(replica, key, [Fault(NOT_THE_TRAINERS, key, rank, None)])
                elif sample.step == 1 or (replica, key) not in result.faults:  # a sample cannot clear a fault
                    result.record(replica, key)
            for (key, rank), faults in suspects.items():
                result.add_faults(Replica(rank, process), key, faults)
        if sample.step > 1 and any(agreement.agrees for agreement, _ in posts):
            result.notices.append(
                f"sampled: of the quantized and merged tensors, one row in {sample.step} was compared by value, and "
                "at least one. The next call takes other rows"
            )

    def _explain(self, result: Result, comparer: ValueComparer, stale: Container[tuple[Replica, str]]) -> None:
        """Of the replicas that are wrong in a key, the first says why."""
        group, plan = comparer.reader.group, self.plan
        first_replicas = {
            (key, replica.rank): replica for replica, key in reversed(result.faults) if (replica, key) not in stale
        }
        sizes = {
            key: math.prod(route.shape[route.stacked :])
            for key, rank in first_replicas
            if (route := plan.target(key, rank).resolved_route) and key not in result.replica_mismatches
        }
        if not sizes:
            return
        keys = list(sizes) if self.explains_all else _few(key for key in sizes if sizes[key] <= _LARGEST_EXPLAINED)
        explained = {}
        for number, key in enumerate(sorted(keys, key=natural_key)):
            ranks = [rank for rank in comparer.rollouts if first_replicas.get((key, rank)) == (rank, group.rank)]
            looks_elsewhere = group.size == 1 and number < _FEW_FAULTS
            for rank, faults in comparer.explain(key, ranks, looks_elsewhere=looks_elsewhere).items():
                explained[Replica(rank, group.rank), key] = faults
        comparer.reader.transfer.finish()
        for post in group.gather(explained):
            for (replica, key), faults in post.items():
                result.add_faults(replica, key, faults)
        if len(keys) < len(sizes):
            result.notices.append(
                f"only {len(keys)} wrong tensor(s) of a moderate size were examined for a cause; `snapshot check "
                "--values` examines all"
            )


def _few(keys: Iterable[str]) -> list[str]:
    """One key of each kind before a second layer's."""
    kinds: dict[object, list[str]] = defaultdict(list)
    for key in sorted(keys, key=natural_key):
        kinds[split_indices(key)[0]].append(key)
    ranked = sorted((n, order, key) for order, alike in enumerate(kinds.values()) for n, key in enumerate(alike))
    return [key for *_, key in ranked[:_MOST_EXPLAINED]]
