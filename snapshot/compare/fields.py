"""The changes within an entry that exists on both sides: its tensor, its training names, and its ties.

Details are worded alike for every layer, so that they fold.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from operator import ne
from typing import Any, NamedTuple

from snapshot.compare.sides import NOTHING, Entry, Pairing, Side, distinct_pairs
from snapshot.core.changes import NO_TENSOR, Change
from snapshot.core.edits import changed_part
from snapshot.core.manifest import Parameter, TrainingNames, names_in
from snapshot.core.patterns import fill, fold, show_ids, split_indices

_REASONS = {
    "remapped": "the key is filled from different trainer tensors",
    "reordered": "the same tensors are stacked in a different order",
    "reshaped": "the receiver rejects the old shape",
    "retyped": "the receiver rejects the old dtype",
    "resharded": "each rank needs a different shard",
    "retied": "the keys that share a tensor (tied weights) changed",
    "revalued": "the values changed",
}
_KINDS = {"shape": "reshaped", "global_shape": "reshaped", "dtype": "retyped", "placement": "resharded"}
FOLLOWS_KEY = "the training names changed as the key did"
REWRITTEN = "training names: "


class FieldChange(NamedTuple):
    kind: str
    detail: str
    old: Any
    new: Any


def as_change(difference: FieldChange, old_keys: tuple[str, ...], new_keys: tuple[str, ...]) -> Change:
    return Change(difference.kind, "breaking", _REASONS[difference.kind], old_keys, new_keys, *difference[1:])


def follows_key(old_keys: tuple[str, ...], new_keys: tuple[str, ...]) -> Change:
    """The change of a renamed key that maps to itself."""
    return Change(
        "remapped", "breaking", _REASONS["remapped"], old_keys, new_keys, FOLLOWS_KEY, old_keys[0], new_keys[0]
    )


def entry_changes(old_key: str, new_key: str, old: Side, new: Side) -> list[Change]:
    """One change for each kind, over all ranks. Ties are not looked at here, as they involve other keys."""
    keys = old_key, new_key
    by_kind: dict[str, FieldChange] = {}
    ranks_by_kind: dict[str, set[int]] = defaultdict(set)
    if old_key not in old.varying and new_key not in new.varying:
        before, after = Entry.of(old.union, old_key), Entry.of(new.union, new_key)
        by_kind = {difference.kind: difference for difference in _differences(before, after, keys)}
    elif old.ranks != new.ranks or old.varying.get(old_key) != new.varying.get(new_key):
        entries = old.entries(old_key), new.entries(new_key)
        owners = [tuple(rank for rank, entry in enumerate(side) if entry.parameter) for side in entries]
        if old.ranks == new.ranks:
            moved = owners[0] != owners[1]
        else:  # such as a text baseline, which stands for every rank
            moved = (old_key in old.missing_on_some_ranks) != (new_key in new.missing_on_some_ranks)
        if moved and all(owners):
            texts = map(_owners_text, owners, (old.ranks, new.ranks))
            by_kind["resharded"] = FieldChange("resharded", f"on {' -> '.join(texts)}", *owners)
        for ranks, before, after in _differing_entries(*entries):
            for difference in _differences(before, after, keys, described=by_kind):
                by_kind.setdefault(difference.kind, difference)
                ranks_by_kind[difference.kind].update(ranks)
    changes = [as_change(difference, (old_key,), (new_key,)) for difference in by_kind.values()]
    for change in changes:
        if 0 < len(ranks_by_kind.get(change.kind, ())) < new.ranks:
            change.ranks = tuple(sorted(ranks_by_kind[change.kind]))
        if old_key not in old.parameters and new_key not in new.parameters:
            change.impact, change.reason = NO_TENSOR
    return changes


def _differing_entries(old: list[Entry], new: list[Entry]) -> Iterator[tuple[list[int], Entry, Entry]]:
    if len(old) != len(new):
        # No rank corresponds to another, so each distinct entry is compared with the other side's first.
        before, after = (list(dict.fromkeys(_present(entries))) for entries in (old, new))
        yield from (([], entry, after[0]) for entry in before if entry not in after)
        yield from (([], before[0], entry) for entry in after if entry not in before)
        return
    # By identity, since hashing a long list of names once for each rank is slow.
    pairs: dict[tuple[int, int], tuple[list[int], Entry, Entry]] = {}
    for rank, (old_entry, new_entry) in enumerate(zip(old, new, strict=True)):
        pairs.setdefault((id(old_entry), id(new_entry)), ([], old_entry, new_entry))[0].append(rank)
    first_old, first_new = _present(old)[0], _present(new)[0]
    for ranks, old_entry, new_entry in pairs.values():
        # What a rank gains or loses by the move is compared with a rank that has it on the other side.
        if old_entry == NOTHING and new_entry.parameter:
            old_entry = first_old
        elif new_entry == NOTHING and old_entry.parameter:
            new_entry = first_new
        yield ranks, old_entry, new_entry


def _owners_text(owners: tuple[int, ...], ranks: int) -> str:
    return "every rank" if len(owners) == ranks else f"rank {show_ids(owners)}"


def _present(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.parameter] or [entry for entry in entries if entry != NOTHING]


def _differences(
    old: Entry, new: Entry, keys: tuple[str, str], described: Container[str] = ()
) -> Iterator[FieldChange]:
    """The kinds in `described` need no detail: wording a list of names is slow."""
    if old.names != new.names:
        kind = "reordered" if _same_in_any_order(old.names, new.names) else "remapped"
        detail = "" if kind in described else _describe_names(old.names, new.names, keys)
        yield FieldChange(kind, detail, old.names, new.names)
    if old.parameter and new.parameter and old.parameter != new.parameter:
        yield from _layout_differences(old.parameter[:4], new.parameter[:4])
        if old.parameter.digest != new.parameter.digest:
            yield FieldChange("revalued", "", old.parameter.digest, new.parameter.digest)


@lru_cache(maxsize=4096)  # every layer differs in the same way
def _layout_differences(old: tuple[Any, ...], new: tuple[Any, ...]) -> list[FieldChange]:
    # A field that either side does not know is never a change.
    known = {name: pair for name, *pair in zip(Parameter._fields, old, new, strict=False) if None not in pair}
    differences: dict[str, FieldChange] = {}
    for name, kind in _KINDS.items():
        if name in known and ne(*known[name]):
            detail = ("global shape " if name == "global_shape" else "") + " -> ".join(map(_text, known[name]))
            differences.setdefault(kind, FieldChange(kind, detail, *known[name]))
    return list(differences.values())


def _text(value: Any) -> str:
    return str(list(value)) if isinstance(value, tuple) else str(value)


def _same_in_any_order(old: TrainingNames | None, new: TrainingNames | None) -> bool:
    return isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new) and sorted(old) == sorted(new)


def _describe_names(old: TrainingNames | None, new: TrainingNames | None, keys: tuple[str, str]) -> str:
    if (old, new) == keys:
        return FOLLOWS_KEY
    before, after = names_in(old), names_in(new)
    if _same_in_any_order(old, new):
        return _first_difference(before, after, keys[1])
    if type(old) is type(new) and len(before) == len(after):
        rewrites = {_rewrite(*names, keys) for names in zip(before, after, strict=True)}
        if len(rewrites) == 1:
            follows = keys[0] != keys[1] and rewrites == {_rewrite(*keys, keys)}
            return FOLLOWS_KEY if follows else REWRITTEN + rewrites.pop()
    if not (isinstance(old, tuple) and isinstance(new, tuple)):
        return f"training name: {_whole(old, keys[0])} -> {_whole(new, keys[1])}"
    lost, gained = set(old) - set(new), set(new) - set(old)
    parts = [f"{verb} {_folded(list(names), keys[1])}" for verb, names in (("loses", lost), ("gains", gained)) if names]
    return f"a list of {len(old)} -> {len(new)} names: {'; '.join(parts) or 'only repeats differ'}"


def _relative(name: str, key: str) -> str:
    """The name with its layer written as `n`, or `n+1`, where `n` is the key's."""
    (template, indices), key_indices = split_indices(name), split_indices(key)[1]
    if not indices or not key_indices or template[0].endswith("experts."):
        return name
    offset = indices[0] - key_indices[0]
    rest = (
        "m" if place < len(key_indices) and index == key_indices[place] else str(index)
        for place, index in enumerate(indices[1:], 1)
    )
    return fill(template, (f"n{offset:+}" if offset else "n", *rest))


