"""From what is wrong at each key, rank and expert to one finding for each cause."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from snapshot.core.findings import Finding
from snapshot.core.patterns import format_ids
from snapshot.core.roles import Role, experts_of
from snapshot.rules.values.mistakes import ANOTHER_RANK, Mistake, holds_expert
from snapshot.rules.values.received import Difference

_PLACES_SHOWN = 4
_SORTED_AS_TEXT = "the experts' ids were sorted as text (0, 1, 10, 11, ..., 2)"


class Fault(NamedTuple):
    mistake: Mistake
    key: str
    rank: int
    expert: int | None  # its position in the mapping's list
    difference: Difference | None = None  # when no known mistake fits


def name_misplaced_runs(role: Role | None, faults: list[Fault]) -> list[Fault]:
    """One key's faults, with those of a rank renamed where one cause explains them all."""
    if role is None or role.experts is None:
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


def findings_of(faults: Iterable[Fault]) -> list[Finding]:
    """Keys share a finding when they have the same mistake in the same places."""
    of_key: dict[tuple[str, str, str], list[Fault]] = {}
    for fault in faults:
        of_key.setdefault((fault.mistake.rule, fault.mistake.cause, fault.key), []).append(fault)
    groups: dict[object, list[list[Fault]]] = {}
    for same in of_key.values():
        groups.setdefault(frozenset((fault.mistake, fault.rank, fault.expert) for fault in same), []).append(same)
    return [_finding(group) for group in groups.values()]


def _finding(group: list[list[Fault]]) -> Finding:
    first = group[0]
    rule, cause, _ = first[0].mistake
    message = f"{cause} ({_places(first)})"
    measured = [(fault, fault.difference) for same in group for fault in same if fault.difference]
    if measured:
        message += f": {_extent(measured)}"
    return Finding(rule, tuple(same[0].key for same in group), message, tuple(sorted({fault.rank for fault in first})))


def _places(faults: list[Fault]) -> str:
    experts: dict[tuple[str, int], list[int]] = {}
    for fault in faults:
        held = experts.setdefault((fault.mistake.instead, fault.rank), [])
        held += [] if fault.expert is None else [fault.expert]
    ranks: dict[tuple[str, tuple[int, ...]], list[int]] = {}
    for (instead, rank), held in experts.items():
        ranks.setdefault((instead, tuple(sorted(held))), []).append(rank)
    places = []
    for (instead, ids), where in ranks.items():
        verb = "hold" if len(ids or where) > 1 else "holds"
        places.append(_place(sorted(where), ids) + (f" {verb} {instead}" if instead else ""))
    if len(places) > _PLACES_SHOWN + 1:
        places[_PLACES_SHOWN:] = [f"and {len(places) - _PLACES_SHOWN} more"]
    return "; ".join(places)


def _place(ranks: Sequence[int], experts: Sequence[int]) -> str:
    named = [("expert", experts), ("rank", ranks)]
    return " on ".join(f"{noun}{'s' * (len(ids) > 1)} {format_ids(ids)}" for noun, ids in named if ids)


def _extent(measured: list[tuple[Fault, Difference]]) -> str:
    wrong, total, nan_sent, nan_in_trainer = (
        sum(getattr(difference, name) for _, difference in measured)
        for name in ("wrong", "total", "nan_sent", "nan_in_trainer")
    )
    parts = [f"{wrong} of {total} values differ"]
    worst, difference = max(measured, key=lambda pair: pair[1].largest)
    if difference.largest:
        place = _place([worst.rank], [] if worst.expert is None else [worst.expert])
        where = f", in {worst.key}, {place}" if len(measured) > 1 else ""
        parts.append(f"the largest error is {difference.largest:.4g}{where}")
    if nan_sent or nan_in_trainer:
        parts.append(f"NaN or infinity: {nan_sent} sent, {nan_in_trainer} in the trainer")
    return "; ".join(parts)
