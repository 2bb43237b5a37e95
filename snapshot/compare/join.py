"""Two sides to their changes: join on the key, pair what is left, and judge each change's impact."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import compress
from operator import attrgetter, ne, not_

from snapshot.compare.fields import FieldChange, as_change, entry_changes, follows_key, tie_changes
from snapshot.compare.pairing import SAME_NAME, Paired, pair
from snapshot.compare.sides import Pairing, Side
from snapshot.compare.unexplained import contradictions, regrouping_changes
from snapshot.core.changes import KINDS, NO_TENSOR, Change, Judgement
from snapshot.core.manifest import Parameter, TrainingNames, names_in
from snapshot.core.patterns import natural_key

_JUDGEMENTS: dict[str, Judgement] = {
    "added": ("breaking", "a sync must fill a new tensor"),
    "removed": ("breaking", "the receiver skips what is sent for it"),
    "merged": ("breaking", "a sync must fill one tensor in place of several"),
    "split": ("breaking", "a sync must fill several tensors in place of one"),
}
_KEPT: Judgement = ("compatible", "training names, shape and dtype are kept")
_NEW_ALIAS: Judgement = ("compatible", "a new alias of an existing tensor")
_FIELD_WORDS = {"remapped": "training names", "reordered": "training names", "reshaped": "shape", "retyped": "dtype"}


def find_changes(old: Side, new: Side) -> list[Change]:
    if old.uniform and new.uniform and old.union == new.union:
        return []
    removed, added, suspects = _join(old, new)
    tensors = pair(removed, added, old, new)
    # A key that loses its tensor and keeps its mapping is one change, not a removal and an addition.
    bare_old = old.dangling - new.dangling - tensors.added.keys()
    bare_new = new.dangling - old.dangling - tensors.removed.keys()
    mappings = pair(bare_old, bare_new, old, new, tensors.pairings)
    suspects += old.dangling & (new.dangling | tensors.added.keys()) | (new.dangling & tensors.removed.keys())
    changes = [change for key in suspects for change in entry_changes(key, key, old, new)]
    changes += _paired(tensors.pairings, old, new, tensors=True) + _paired(mappings.pairings, old, new, tensors=False)
    changes += [*_unpaired(tensors, old, new, tensors=True), *_unpaired(mappings, old, new, tensors=False)]
    return changes + tie_changes(old, new, tensors.pairings)


def _join(old: Side, new: Side) -> tuple[list[str], list[str], list[str]]:
    """The tensors that only `old` has, those that only `new` has, and those of both that may differ."""
    old_kept = list(map(new.parameters.__contains__, old.parameters))
    new_kept = list(map(old.parameters.__contains__, new.parameters))
    removed, added = (
        list(compress(side.parameters, map(not_, kept))) for side, kept in ((old, old_kept), (new, new_kept))
    )
    kept = list(compress(old.parameters, old_kept))
    before = compress(zip(old.parameters.values(), old.names, strict=True), old_kept)
    after: Iterable[tuple[Parameter, TrainingNames | None]]
    # Files are sorted alike, so both can be walked in step, which spares two look-ups for each key.
    if kept == list(compress(new.parameters, new_kept)):
        after = compress(zip(new.parameters.values(), new.names, strict=True), new_kept)
    else:
        after = ((new.parameters[key], new.mapping.get(key)) for key in kept)
    varying = [key for key in {*old.varying, *new.varying} if key in old.parameters and key in new.parameters]
    return removed, added, list({*compress(kept, map(ne, before, after)), *varying})


def _paired(pairings: list[Pairing], old: Side, new: Side, *, tensors: bool) -> list[Change]:
    changes: list[Change] = []
    old_parameter, new_parameter = old.parameters.get, new.parameters.get
    old_names, new_names = old.mapping.get, new.mapping.get
    # A pairing by name needs no look-up to know that the names are kept.
    kept = [why is SAME_NAME or old_names(before[0]) == new_names(after[0]) for before, after, why in pairings]
    mapped = [keys for keys in compress(pairings, kept) if len(keys[0]) == len(keys[1]) and keys[0][0] in old.mapping]
    contradicted = contradictions(mapped) if tensors else {}
    irregular = {*old.varying, *new.varying, *contradicted}
    unchanged = _rename_judgement([], old) if tensors else NO_TENSOR
    remapped = _rename_judgement(["remapped"], old)
    for pairing, same_names in zip(pairings, kept, strict=True):
        old_keys, new_keys, evidence = pairing
        old_key, new_key = old_keys[0], new_keys[0]
        names = old_names(old_key)
        same_tensor = old_parameter(old_key) == new_parameter(new_key) and irregular.isdisjoint(old_keys + new_keys)
        if len(old_keys) != len(new_keys):
            kind = "merged" if len(old_keys) > 1 else "split"
            impact, reason = _JUDGEMENTS[kind] if tensors else NO_TENSOR
            changes += regrouping_changes(pairing, old, new) if tensors else ()
        elif same_tensor and same_names:  # this and the next are most of any large refactor, so they are kept short
            kind, (impact, reason) = "renamed", unchanged
        elif same_tensor and tensors and names == old_key and new_names(new_key) == new_key:
            kind, (impact, reason) = "renamed", remapped
            changes.append(follows_key(old_keys, new_keys))
        else:
            others = entry_changes(old_key, new_key, old, new)
            if old_key in contradicted and all(other.kind != "remapped" for other in others):
                others.append(as_change(FieldChange("remapped", contradicted[old_key], names, names), *pairing[:2]))
            changes += others
            kind = "renamed"
            impact, reason = _rename_judgement([other.kind for other in others], old) if tensors else NO_TENSOR
        shared = names if same_names else None
        changes.append(Change(kind, impact, reason, old_keys, new_keys, evidence, shared, shared))
    return changes


def _rename_judgement(other_kinds: list[str], side: Side) -> Judgement:
    if changed := dict.fromkeys(_FIELD_WORDS[kind] for kind in other_kinds if kind in _FIELD_WORDS):
        return "breaking", f"{' and '.join(changed)} changed too"
    facets = {"mapping": "training names", "shapes": "shape and dtype"}
    if unknown := [words for facet, words in facets.items() if facet not in side.shared]:
        return "breaking", f"{', '.join(unknown)} may have changed too, since one side does not record them"
    return _KEPT


def _unpaired(paired: Paired, old: Side, new: Side, *, tensors: bool) -> Iterator[Change]:
    impact, reason = _JUDGEMENTS["removed"] if tensors else NO_TENSOR
    for key, candidates in paired.removed.items():
        detail = "the tensor is gone, but its mapping stays" if tensors and key in new.mapping else ""
        yield Change("removed", impact, reason, (key,), (), detail, candidates=candidates)
    impact, reason = _JUDGEMENTS["added"] if tensors else NO_TENSOR
    aliases = _new_aliases(paired.added, new) if tensors else set()
    for key, candidates in paired.added.items():
        detail = "the tensor is new, but its mapping was there" if tensors and key in old.mapping else ""
        judgement = _NEW_ALIAS if key in aliases else (impact, reason)
        yield Change("added", *judgement, (), (key,), detail, candidates=candidates)


def _new_aliases(added: Collection[str], new: Side) -> set[str]:
    """The added keys that share, on every rank, a tensor that was there, and are not fed what another tensor is."""
    aliases = {key for key in added if key in new.ties}
    if not aliases:
        return aliases
    for view in new.manifest.distinct_views:
        ties = view.ties()
        for key in aliases & view.parameters.keys():
            was_there = [view.mapping.get(other) for other in ties.get(key, ()) if other not in added]
            names = view.mapping.get(key)
            # Whoever follows the mapping writes the tensor under both names, so a stack must get the same list.
            is_stack = any(isinstance(value, tuple) for value in (names, *was_there))
            if not was_there or (names and is_stack and names not in was_there):
                aliases.discard(key)
    fed: dict[str, set[str]] = defaultdict(set)
    for key in new.mapping.keys() & new.parameters.keys():
        for name in names_in(new.mapping[key]):
            fed[name].add(key)
    return {key for key in aliases if all(fed[name] <= new.ties[key] for name in names_in(new.mapping.get(key)))}


def former_keys(changes: Iterable[Change]) -> dict[str, str]:
    """The old key of each key that was renamed."""
    return {change.new_keys[0]: change.old_keys[0] for change in changes if change.kind == "renamed"}


def in_order(changes: list[Change]) -> list[Change]:
    """Sorted by kind and key."""
    by_kind: dict[str, list[Change]] = defaultdict(list)
    for change in changes:
        by_kind[change.kind].append(change)
    for kind, members in by_kind.items():
        if kind == "revalued":  # the first step or layer that diverges must lead
            members.sort(key=lambda change: (natural_key(change.new_keys[0]), change.new_keys))
        else:
            members.sort(key=attrgetter("new_keys" if kind == "added" else "old_keys"))
    return [change for kind in KINDS for change in by_kind[kind]]