def _rewrite(old: str, new: str, keys: tuple[str, str]) -> str:
    before, was, now, after = changed_part(_relative(old, keys[1]), _relative(new, keys[1]))
    if was == "n" or now == "n":
        was, now = (f"{before[:-1].rpartition('.')[2]}.{part}" for part in (was, now))
    return f"{'...' if before else ''}{{{was} -> {now}}}{'...' if after else ''}"


def _whole(names: TrainingNames | None, key: str) -> str:
    if names is None:
        return "none"
    if names == key:
        return "its own key"
    return _relative(names, key) if isinstance(names, str) else f"[{_folded(names, key)}]"


def _folded(names: Sequence[str], key: str) -> str:
    # Where the first index is a range, there is no one layer to write as `n`.
    texts = [pattern.text for pattern in fold(names)]
    return ", ".join(text if "{" in split_indices(text)[0][0] else _relative(text, key) for text in texts)


def _first_difference(old: tuple[str, ...], new: tuple[str, ...], key: str) -> str:
    place = next(place for place, names in enumerate(zip(old, new, strict=True)) if names[0] != names[1])
    before, was, now, _ = changed_part(_relative(old[place], key), _relative(new[place], key))
    parent = f"{before[:-1].rpartition('.')[2]}." if before else ""
    detail = f"first difference at position {place}: {parent}{was} -> {parent}{now}"
    for label, names in (("are now", new), ("were", old)):
        ids = [indices[-1] for _, indices in map(split_indices, names) if indices]
        if ids != sorted(ids) and ids == sorted(ids, key=str):
            return f"{detail}; the ids {label} sorted as text"
    return detail


