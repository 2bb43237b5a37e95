"""Which experts a rank holds, and the orders of misplaced experts that have a name."""

from __future__ import annotations

from snapshot.core.roles import Role
from snapshot.rules.values.faults import Fault
from snapshot.rules.values.mistakes import ANOTHER_RANK, Mistake

_PERMUTED = "experts are in each other's places"
_SORTED_AS_TEXT = "the experts' ids were sorted as text (0, 1, 10, 11, ..., 2)"


def experts_of(role: Role, rank: int) -> range:
    count = (role.experts or 0) // role.expert_parallel_size
    first = rank % role.expert_parallel_size * count
    return range(first, first + count)


def holds_expert(expert: int) -> Mistake:
    return Mistake("experts-permuted", _PERMUTED, f"expert {expert}")


def name_misplaced_runs(role: Role, faults: list[Fault]) -> list[Fault]:
    """One key's faults, with those of a rank renamed where one cause explains them all."""
    if role.experts is None:
        return faults
    named = []
    for rank in sorted({fault.rank for fault in faults}):
        named += _name_run(role, rank, [fault for fault in faults if fault.rank == rank])
    return named


def _name_run(role: Role, rank: int, faults: list[Fault]) -> list[Fault]:
    mistakes = {fault.expert: fault.mistake for fault in faults}
    own = experts_of(role, rank)
    held = [mistakes.get(expert, holds_expert(expert)) for expert in own]
    # Under expert parallelism, another rank's experts in their right order are a wrong shard.
    for other in range(role.expert_parallel_size):
        if held == list(map(holds_expert, experts_of(role, other))):
            return [Fault(Mistake("wrong-shard", ANOTHER_RANK, f"rank {other}'s experts"), faults[0].key, rank, None)]
    if held == list(map(holds_expert, sorted(range(role.experts or 0), key=str)[own.start : own.stop])):
        return [fault._replace(mistake=fault.mistake._replace(cause=_SORTED_AS_TEXT)) for fault in faults]
    return faults
