"""Keys to few rows. Every key is in exactly one row: nothing is cut, except in advice, which repeats them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from snapshot.core.changes import Change, Step
from snapshot.core.edits import changed_part, common_ends, segments_of
from snapshot.core.manifest import names_in
from snapshot.core.patterns import Indices, Template, fold, fold_template, natural_key, split_names
from snapshot.core.progress import one_line

_MOST_ROWS_APART = 8  # up to here a row is one pattern, which a reader can search for
_LONGEST_ALTERNATIVES = 60
_MOST_PATTERNS_OF_A_STEP = 8
_MOST_LINES_OF_A_STEP = 4
_MOST_KEYS_TO_FOLD_AGAIN = 5_000
_IN_JSON = "(--format json lists them)"

# Marks around the old and the new part of a name. No escaped text can hold them.
OLD, NEW, END = "\x01", "\x02", "\x03"


def unmarked(text: str) -> str:
    return text.replace(OLD, "").replace(NEW, "").replace(END, "")


class Row(NamedTuple):
    size: int | None  # None for a row that continues the one above
    text: str


def key_rows(keys: Collection[str], most_apart: int = _MOST_ROWS_APART) -> list[Row]:
    return _merge_alike([Row(pattern.size, one_line(pattern.text)) for pattern in fold(keys)], most_apart)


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
    return _merge_alike(rows, _MOST_ROWS_APART) + regrouping_rows(moved)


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


def step_lines(step: Step) -> list[str]:
    """Whole sentences, so that baselines can share some and not others."""
    text = one_line(step.text)
    if not step.keys:
        return [text]
    columns = list(next(iter(step.keys.values())))
    if len(step.keys) > _MOST_KEYS_TO_FOLD_AGAIN:
        return [_counted(text, len(step.keys), columns)]
    if not columns:
        patterns = _texts(step.keys)
        more = len(patterns) - _MOST_PATTERNS_OF_A_STEP
        listed = ", ".join(patterns[:_MOST_PATTERNS_OF_A_STEP])
        if more > 0:
            listed += f" and {more:,} more patterns {_IN_JSON}"
        if len(patterns) > 1 and not text.endswith("{keys}") and ":" not in text:
            text = text.replace("{keys}", "these") + ": {keys}"
        return [_filled(text, {"keys": listed})]
    alike: dict[tuple[Template, ...], list[str]] = defaultdict(list)
    for key, values in step.keys.items():
        firsts = (key, *(names_in(names)[0] for names in values.values()))
        alike[tuple(parts[::2] for parts in split_names(firsts))].append(key)
    if len(alike) > _MOST_LINES_OF_A_STEP:  # the changes above have them, and must stay on the screen
        return [_counted(text, len(step.keys), columns)]
    lines = []
    for keys in alike.values():
        names = {column: {name for key in keys for name in names_in(step.keys[key][column])} for column in columns}
        lines.append(_filled(text, {slot: one_pattern(values) for slot, values in {"keys": keys, **names}.items()}))
    return lines


def _counted(text: str, count: int, columns: Sequence[str]) -> str:
    keys = f"{count:,} keys"
    if "old_keys" in columns:
        return f"{_filled(text, {'old_keys': keys, 'keys': 'renamed'})} {_IN_JSON}"
    slots = {"keys": keys, "names": "their training names", "old_names": "the old ones", "twins": "their aliases"}
    return f"{_filled(text, slots)} {_IN_JSON}"


def _filled(text: str, slots: dict[str, str]) -> str:
    """In one pass, since a key may itself read like a slot."""
    return re.sub(r"\{(\w+)\}", lambda slot: slots.get(slot[1], slot[0]), text)


def one_pattern(names: Collection[str]) -> str:
    return ", ".join(_texts(names))


def _texts(keys: Collection[str]) -> list[str]:
    return [row.text for row in key_rows(keys, most_apart=1)]


def _inline(old: str, new: str) -> str:
    before, was, now, after = changed_part(old, new)
    return f"{before}{{{OLD}{was}{END} -> {NEW}{now}{END}}}{after}"


def _merge_alike(rows: list[Row], most_apart: int) -> list[Row]:
    """Rows that differ in one plain segment become one, as in `norm.{bias,weight}`."""
    if len(rows) <= most_apart:
        return rows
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
            open_bin = open_bins.get(others) if plain else None
            if open_bin and sum(map(len, open_bin[0])) + len(word) <= _LONGEST_ALTERNATIVES:
                open_bin[0].append(word)
                open_bin[1].append(size)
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
