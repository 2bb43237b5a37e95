"""Which removed keys became which added ones. A wrong pairing is worse than none."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

from snapshot.compare.by_fusion import pair_by_fusion
from snapshot.compare.by_names import pair_by_names
from snapshot.compare.by_rewrite import pair_by_rewrite
from snapshot.compare.scales import pair_scales, weights_of_scales
from snapshot.compare.sides import Candidates, Pairing, Side


class Paired(NamedTuple):
    pairings: list[Pairing]
    removed: dict[str, tuple[str, ...]]  # what stays unpaired, each with the keys that it may have become
    added: dict[str, tuple[str, ...]]


def pair(removed: Iterable[str], added: Iterable[str], old: Side, new: Side, known: Iterable[Pairing] = ()) -> Paired:
    """The strongest evidence goes first. `known` are pairings of other keys, whose rewrites these may share."""
    # Dicts, not sets: they keep the file's order, which makes sorting the changes cheap.
    gone, come = dict.fromkeys(removed), dict.fromkeys(added)
    pairings: list[Pairing] = []
    candidates: Candidates = {}

    def take(found: list[Pairing]) -> None:
        pairings.extend(found)
        if len(found) == len(gone) == len(come):  # one pairing for each key, as after most refactors
            gone.clear()
            come.clear()
            return
        for old_keys, new_keys, _ in found:
            for key in old_keys:
                del gone[key]
            for key in new_keys:
                del come[key]

    if gone and come:
        take(pair_by_names(gone, come, old, new, candidates))
    if gone and come:
        old_scales, new_scales = weights_of_scales(gone, old), weights_of_scales(come, new)

        def weights() -> tuple[dict[str, None], dict[str, None]]:
            return (
                {key: None for key in gone if key not in old_scales},
                {key: None for key in come if key not in new_scales},
            )

        take(pair_by_fusion(*weights(), old, new))
        take(pair_by_rewrite(*weights(), old, new, chain(known, pairings), candidates))
        take(pair_scales(old_scales, new_scales, pairings))
    return Paired(pairings, _with_candidates(gone, come, candidates), _with_candidates(come, gone, candidates))


def _with_candidates(
    keys: dict[str, None], others: dict[str, None], candidates: Candidates
) -> dict[str, tuple[str, ...]]:
    # Keys that share a training name share one list, which may be long.
    lists = {id(found): found for found in candidates.values()}
    left = {identity: tuple(sorted(key for key in found if key in others)) for identity, found in lists.items()}
    return {key: left[id(candidates[key])] if key in candidates else () for key in keys}
