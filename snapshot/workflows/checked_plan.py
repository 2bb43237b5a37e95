"""All that names and shapes can show of a plan. `check`, `plan` and `assert_synced` share it, so that they agree."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Outcome
from snapshot.core.manifest import Manifest
from snapshot.core.settings import Settings
from snapshot.planning.assumed import assumed_plan
from snapshot.planning.plan import Plan
from snapshot.planning.ties import Pair
from snapshot.rules.lint import lint, missing_on_ranks
from snapshot.rules.loader import check_loader
from snapshot.rules.remedies import advise
from snapshot.rules.trainer_names import check_names
from snapshot.rules.trainer_shapes import check_shapes, config_mismatches
from snapshot.workflows.sources import Source


class CheckedPlan:
    """A plan that serves every step of a job. Its findings change only when tied weights part, or become equal."""

    def __init__(self, plan: Plan, settings: Settings, *, lists_conversions: bool = False) -> None:
        """A guard lists no conversions, since the sync has already made them."""
        self.plan, self.settings, self._lists_conversions = plan, settings, lists_conversions
        self._outcomes: dict[frozenset[tuple[Pair, bool]], dict[str, Outcome]] = {}

    def outcomes(self, equal_by_value: Mapping[Pair, bool]) -> dict[str, Outcome]:
        """They are kept for later steps, so never change one."""
        ties = frozenset(equal_by_value.items())
        if ties not in self._outcomes:
            plan = replace(self.plan, equal_by_value=equal_by_value)
            outcomes = {"mapping entries": check_mapping(plan.manifest, plan, self.settings)}
            outcomes |= check_trainer(plan, self.settings, warns_of_casts=False)
            if not self._lists_conversions:
                outcomes["trainer shapes"].conversions.clear()
            self._outcomes[ties] = outcomes
        return self._outcomes[ties]


def require_mapping(source: Source) -> None:
    if not source.manifest.mapping and not source.manifest.traces:
        raise SnapshotError(
            f"{source.name} has no name mapping, so there is nothing to check. "
            "Check a rollout model's manifest; a checkpoint goes to --trainer or --sent"
        )


def check_mapping(manifest: Manifest, plan: Plan | None, settings: Settings) -> Outcome:
    if manifest.traces:
        outcome = check_loader(plan or assumed_plan(manifest, settings), trainer_is_assumed=plan is None)
    else:
        outcome = lint(manifest, settings.families)
    outcome.findings += missing_on_ranks(manifest)
    if not any(manifest.mapping.get(key) and 0 not in (one.shape or ()) for key, one in manifest.parameters.items()):
        outcome.undecided.append("every rollout tensor is empty or has no training name, so nothing was compared")
    return outcome


def check_trainer(plan: Plan, settings: Settings, *, warns_of_casts: bool) -> dict[str, Outcome]:
    names, shapes = check_names(plan, settings.trainer), check_shapes(plan, warns_of_casts=warns_of_casts)
    advise(plan, settings, names, shapes)
    shapes.findings += config_mismatches(plan)
    return {"trainer names": names, "trainer shapes": shapes}
