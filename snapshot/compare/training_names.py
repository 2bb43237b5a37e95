"""How an entry's training names changed, in words that are the same for every layer, so that they fold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from snapshot.core.edits import changed_part
from snapshot.core.manifest import TrainingNames, names_in
from snapshot.core.patterns import fill, fold, split_indices

FOLLOWS_KEY = "the training names changed as the key did"
REWRITTEN = "training names: "


def describe_names(old: TrainingNames | None, new: TrainingNames | None, keys: tuple[str, str]) -> tuple[str, str]:
    """The kind of change, and its detail."""
    if (old, new) == keys:
        return "remapped", FOLLOWS_KEY
    before, after = names_in(old), names_in(new)
    if isinstance(old, tuple) and isinstance(new, tuple) and Counter(old) == Counter(new):
        return "reordered", _first_difference(old, new, keys[1])
    if type(old) is type(new) and len(before) == len(after):
        rewrites = {_rewrite(*names, keys) for names in zip(before, after, strict=True)}
        if len(rewrites) == 1:
            follows = keys[0] != keys[1] and rewrites == {_rewrite(*keys, keys)}
            return "remapped", FOLLOWS_KEY if follows else REWRITTEN + rewrites.pop()
    if not (isinstance(old, tuple) and isinstance(new, tuple)):
        return "remapped", f"training name: {_whole(old, keys[0])} -> {_whole(new, keys[1])}"
    lost, gained = set(old) - set(new), set(new) - set(old)
    parts = [f"{verb} {_folded(list(names), keys[1])}" for verb, names in (("loses", lost), ("gains", gained)) if names]
    return "remapped", f"a list of {len(old)} -> {len(new)} names: {'; '.join(parts) or 'only repeats differ'}"


def relative(name: str, key: str) -> str:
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
    before, was, now, after = changed_part(relative(old, keys[1]), relative(new, keys[1]))
    if was == "n" or now == "n":
        was, now = (f"{before[:-1].rpartition('.')[2]}.{part}" for part in (was, now))
    return f"{'...' * bool(before)}{{{was} -> {now}}}{'...' * bool(after)}"


def _whole(names: TrainingNames | None, key: str) -> str:
    if names is None:
        return "none"
    if names == key:
        return "its own key"
    return relative(names, key) if isinstance(names, str) else f"[{_folded(names, key)}]"


def _folded(names: Sequence[str], key: str) -> str:
    return ", ".join(pattern.text for pattern in fold([relative(name, key) for name in names]))


def _first_difference(old: tuple[str, ...], new: tuple[str, ...], key: str) -> str:
    place = next(place for place, names in enumerate(zip(old, new, strict=True)) if names[0] != names[1])
    before, was, now, _ = changed_part(relative(old[place], key), relative(new[place], key))
    parent = f"{before[:-1].rpartition('.')[2]}." if before else ""
    detail = f"first difference at position {place}: {parent}{was} -> {parent}{now}"
    for label, names in (("are now", new), ("were", old)):
        ids = [indices[-1] for _, indices in map(split_indices, names) if indices]
        if ids != sorted(ids) and ids == sorted(ids, key=str):
            return f"{detail}; the ids {label} sorted as text"
    return detail
