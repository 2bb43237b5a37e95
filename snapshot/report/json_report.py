"""A report as JSON, unfolded. schema.json describes it."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from typing import Any

from snapshot.compare.verdict import JudgedComparison, JudgedDiff
from snapshot.core.changes import PAIRED_KINDS, Change, Step
from snapshot.core.verdict import Judged
from snapshot.report.diff_document import NEVER_ACCEPTED, status_of
from snapshot.report.document import STATUS_OF_EXIT_CODE
from snapshot.report.folding import step_lines
from snapshot.rules.verdict import JudgedCheck, JudgedChecks

FORMAT_VERSION = 1
_MOST_CANDIDATES = 20


def to_json(report: Judged) -> str:
    result: dict[str, Any] = {"format_version": FORMAT_VERSION, "ok": report.ok, "exit_code": report.exit_code}
    if isinstance(report, JudgedDiff):
        result["comparisons"] = [_comparison(verdict) for verdict in report.verdicts]
    elif isinstance(report, JudgedCheck):
        result |= _check(report)
    elif isinstance(report, JudgedChecks):
        result |= _checks(report)
    result["known"] = [
        {"kind": declared.kind, "keys": declared.keys, "reason": declared.reason, "hidden": report.hidden[declared]}
        for declared in report.declared
    ]
    return json.dumps(result)


def _comparison(verdict: JudgedComparison) -> dict[str, Any]:
    comparison = verdict.comparison
    why_not_compared = NEVER_ACCEPTED if comparison.never_accepted else comparison.skip_reason
    return {
        "old": comparison.old,
        "new": comparison.new,
        "status": status_of(verdict),
        "old_predicted": comparison.old_predicted,
        "new_predicted": comparison.new_predicted,
        "never_accepted": comparison.never_accepted,
        "undeclared": comparison.undeclared,
        "compared": comparison.compared,
        "changes": [_change(change) for change in comparison.changes],
        "advice": [_step(step) for step in comparison.advice],
        "causes": comparison.causes,
        "context": [change._asdict() for change in comparison.context],
        "notices": [why_not_compared, *comparison.all_notices] if why_not_compared else comparison.all_notices,
        "errors": verdict.undecided,
        "accept_command": comparison.accept_command,
    }


def _step(step: Step) -> dict[str, Any]:
    result: dict[str, Any] = {"action": step.action, "lines": step_lines(step), "keys": list(step.keys)}
    for column in next(iter(step.keys.values()), ()):
        result[column] = [columns[column] for columns in step.keys.values()]
    return result


def _change(change: Change) -> dict[str, Any]:
    result: dict[str, Any] = {
        "kind": change.kind,
        "impact": change.impact,
        "old_keys": change.old_keys,
        "new_keys": change.new_keys,
        "reason": change.reason,
    }
    if change.kind in PAIRED_KINDS:
        result["evidence"] = change.detail
    elif change.detail:
        result["detail"] = change.detail
    if change.kind not in (*PAIRED_KINDS, "added", "removed"):
        result["old"], result["new"] = change.old, change.new
    if change.ranks:
        result["ranks"] = change.ranks
    if change.candidates:
        result["candidates"], result["candidate_count"] = change.candidates[:_MOST_CANDIDATES], len(change.candidates)
    return result


def _checks(report: JudgedChecks) -> dict[str, Any]:
    """The fields of one check, over all the baselines, and under `baselines` how each one ended."""
    parts = {name: _check(check) for name, check in report.made.items()}
    compared: Counter[str] = Counter()
    conversions: dict[str, dict[str, None]] = defaultdict(dict)
    for part in parts.values():
        compared.update(part["compared"])
        for what, keys in part["conversions"].items():
            conversions[what] |= dict.fromkeys(keys)
    errors = {name: parts[name]["errors"] if name in parts else [str(check)] for name, check in report.checks.items()}
    return {
        "source": report.pattern,
        "predicted": any(part["predicted"] for part in parts.values()),
        "findings": [{**finding, "baseline": name} for name, part in parts.items() for finding in part["findings"]],
        "compared": compared,
        "conversions": {what: list(keys) for what, keys in conversions.items()},
        "notices": [f"{name}: {notice}" for name, part in parts.items() for notice in part["notices"]],
        "errors": [f"{name}: {error}" for name, messages in errors.items() for error in messages],
        "baselines": {name: STATUS_OF_EXIT_CODE[code] for name, code in report.exit_codes.items()},
    }


def _check(report: JudgedCheck) -> dict[str, Any]:
    outcomes = report.outcomes
    return {
        "source": report.source,
        "predicted": report.predicted,
        "findings": [
            {name: getattr(finding, name) for name in ("rule", "level", "keys", "message", "ranks", "paste")}
            for finding in report.findings
        ],
        "compared": {stage: outcome.compared for stage, outcome in outcomes.items()},
        "conversions": {what: keys for outcome in outcomes.values() for what, keys in outcome.conversions.items()},
        "notices": report.notices,
        "errors": report.undecided,
    }
