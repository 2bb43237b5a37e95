"""From what is wrong at each key, rank and expert to one finding for each cause."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from snapshot.core.findings import Finding
from snapshot.core.patterns import format_ids
from snapshot.core.specs import ParameterSpec, experts_of
from snapshot.planning.route import Mistake, another_ranks_shard
from snapshot.verify.received import Difference

_PLACES_SHOWN = 4
_SORTED_AS_TEXT = "the experts' ids were sorted as text (0, 1, 10, 11, ..., 2)"


class Fault(NamedTuple):
    mistake: Mistake
    key: str
    rank: int
    expert: int | None  # its position in the mapping's list
    difference: Difference | None = None  # when no known mistake fits
    section: str = ""  # such as "k", where only checksums were compared


def holds_expert(expert: int) -> Mistake:
    return Mistake("experts-permuted", "the experts are in the wrong order", f"expert {expert}")


def name_misplaced_experts(spec: ParameterSpec | None, faults: list[Fault]) -> list[Fault]:
    """The faults of one key on one rank, renamed where one cause explains them all."""
    if spec is None or spec.experts is None or not faults:
        return faults
    rank = faults[0].rank
    mistakes = {fault.expert: fault.mistake for fault in faults}
    expected = experts_of(spec, rank)
    actual = [mistakes.get(expert, holds_expert(expert)) for expert in expected]
    # Under expert parallelism, another rank's experts in their right order are a wrong shard.
    for other in range(spec.expert_parallel_size):
        if actual == list(map(holds_expert, experts_of(spec, other))):
            return [Fault(another_ranks_shard(f"rank {other}'s experts"), faults[0].key, rank, None)]
    if actual == list(map(holds_expert, sorted(range(spec.experts or 0), key=str)[expected.start : expected.stop])):
        return [fault._replace(mistake=fault.mistake._replace(cause=_SORTED_AS_TEXT)) for fault in faults]
    return faults


def findings_of(faults: Iterable[Fault]) -> list[Finding]:
    """Keys share a finding when they have the same mistake in the same places."""
    of_key: dict[tuple[str, str, str], list[Fault]] = {}
    for fault in faults:
        of_key.setdefault((fault.mistake.rule, fault.mistake.cause, fault.key), []).append(fault)
    groups: dict[object, list[list[Fault]]] = {}
    for same in of_key.values():
        groups.setdefault(frozenset((one.mistake, one.rank, one.expert, one.section) for one in same), []).append(same)
    return [_finding(group) for group in groups.values()]


def _finding(group: list[list[Fault]]) -> Finding:
    first = group[0]
    rule, cause, _ = first[0].mistake
    message = f"{cause} ({places})" if (places := _places(first)) else cause
    measured = [(fault, fault.difference) for same in group for fault in same if fault.difference]
    if measured:
        message += f": {_extent(measured)}"
    return Finding(rule, tuple(same[0].key for same in group), message, tuple(sorted({fault.rank for fault in first})))


def _places(faults: list[Fault]) -> str:
    experts: dict[tuple[str, str, int], list[int]] = {}
    for fault in faults:
        in_place = experts.setdefault((fault.mistake.instead, fault.section, fault.rank), [])
        in_place += [] if fault.expert is None else [fault.expert]
    ranks: dict[tuple[str, str, tuple[int, ...]], list[int]] = {}
    for (instead, section, rank), in_place in experts.items():
        ranks.setdefault((instead, section, tuple(sorted(in_place))), []).append(rank)
    places, all_ranks = [], {fault.rank for fault in faults}
    for (instead, section, ids), where in ranks.items():
        if not instead and not ids and set(where) == all_ranks:  # the finding names its ranks already
            if section:
                places.append(section)
            continue
        verb = "have" if len(ids or where) > 1 else "has"
        place = f"{section} of {_place(sorted(where), ids)}" if section else _place(sorted(where), ids)
        places.append(f"{place} {verb} {instead}" if instead else place)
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
