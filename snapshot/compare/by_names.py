"""Pairing keys by their training names, the strongest evidence there is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from snapshot.compare.sides import Candidates, Pairing, Side
from snapshot.core.manifest import TrainingNames, names_in

Keys = tuple[str, ...]

SAME_NAME = "same training name"


def pair_by_names(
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
        elif len(old_keys) == 1 or len(new_keys) == 1:
            pairings.append(Pairing(old_keys, new_keys, SAME_NAME))
        else:
            candidates.update(dict.fromkeys(old_keys, new_keys) | dict.fromkeys(new_keys, old_keys))
    new_rest = [key for keys in new_groups.values() for key in keys]
    old_lists, new_lists = (
        [key for key in keys if isinstance(side.mapping[key], tuple)]
        for keys, side in ((old_rest, old), (new_rest, new))
    )
    found: set[tuple[Keys, Keys]] = {(parts, (whole,)) for whole, parts in _gathered(new_lists, new, old_rest, old)}
    found |= {((whole,), parts) for whole, parts in _gathered(old_lists, old, new_rest, new)}
    return pairings + [Pairing(*keys, "the same training names between them") for keys in _undisputed(found)]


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


def _undisputed(found: set[tuple[Keys, Keys]]) -> list[tuple[Keys, Keys]]:
    claims: dict[str, int] = defaultdict(int)
    for old_keys, new_keys in found:
        for key in old_keys + new_keys:
            claims[key] += 1
    return [keys for keys in found if all(claims[key] == 1 for key in keys[0] + keys[1])]
