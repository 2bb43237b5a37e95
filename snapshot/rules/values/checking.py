"""Walks the plan: compares what can be compared, and accounts for the rest."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from snapshot.core.findings import Outcome
from snapshot.core.patterns import natural_key
from snapshot.core.progress import track
from snapshot.rules.values.accounting import SCALE_LEFT_OUT, Skipped, account, below_rounding
from snapshot.rules.values.comparing import KeyComparison, Sent, read_sent
from snapshot.rules.values.faults import Fault, findings_of
from snapshot.rules.values.mistakes import ALL_ZEROS
from snapshot.sync.applying import SourceReader
from snapshot.sync.plan import Plan, Supply
from snapshot.sync.routes import Route
from snapshot.tensors.metadata import dtype_of, number_name, shape_of
from snapshot.tensors.numbers import number_type

_VOCABULARY = re.compile(r"embed|head|wte")
_FEW_FAULTS = 16  # with more, the whole sync is likely stale, and no other tensor would explain them


class CannotCompare(Exception):
    """The message is the reason."""


def check_values(plan: Plan, tensors: Mapping[str, Any], sent: Mapping[int, Mapping[str, Any]]) -> Outcome:
    """`tensors` are the trainer's, by name. `sent` holds each rank's by rollout key."""
    with np.errstate(all="ignore"):  # NaN and overflow are findings, not warnings
        return _ValueCheck(plan, tensors, sent).run()


class _ValueCheck:
    def __init__(self, plan: Plan, tensors: Mapping[str, Any], sent: Mapping[int, Mapping[str, Any]]) -> None:
        self.plan, self.tensors, self.sent = plan, tensors, sent
        self.reader = SourceReader(plan, tensors)
        self.ties = plan.manifest.union.ties()
        self.faults: list[Fault] = []
        self.compared: dict[str, Supply] = {}
        self.covered: set[tuple[str, int]] = set()  # the scales, and the unsent second names, of what was compared
        self.like_frozen: set[str] = set()
        self.skipped: list[Skipped] = []

    def run(self) -> Outcome:
        keys = sorted(self.plan.supplies, key=natural_key)
        for key in track(keys, "Comparing values", len(keys)):
            for supply in self.plan.supplies[key]:
                self._check(supply)
            self.reader.release()
        skipped = [(key, rank, reason) for key, rank, reason in self.skipped if (key, rank) not in self.covered]
        outcome = account(self.plan, self.compared, skipped)
        outcome.findings[:0] = findings_of(self.faults)
        outcome.notices += below_rounding(self.like_frozen)
        return outcome

    def _check(self, supply: Supply) -> None:
        key, route, gap = supply.key, supply.route, supply.gap
        if supply.is_derived_scale:
            self.skipped += [(key, rank, SCALE_LEFT_OUT) for rank in supply.ranks]
            return
        if route is None and gap is None:  # the engine fills it itself
            return
        arrivals = {}
        for rank in supply.ranks:
            try:
                arrivals[rank] = self._arrival(supply, rank)
            except CannotCompare as reason:
                self.skipped.append((key, rank, gap.message if gap else str(reason)))
        if not arrivals:
            return
        if gap is None and route is not None:
            self._compare(supply, route, arrivals)
        elif gap is not None:
            self.skipped += [(key, rank, gap.message) for rank in arrivals]
            if gap.cause == "ranks" and route is not None:
                self._compare_with_any_rank(supply, route, arrivals)
            elif gap.cause == "unknown layout":
                self._look_for_zeros(supply, arrivals)

    def _compare(self, supply: Supply, route: Route, arrivals: Mapping[int, Sent]) -> None:
        few_so_far = len(self.faults) < _FEW_FAULTS
        comparison = KeyComparison(self.plan, supply, route, self.reader, few_so_far)
        self.faults += comparison.faults(arrivals)
        if comparison.like_frozen:
            self.like_frozen.add(supply.key)
        self.compared[supply.key] = supply
        scale_key = supply.role.scale_key if supply.role else None
        for rank in arrivals:
            unsent = [twin for twin in self.ties.get(supply.key, ()) if twin not in self.sent[rank]]
            self.covered.update((name, rank) for name in (*unsent, scale_key) if name)

    def _compare_with_any_rank(self, supply: Supply, route: Route, arrivals: Mapping[int, Sent]) -> None:
        """Which rank this is, the manifest does not say. What is no rank's part is wrong all the same."""
        recipe = self.plan.manifest.recipe
        comparison = KeyComparison(self.plan, supply, route, self.reader)
        for rank, arrival in arrivals.items():
            if not any(comparison.fits(arrival, other) for other in range(recipe.ranks if recipe else 1)):
                self.faults += comparison.faults({rank: arrival})

    def _look_for_zeros(self, supply: Supply, arrivals: Mapping[int, Sent]) -> None:
        """In any layout, zeros must come from the trainer's, unless they pad a vocabulary."""
        blank = [
            rank
            for rank, sent in arrivals.items()
            if not read_sent(sent.tensor, supply.key, rank).view(number_type(sent.dtype)).any()
        ]
        if not blank or not supply.names:
            return
        counts = [(np.count_nonzero(whole), whole.size) for whole in map(self.reader.whole, supply.names)]
        filled, size = map(sum, zip(*counts, strict=True))
        is_all = len(blank) == len(self.plan.manifest.views)
        too_few_zeros = size - filled < math.prod(supply.parameter.shape or ()) and not _VOCABULARY.search(supply.key)
        if filled and (is_all or too_few_zeros):
            self.faults += [Fault(ALL_ZEROS, supply.key, rank, None) for rank in blank]

    def _arrival(self, supply: Supply, rank: int) -> Sent:
        tensor, dtype = self._tensor(supply.key, rank, "it")
        scale_key = supply.role.scale_key if supply.role else None
        return Sent(tensor, dtype, self._tensor(scale_key, rank, "its scale")[0] if scale_key else None)

    def _tensor(self, key: str, rank: int, what: str) -> tuple[Any, str]:
        parameter = self.plan.manifest.views[rank].parameters.get(key)
        if parameter is None or key not in self.sent.get(rank, ()):
            raise CannotCompare(f"{what} was not sent")
        tensor = self.sent[rank][key]
        dtype = number_name(dtype_of(tensor))
        wanted = number_name(parameter.dtype or dtype)
        if shape_of(tensor) != parameter.shape:
            raise CannotCompare(f"{what} was sent in the wrong shape")
        if dtype != wanted and not (dtype == "int8" and wanted.startswith("float8")):
            raise CannotCompare(f"{what} was sent in the wrong dtype")
        return tensor, wanted
