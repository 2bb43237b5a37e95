"""The two reports, and their verdicts. Every format is made from these."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from snapshot.compare.changes import KINDS, Change
from snapshot.compare.comparison import Comparison
from snapshot.errors import COULD_NOT_TELL, FAILED, PASSED, SnapshotError
from snapshot.patterns import natural_key
from snapshot.settings import Known

if TYPE_CHECKING:
    from snapshot.rules.findings import Finding, Outcome


class Report:
    exit_code: int
    declared: Sequence[Known]
    hidden: Counter[Known]

    @property
    def ok(self) -> bool:
        """True when something real was compared, and nothing fails."""
        return self.exit_code == PASSED

    def __str__(self) -> str:
        from snapshot.report.rendering import render

        return render(self, "text")

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: ok={self.ok}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("a report is neither true nor false; use its `ok`")


class Verdict(NamedTuple):
    comparison: Comparison  # without the declared changes
    exit_code: int
    undecided: Sequence[str]  # why it could not tell
    hidden: int


class DiffReport(Report):
    def __init__(
        self,
        comparisons: Iterable[Comparison],
        *,
        fail_on: str = "any",
        allow_partial: bool = False,
        allow_prediction: bool = False,
        known: Sequence[Known] = (),
    ) -> None:
        self.fail_on = check_fail_on(fail_on, ("any", "breaking"))
        self._allow_partial = allow_partial
        self._allow_prediction = allow_prediction
        self.declared = [declared for declared in known if declared.kind in KINDS]
        self.hidden = Counter()
        self.verdicts = [self._judge(comparison) for comparison in comparisons]
        ran = [verdict.exit_code for verdict in self.verdicts if verdict.comparison.skip_reason is None]
        self.exit_code = max(ran, default=COULD_NOT_TELL)

    @property
    def changes(self) -> list[Change]:
        """One for each entry and kind, without those that are declared as known."""
        return [change for verdict in self.verdicts for change in verdict.comparison.changes]

    def fails(self, change: Change) -> bool:
        return self.fail_on == "any" or change.impact == "breaking"

    def _judge(self, comparison: Comparison) -> Verdict:
        found = len(comparison.changes)
        if self.declared:
            comparison = replace(comparison, changes=[one for one in comparison.changes if not self._hide(one)])
        failed = any(map(self.fails, comparison.changes))
        undecided = []
        if comparison.error is not None:
            undecided.append(comparison.error)
        elif not comparison.compared and comparison.skip_reason is None:
            undecided.append("nothing was compared: neither side holds a tensor")
        consented = self._allow_prediction or comparison.prediction_requested
        if comparison.new_predicted and not comparison.old_predicted and not consented:
            undecided.append(
                f"{comparison.new} is predicted and {comparison.old} is not, and a prediction cannot catch a change "
                "in FastDeploy. Capture with FastDeploy, or ask for the prediction by name with --engine predict"
            )
        if comparison.lacking and not self._allow_partial and not failed:
            undecided.append(
                f"{comparison.new} holds less than {comparison.old}. Capture what it lacks, or pass --allow_partial "
                "to succeed without it"
            )
        exit_code = COULD_NOT_TELL if undecided else FAILED if failed else PASSED
        if undecided or not comparison.changes:
            comparison = replace(comparison, accept_command=None)
        return Verdict(comparison, exit_code, undecided, found - len(comparison.changes))

    def _hide(self, change: Change) -> bool:
        sides = [keys for keys in (change.old_keys, change.new_keys) if keys]
        matching = [
            declared
            for declared in self.declared
            if declared.kind == change.kind and any(all(map(declared.matches, keys)) for keys in sides)
        ]
        self.hidden.update(matching)
        return bool(matching)


class CheckReport(Report):
    def __init__(
        self,
        source_name: str,
        outcomes: Mapping[str, Outcome],
        *,
        predicted: bool = False,
        notices: Sequence[str] = (),
        partial: Sequence[str] = (),
        undecided: Sequence[str] = (),
        fail_on: str = "error",
        allow_partial: bool = False,
        known: Sequence[Known] = (),
        source_file: Path | None = None,
    ) -> None:
        """`outcomes` are by what each stage counts. `partial` is what was skipped, `undecided` a lack of results."""
        self.fail_on = check_fail_on(fail_on, ("error", "warning"))
        self.source, self.source_file, self.predicted = source_name, source_file, predicted
        self.outcomes = outcomes
        self.notices = [*(notice for outcome in outcomes.values() for notice in outcome.notices), *notices]
        self.declared = [declared for declared in known if declared.kind not in KINDS]
        self.hidden = Counter()
        shown = (self._shown_part(finding) for outcome in outcomes.values() for finding in outcome.findings)
        self.findings: list[Finding] = sorted(filter(None, shown), key=lambda finding: finding.level != "error")
        errors = any(finding.level == "error" for finding in self.findings)
        failed = any(map(self.fails, self.findings))
        self.undecided = [] if errors else list(undecided)
        if failed or allow_partial:
            self.notices += partial
        else:
            self.undecided += [f"{what}; pass --allow_partial to succeed all the same" for what in partial]
        if errors:
            self.notices += undecided
        self.exit_code = COULD_NOT_TELL if self.undecided else FAILED if failed else PASSED

    def fails(self, finding: Finding) -> bool:
        return self.fail_on == "warning" or finding.level == "error"

    def _shown_part(self, finding: Finding) -> Finding | None:
        declarations = [declared for declared in self.declared if declared.kind == finding.rule]
        keys = []
        for key in finding.keys:
            matching = [declared for declared in declarations if declared.matches(key)]
            self.hidden.update(matching)
            if not matching:
                keys.append(key)
        return replace(finding, keys=tuple(sorted(keys, key=natural_key))) if keys or not finding.keys else None


def check_fail_on(value: str, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise SnapshotError(f"fail_on is {value!r}, but must be {' or '.join(allowed)}")
    return value
