"""Verifies values for `check --values` and `assert_synced` alike, and carries the verifier's inputs between ranks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from snapshot.core.findings import Outcome
from snapshot.core.patterns import natural_key, split_indices
from snapshot.core.shards import require_complete
from snapshot.distributed.group import Group, name_ranks
from snapshot.planning.plan import Plan
from snapshot.sending.reader import TrainerReader
from snapshot.verify.checksums import rollout_checksums, trainer_checksums, trainer_share, with_aliases
from snapshot.verify.faults import Fault
from snapshot.verify.parts import Parts
from snapshot.verify.result import Replica, Result
from snapshot.verify.values import RowSample, ValueComparer
from snapshot.verify.verifier import NOT_THE_TRAINERS, verify
from snapshot.weights.tensor import Weights

_MOST_EXPLAINED = 8  # keys, in a running job
_LARGEST_EXPLAINED = 1 << 26  # elements of one matrix
_FEW_FAULTS = 16  # with more, the whole sync is likely stale, and no other tensor would explain them


def require_whole_trainer(plan: Plan) -> None:
    stored = {name: plan.trainer.stored(name) for name in plan.stored_sources}
    require_complete(stored, stored, "Give the group of all its ranks to plan.apply, plan.load or assert_synced")


class Verification:
    """One process's share of the work. It follows from the layouts alone, so it serves every step."""

    def __init__(self, plan: Plan, process: int = 0, *, explains_all: bool = False) -> None:
        require_whole_trainer(plan)
        self.plan, self.explains_all = plan, explains_all
        self.parts = Parts(plan)
        self.share = trainer_share(plan, self.parts, process)

    def run(self, trainer: Weights, rollouts: Mapping[int, Weights], group: Group, sample: RowSample) -> Outcome:
        """A collective. It takes this process's own tensors, and gives every rank the same outcome."""
        plan, reader = self.plan, TrainerReader(self.plan, trainer, group)
        rollouts = {rank: with_aliases(plan, rank, weights) for rank, weights in rollouts.items()}
        with np.errstate(all="ignore"):  # NaN and overflow are findings, not warnings
            own = [rollout_checksums(plan, self.parts, rollouts[rank], rank, group.rank) for rank in rollouts]
            posts = group.gather((trainer_checksums(reader, self.share), own))
            result = verify(plan, self.parts, [post[0] for post in posts], [one for post in posts for one in post[1]])
            comparer = ValueComparer(reader, rollouts)
            present = {one.rank: rollouts[one.rank].keys() - one.absent.keys() for one in own}
            self._compare_values(result, comparer, present, sample)
            self._explain(result, comparer)
        if result.faults and group.size > 1:
            processes = sorted({replica.process for replica, _ in result.faults})
            result.notices.append(f"the wrong values are on the group's {name_ranks(processes)}")
        return result.outcome()

    def _compare_values(
        self, result: Result, comparer: ValueComparer, present: Mapping[int, set[str]], sample: RowSample
    ) -> None:
        """Of the keys that checksums left unchecked."""
        group = comparer.reader.group
        comparable: dict[str, list[int]] = defaultdict(list)
        unresolved: dict[str, list[int]] = defaultdict(list)
        for rank, keys in present.items():
            for key in filter(keys.__contains__, result.unchecked(Replica(rank, group.rank))):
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
        for process, (agreement, suspects) in enumerate(posts):
            result.like_frozen |= agreement.like_frozen
            for (key, rank), agrees in agreement.agrees.items():
                result.record(Replica(rank, process), key, [] if agrees else [Fault(NOT_THE_TRAINERS, key, rank, None)])
            for (key, rank), faults in suspects.items():
                result.add_faults(Replica(rank, process), key, faults)
        if sample.step > 1 and any(agreement.agrees for agreement, _ in posts):
            result.notices.append(
                f"sampled: of the quantized and merged tensors, one row in {sample.step} was compared by value, and "
                "at least one. The next call takes other rows"
            )

    def _explain(self, result: Result, comparer: ValueComparer) -> None:
        """Of the replicas that are wrong in a key, the first says why."""
        group, plan = comparer.reader.group, self.plan
        first_replicas = {(key, replica.rank): replica for replica, key in reversed(result.faults)}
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
            result.notices.append(f"only {len(keys)} wrong tensor(s) of a moderate size were examined, to say why")


def _few(keys: Iterable[str]) -> list[str]:
    """One key of each kind before a second layer's."""
    kinds: dict[object, list[str]] = defaultdict(list)
    for key in sorted(keys, key=natural_key):
        kinds[split_indices(key)[0]].append(key)
    ranked = sorted((n, order, key) for order, alike in enumerate(kinds.values()) for n, key in enumerate(alike))
    return [key for *_, key in ranked[:_MOST_EXPLAINED]]