def tie_changes(old: Side, new: Side, pairings: Iterable[Pairing]) -> list[Change]:
    """Only keys that both sides have count: an alias that comes or goes is reported as added or removed."""
    if old.ranks == new.ranks:
        views = distinct_pairs(zip(old.views, new.views, strict=True))
    else:
        views = distinct_pairs([*product(old.views, new.views[:1]), *product(old.views[:1], new.views)])
    if not any(view.ties() for pair in views for view in pair):
        return []
    new_keys = {before[0]: after[0] for before, after, _ in pairings if len(before) == len(after)}
    old_keys = {new_key: old_key for old_key, new_key in new_keys.items()}
    changes: dict[str, Change] = {}
    for before, after in views:
        old_ties, new_ties = before.ties(), after.ties()
        tied = {new_keys.get(key, key) for key in old_ties} | new_ties.keys()
        kept = {key for key in tied if key in after.parameters and old_keys.get(key, key) in before.parameters}
        for key in kept - changes.keys():
            old_key = old_keys.get(key, key)
            was = sorted({new_keys.get(other, other) for other in old_ties.get(old_key, ())} & kept - {key})
            now = sorted(new_ties.get(key, frozenset()) & kept - {key})
            if was != now:
                texts = [", ".join(_relative(other, key) for other in others) or "nothing" for others in (was, now)]
                detail = f"shares its tensor with {texts[0]} -> {texts[1]}"
                old_others = tuple(sorted(old_keys.get(other, other) for other in was))
                changes[key] = as_change(FieldChange("retied", detail, old_others, tuple(now)), (old_key,), (key,))
    return list(changes.values())
