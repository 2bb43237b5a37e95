"""Which removed keys became which added ones. A wrong pairing is worse than none.

The evidence, strongest first: training names, fused projections, rewrites of the key, and for a scale its weight.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, product
from typing import NamedTuple

from snapshot.compare.rewrites import pair_by_rewrite
from snapshot.compare.sides import Candidates, Pairing, Side
from snapshot.core.edits import FUSIONS, add_up, edits_between, words_of
from snapshot.core.manifest import TrainingNames, names_in

Keys = tuple[str, ...]

SAME_NAME = "same training name"
_SCALE_SUFFIX = re.compile(r"_scale(_inv|_2)?$")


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

    def take(matches: list[Pairing]) -> None:
        pairings.extend(matches)
        if len(matches) == len(gone) == len(come):  # one pairing for each key, as after most refactors
            gone.clear()
            come.clear()
            return
        for old_keys, new_keys, _ in matches:
            for key in old_keys:
                del gone[key]
            for key in new_keys:
                del come[key]

    if gone and come:
        take(_by_names(gone, come, old, new, candidates))
    if gone and come:
        old_scales, new_scales = weights_of_scales(gone, old), weights_of_scales(come, new)
        take(_by_fusion(_without(gone, old_scales), _without(come, new_scales), old, new))
        weights = _without(gone, old_scales), _without(come, new_scales)
        take(pair_by_rewrite(*weights, old, new, chain(known, pairings), candidates))
        take(_by_weights(old_scales, new_scales, pairings))
    return Paired(pairings, _with_candidates(gone, come, candidates), _with_candidates(come, gone, candidates))


def _without(keys: Iterable[str], scales: Collection[str]) -> dict[str, None]:
    return {key: None for key in keys if key not in scales}


def _with_candidates(
    keys: dict[str, None], others: dict[str, None], candidates: Candidates
) -> dict[str, tuple[str, ...]]:
    # Keys that share a training name share one list, which may be long.
    lists = {id(matches): matches for matches in candidates.values()}
    left = {identity: tuple(sorted(key for key in matches if key in others)) for identity, matches in lists.items()}
    return {key: left[id(candidates[key])] if key in candidates else () for key in keys}


def _by_names(
    removed: Collection[str], added: Collection[str], old: Side, new: Side, candidates: Candidates
) -> list[Pairing]:
    """Several keys on both sides of one name are not paired here; they become each other's candidates."""
    old_groups, new_groups = _by_value(removed, old.mapping), _by_value(added, new.mapping)
    pairings = []
    old_rest: list[str] = []
    for names, old_keys in old_groups.items():
        new_keys = new_groups.pop(names, None)
        if new_keys is None:
            old_rest += old_keys
        elif len(old_keys) == len(new_keys) == 1:
            pairings.append(Pairing(old_keys, new_keys, SAME_NAME))
        elif len(old_keys) == 1 or len(new_keys) == 1:
            pairings.append(_one_tensor_each(old_keys, new_keys, old, new) or Pairing(old_keys, new_keys, SAME_NAME))
        else:
            candidates.update(dict.fromkeys(old_keys, new_keys) | dict.fromkeys(new_keys, old_keys))
    new_rest = [key for keys in new_groups.values() for key in keys]
    old_lists, new_lists = (
        [key for key in keys if isinstance(side.mapping[key], tuple)]
        for keys, side in ((old_rest, old), (new_rest, new))
    )
    matches: set[tuple[Keys, Keys]] = {(parts, (whole,)) for whole, parts in _gathered(new_lists, new, old_rest, old)}
    matches |= {((whole,), parts) for whole, parts in _gathered(old_lists, old, new_rest, new)}
    return pairings + [Pairing(*keys, "together they have the same training names") for keys in _undisputed(matches)]


def _one_tensor_each(old_keys: Keys, new_keys: Keys, old: Side, new: Side) -> Pairing | None:
    """Several names of one tensor are no merge or split: the nearest is the rename, and the others come or go."""
    keys, side = (old_keys, old) if len(old_keys) > 1 else (new_keys, new)
    if not side.ties.get(keys[0], frozenset()).issuperset(keys):
        return None
    before, after = min(
        product(old_keys, new_keys), key=lambda pair: sum(edit.cost for edit in edits_between(*map(words_of, pair)))
    )
    return Pairing((before,), (after,), SAME_NAME)


