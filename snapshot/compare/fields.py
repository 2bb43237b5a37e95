"""The changes within an entry that exists on both sides, under the same key or a new one."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from snapshot.compare.sides import Entry, Side
from snapshot.compare.training_names import describe_names
from snapshot.core.changes import NO_TENSOR, Change
from snapshot.core.manifest import Parameter
from snapshot.core.patterns import show_ids

REASONS = {
    "remapped": "it is fed from other trainer tensors",
    "reordered": "the same tensors land in other slots",
    "reshaped": "the receiver rejects another shape",
    "retyped": "the receiver rejects another dtype",
    "resharded": "each rank needs another part",
    "retied": "a write to one key no longer has the same effect",
    "revalued": "it holds other numbers",
}
_KINDS = {"shape": "reshaped", "global_shape": "reshaped", "dtype": "retyped", "placement": "resharded"}
_NOTHING = Entry(None, None)


class Difference(NamedTuple):
    kind: str
    detail: str
    old: Any
    new: Any


def entry_changes(old_key: str, new_key: str, old: Side, new: Side) -> list[Change]:
    """One change for each kind, over all ranks. Ties are not looked at here, as they involve other keys."""
    found: dict[str, tuple[Difference, list[int]]] = {}
    keys = old_key, new_key
    if old.uniform and new.uniform:
        before, after = (
            Entry(side.parameters.get(key), side.mapping.get(key)) for side, key in ((old, old_key), (new, new_key))
        )
        found = {difference.kind: (difference, []) for difference in _differences(before, after, keys)}
    else:
        entries = old.entries(old_key), new.entries(new_key)
        holders = [tuple(rank for rank, entry in enumerate(side) if entry.parameter) for side in entries]
        if old.ranks == new.ranks:
            moved = holders[0] != holders[1]
        else:  # such as a text baseline, which stands for every rank
            moved = (old_key in old.missing_on_some_ranks) != (new_key in new.missing_on_some_ranks)
        if moved and all(holders):
            texts = map(_holders_text, holders, (old.ranks, new.ranks))
            found["resharded"] = Difference("resharded", f"held by {' -> '.join(texts)}", *holders), []
        for ranks, difference in _rank_differences(*entries, keys):
            found.setdefault(difference.kind, (difference, []))[1].extend(ranks)
    tensor = old_key in old.parameters or new_key in new.parameters
    return [
        Change(
            kind,
            *(("breaking", REASONS[kind]) if tensor else NO_TENSOR),
            (old_key,),
            (new_key,),
            *difference[1:],
            ranks=tuple(sorted(set(ranks))) if len(set(ranks)) < new.ranks else (),
        )
        for kind, (difference, ranks) in found.items()
    ]


def _rank_differences(
    old: list[Entry], new: list[Entry], keys: tuple[str, str]
) -> Iterator[tuple[list[int], Difference]]:
    if len(old) != len(new):
        # No rank corresponds to another, so each distinct entry is held against the other side's first.
        before, after = (list(dict.fromkeys(_held(entries))) for entries in (old, new))
        pairs = [(entry, after[0]) for entry in before if entry not in after]
        for pair in pairs + [(before[0], entry) for entry in after if entry not in before]:
            yield from (([], difference) for difference in _differences(*pair, keys))
        return
    ranks_by_pair: dict[tuple[Entry, Entry], list[int]] = {}
    for rank, pair in enumerate(zip(old, new, strict=True)):
        if pair[0] != pair[1]:
            ranks_by_pair.setdefault(pair, []).append(rank)
    for (old_entry, new_entry), ranks in ranks_by_pair.items():
        # What a rank gains or loses by the move is held against a rank that has it on the other side.
        if old_entry == _NOTHING and new_entry.parameter:
            old_entry = _held(old)[0]
        elif new_entry == _NOTHING and old_entry.parameter:
            new_entry = _held(new)[0]
        yield from ((ranks, difference) for difference in _differences(old_entry, new_entry, keys))


def _holders_text(holders: tuple[int, ...], ranks: int) -> str:
    return "every rank" if len(holders) == ranks else f"rank {show_ids(holders)}"


def _held(entries: list[Entry]) -> list[Entry]:
    return [entry for entry in entries if entry.parameter] or [entry for entry in entries if entry != _NOTHING]


def _differences(old: Entry, new: Entry, keys: tuple[str, str]) -> Iterator[Difference]:
    if old.names != new.names:
        yield Difference(*describe_names(old.names, new.names, keys), old.names, new.names)
    if old.parameter and new.parameter and old.parameter != new.parameter:
        yield from _layout_differences(old.parameter[:4], new.parameter[:4])
        if old.parameter.digest != new.parameter.digest:
            yield Difference("revalued", "", old.parameter.digest, new.parameter.digest)


@lru_cache(maxsize=4096)  # every layer differs in the same way
def _layout_differences(old: tuple[Any, ...], new: tuple[Any, ...]) -> list[Difference]:
    # A field that either side does not know is never a change.
    known = {name: pair for name, *pair in zip(Parameter._fields, old, new, strict=False) if None not in pair}
    if all(before == after for before, after in known.values()):
        return []
    from deepdiff import DeepDiff  # slow to import, so only once something differs

    texts = [{name: _text(pair[side]) for name, pair in known.items()} for side in (0, 1)]
    levels = DeepDiff(texts[0], texts[1], view="tree")["values_changed"]
    changed = {level.path(output_format="list")[0]: f"{level.t1} -> {level.t2}" for level in levels}
    differences: dict[str, Difference] = {}
    for name, kind in _KINDS.items():
        if name in changed:
            detail = f"global shape {changed[name]}" if name == "global_shape" else changed[name]
            differences.setdefault(kind, Difference(kind, detail, *known[name]))
    return list(differences.values())


def _text(value: Any) -> str:
    return str(list(value)) if isinstance(value, tuple) else str(value)
