"""Keys to few rows. Every key is in exactly one row: nothing is cut."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from snapshot.core.changes import Change
from snapshot.core.edits import changed_part, common_ends, segments_of
from snapshot.core.patterns import Indices, Template, fold, fold_template, natural_key, split_names
from snapshot.core.progress import one_line

_MOST_ROWS_APART = 8  # up to here a row is one pattern, which a reader can search for
_LONGEST_ALTERNATIVES = 60

# Marks around the old and the new part of a name. No escaped text can hold them.
OLD, NEW, END = "\x01", "\x02", "\x03"


def unmarked(text: str) -> str:
    return text.replace(OLD, "").replace(NEW, "").replace(END, "")


class Row(NamedTuple):
    size: int | None  # None for a row that continues the one above
    text: str


def key_rows(keys: Collection[str]) -> list[Row]:
    rows = [Row(pattern.size, one_line(pattern.text)) for pattern in fold(keys)]
    return _merge_alike(rows) if len(rows) > _MOST_ROWS_APART else rows


def rename_rows(changes: Sequence[Change]) -> list[Row]:
    """`a.{old -> new}.b`, or the old and the new keys in rows of their own where the indices changed too."""
    in_place: dict[tuple[Template, Template], list[Indices]] = defaultdict(list)
    moved = []
    old_parts = split_names([change.old_keys[0] for change in changes])
    new_parts = split_names([change.new_keys[0] for change in changes])
    for change, before, after in zip(changes, old_parts, new_parts, strict=True):
        if (indices := before[1::2]) == after[1::2]:
            in_place[before[::2], after[::2]].append(indices)
        else:
            moved.append(change)
    patterns = [
        pair
        for templates, members in in_place.items()
        for pair in zip(*(fold_template(template, members) for template in templates), strict=True)
    ]
    patterns.sort(key=lambda pair: natural_key(pair[0].first))
    rows = [Row(old.size, _inline(one_line(old.text), one_line(new.text))) for old, new in patterns]
    return (_merge_alike(rows) if len(rows) > _MOST_ROWS_APART else rows) + regrouping_rows(moved)


def regrouping_rows(changes: Sequence[Change]) -> list[Row]:
    """The old keys, then the keys that they became."""
    alike: dict[tuple[frozenset[Template], ...], list[Change]] = defaultdict(list)
    for change in changes:
        sides = (frozenset(parts[::2] for parts in split_names(keys)) for keys in (change.old_keys, change.new_keys))
        alike[tuple(sides)].append(change)
    rows = []
    for members in alike.values():
        old = _texts([key for change in members for key in change.old_keys])
        new = _texts([key for change in members for key in change.new_keys])
        if len(old) == len(new) == 1:
            before, was, now, after = changed_part(old[0], new[0])
            old, new = [f"{before}{OLD}{was}{END}{after}"], [f"{before}{NEW}{now}{END}{after}"]
        rows += [Row(None if place else len(members), text) for place, text in enumerate(old)]
        rows += [Row(None, f"-> {text}") for text in new]
    return rows


def one_pattern(names: Collection[str]) -> str:
    return ", ".join(_texts(names))


def _texts(keys: Collection[str]) -> list[str]:
    return [row.text for row in _merge_alike([Row(pattern.size, one_line(pattern.text)) for pattern in fold(keys)])]


def _inline(old: str, new: str) -> str:
    before, was, now, after = changed_part(old, new)
    return f"{before}{{{OLD}{was}{END} -> {NEW}{now}{END}}}{after}"


def _merge_alike(rows: list[Row]) -> list[Row]:
    """Rows that differ in one plain segment become one, as in `norm.{bias,weight}`."""
    table = [(segments_of(row.text), row.size or 0) for row in rows]
    for back in range(1, min(max((len(segments) for segments, _ in table), default=0), 12) + 1):
        # Each bin holds the alternatives for one segment, and keeps the place of its first row.
        bins: list[tuple[tuple[str, ...], list[str], list[int]]] = []
        open_bins: dict[tuple[tuple[str, ...], ...], tuple[list[str], list[int]]] = {}
        for segments, size in table:
            place = len(segments) - back
            word = segments[place][:-1] if place >= 0 else ""
            plain = bool(word) and not word.isdigit() and not {*word} & {*"{},"}
            others = (segments[:place], segments[place + 1 :])
            found = open_bins.get(others) if plain else None
            if found and sum(map(len, found[0])) + len(word) <= _LONGEST_ALTERNATIVES:
                found[0].append(word)
                found[1].append(size)
            else:
                bins.append((segments, [word], [size]))
                if plain:
                    open_bins[others] = bins[-1][1:]
        table = [(_with_alternatives(segments, back, words), sum(sizes)) for segments, words, sizes in bins]
    return [Row(size, "".join(segments)[:-1]) for segments, size in table]


def _with_alternatives(segments: tuple[str, ...], back: int, words: list[str]) -> tuple[str, ...]:
    if len(words) == 1:
        return segments
    tails = [tuple(word.split("_")[1:]) for word in words]
    shared = min(common_ends(tails[0], tail)[1] for tail in tails)
    suffix = "".join(f"_{part}" for part in tails[0][len(tails[0]) - shared :])
    place = len(segments) - back
    choices = ",".join(word.removesuffix(suffix) for word in words)
    return (*segments[:place], f"{{{choices}}}{suffix}.", *segments[place + 1 :])