def _by_value(keys: Collection[str], mapping: Mapping[str, TrainingNames]) -> dict[TrainingNames, Keys]:
    values = list(map(mapping.get, keys))
    groups: dict[TrainingNames, Keys] = {names: (key,) for key, names in zip(keys, values, strict=True) if names}
    if len(groups) < len(values) - values.count(None):
        members: dict[TrainingNames, list[str]] = defaultdict(list)
        for key, names in zip(keys, values, strict=True):
            if names:
                members[names].append(key)
        groups = {names: tuple(sorted(keys)) for names, keys in members.items()}
    return groups


def _gathered(lists: list[str], side: Side, others: list[str], other_side: Side) -> Iterator[tuple[str, Keys]]:
    """Each list that has exactly the names of some keys of the other side, as when experts are stacked."""
    if not lists:
        return
    users: dict[str, list[str]] = defaultdict(list)
    for key in others:
        for name in set(names_in(other_side.mapping[key])):
            users[name].append(key)
    for key in lists:
        names = set(side.mapping[key])
        if all(len(users.get(name, ())) == 1 for name in names):
            parts = sorted({users[name][0] for name in names})
            if all(names.issuperset(names_in(other_side.mapping[part])) for part in parts):
                yield key, tuple(parts)


def _undisputed(matches: set[tuple[Keys, Keys]]) -> list[tuple[Keys, Keys]]:
    claims: dict[str, int] = defaultdict(int)
    for old_keys, new_keys in matches:
        for key in old_keys + new_keys:
            claims[key] += 1
    return [keys for keys in matches if all(claims[key] == 1 for key in keys[0] + keys[1])]


def _by_fusion(removed: Collection[str], added: Collection[str], old: Side, new: Side) -> list[Pairing]:
    evidence = "the parts of a fused projection" + (", whose shapes add up" if "shapes" in old.shared else "")
    merges = [Pairing(parts, (whole,), evidence) for parts, whole in _fused(removed, old, added, new)]
    return merges + [Pairing((whole,), parts, evidence) for parts, whole in _fused(added, new, removed, old)]


def _fused(
    separate: Collection[str], separate_side: Side, fused: Collection[str], fused_side: Side
) -> Iterator[tuple[tuple[str, ...], str]]:
    for part_names, fused_names in FUSIONS.items():
        first = f"{part_names[0]}."
        for key in [key for key in separate if first in key]:
            before, _, after = key.rpartition(first)
            parts = sorted(f"{before}{name}.{after}" for name in part_names)
            wholes = [whole for name in fused_names if (whole := f"{before}{name}.{after}") in fused]
            if before[-1:] in ("", ".") and len(wholes) == 1 and all(part in separate for part in parts):
                shapes = [separate_side.shape(part) or () for part in parts]
                if "shapes" not in fused_side.shared or add_up(shapes, fused_side.shape(wholes[0]) or ()):
                    yield tuple(parts), wholes[0]


def weights_of_scales(keys: Iterable[str], side: Side) -> dict[str, str]:
    """For each of the keys that is a quantization scale, its weight. A scale has no training name."""
    weights: dict[str, str] = {}
    for key in keys:
        parent, _, last = key.rpartition(".")
        if "scale" in last and key not in side.mapping:
            for weight in (_SCALE_SUFFIX.sub("", key), f"{parent}.weight"):
                if weight != key and weight in side.parameters:
                    weights.setdefault(key, weight)
    return weights


def _by_weights(removed: dict[str, str], added: dict[str, str], paired: Iterable[Pairing]) -> list[Pairing]:
    """`removed` and `added` give each scale's weight, and `paired` what became of the weights."""
    if not removed or not added:
        return []
    old_scales, new_scales = _scales_by_weight(removed), _scales_by_weight(added)
    weights = [(pairing.old_keys, pairing.new_keys) for pairing in paired if pairing.old_keys[0] in old_scales]
    weights += [((weight,), (weight,)) for weight in old_scales.keys() & new_scales.keys()]
    pairings = []
    for old_weights, new_weights in weights:
        before = [old_scales.get(weight, {}) for weight in old_weights]
        after = [new_scales.get(weight, {}) for weight in new_weights]
        # The suffix must stay: `_scale_inv` or `act_scale` is another quantity, not `_scale` under a new name.
        pairings += [
            Pairing(
                tuple(scales[suffix] for scales in before),
                tuple(scales[suffix] for scales in after),
                "a scale whose weight changed the same way",
            )
            for suffix in set(before[0]).intersection(*before, *after)
        ]
    return pairings


def _scales_by_weight(weights: dict[str, str]) -> dict[str, dict[str, str]]:
    """Each weight's scales, by what their names add to it."""
    scales: dict[str, dict[str, str]] = defaultdict(dict)
    for key, weight in weights.items():
        scales[weight][key[len(weight) + 1 :] if key.startswith(weight) else key.rpartition(".")[2]] = key
    return scales
