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
from snapshot.core.changes import NO_TENSOR, PAIRED_KINDS, REMEDIES, Change, Impact, summarize
from snapshot.core.errors import SnapshotError
from snapshot.core.findings import RULES, Finding
from snapshot.core.manifest import particular
from snapshot.core.patterns import fold, show_ids, split_indices
from snapshot.core.progress import one_line
from snapshot.core.trace import CPU_LAYOUT, CUDA_LAYOUT, TRACED_NAMES
from snapshot.core.verdict import Judged
from snapshot.report.folding import Row, key_rows, one_pattern, regrouping_rows, rename_rows, step_lines
from snapshot.rules.verdict import JudgedCheck, JudgedChecks

Status = Literal["passed", "failed", "could not tell", "skipped"]
STATUS_OF_EXIT_CODE: tuple[Status, ...] = ("passed", "failed", "could not tell")
VERDICTS = {"passed": "PASS", "failed": "FAIL", "could not tell": "INCONCLUSIVE", "skipped": "SKIP"}
TO_DO = "to do"
_LONGEST_CONTEXT = 160
_MOST_CONTEXT_LINES = 12
PREDICTED = "the layout is predicted from the config, not captured from a model that FastDeploy built"
NEVER_ACCEPTED = "declared, but never accepted"
UNDECLARED = "not declared in [[tool.snapshot.baseline]]. Declare it, or delete its folder from the store"
_SHORT_DETAIL = ("reshaped", "retyped", "resharded")
# The last stage that a check ran names what it compared, and with what.
_SCOPES = {
    "values": ("the values of {}", "the trainer"),
    "sent tensors": ("the names, shapes and dtypes of {}", "what was sent"),
    "sent shapes": ("the names and shapes of {}", "what was sent to load_weights"),
    "trainer shapes": ("the names and shapes of {}", "the trainer"),
}
# These stages borrow the rules of others, whose remedies would mislead.
_AS_PUBLISHED = "Send full tensors, with the names, shapes and dtypes of the model's published checkpoint."
_STAGE_REMEDIES = {
    "layout": "Build every rank with the baseline's config and settings, or capture and accept a new baseline.",
    "sent names": _AS_PUBLISHED,
    "sent shapes": _AS_PUBLISHED,
}
# The findings that a trace's platform, or the names that were traced, may explain.
_PLATFORM_RULES = {"sent-mismatch", "never-sent", "unknown-to-rollout"}
_NAME_RULES = {"missing-in-trainer", "left-behind", "unused-by-rollout", "rejected-by-loader", "not-checked"}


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
    remedy: str = ""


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
    changed: str = ""  # a comparison's count of each kind of change

    @property
    def headline(self) -> str:
        return f"{self.title}: {self.summary}"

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
    headline: str  # what follows the verdict on the first line
    next_steps: Sequence[str] = ()  # commands to run

    @property
    def verdict_line(self) -> str:
        return f"{VERDICTS[self.status]}: {self.headline}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def tensors_on_ranks(tensors: int, ranks: int) -> str:
    return counted(tensors, "tensor") + (f" on {ranks:,} ranks" if ranks > 1 else "")


def marked(name: str, predicted: bool) -> str:
    return f"{one_line(name)} (predicted)" if predicted else one_line(name)


def relevant_notices(notices: Iterable[str], *, platform: bool, names: bool) -> list[str]:
    """A trace's notes on its platform and its names are shown only where they bear on the result. JSON has them all."""
    shown = []
    for notice in particular(notices):
        if notice.startswith((CPU_LAYOUT.partition(";")[0], CUDA_LAYOUT)):
            shown += [notice.replace("this is", "the manifest has", 1)] * platform  # a live model may have another
        elif names or not notice.startswith(TRACED_NAMES):
            shown.append(notice)
    return shown


def document_of(report: Judged) -> Document:
    if isinstance(report, JudgedDiff):
        return _diff_document(report)
    if isinstance(report, JudgedChecks):
        return _check_document(report, report.checks)
    assert isinstance(report, JudgedCheck)
    return _check_document(report, {report.source: report})


def _diff_document(report: JudgedDiff) -> Document:
    sections = [_verdict_section(verdict, report) for verdict in report.verdicts]
    comparisons = [verdict.comparison for verdict in report.verdicts]
    facts = [fact("notice", one_line(f"{one.old} is {UNDECLARED}")) for one in comparisons if one.undeclared]
    facts += _declared_facts(report, {change.kind for change in report.changes})
    if any(one.new_predicted and not one.never_accepted for one in comparisons):
        facts.append(fact("notice", f"{PREDICTED}, so a change in FastDeploy cannot be seen"))
    predicted = any(one.old_predicted or one.new_predicted for one in comparisons)
    headline = _headline(sections, marked("baselines compared with captures", predicted))
    commands = list(map(one_line, report.accept_commands))
    return Document("snapshot diff", sections, facts, STATUS_OF_EXIT_CODE[report.exit_code], headline, commands)


def _headline(sections: Sequence[Section], subject: str) -> str:
    if len(sections) == 1:
        return sections[0].headline
    counts = Counter(section.status.replace("could not tell", "inconclusive") for section in sections)
    tally = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    if counts["skipped"] == len(sections):
        tally = "all were skipped, so nothing was compared"
    return f"{len(sections)} {subject}: {tally}"


def _verdict_section(verdict: JudgedComparison, report: JudgedDiff) -> Section:
    comparison = verdict.comparison
    if comparison.skip_reason is not None:
        return Section(
            one_line(comparison.old), f"skipped, so nothing was compared: {one_line(comparison.skip_reason)}", "skipped"
        )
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
    if verdict.undecided:
        section.summary += ", but see the error below"
    elif comparison.changes and section.status == "passed":
        section.summary += "; no change is breaking"
    return section


