"""Compares the two sides' checksums, wherever they were taken and however they were carried here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from snapshot.planning.plan import Plan
from snapshot.planning.route import Mistake, another_ranks_shard
from snapshot.verify.checksums import RolloutChecksums, ShardSum, TrainerChecksums
from snapshot.verify.faults import Fault
from snapshot.verify.parts import Entry, Parts, boxes_of
from snapshot.verify.result import Replica, Result
from snapshot.verify.rounded import add_up, compare_projections
from snapshot.weights.numbers import Array

NOT_THE_TRAINERS = Mistake("values-differ", "the values differ from the trainer's")
_NOT_FINITE = Mistake("values-differ", "the tensor contains NaN or infinity, or a value that overflows its dtype")


class _Totals(NamedTuple):
    """The trainer's checksums, added up over its processes. Each array has an element for each part."""

    sums: Array
    valid: Array
    is_complete: Array
    has_mismatched_replicas: Array


def verify(
    plan: Plan, parts: Parts, trainer: Sequence[TrainerChecksums], rollouts: Sequence[RolloutChecksums]
) -> Result:
    """What the checksums cannot decide stays unchecked in the result, for a comparison of values."""
    result = Result(plan, [Replica(rollout.rank, rollout.process) for rollout in rollouts])
    result.undecided += [process.zeros for process in trainer if process.zeros][:1]
    totals = _add_up_checksums(parts, trainer)
    _find_replica_mismatches(result, parts, trainer, totals)
    if projections := [process.projections for process in trainer if process.projections]:
        result.projections = add_up(parts, projections)
    unresolved = {target.key for target in plan if not target.resolved_route}
    computed = {target.key for target in plan if target.is_computed} - unresolved
    exact = plan.targets.keys() - unresolved - computed
    for rollout in rollouts:
        replica, (entries, numbers, _) = Replica(rollout.rank, rollout.process), parts.of_rank(rollout.rank)
        for key, reason in rollout.absent.items():
            result.say_why_unchecked(replica, key, reason)
        is_padding, valid = parts.is_padding[numbers], rollout.valid & totals.valid[numbers]
        matches = valid & totals.is_complete[numbers] & (rollout.sums == totals.sums[numbers])
        matches |= is_padding & rollout.valid & (rollout.sums == 0)
        matches |= totals.has_mismatched_replicas[numbers]  # an error of its own, and there is no one right value
        is_decided = totals.is_complete[numbers] | is_padding
        _record(result, parts, totals, rollout, exact, is_decided, matches, valid)
        if result.projections and rollout.measured:
            agreement = compare_projections(result.projections, numbers, rollout.measured)
            _record(result, parts, totals, rollout, computed, agreement.is_decided, agreement.matches & valid, valid)
            like_frozen = np.logical_or.reduceat(agreement.like_frozen, parts.of_rank(rollout.rank).starts)
            result.like_frozen.update(entry.key for entry in compress(entries, like_frozen))
    result.by_projection |= computed
    return result


def _record(
    result: Result,
    parts: Parts,
    totals: _Totals,
    rollout: RolloutChecksums,
    keys: Container[str],
    is_decided: Array,
    matches: Array,
    valid: Array,
) -> None:
    """Of these keys, each whose parts are all decided. The arrays have an element for each part of the rank."""
    replica, (entries, _, starts) = Replica(rollout.rank, rollout.process), parts.of_rank(rollout.rank)
    decided, right = (np.logical_and.reduceat(of_parts, starts).tolist() for of_parts in (is_decided, matches))
    right_keys = []
    for entry, start, is_right in compress(zip(entries, starts.tolist(), right, strict=True), decided):
        if entry.key not in keys or entry.key in rollout.absent or not entry.is_summed:
            continue
        if is_right and not entry.quantize:
            right_keys.append(entry.key)
        else:
            rows = slice(start, start + len(boxes_of(entry.grid)))
            faults = _faults(result.plan, entry, rollout.rank, matches[rows], valid[rows])
            if faults and valid[rows].all() and (other := _shard_owner(parts, totals, entry, rollout.sums[rows])):
                faults = [Fault(another_ranks_shard(f"rank {other.ranks[0]}'s shard"), entry.key, rollout.rank, None)]
            result.record(replica, entry.key, faults)
    result.record_matches(replica, right_keys)


def _shard_owner(parts: Parts, totals: _Totals, entry: Entry, sums: Array) -> Entry | None:
    """The same key on the other ranks that should have these checksums. Zeros are no rank's shard in particular."""
    if not sums.any():
        return None
    for other in parts.by_key[entry.key]:
        expected = totals.sums[other.first : other.first + len(boxes_of(other.grid))]
        if other is not entry and sums.sum() == expected.sum():  # in total, since padding cuts ranks into other parts
            return other
    return None


def _faults(plan: Plan, entry: Entry, rank: int, matches: Array, valid: Array) -> list[Fault]:
    return [
        part_fault(plan, entry, rank, index, NOT_THE_TRAINERS if valid[index] else _NOT_FINITE)
        for index in np.flatnonzero(~matches).tolist()
    ]


def part_fault(plan: Plan, entry: Entry, rank: int, index: int, mistake: Mistake) -> Fault:
    (position, section), route = entry.grid.locate(index), plan.target(entry.key, rank).route
    expert = None if position is None or route is None else route.experts(rank)[position]
    return Fault(mistake, entry.key, rank, expert, section=section if len(entry.grid.sections) > 1 else "")


def _add_up_checksums(parts: Parts, trainer: Sequence[TrainerChecksums]) -> _Totals:
    numbers, coverage, sums, valid = (
        np.concatenate([getattr(process, field) for process in trainer])
        for field in ("parts", "coverage", "sums", "valid")
    )
    totals, is_complete, first_replicas = parts.add_up(numbers, coverage, sums)
    all_valid, mismatched = np.ones(parts.count, bool), np.zeros(parts.count, bool)
    all_valid[numbers[~valid]] = False
    mismatched[numbers[sums != sums[first_replicas]]] = True
    return _Totals(totals, all_valid, is_complete, mismatched)


def _find_replica_mismatches(
    result: Result, parts: Parts, trainer: Sequence[TrainerChecksums], totals: _Totals
) -> None:
    plan, mismatched = result.plan, totals.has_mismatched_replicas
    for entry in parts.entries if mismatched.any() else ():
        numbers = entry.first + np.flatnonzero(mismatched[entry.first : entry.first + len(boxes_of(entry.grid))])
        if len(numbers):
            processes = {process.process for process in trainer if np.isin(numbers, process.parts).any()}
            result.replica_mismatches.setdefault(entry.key, set()).update(processes)
    replicas: dict[tuple[str, int], dict[int, ShardSum]] = defaultdict(dict)
    for process in trainer:
        for name, shard in process.by_name.items():
            replicas[name, shard.coverage][process.process] = shard
    unlike = {name: set(shards) for (name, _), shards in replicas.items() if len(set(shards.values())) > 1}
    if not unlike:
        return
    for target in plan:
        for name in unlike.keys() & set(plan.stored_sources_of(target)):
            result.replica_mismatches.setdefault(target.key, set()).update(unlike[name])
