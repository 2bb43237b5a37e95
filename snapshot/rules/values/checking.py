"""Walks the keys: compares what can be compared, and accounts for the rest."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from snapshot.core.findings import Causes, Outcome
from snapshot.core.manifest import Manifest
from snapshot.core.patterns import natural_key
from snapshot.core.progress import track
from snapshot.core.roles import GateUp, Role
from snapshot.core.settings import Conventions
from snapshot.rules.shapes.storage import Storage
from snapshot.rules.values.comparing import Comparison
from snapshot.rules.values.faults import Fault, findings_of
from snapshot.rules.values.pairing import CannotCompare, Delivery, Origin, Pairing


def check_values(
    manifest: Manifest,
    trainer: Mapping[str, Any],
    sent: Mapping[int, Mapping[str, Any]],
    roles: Mapping[str, Role],
    conventions: Conventions,
) -> Outcome:
    """`trainer` holds whole tensors by name, and `sent` each rank's tensors by rollout key."""
    with np.errstate(all="ignore"):  # NaN and overflow are findings, not warnings
        return _ValueCheck(Pairing(manifest, trainer, sent, Storage(manifest, roles, conventions))).run()


class _ValueCheck:
    def __init__(self, pairing: Pairing) -> None:
        self.pairing = pairing
        self.views = pairing.manifest.views
        self.ties = [view.ties() for view in self.views]
        self.faults: list[Fault] = []
        self.compared: set[str] = set()
        self.covered: set[tuple[str, int]] = set()  # the scales, and the unsent second names, of what was compared
        self.skipped: list[tuple[str, int, str]] = []
        self.joined_shards = False

    def run(self) -> Outcome:
        keys = sorted(self.pairing.manifest.parameters, key=natural_key)
        for key in track(keys, "Comparing values", len(keys)):
            self._check(key)
        causes = Causes(len(self.views))
        for key, rank, reason in self.skipped:
            if (key, rank) not in self.covered:
                causes.add("not-checked", f"values: {reason}", key, [rank])
        return Outcome([*findings_of(self.faults), *causes.findings()], len(self.compared), notices=self._notices())

    def _check(self, key: str) -> None:
        origin_of = cache(self.pairing.origin)  # the ranks nearly always agree
        batches: dict[Origin, dict[int, Delivery]] = {}
        for rank, view in enumerate(self.views):
            if key not in view.parameters:
                continue
            # A second name is filled from the training name of the first.
            twins = sorted(self.ties[rank].get(key, ()))
            mapped = next((name for name in (key, *twins) if view.mapping.get(name)), key)
            try:
                origin = origin_of(mapped, view.mapping.get(mapped), view.parameters[key].shape)
                delivery = self.pairing.delivery(key, rank, origin)
            except CannotCompare as reason:
                self.skipped.append((key, rank, str(reason)))
                continue
            batches.setdefault(origin, {})[rank] = delivery
            unsent = [twin for twin in twins if twin not in self.pairing.sent[rank]]
            self.covered.update((name, rank) for name in (*unsent, origin.cut.role.scale_key) if name)
        for (cut, names), deliveries in batches.items():
            sources = [(name, self.pairing.trainer[name]) for name in names]
            transposes = self.pairing.storage.trainer_transposes(cut.role)
            self.faults += Comparison(key, cut, sources, transposes).faults(deliveries)
            self.compared.add(key)
            self.joined_shards |= isinstance(cut.role.fused, GateUp) and cut.groups > 1

    def _notices(self) -> list[str]:
        roles = [self.pairing.storage.roles.get(key) for key in self.compared]
        notices = []
        if copies := roles.count(None):
            notices.append(f"{copies} tensor(s) have no description and were compared as plain copies")
        if quantized := sum(1 for role in roles if role and role.quantization):
            notices.append(f"{quantized} FP8 tensor(s) were compared with their scales, to within FP8's rounding")
        if self.joined_shards:
            notices.append("each shard of the trainer's checkpoint was taken to hold its own gate and up, as in Paddle")
        return notices
