"""The rule `stale`: a tensor is as it was at an earlier call that passed, though its source has changed.

A tensor that is only copied fails its checksum anyway, and this says why. One that is quantized or merged can stay
within its tolerance for many steps. It is stale once the source has moved so far that a right sync would have changed
dozens of its stored values, so a step that is too small for its dtype still passes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from snapshot.core.copies import box_size, full_box
from snapshot.planning.route import Mistake
from snapshot.verify.checksums import RolloutChecksums
from snapshot.verify.faults import Fault
from snapshot.verify.parts import Parts, RankParts
from snapshot.verify.projections import BFLOAT16_NOISE
from snapshot.verify.result import Replica, Result
from snapshot.verify.rounded import ProjectionTotals, rounding_variance
from snapshot.weights.numbers import Array

MOST_REMEMBERED = 8  # calls
_STALE = Mistake(
    "stale", "the tensor is unchanged since an earlier call that passed, but the trainer's tensor has changed"
)
_SURE_CHANGES = 40  # with this many expected, the chance that none happens is 4 in 10 ** 18


class RankState(NamedTuple):
    """A rollout rank at a call that passed. Each array has a row for each of its tensors."""

    sums: Array
    # The projections of the source when the tensor first had these bytes. None if no tensor is quantized or merged.
    sources: Array | None  # [tensors, 2, projections]: of the base weights, and of the adapters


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
        now = RankState(np.add.reduceat(rollout.sums, of_rank.starts), _sources(result.projections, of_rank))
        then = now.sources.copy() if now.sources is not None else None
        is_unchanged = np.zeros(len(now.sums), bool)
        for before in (passed[rollout.rank] for passed in earlier if rollout.rank in passed):
            same = (before.sums == now.sums) & ~is_unchanged
            is_unchanged |= same
            if then is not None and before.sources is not None:
                # A tensor that is only copied has no projections, and may have gained or lost its adapter since.
                same &= before.sources.any(axis=(1, 2)) & then.any(axis=(1, 2))
                then[same] = before.sources[same]
        state[rollout.rank] = RankState(now.sums, then)
        has_moved = is_sure = np.zeros(len(now.sums), bool)
        if now.sources is not None and then is not None and rollout.measured is not None:
            has_moved, is_sure = _movement(now.sources, then, rollout, of_rank, is_unchanged)
        for index in np.flatnonzero(is_unchanged).tolist() if result.faults or has_moved.any() else ():
            key = of_rank.entries[index].key
            is_wrong = (replica, key) in result.faults and key not in result.replica_mismatches
            if result.was_compared(replica, key) and (is_wrong or is_sure[index]):
                faults[replica, key] = [Fault(_STALE, key, rollout.rank, None)]
            elif has_moved[index]:
                too_small.add(key)
    return Staleness(faults, _notices(result, earlier, too_small), state)


def _sources(totals: ProjectionTotals | None, of_rank: RankParts) -> Array | None:
    if totals is None:
        return None
    # An incomplete part would look like a change, so it counts as zeros.
    of_parts = np.stack([totals.base, totals.adapters], axis=1)[of_rank.numbers]
    of_parts[~totals.is_complete[of_rank.numbers]] = 0
    return np.add.reduceat(of_parts, of_rank.starts).astype(np.float32)


def _movement(
    now: Array, then: Array, rollout: RolloutChecksums, of_rank: RankParts, is_unchanged: Array
) -> tuple[Array, Array]:
    """For each tensor: has its source moved while it stayed the same, and would a right sync surely have changed it?"""
    assert rollout.measured is not None
    counts = np.array([box_size(full_box(entry.grid.shape)) for entry in of_rank.entries], float)
    squares = np.add.reduceat(rollout.measured.squares.astype(float), of_rank.starts)
    step = np.sqrt(12 * np.add.reduceat(rounding_variance(rollout.measured), of_rank.starts) / counts)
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
    has_moved = is_unchanged & (base_moved + adapters_moved > 0)
    # When no quantized or merged tensor has changed at all, their small chances count together.
    none_changed = is_unchanged[now.any(axis=(1, 2))].all()
    is_sure = (changes > _SURE_CHANGES) | (none_changed and changes.sum() > _SURE_CHANGES)
    return has_moved, has_moved & is_sure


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