def comparison_section(comparison: Comparison, fails: Callable[[Change], bool]) -> Section:
    sides = (comparison.old, comparison.old_predicted), (comparison.new, comparison.new_predicted)
    names = tuple(marked(*side) for side in sides)
    extent = tensors_on_ranks(comparison.compared, comparison.ranks)
    changed = summarize(comparison.changes)
    summary = f"{changed}, out of {extent}" if changed else f"no change in {extent}"
    section = Section(" -> ".join(names), summary, "passed", file=comparison.old_file, sides=names, changed=changed)
    if comparison.changes:
        section.before += [fact("cause", one_line(cause)) for cause in comparison.causes]
        section.groups = _change_groups(comparison, fails)
    if comparison.context:
        section.before.append(Fact("context", _context_lines(comparison)))
    if comparison.advice:
        section.after.append(Fact(TO_DO, [line for step in comparison.advice for line in step_lines(step)]))
    if comparison.lacking:
        section.after.append(fact("notice", one_line(lacking_notice(comparison))))
    notices = relevant_notices(comparison.notices, platform=bool(changed), names=bool(changed))
    section.after += [fact("notice", one_line(notice)) for notice in notices]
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
        changes = (section.status, repr(section.groups)) if section.groups and section.sides else place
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
    summaries = {member.summary for member in members}  # models of different sizes may share their changes
    summary = summaries.pop() if len(summaries) == 1 else f"{members[0].changed} in each"
    return replace(
        members[0], title=title, summary=summary, before=[Fact("baselines", [", ".join(names)]), *before], after=after
    )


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
    facts = list(_declared_facts(report, rules))
    if predicted := any(check.predicted for check in made):
        facts.append(fact("notice", PREDICTED))
    headline = _headline(sections, marked("baselines checked", predicted))
    return Document("snapshot check", sections, facts, STATUS_OF_EXIT_CODE[report.exit_code], headline)


def _check_section(name: str, report: JudgedCheck | SnapshotError) -> Section:
    if isinstance(report, SnapshotError):
        return Section(one_line(name), "not checked", "could not tell", after=[fact("error", str(report))])
    title, status = marked(report.source, report.predicted), STATUS_OF_EXIT_CODE[report.exit_code]
    section = Section(title, _check_summary(report), status, file=report.source_file)
    section.groups = [_finding_group(finding, report) for finding in report.findings]
    conversions = [item for outcome in report.outcomes.values() for item in outcome.conversions.items()]
    if conversions and not (report.ok and "values" in report.outcomes):  # a verified sync has made them all
        steps = "; ".join(f"{what} ({counted(len(keys), 'key')})" for what, keys in conversions)
        section.after.append(fact("convert", one_line(steps)))
    rules = {finding.rule for finding in report.findings}
    platform = "sent tensors" in report.outcomes or bool(rules & _PLATFORM_RULES)
    notices = relevant_notices(report.notices, platform=platform, names=bool(rules & _NAME_RULES))
    section.after += [fact("notice", one_line(notice)) for notice in notices]
    section.after += [fact("error", why) for why in report.undecided]
    return section


def _check_summary(report: JudgedCheck) -> str:
    if stage := next((stage for stage in _SCOPES if stage in report.outcomes), None):
        subject, other = _SCOPES[stage]
        subject = subject.format(tensors_on_ranks(report.outcomes[stage].compared, report.ranks))
        passed, doing = f"{subject} match {other}", f"comparing {subject} with {other}"
    else:
        entries = max(outcome.compared for outcome in report.outcomes.values())
        subject = f"the name mapping of {tensors_on_ranks(entries, report.ranks)}"
        passed, doing = f"{subject} is consistent", f"checking {subject}"
    keys_by_level: dict[str, set[str]] = defaultdict(set)
    for finding in report.findings:
        keys_by_level[finding.level].update(finding.keys)
    found = " and ".join(f"{level}s in {counted(len(keys), 'key')}" for level, keys in keys_by_level.items())
    if report.undecided:
        return f"no verdict after {doing}; see the error below"
    if not report.ok:
        return f"{found}, after {doing}"
    if report.hidden:
        passed += ", apart from what is declared as known"
    return f"{passed}, with {found}" if found else passed


def _finding_group(finding: Finding, report: JudgedCheck) -> Group:
    ranks = f" on rank{'s' * (len(finding.ranks) > 1)} {show_ids(finding.ranks)}" if finding.ranks else ""
    heading = f"{finding.level} in {counted(len(finding.keys), 'key')}{ranks}: {one_line(finding.message)}"
    item = Listing(key_rows(finding.keys), [], finding.keys[0] if finding.keys else "", [*map(one_line, finding.paste)])
    remedy = RULES[finding.rule].remedy
    for stage in _STAGE_REMEDIES.keys() & report.outcomes.keys():
        if finding.level == "error" and any(one.message == finding.message for one in report.outcomes[stage].findings):
            remedy = _STAGE_REMEDIES[stage]
    return Group(finding.rule, heading, report.fails(finding), [item], remedy)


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
        amount = counted(count, "key")
        if kind == "revalued":
            amount = f"{count:,} of {sum(comparison.digests_compared.values()):,} differ"
        items = [_listing(members, comparison) for members in parts]
        failing, is_advised = fails(parts[0][0]), bool(comparison.advice) and kind != "revalued"
        is_harmless = impact == "compatible" and (kind != "renamed" or reason == NO_TENSOR[1])
        remedy = "Nothing has to change in the sync." if is_harmless else REMEDIES[kind]
        groups.append(
            Group(kind, f"{amount}, {impact}: {reason}", failing, items, remedy if failing and not is_advised else "")
        )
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
