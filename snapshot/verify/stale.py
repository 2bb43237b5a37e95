"""The rule `stale`: a tensor is as it was at an earlier call that passed, though its source has changed.

A tensor that is only copied fails its checksum anyway, and this says why. One that is quantized or merged can stay
within its tolerance for many steps. It is stale once the source has moved so far that a right sync would have changed
dozens of its stored values, so a step that is too small for its dtype still passes. Each expert and
section is followed by itself, since a sync can skip just one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from snapshot.core.copies import box_size
from snapshot.planning.route import Mistake
from snapshot.verify.checksums import RolloutChecksums
from snapshot.verify.faults import Fault
from snapshot.verify.parts import Grid, Parts, RankParts, boxes_of
from snapshot.verify.projections import BFLOAT16_NOISE
from snapshot.verify.result import Replica, Result
from snapshot.verify.rounded import ProjectionTotals, rounding_variance
from snapshot.verify.verifier import part_fault
from snapshot.weights.numbers import Array

MOST_REMEMBERED = 8  # steps
MOST_REMEMBERED_BYTES = 1 << 28
_STALE = Mistake(
    "stale", "the tensor is unchanged since an earlier call that passed, but the trainer's tensor has changed"
)
_SURE_CHANGES = 40  # with this many expected, the chance that none happens is 4 in 10 ** 18


class RankState(NamedTuple):
    """A rollout rank at a call that passed. Each array has a row for each of its parts."""

    sums: Array
    # The projections of the source when the part first had these bytes. None if no tensor is quantized or merged.
    sources: Array | None  # [parts, 2, projections]: of the base weights, and of the adapters

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self if array is not None)


Passed = Mapping[int, RankState]  # by rollout rank


class Staleness(NamedTuple):
    faults: dict[tuple[Replica, str], list[Fault]]
    notices: list[str]
    state: Passed  # to remember, if this call passes


def find_stale(
    result: Result, parts: Parts, rollouts: Sequence[RolloutChecksums], earlier: Sequence[Passed]
) -> Staleness:
    """`earlier` has the latest call first."""
    faults, state, too_small = {}, {}, set()
    for rollout in rollouts:
        replica, of_rank = Replica(rollout.rank, rollout.process), parts.of_rank(rollout.rank)
        now = _sources(result.projections, of_rank)
        is_same, then = _look_back(rollout, now, earlier)
        state[rollout.rank] = RankState(rollout.sums, then)
        has_moved = is_sure = np.zeros_like(is_same)
        if now is not None and then is not None and rollout.measured is not None:
            has_moved, is_sure = _movement(now, then, rollout, of_rank, is_same)
        is_unchanged = np.logical_and.reduceat(is_same, of_rank.starts)
        is_suspect = np.logical_or.reduceat(has_moved, of_rank.starts) | (is_unchanged & bool(result.faults))
        for index in np.flatnonzero(is_suspect).tolist():
            entry, start = of_rank.entries[index], of_rank.starts[index]
            key, rows = entry.key, slice(start, start + len(boxes_of(entry.grid)))
            is_wrong = (replica, key) in result.faults and key not in result.replica_mismatches
            is_stale = is_sure[rows].any() or (is_wrong and is_unchanged[index])
            if not (is_stale and result.was_compared(replica, key)):
                too_small.update([key] if has_moved[rows].any() else [])
            elif is_unchanged[index]:
                faults[replica, key] = [Fault(_STALE, key, rollout.rank, None)]
            elif not is_wrong:
                stale_parts = np.flatnonzero(is_sure[rows]).tolist()
                faults[replica, key] = [part_fault(result.plan, entry, rollout.rank, n, _STALE) for n in stale_parts]
    return Staleness(faults, _notices(result, earlier, too_small), state)


def _look_back(rollout: RolloutChecksums, now: Array | None, earlier: Sequence[Passed]) -> tuple[Array, Array | None]:
    """For each part: has it had these bytes before, and what was its source then?"""
    is_same, then = np.zeros(len(rollout.sums), bool), None if now is None else now.copy()
    for before in (passed[rollout.rank] for passed in earlier if rollout.rank in passed):
        rows = np.flatnonzero((before.sums == rollout.sums) & ~is_same)
        is_same[rows] = True
        if then is not None and before.sources is not None:
            # A tensor that is only copied has no projections, and may have gained or lost its adapter since.
            rows = rows[before.sources[rows].any(axis=(1, 2)) & then[rows].any(axis=(1, 2))]
            then[rows] = before.sources[rows]
    return is_same, then


def _sources(totals: ProjectionTotals | None, of_rank: RankParts) -> Array | None:
    if totals is None:
        return None
    sources: Array = np.stack([totals.base[of_rank.numbers], totals.adapters[of_rank.numbers]], 1, dtype=np.float32)
    sources[~totals.is_complete[of_rank.numbers]] = 0  # or it would look like a change
    return sources


def _movement(
    now: Array, then: Array, rollout: RolloutChecksums, of_rank: RankParts, is_same: Array
) -> tuple[Array, Array]:
    """For each part: has its source moved while it stayed the same, and would a right sync surely have changed it?"""
    assert rollout.measured is not None
    counts = np.concatenate([_sizes(entry.grid) for entry in of_rank.entries])
    squares = rollout.measured.squares.astype(float)
    step = np.sqrt(12 * rounding_variance(rollout.measured) / counts)
    base_moved, adapters_moved = _norm(now - then).T
    adapters = np.maximum(_norm(now[:, 1]), _norm(then[:, 1]))  # they start as zeros
    adapters_moved[adapters_moved < 1e-5 * adapters] = 0  # within the error of the projections themselves
    # A trainer that merges its adapters into its base, or takes them out again, moves both. Their sum is only rounded.
    is_merged = (adapters_moved > 0) & (base_moved > 0.1 * adapters_moved)
    beyond_rounding = _norm((now - then).sum(axis=1)) - 3 * np.sqrt(BFLOAT16_NOISE * squares)
    base_moved[is_merged], adapters_moved[is_merged] = np.maximum(beyond_rounding[is_merged], 0), 0
    # A value that moves by d crosses to another stored value with the chance d / step. Base weights may move in few
    # places, so only the sum of (d / step) ** 2 is sure. An adapter's product moves everywhere, but in a merge it is
    # rounded away until it reaches bfloat16's step. The constants leave room for the error of these estimates.
    survives_merging = np.minimum(1, adapters / (2.0**-8 * np.sqrt(squares)))
    changes = np.nan_to_num(
        0.4 * (base_moved / step) ** 2 + 0.15 * np.sqrt(counts) * adapters_moved / step * survives_merging, posinf=0
    )
    has_moved = is_same & (base_moved + adapters_moved > 0)
    is_sure = changes > _SURE_CHANGES
    # Small chances count together where no part of a tensor has changed, or no quantized or merged tensor at all.
    has_changed = ~is_same & now.any(axis=(1, 2))
    for starts in (of_rank.starts, np.zeros(1, int)):
        together = (np.add.reduceat(changes, starts) > _SURE_CHANGES) & ~np.logical_or.reduceat(has_changed, starts)
        is_sure |= together.repeat(np.diff(starts, append=len(changes)))
    return has_moved, has_moved & is_sure


@cache  # every layer has the same
def _sizes(grid: Grid) -> Array:
    return np.array(list(map(box_size, boxes_of(grid))), float)


def _norm(projections: Array) -> Array:
    """An estimate of the norm of what was projected."""
    return np.asarray(np.sqrt(np.mean(projections.astype(float) ** 2, axis=-1)))


def _notices(result: Result, earlier: Sequence[Passed], too_small: set[str]) -> list[str]:
    if too_small:
        return [
            f"{len(too_small)} tensor(s), such as {min(too_small)}, have not changed although the trainer's have. The "
            "update is below their rounding, so a correct sync and a skipped one look the same, and they may be stale"
        ]
    if earlier and result.projections is None:
        return []
    if earlier:
        return [
            "a quantized or merged tensor whose bytes no earlier call has seen can be stale by less than its rounding "
            "error, and pass"
        ]
    if result.projections is None:
        return [
            "first call: values were compared exactly. Later calls also report a tensor that the sync left unchanged "
            "as stale"
        ]
    return [
        "first call: a quantized or merged tensor that is stale by less than its rounding error cannot be detected "
        "until the next call. A wrong layout or a larger difference can"
    ]
