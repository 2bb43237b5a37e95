"""Whether a check passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from snapshot.core.changes import KINDS
from snapshot.core.errors import COULD_NOT_TELL, FAILED, PASSED, SnapshotError
from snapshot.core.findings import Finding, Outcome
from snapshot.core.patterns import natural_key
from snapshot.core.settings import Known
from snapshot.core.verdict import Judged, check_fail_on

_ALLOW_PARTIAL = "; pass --allow_partial (allow_partial=True in Python) to pass without that"


class JudgedCheck(Judged):
    def __init__(
        self,
        source_name: str,
        outcomes: Mapping[str, Outcome],
        *,
        ranks: int = 1,
        predicted: bool = False,
        notices: Sequence[str] = (),
        fail_on: str = "error",
        allow_partial: bool | None = False,
        known: Sequence[Known] = (),
        source_file: Path | None = None,
    ) -> None:
        """`outcomes` are by what each stage counts. `allow_partial` is None where the caller has no such option."""
        self.fail_on = check_fail_on(fail_on, ("error", "warning"))
        self.source, self.source_file, self.predicted = source_name, source_file, predicted
        self.outcomes, self.ranks = outcomes, ranks
        self.notices = [*(notice for outcome in outcomes.values() for notice in outcome.notices), *notices]
        self.declared = [declared for declared in known if declared.kind not in KINDS]
        self.hidden = Counter()
        shown = []
        for outcome in outcomes.values():
            unhidden = list(filter(None, map(self._shown_part, outcome.findings)))
            is_explained = any(finding.level == "error" for finding in unhidden)
            shown += unhidden if is_explained else [*unhidden, *filter(None, map(self._shown_part, outcome.secondary))]
        self.findings: list[Finding] = sorted(shown, key=lambda finding: finding.level != "error")
        partial = [what for outcome in outcomes.values() for what in outcome.partial]
        undecided = [why for outcome in outcomes.values() for why in outcome.undecided]
        errors = any(finding.level == "error" for finding in self.findings)
        failed = any(map(self.fails, self.findings))
        self.undecided = [] if errors else list(undecided)
        if failed or allow_partial:
            self.notices += partial
        else:
            remedy = _ALLOW_PARTIAL if allow_partial is not None and not undecided else ""
            self.undecided += [what + remedy for what in partial]
        if errors:
            self.notices += undecided
        self.exit_code = COULD_NOT_TELL if self.undecided else FAILED if failed else PASSED

    def fails(self, finding: Finding) -> bool:
        return self.fail_on == "warning" or finding.level == "error"

    def _shown_part(self, finding: Finding) -> Finding | None:
        # Suppressing unused-by-rollout also suppresses left-behind.
        kinds = (finding.rule, "unused-by-rollout") if finding.rule == "left-behind" else (finding.rule,)
        declarations = [declared for declared in self.declared if declared.kind in kinds]
        keys = []
        for key in finding.keys:
            matching = [declared for declared in declarations if declared.matches(key)]
            self.hidden.update(matching)
            if not matching:
                keys.append(key)
        return replace(finding, keys=tuple(sorted(keys, key=natural_key))) if keys or not finding.keys else None


class JudgedChecks(Judged):
    """The checks of the baselines that a pattern matches, by name. An error stands for one that could not be made."""

    def __init__(self, pattern: str, checks: Mapping[str, JudgedCheck | SnapshotError]) -> None:
        self.pattern, self.checks = pattern, checks
        self.made = {name: check for name, check in checks.items() if isinstance(check, JudgedCheck)}
        self.declared = list(dict.fromkeys(declared for check in self.made.values() for declared in check.declared))
        self.hidden = sum((check.hidden for check in self.made.values()), Counter())
        self.exit_codes = {name: self.made[name].exit_code if name in self.made else COULD_NOT_TELL for name in checks}
        self.exit_code = max(self.exit_codes.values())
