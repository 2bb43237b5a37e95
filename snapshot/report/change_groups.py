"""A comparison's changes, grouped by what happened and folded over layers and experts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from snapshot.compare.comparison import Comparison
from snapshot.compare.training_names import FOLLOWS_KEY
from snapshot.core.changes import PAIRED_KINDS, Change, Impact
from snapshot.core.patterns import fold, show_ids, split_indices
from snapshot.report.columns import one_line
from snapshot.report.document import Group, Item, Row
from snapshot.report.folding import key_rows, one_pattern, regrouping_rows, rename_rows

_SHORT_DETAIL = ("reshaped", "retyped", "resharded")


def change_groups(comparison: Comparison, fails: Callable[[Change], bool]) -> list[Group]:
    alike: dict[tuple[str, Impact, str, str, tuple[int, ...], bool], list[Change]] = defaultdict(list)
    for one in comparison.changes:
        alike[one.kind, one.impact, one.reason, one.detail, one.ranks, bool(one.candidates)].append(one)
    by_judgement: dict[tuple[str, Impact, str], list[list[Change]]] = defaultdict(list)
    for (kind, impact, reason, *_), members in alike.items():
        by_judgement[kind, impact, reason].append(members)
    groups = []
    for (kind, impact, reason), parts in by_judgement.items():
        count = sum(map(len, parts))
        amount = f"{count:,}"
        if kind == "revalued":
            amount += f" of {sum(comparison.digests_compared.values()):,} differ"
        items = [_item(members, comparison) for members in parts]
        groups.append(Group(kind, f"{amount}, {impact}: {reason}", fails(parts[0][0]), items))
    return groups


def _item(changes: Sequence[Change], comparison: Comparison) -> Item:
    first = changes[0]
    notes = [one_line(first.detail)] if first.detail else []
    if first.kind in PAIRED_KINDS:
        rows = rename_rows(changes) if first.kind == "renamed" else regrouping_rows(changes)
        # The name itself is shown where it adds one short line.
        if sum(row.size is not None for row in rows) == 1 and all(isinstance(one.old, str) for one in changes):
            notes[0] += f": {one_pattern({change.old for change in changes})}"
    elif first.kind == "revalued":
        rows = _revalued_rows(changes, comparison)
        notes.append(one_line(f"first: {first.new_keys[0]}, MD5 {first.old} -> {first.new}"))
    elif first.detail == FOLLOWS_KEY and _all_listed_as_renamed(changes, comparison):
        rows, notes = [Row(len(changes), f"of the renamed keys: {FOLLOWS_KEY}")], []
    else:
        rows = key_rows([(change.new_keys or change.old_keys)[0] for change in changes])
    if first.kind in _SHORT_DETAIL:
        rows, notes = [Row(row.size, f"{row.text}  {notes[0]}") for row in rows], []
    if first.ranks:
        notes.append(f"only on rank {show_ids(first.ranks)}")
    if first.candidates:
        others = {key for candidates in {change.candidates for change in changes} for key in candidates}
        verb = "become" if first.kind == "removed" else "been"
        notes.append(f"not paired, but may have {verb}: {one_pattern(others)}")
    return Item(rows, notes, (first.old_keys or first.new_keys)[0])


def _all_listed_as_renamed(changes: Sequence[Change], comparison: Comparison) -> bool:
    renamed = {change.old_keys for change in comparison.changes if change.kind == "renamed"}
    return all(change.old_keys in renamed for change in changes)


def _revalued_rows(changes: Sequence[Change], comparison: Comparison) -> list[Row]:
    rows = []
    for pattern in fold([change.new_keys[0] for change in changes]):
        total = comparison.digests_compared.get(split_indices(pattern.first)[0], 0)
        share = f"  ({pattern.size:,} of {total:,})" if total > 1 else ""
        rows.append(Row(pattern.size, one_line(pattern.text) + share))
    return rows
