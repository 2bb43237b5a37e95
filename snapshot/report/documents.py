"""A report to its document."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from snapshot.compare.comparison import Comparison
from snapshot.compare.verdict import JudgedDiff, Verdict
from snapshot.core.changes import Change, summarize
from snapshot.core.patterns import show_ids
from snapshot.core.verdict import Judged
from snapshot.report.columns import one_line
from snapshot.report.document import STATUS_OF_EXIT_CODE, Document, Fact, Group, Item, Section, fact
from snapshot.rules.verdict import JudgedCheck

if TYPE_CHECKING:
    from snapshot.core.findings import Finding

_LONGEST_CONTEXT = 160
_MOST_CONTEXT_LINES = 12
_PREDICTED = "this holds for a predicted layout: it was computed from the config, and no model was built"


def document_of(report: Judged) -> Document:
    if isinstance(report, JudgedDiff):
        return _diff_document(report)
    assert isinstance(report, JudgedCheck)
    return _check_document(report)


def _diff_document(report: JudgedDiff) -> Document:
    sections = [_verdict_section(verdict, report) for verdict in report.verdicts]
    counts = Counter(section.status for section in sections)
    if counts["skipped"] == len(sections):
        conclusion = "nothing was compared"
    elif len(sections) > 1:
        conclusion = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    else:
        conclusion = "no change is breaking" if report.ok and report.changes else ""
    if any(verdict.comparison.new_predicted for verdict in report.verdicts):
        conclusion += "; " * bool(conclusion) + "compared with a predicted layout, not with FastDeploy itself"
    commands = [one_line(comparison.accept_command) for comparison, *_ in report.verdicts if comparison.accept_command]
    status = STATUS_OF_EXIT_CODE[report.exit_code]
    return Document("snapshot diff", sections, list(_declared_facts(report)), status, conclusion, commands)


def _verdict_section(verdict: Verdict, report: JudgedDiff) -> Section:
    comparison = verdict.comparison
    if comparison.skip_reason is not None:
        return Section(one_line(comparison.old), f"skipped: {one_line(comparison.skip_reason)}", "skipped")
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
    title = " -> ".join(one_line(name) + " (predicted)" * predicted for name, predicted in sides)
    summary = summarize(comparison.changes) or f"no change in {comparison.compared:,} keys"
    section = Section(title, summary, "passed", file=comparison.old_file)
    if comparison.changes:
        from snapshot.report.change_groups import change_groups

        section.before += [fact("cause", one_line(cause)) for cause in comparison.causes]
        section.groups = change_groups(comparison, fails)
    if comparison.context:
        section.before.append(Fact("context", _context_lines(comparison)))
    if comparison.lacking:
        section.after.append(fact("notice", one_line(lacking_notice(comparison))))
    section.after += [fact("notice", one_line(notice)) for notice in comparison.notices]
    return section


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


def _declared_facts(report: Judged) -> Iterator[Fact]:
    for declared in report.declared:
        count = report.hidden[declared]
        effect = f"hides {count:,}" if count else "matches nothing"
        yield fact("known", one_line(f"{declared.kind} {declared.keys} {effect}: {declared.reason}"))


def _check_document(report: JudgedCheck) -> Document:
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
    if report.predicted:
        section.after.append(fact("notice", _PREDICTED))
    section.after += [fact("notice", one_line(notice)) for notice in report.notices]
    section.after += [fact("error", why) for why in report.undecided]
    conclusion = "with warnings" if report.ok and report.findings else ""
    return Document("snapshot check", [section], list(_declared_facts(report)), status, conclusion)


def _finding_group(finding: Finding, report: JudgedCheck) -> Group:
    from snapshot.report.folding import key_rows

    ranks = f" on rank {show_ids(finding.ranks)}" if finding.ranks else ""
    heading = f"{len(finding.keys):,}, {finding.level}{ranks}: {one_line(finding.message)}"
    item = Item(key_rows(finding.keys), [], finding.keys[0] if finding.keys else "")
    return Group(finding.rule, heading, report.fails(finding), [item])
