"""Whether a diff passes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from snapshot.compare.comparison import Comparison
from snapshot.core.changes import KINDS, NO_TENSOR, Change
from snapshot.core.errors import COULD_NOT_TELL, FAILED, PASSED
from snapshot.core.settings import Known
from snapshot.core.verdict import Judged, check_fail_on

_NO_PREDICTION = (
    "and a prediction cannot catch a change in FastDeploy. Capture with FastDeploy, or pass --engine predict to use "
    'the prediction (in Python, pass the manifest that capture_path returns for engine="predict")'
)


class JudgedComparison(NamedTuple):
    comparison: Comparison  # without the declared changes
    exit_code: int
    undecided: Sequence[str]  # why it could not tell
    hidden: int


class JudgedDiff(Judged):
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
        comparisons = list(comparisons)
        names = {comparison.baseline for comparison in comparisons}
        self.declared = [entry for entry in known if entry.kind in KINDS and any(map(entry.holds_for, names))]
        self.hidden = Counter()
        self.verdicts = [self._judge(comparison) for comparison in comparisons]
        ran = [verdict.exit_code for verdict in self.verdicts if verdict.comparison.skip_reason is None]
        self.exit_code = max(ran, default=COULD_NOT_TELL)

    @property
    def changes(self) -> list[Change]:
        """One for each entry and kind, without those that are declared as known."""
        return [change for verdict in self.verdicts for change in verdict.comparison.changes]

    @property
    def accept_commands(self) -> list[str]:
        """One for all the captures that are waiting, if there are several, and one for each other baseline."""
        offered = [verdict.comparison for verdict in self.verdicts]
        several = sum(comparison.accept_all_command is not None for comparison in offered) > 1
        if several:  # it comes last, or it would meet the captures that need their own command
            offered.sort(key=lambda comparison: comparison.accept_all_command is not None)
        commands = ((offer.accept_all_command if several else None) or offer.accept_command for offer in offered)
        return list(dict.fromkeys(filter(None, commands)))

    def fails(self, change: Change) -> bool:
        return self.fail_on == "any" or change.impact == "breaking"

    def _judge(self, comparison: Comparison) -> JudgedComparison:
        if comparison.never_accepted:
            return JudgedComparison(comparison, FAILED, [], 0)
        all_changes = comparison.changes
        if known := [declared for declared in self.declared if declared.holds_for(comparison.baseline)]:
            comparison = replace(
                comparison, changes=[change for change in all_changes if not self._hide(change, known)]
            )
        failed = any(map(self.fails, comparison.changes))
        if comparison.takes_files and (self.fail_on != "any" or len(all_changes) > len(comparison.changes)):
            failing = {id(change) for change in comparison.changes if self.fails(change)}
            stranding = _stranding(change for change in all_changes if id(change) not in failing)
            comparison = comparison.with_notices(*stranding)
        undecided = self._why_undecided(comparison, failed)
        exit_code = COULD_NOT_TELL if undecided else FAILED if failed else PASSED
        if undecided or not (comparison.changes or comparison.worth_accepting):
            comparison = replace(comparison, accept_command=None, accept_all_command=None)
        return JudgedComparison(comparison, exit_code, undecided, len(all_changes) - len(comparison.changes))

    def _why_undecided(self, comparison: Comparison, failed: bool) -> list[str]:
        undecided = []
        if comparison.error is not None:
            undecided.append(comparison.error)
        elif not comparison.compared and comparison.skip_reason is None:
            undecided.append("nothing was compared: neither side has any tensors")
        if comparison.new_predicted and not comparison.old_predicted and not self._allow_prediction:
            undecided.append(f"{comparison.new} is predicted and {comparison.old} is not, {_NO_PREDICTION}")
        elif comparison.new_is_fallback and not self._allow_prediction and not failed:
            undecided.append(f"{comparison.new} was predicted only because FastDeploy was missing, {_NO_PREDICTION}")
        if comparison.lacking and not self._allow_partial and not failed:
            if comparison.lacks_only_untraceable:
                gap, joint = f"a part of the loader of {comparison.new} cannot be traced, so it was not compared", ";"
            else:
                gap, joint = f"{comparison.new} records less than {comparison.old}. Capture what it lacks", ", or"
            remedy = "pass --allow_partial (allow_partial=True in Python) to compare only what both record"
            undecided.append(gap if undecided else f"{gap}{joint} {remedy}")
        return undecided

    def _hide(self, change: Change, known: Sequence[Known]) -> bool:
        matching = declarations_of(change, known)
        self.hidden.update(matching)
        return bool(matching)


def declarations_of(change: Change, known: Sequence[Known]) -> list[Known]:
    sides = [keys for keys in (change.old_keys, change.new_keys) if keys]
    return [
        declared
        for declared in known
        if declared.kind == change.kind and any(all(map(declared.matches, keys)) for keys in sides)
    ]


def _stranding(passing: Iterable[Change]) -> list[str]:
    """A notice, if these changes outdate files that are keyed and laid out as the old side is."""
    keys = {
        key: None
        for change in passing
        if change.kind not in ("remapped", "retied", "revalued") and change.reason != NO_TENSOR[1]
        if change.impact == "breaking" or change.kind == "renamed"  # a new alias need not be sent
        for key in change.old_keys or change.new_keys
    }
    if not keys:
        return []
    return [
        "these changes pass, but they invalidate existing model_state.tp*.pdparams files: the receiver would skip, "
        f"reject or misread {len(keys):,} key(s), such as {next(iter(keys))}. Write the files again with `snapshot "
        "convert`"
    ]
