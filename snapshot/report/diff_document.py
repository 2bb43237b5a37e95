"""The document of a diff: each baseline's changes, grouped by kind and folded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from snapshot.compare.comparison import Comparison
from snapshot.compare.fields import FOLLOWS_KEY
from snapshot.compare.verdict import JudgedComparison, JudgedDiff
from snapshot.core.changes import NO_TENSOR, PAIRED_KINDS, REMEDIES, Change, Impact, summarize
from snapshot.core.patterns import fold, show_ids, split_indices
from snapshot.core.progress import one_line
from snapshot.report.document import (
    PREDICTED,
    STATUS_OF_EXIT_CODE,
    TO_DO,
    Document,
    Fact,
    Group,
    Listing,
    Section,
    Status,
    counted,
    declared_facts,
    labelled,
    marked,
    overall_headline,
    relevant_notices,
    tensors_on_ranks,
)
from snapshot.report.folding import Row, key_rows, one_pattern, regrouping_rows, rename_rows, step_lines

_LONGEST_CONTEXT = 160
_MOST_CONTEXT_LINES = 12
NEVER_ACCEPTED = "declared, but never accepted"
_SHORT_DETAIL = ("reshaped", "retyped", "resharded")


def diff_document(report: JudgedDiff) -> Document:
    sections = [_verdict_section(verdict, report) for verdict in report.verdicts]
    comparisons = [verdict.comparison for verdict in report.verdicts]
    facts = list(declared_facts(report, {change.kind for change in report.changes}))
    if any(comparison.new_predicted and not comparison.never_accepted for comparison in comparisons):
        facts.append(Fact("notice", f"{PREDICTED}, so a change in FastDeploy cannot be seen"))
    predicted = any(comparison.old_predicted or comparison.new_predicted for comparison in comparisons)
    headline = overall_headline(sections, marked("baselines compared with captures", predicted))
    commands = list(map(one_line, report.accept_commands))
    return Document("snapshot diff", sections, facts, STATUS_OF_EXIT_CODE[report.exit_code], headline, commands)


def _verdict_section(verdict: JudgedComparison, report: JudgedDiff) -> Section:
    comparison = verdict.comparison
    section = comparison_section(comparison, report.fails)
    section.status = status_of(verdict)
    section.facts += labelled("error", verdict.undecided)
    if summary := _why_not_compared(comparison):
        return replace(section, sides=section.sides[:1], summary=summary)
    if verdict.hidden:
        section.summary += f", apart from {verdict.hidden:,} declared as known"
    if verdict.undecided:
        section.summary += ", but see the error below"
    elif comparison.changes and section.status == "passed":
        section.summary += "; no change is breaking"
    return section


def status_of(verdict: JudgedComparison) -> Status:
    return STATUS_OF_EXIT_CODE[verdict.exit_code] if verdict.comparison.skip_reason is None else "skipped"


def _why_not_compared(comparison: Comparison) -> str | None:
    if comparison.skip_reason is not None:
        return f"skipped, so nothing was compared: {one_line(comparison.skip_reason)}"
    if comparison.never_accepted:
        return NEVER_ACCEPTED
    return None if comparison.error is None else "not compared"


def comparison_section(comparison: Comparison, fails: Callable[[Change], bool]) -> Section:
    sides = marked(comparison.old, comparison.old_predicted), marked(comparison.new, comparison.new_predicted)
    extent = tensors_on_ranks(comparison.compared, comparison.ranks)
    changed = summarize(comparison.changes)
    summary = f"{changed}, out of {extent}" if changed else f"no change in {extent}"
    facts = [
        *labelled("cause", comparison.causes if changed else ()),
        *labelled("context", _context_lines(comparison)),
        *(Fact(TO_DO, line) for step in comparison.advice for line in step_lines(step)),
        *labelled("notice", relevant_notices(comparison.all_notices, platform=bool(changed), names=bool(changed))),
    ]
    return Section(sides, summary, "passed", facts, _change_groups(comparison, fails), comparison.old_file, changed)


def _context_lines(comparison: Comparison) -> list[str]:
    lines = [one_line(str(change)) for change in comparison.context[:_MOST_CONTEXT_LINES]]
    rest = "--format json has"
    lines = [
        line if len(line) <= _LONGEST_CONTEXT else f"{line[:_LONGEST_CONTEXT]}... ({rest} the rest)" for line in lines
    ]
    left_out = len(comparison.context) - len(lines)
    return [*lines, f"and {left_out:,} more, which {rest}"] if left_out else lines


def _change_groups(comparison: Comparison, fails: Callable[[Change], bool]) -> list[Group]:
    # By kind, impact and reason, and within those by all else that a listing shows.
    alike: dict[tuple[str, Impact, str], dict[object, list[Change]]] = defaultdict(lambda: defaultdict(list))
    for change in comparison.changes:
        details = change.detail, change.ranks, bool(change.candidates)
        alike[change.kind, change.impact, change.reason][details].append(change)
    groups = []
    for (kind, impact, reason), by_details in alike.items():
        parts = list(by_details.values())
        count = sum(map(len, parts))
        amount = counted(count, "key")
        if kind == "revalued":
            amount = f"{count:,} of {sum(comparison.digests_compared.values()):,} differ"
        items = [_listing(members, comparison) for members in parts]
        failing, is_advised = fails(parts[0][0]), bool(comparison.advice) and kind != "revalued"
        is_harmless = impact == "compatible" and (kind != "renamed" or reason == NO_TENSOR[1])
        remedy = "Nothing has to change in the sync." if is_harmless else REMEDIES[kind]
        shown_remedy = remedy if failing and not is_advised else ""
        groups.append(Group(kind, f"{amount}, {impact}: {reason}", failing, items, shown_remedy))
    return groups


def _listing(changes: Sequence[Change], comparison: Comparison) -> Listing:
    first = changes[0]
    notes = [one_line(first.detail)] if first.detail else []
    if first.kind in PAIRED_KINDS:
        rows = rename_rows(changes) if first.kind == "renamed" else regrouping_rows(changes)
        # The name itself is shown where it adds one short line.
        if sum(row.size is not None for row in rows) == 1 and all(isinstance(change.old, str) for change in changes):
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
        direction = "to" if first.kind == "removed" else "from"
        notes.append(f"possibly renamed {direction}: {one_pattern(others)}")
    return Listing(rows, notes, (first.old_keys or first.new_keys)[0])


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
