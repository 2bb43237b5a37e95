"""The result of verifying a sync. Every key of every rank starts unchecked, and only a comparison changes that.

So a case that no comparison handles is reported as not checked, and cannot pass.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from snapshot.core.findings import Causes, Outcome
from snapshot.distributed.group import name_ranks
from snapshot.planning.plan import Plan
from snapshot.planning.steps import Quantize
from snapshot.verify.faults import Fault, findings_of
from snapshot.verify.rounded import ProjectionTotals

_UNDECIDED = (
    "checksums cannot decide this: a shard is missing, the processes detected different trainer formats, or the "
    "layout or quantization needs both sides' values in one process group"
)


class Replica(NamedTuple):
    """One copy of a rollout rank."""

    rank: int
    process: int  # that holds it


class Result:
    def __init__(self, plan: Plan, replicas: Iterable[Replica]) -> None:
        self.plan = plan
        self.faults: dict[tuple[Replica, str], Sequence[Fault]] = {}
        self.replica_mismatches: dict[str, set[int]] = {}  # for a key, the trainer's processes that disagree on it
        self.like_frozen: set[str] = set()  # keys that are right with their LoRA adapters and without
        self.projections: ProjectionTotals | None = None
        self.by_projection: set[str] = set()  # keys that were not compared element by element
        self.undecided: list[str] = []
        self.notices: list[str] = []
        self._compared: set[str] = set()
        self._unchecked: dict[Replica, dict[str, str]] = {}  # each key with the reason
        by_rank: dict[int, list[Replica]] = {rank: [] for rank in range(len(plan.manifest.views))}
        for replica in replicas:
            by_rank[replica.rank].append(replica)
        reasons: list[dict[str, str]] = [{} for _ in by_rank]
        for target in (target for target in plan if not target.filled_by_engine):
            reason = "it is the scale of a weight that was not compared" if target.is_scale else _UNDECIDED
            for rank in target.ranks:
                reasons[rank][target.key] = target.unresolved.message if target.unresolved else reason
        for rank, of_rank in by_rank.items():
            self._unchecked |= {replica: dict(reasons[rank]) for replica in of_rank}
            if not of_rank:
                self._unchecked[Replica(rank, -1)] = dict.fromkeys(reasons[rank], "it was not sent")

    def record(self, replica: Replica, key: str, faults: Sequence[Fault] = ()) -> None:
        """The key was compared in full, and its scale with it. A closer comparison replaces an earlier one."""
        unchecked = self._unchecked[replica]
        unchecked.pop(key, None)
        self._compared.add(key)
        if quantize := self.plan.target(key, replica.rank).step(Quantize):
            unchecked.pop(quantize.scale_key, None)
        self.faults.pop((replica, key), None)
        self.add_faults(replica, key, faults)

    def record_matches(self, replica: Replica, keys: Sequence[str]) -> None:
        """The same for many unquantized keys without faults."""
        self._compared.update(keys)
        for key in keys:
            self._unchecked[replica].pop(key, None)

    def add_faults(self, replica: Replica, key: str, faults: Sequence[Fault]) -> None:
        """These may come from a look that cannot show the key to be right, so it stays unchecked."""
        if faults:
            self.faults[replica, key] = faults

    def say_why_unchecked(self, replica: Replica, key: str, reason: str) -> None:
        target = self.plan.target(key, replica.rank)
        if key in self._unchecked[replica] and not (target.unresolved or target.is_scale):
            self._unchecked[replica][key] = reason

    def was_compared(self, replica: Replica, key: str) -> bool:
        return key in self._compared and key not in self._unchecked[replica]

    def unchecked(self, replica: Replica) -> list[str]:
        return list(self._unchecked[replica])

    def outcome(self) -> Outcome:
        first_replicas = {(replica.rank, key): faults for (replica, key), faults in reversed(self.faults.items())}
        causes, skipped = Causes(len(self.plan.manifest.views)), set[str]()
        for key, processes in self.replica_mismatches.items():
            message = (
                f"the trainer's replicas on the group's {name_ranks(sorted(processes))} have different values for "
                "this tensor"
            )
            causes.add("values-differ", message, key, ())
        for replica, reasons in self._unchecked.items():
            skipped.update(reasons)
            for key, reason in reasons.items():
                causes.add("not-checked", f"values: {reason}", key, [replica.rank])
        findings = findings_of(fault for faults in reversed(first_replicas.values()) for fault in faults)
        outcome = Outcome([*findings, *causes.findings()], len(self._compared), undecided=list(self.undecided))
        outcome.notices = [*self._how_compared(), *self.notices]
        if all(0 in (self.plan.manifest.parameters[key].shape or ()) for key in self._compared):
            outcome.undecided.append("no tensor's values could be compared")
        elif skipped:
            outcome.partial.append(f"the values of {len(skipped)} tensor(s) could not be compared")
        return outcome

    def _how_compared(self) -> list[str]:
        """Notices on the keys whose comparison rests on a tolerance or an assumption."""
        notices = []
        targets = [self.plan.targets[key][0] for key in self._compared]
        if copies := sum(target.spec is None and target.source_layout is not None for target in targets):
            notices.append(f"{copies} tensor(s) have no known layout and were compared as plain copies")
        methods = [step.method for target in targets if (step := target.step(Quantize))]
        for method, name in (("block_wise_fp8", "FP8"), ("wint8", "wint8"), ("wint4", "wint4")):
            if count := methods.count(method):
                notices.append(f"{count} {name} tensor(s) were compared with their scales, to within {name}'s rounding")
        if count := len(self.by_projection & self._compared):
            notices.append(
                f"{count} quantized or merged tensor(s) were compared by random projections, which detect a wrong "
                "layout or scale, but not a few wrong values"
            )
        if keys := self.like_frozen:
            notices.append(
                f"in {len(keys)} tensor(s), such as {min(keys)}, a LoRA adapter's effect is below rounding: "
                "the frozen base passes too, so this does not show that the sync merges"
            )
        return notices
