"""The document of a check: what was compared, and each finding with its remedy."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from snapshot.core.errors import SnapshotError
from snapshot.core.findings import RULES, Finding
from snapshot.core.patterns import show_ids
from snapshot.core.progress import one_line
from snapshot.core.verdict import Judged
from snapshot.report.document import (
    PREDICTED,
    STATUS_OF_EXIT_CODE,
    Document,
    Fact,
    Group,
    Listing,
    Section,
    counted,
    declared_facts,
    labelled,
    marked,
    overall_headline,
    relevant_notices,
    tensors_on_ranks,
)
from snapshot.report.folding import key_rows
from snapshot.rules.verdict import JudgedCheck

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


def check_document(report: Judged, checks: Mapping[str, JudgedCheck | SnapshotError]) -> Document:
    sections = [_check_section(name, check) for name, check in checks.items()]
    made = [check for check in checks.values() if isinstance(check, JudgedCheck)]
    facts = list(declared_facts(report, {finding.rule for check in made for finding in check.findings}))
    if predicted := any(check.predicted for check in made):
        facts.append(Fact("notice", PREDICTED))
    headline = overall_headline(sections, marked("baselines checked", predicted))
    return Document("snapshot check", sections, facts, STATUS_OF_EXIT_CODE[report.exit_code], headline)


def _check_section(name: str, report: JudgedCheck | SnapshotError) -> Section:
    if isinstance(report, SnapshotError):
        return Section((one_line(name),), "not checked", "could not tell", labelled("error", [str(report)]))
    facts = []
    conversions = [item for outcome in report.outcomes.values() for item in outcome.conversions.items()]
    if conversions and not (report.ok and "values" in report.outcomes):  # a verified sync has made them all
        steps = "; ".join(f"{what} ({counted(len(keys), 'key')})" for what, keys in conversions)
        facts.append(Fact("convert", one_line(steps)))
    rules = {finding.rule for finding in report.findings}
    platform = "sent tensors" in report.outcomes or bool(rules & _PLATFORM_RULES)
    facts += labelled("notice", relevant_notices(report.notices, platform=platform, names=bool(rules & _NAME_RULES)))
    facts += labelled("error", report.undecided)
    groups = [_finding_group(finding, report) for finding in report.findings]
    title, status = marked(report.source, report.predicted), STATUS_OF_EXIT_CODE[report.exit_code]
    return Section((title,), _check_summary(report), status, facts, groups, report.source_file)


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
    counts = " and ".join(f"{level}s in {counted(len(keys), 'key')}" for level, keys in keys_by_level.items())
    if report.undecided:
        return f"no verdict after {doing}; see the error below"
    if not report.ok:
        return f"{counts}, after {doing}"
    if report.hidden:
        passed += ", apart from what is declared as known"
    return f"{passed}, with {counts}" if counts else passed


def _finding_group(finding: Finding, report: JudgedCheck) -> Group:
    ranks = f" on {'ranks' if len(finding.ranks) > 1 else 'rank'} {show_ids(finding.ranks)}" if finding.ranks else ""
    heading = f"{finding.level} in {counted(len(finding.keys), 'key')}{ranks}: {one_line(finding.message)}"
    item = Listing(key_rows(finding.keys), [], finding.keys[0] if finding.keys else "", [*map(one_line, finding.paste)])
    remedy = RULES[finding.rule].remedy
    for stage in _STAGE_REMEDIES.keys() & report.outcomes.keys():
        if finding.level == "error" and any(one.message == finding.message for one in report.outcomes[stage].findings):
            remedy = _STAGE_REMEDIES[stage]
    return Group(finding.rule, heading, report.fails(finding), [item], remedy)
