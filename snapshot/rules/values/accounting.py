"""What a value check says of itself: what it compared, what it left out, and what the result rests on."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from snapshot.core.findings import Causes, Outcome
from snapshot.core.roles import GateUp
from snapshot.sync.plan import Plan, Supply
from snapshot.sync.routes import CutRoute

Skipped = tuple[str, int, str]  # a key, a rank, and why its values were not compared

SCALE_LEFT_OUT = "it is the scale of a weight that was not compared"


def account(plan: Plan, compared: Mapping[str, Supply], skipped: Sequence[Skipped]) -> Outcome:
    causes = Causes(len(plan.manifest.views))
    for key, rank, reason in skipped:
        causes.add("not-checked", f"values: {reason}", key, [rank])
    outcome = Outcome(causes.findings(), len(compared), notices=_how_compared(compared))
    if all(0 in (supply.parameter.shape or ()) for supply in compared.values()):
        outcome.undecided.append("no tensor's values could be compared")
    elif skipped:
        outcome.partial.append(f"the values of {len({key for key, *_ in skipped})} tensor(s) could not be compared")
    return outcome


def below_rounding(keys: Collection[str]) -> list[str]:
    """The notice on the keys whose right values are also those of the base without its adapters."""
    if not keys:
        return []
    return [
        f"in {len(keys)} tensor(s), such as {min(keys)}, a LoRA adapter's effect is below rounding: "
        "the frozen base passes too, so this does not show that the sync merges"
    ]


def _how_compared(compared: Mapping[str, Supply]) -> list[str]:
    """Notices on the keys whose comparison rests on a tolerance or an assumption."""
    notices = []
    routes = [supply.route for supply in compared.values() if isinstance(supply.route, CutRoute)]
    if copies := sum(compared[route.key].role is None for route in routes):
        notices.append(f"{copies} tensor(s) have no description and were compared as plain copies")
    methods = [supply.role.quantization for supply in compared.values() if supply.role]
    for method, name in (("block_wise_fp8", "FP8"), ("wint8", "wint8"), ("wint4", "wint4")):
        if count := methods.count(method):  # type: ignore[arg-type]
            notices.append(f"{count} {name} tensor(s) were compared with their scales, to within {name}'s rounding")
    if any(isinstance(route.role.fused, GateUp) and route.groups > 1 for route in routes):
        notices.append("each shard of the trainer's checkpoint was taken to hold its own gate and up, as in Paddle")
    return notices
