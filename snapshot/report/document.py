"""A report as a person reads it, before any format. All its text is escaped already: one line, no control codes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Literal, NamedTuple

from snapshot.compare.comparison import Comparison
from snapshot.compare.fields import FOLLOWS_KEY
from snapshot.compare.verdict import JudgedComparison, JudgedDiff
from snapshot.core.changes import PAIRED_KINDS, Change, Impact, summarize
from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Finding
from snapshot.core.manifest import particular
from snapshot.core.patterns import fold, show_ids, split_indices
from snapshot.core.progress import one_line
from snapshot.core.verdict import Judged
from snapshot.report.folding import Row, key_rows, one_pattern, regrouping_rows, rename_rows, step_lines
from snapshot.rules.verdict import JudgedCheck, JudgedChecks

Status = Literal["passed", "failed", "could not tell", "skipped"]
STATUS_OF_EXIT_CODE: tuple[Status, ...] = ("passed", "failed", "could not tell")
_LONGEST_CONTEXT = 160
_MOST_CONTEXT_LINES = 12
_PREDICTED = "checked against a predicted layout, not one captured from the engine"
NEVER_ACCEPTED = "declared, but never accepted"
UNDECLARED = "not declared in [[tool.snapshot.baseline]]. Declare it, or delete its folder from the store"
_SHORT_DETAIL = ("reshaped", "retyped", "resharded")


class Fact(NamedTuple):
    label: str
    lines: Sequence[str]
    paste: Sequence[str] = ()  # lines to copy, which no format wraps


def fact(label: str, text: str) -> Fact:
    return Fact(label, [one_line(line) for line in text.split("\n")])


class Listing(NamedTuple):
    """Keys to which the same thing happened."""

    rows: Sequence[Row]
    notes: Sequence[str]
    key: str  # the first, to find the place in a file
    paste: Sequence[str] = ()


class Group(NamedTuple):
    """The items of one kind and impact, or one finding."""

    label: str
    heading: str
    fails: bool
    items: Sequence[Listing]


@dataclass
class Section:
    """One comparison, or one check."""

    title: str
    summary: str
    status: Status
    before: list[Fact] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    after: list[Fact] = field(default_factory=list)
    file: Path | None = None
    sides: tuple[str, ...] = ()  # a comparison's old and new name

    @property
    def facts(self) -> list[Fact]:
        return self.before + self.after

    @property
    def fails_as_a_whole(self) -> bool:
        """It fails, and no group says why."""
        return self.status == "failed" and not any(group.fails for group in self.groups)


class Document(NamedTuple):
    command: str
    sections: Sequence[Section]
    facts: Sequence[Fact]
    status: Status
    conclusion: str
    next_steps: Sequence[str] = ()  # commands to run


def document_of(report: Judged) -> Document:
    if isinstance(report, JudgedDiff):
        return _diff_document(report)
    if isinstance(report, JudgedChecks):
        return _check_document(report, report.checks)
    assert isinstance(report, JudgedCheck)
    return _check_document(report, {report.source: report})


def _diff_document(report: JudgedDiff) -> Document:
    sections = [_verdict_section(verdict, report) for verdict in report.verdicts]
    if all(section.status == "skipped" for section in sections):
        conclusion = "nothing was compared"
    elif len(sections) > 1:
        conclusion = _tally(sections)
    else:
        conclusion = "no change is breaking" if report.ok and report.changes else ""
    comparisons = [verdict.comparison for verdict in report.verdicts]
    if any(one.new_predicted and not one.never_accepted for one in comparisons):
        conclusion = _with_caveat(conclusion, sections, "compared with a predicted layout, not with FastDeploy itself")
    commands = list(map(one_line, report.accept_commands))
    status = STATUS_OF_EXIT_CODE[report.exit_code]
    facts = [fact("notice", one_line(f"{one.old} is {UNDECLARED}")) for one in comparisons if one.undeclared]
    facts += _declared_facts(report, {change.kind for change in report.changes})
    return Document("snapshot diff", sections, facts, status, conclusion, commands)


def _tally(sections: Sequence[Section]) -> str:
    counts = Counter(section.status for section in sections)
    if len(counts) == 1:  # the status stands before it
        return f"{len(sections)} of {len(sections)}"
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))


def _with_caveat(conclusion: str, sections: Sequence[Section], caveat: str) -> str:
    """A caveat that stood alone after "Failed" would read as the cause, so the cause goes first."""
    if not conclusion and sections[0].status != "passed":
        conclusion = sections[0].summary if sections[0].status == "failed" else "see the error"
    return f"{conclusion}; {caveat}" if conclusion else caveat


def _verdict_section(verdict: JudgedComparison, report: JudgedDiff) -> Section:
    comparison = verdict.comparison
    if comparison.skip_reason is not None:
        return Section(one_line(comparison.old), f"skipped: {one_line(comparison.skip_reason)}", "skipped")
    if comparison.never_accepted:
        notices = [fact("notice", one_line(notice)) for notice in comparison.notices]
        return Section(one_line(comparison.old), NEVER_ACCEPTED, "failed", after=notices)
    problems = [fact("error", why) for why in verdict.undecided]
    if comparison.error is not None:
        return Section(one_line(comparison.old), "not compared", "could not tell", after=problems)
    section = comparison_section(comparison, report.fails)
    section.status = STATUS_OF_EXIT_CODE[verdict.exit_code]
    section.after += problems
    if verdict.hidden:
        section.summary += f", apart from {verdict.hidden:,} declared as known"
    return section


def comparison_section(comparison: Comparison, fails: Callable[[Change], bool]) -> Section:
    sides = (comparison.old, comparison.old_predicted), (comparison.new, comparison.new_predicted)
    names = tuple(one_line(name) + " (predicted)" * predicted for name, predicted in sides)
    summary = summarize(comparison.changes) or f"no change in {comparison.compared:,} keys"
    section = Section(" -> ".join(names), summary, "passed", file=comparison.old_file, sides=names)
    if comparison.changes:
        section.before += [fact("cause", one_line(cause)) for cause in comparison.causes]
        section.groups = _change_groups(comparison, fails)
    if comparison.context:
        section.before.append(Fact("context", _context_lines(comparison)))
    if comparison.advice:
        section.after.append(Fact("sender", [line for step in comparison.advice for line in step_lines(step)]))
    if comparison.lacking:
        section.after.append(fact("notice", one_line(lacking_notice(comparison))))
    section.after += [fact("notice", one_line(notice)) for notice in particular(comparison.notices)]
    return section


def condensed(document: Document) -> Document:
    """An upgrade is read once: baselines with the same changes share a section, and what repeats is said once."""
    if len(document.sections) < 2:
        return document
    looked_at = [section for section in document.sections if section.status != "skipped"]
    notices = [[one for one in section.after if one.label in ("notice", "error")] for section in looked_at]
    counts = Counter(line for own in notices for line in {tuple(one.lines) for one in own})
    repeated = [[one for one in own if counts[tuple(one.lines)] > 1] for own in notices]
    said_once = list(chain.from_iterable(repeated))
    alike: dict[object, list[Section]] = defaultdict(list)
    for place, section in enumerate(document.sections):
        changes = (section.status, section.summary, repr(section.groups)) if section.groups and section.sides else place
        after = [one for one in section.after if one not in said_once]
        alike[changes].append(replace(section, after=after))
    names = [section.sides[0] if section.sides else section.title for section in looked_at]
    return document._replace(
        sections=[members[0] if len(members) == 1 else _joined(members) for members in alike.values()],
        facts=[*_joined_facts(names, repeated), *document.facts],
    )


def _joined(members: list[Section]) -> Section:
    new_names = {member.sides[1] for member in members}
    names = [member.sides[0] if len(new_names) == 1 else member.title for member in members]
    title = f"{len(members)} baselines" + f" -> {min(new_names)}" * (len(new_names) == 1)
    before, after = (_joined_facts(names, map(attrgetter(part), members)) for part in ("before", "after"))
    return replace(members[0], title=title, before=[Fact("baselines", [", ".join(names)]), *before], after=after)


def _joined_facts(names: list[str], facts: Iterable[list[Fact]]) -> list[Fact]:
    """Each line once. One that holds for only some of the baselines names them."""
    holders: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, own in zip(names, facts, strict=True):
        for label, line in dict.fromkeys((one.label, line) for one in own for line in one.lines):
            holders[label, line].append(name)
    return [
        Fact(label, [line if len(some) == len(names) else f"{', '.join(some)}: {line}"])
        for (label, line), some in holders.items()
    ]


def lacking_notice(comparison: Comparison) -> str:
    return f"not compared, since {comparison.new} lacks them: {', '.join(comparison.lacking)}"


def _context_lines(comparison: Comparison) -> list[str]:
    lines = [one_line(str(change)) for change in comparison.context[:_MOST_CONTEXT_LINES]]
    rest = "--format json has"
    lines = [
        line if len(line) <= _LONGEST_CONTEXT else f"{line[:_LONGEST_CONTEXT]}... ({rest} the rest)" for line in lines
    ]
    left_out = len(comparison.context) - len(lines)
    return [*lines, f"and {left_out:,} more, which {rest}"] if left_out else lines


def _declared_facts(report: Judged, shown_kinds: Container[str]) -> Iterator[Fact]:
    for declared in report.declared:
        count = report.hidden[declared]
        if not count and declared.kind not in shown_kinds and any(map(declared.holds_for, report.other_baselines)):
            continue  # it may be for another model
        effect = f"hides {count:,}" if count else "matches nothing"
        yield fact("known", one_line(f"{declared.kind} {declared.keys} {effect}: {declared.reason}"))


def _check_document(report: Judged, checks: Mapping[str, JudgedCheck | SnapshotError]) -> Document:
    sections = [_check_section(name, check) for name, check in checks.items()]
    made = [check for check in checks.values() if isinstance(check, JudgedCheck)]
    rules = {finding.rule for check in made for finding in check.findings}
    parts = [_tally(sections)] if len(sections) > 1 else []
    conclusion = "; ".join([*parts, "with warnings"] if report.ok and rules else parts)
    if any(check.predicted for check in made):
        conclusion = _with_caveat(conclusion, sections, _PREDICTED)
    status = STATUS_OF_EXIT_CODE[report.exit_code]
    return Document("snapshot check", sections, list(_declared_facts(report, rules)), status, conclusion)


def _check_section(name: str, report: JudgedCheck | SnapshotError) -> Section:
    if isinstance(report, SnapshotError):
        return Section(one_line(name), "not checked", "could not tell", after=[fact("error", str(report))])
    keys_by_level: dict[str, set[str]] = {"error": set(), "warning": set()}
    for finding in report.findings:
        keys_by_level[finding.level].update(finding.keys)
    summary = ", ".join(f"{level}s on {len(keys):,} key(s)" for level, keys in keys_by_level.items() if keys)
    status = STATUS_OF_EXIT_CODE[report.exit_code]
    title = one_line(report.source) + " (predicted)" * report.predicted
    section = Section(title, summary or "no finding", status, file=report.source_file)
    section.groups = [_finding_group(finding, report) for finding in report.findings]
    conversions = [item for outcome in report.outcomes.values() for item in outcome.conversions.items()]
    if conversions:
        lines = [one_line(f"{what} ({len(keys):,} key{'s' * (len(keys) != 1)})") for what, keys in conversions]
        section.after.append(Fact("convert", lines))
    counts = (f"{stage} {outcome.compared:,}" for stage, outcome in report.outcomes.items())
    section.after.append(fact("compared", ", ".join(counts)))
    section.after += [fact("notice", one_line(notice)) for notice in particular(report.notices)]
    section.after += [fact("error", why) for why in report.undecided]
    return section


def _finding_group(finding: Finding, report: JudgedCheck) -> Group:
    ranks = f" on rank {show_ids(finding.ranks)}" if finding.ranks else ""
    heading = f"{len(finding.keys):,}, {finding.level}{ranks}: {one_line(finding.message)}"
    item = Listing(key_rows(finding.keys), [], finding.keys[0] if finding.keys else "", [*map(one_line, finding.paste)])
    return Group(finding.rule, heading, report.fails(finding), [item])


def _change_groups(comparison: Comparison, fails: Callable[[Change], bool]) -> list[Group]:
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
        items = [_listing(members, comparison) for members in parts]
        groups.append(Group(kind, f"{amount}, {impact}: {reason}", fails(parts[0][0]), items))
    return groups


def _listing(changes: Sequence[Change], comparison: Comparison) -> Listing:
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
