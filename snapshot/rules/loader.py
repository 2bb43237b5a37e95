"""What an engine's own loader does wrong, mostly in silence. These rules take the place of those for a mapping."""

from __future__ import annotations

from collections.abc import Mapping

from snapshot.core.copies import Box, full_box, show_box
from snapshot.core.findings import Causes, Finding, Outcome
from snapshot.core.manifest import Shape
from snapshot.core.patterns import natural_key
from snapshot.core.settings import Conventions
from snapshot.planning.from_trace import TRACE_AGAIN
from snapshot.planning.plan import Plan
from snapshot.rules.trainer_names import check_names
from snapshot.trainers.views import stored_names

_SHOWN_PARTS = 3


def check_loader(plan: Plan, *, trainer_is_assumed: bool) -> Outcome:
    """An assumed trainer is the one that was traced, for which no other stage checks names and shapes."""
    loader, outcome = plan.loader, Outcome(compared=len(plan.manifest.mapping))
    if trainer_is_assumed:
        outcome.findings += check_names(plan, Conventions()).findings
        reasons = {one.key: one.unresolved.message for one in plan if one.sources and one.unresolved and not one.route}
        outcome.findings += _by_reason("not-checked", reasons, "{}")
        outcome.partial += [f"{len(reasons)} tensor(s) could not be checked"] if reasons else []
    outcome.findings += _partly_filled(plan)
    if loader.gets_everything:
        outcome.findings += _integers_for_floats(plan)
    outcome.findings += _by_reason("rejected-by-loader", loader.rejected, "the loader raises {}")
    if loader.untraceable:
        message = "the tracer cannot follow the loader through {}"
        outcome.findings += _by_reason("not-checked", loader.untraceable, message)
        # Once the tracer has lost track, the findings on the other tensors cannot be trusted either.
        remarks = outcome.undecided if loader.loses_track else outcome.partial
        remarks.append(f"what the loader does with {len(loader.untraceable)} tensor(s) is not known")
    if lacking := loader.untraceable_lacking:
        outcome.undecided.append(
            f"the loader computes with {len(lacking)} tensor(s) that the trainer lacks or has in a different shape, "
            f"such as {min(lacking, key=natural_key)}"
        )
    if untraced := loader.untraced:
        message = f"these names were not traced, so the loader may skip them or raise; {TRACE_AGAIN}"
        outcome.findings.append(
            Finding("not-checked", stored_names(sorted(untraced, key=natural_key), plan.trainer.views), message)
        )
        # A plan does not send them, and one that it should send is left behind.
        remarks = outcome.partial if loader.gets_everything else outcome.notices
        remarks.append(f"{len(untraced)} of the trainer's names were not traced, such as {min(untraced)}")
    if loader.some_ranks_only:
        outcome.partial.append(
            "the manifest covers only some ranks, so it is not known which trainer tensors reach no rank"
        )
    return outcome


def _integers_for_floats(plan: Plan) -> list[Finding]:
    """To torch, uint16 is a number like any other. Only to numpy and Paddle can it stand for bfloat16."""
    causes = Causes(len(plan.manifest.views))
    for target in plan:
        wanted = target.parameter.dtype or ""
        if target.route is None or "float" not in wanted or target.is_alias:
            continue
        for dtype in target.source_dtypes:
            if dtype and "float" not in dtype and (dtype != "uint16" or plan.trainer.origin.for_loader):
                message = (
                    f"the tensor is sent as {dtype}, and the loader casts these integers to {wanted} instead of "
                    "reinterpreting their bits"
                )
                causes.add("sent-mismatch", message, target.key, target.ranks)
    return causes.findings()


def _partly_filled(plan: Plan) -> list[Finding]:
    causes = Causes(len(plan.manifest.views))
    for target in plan:
        lacks_every_source = target.missing and len(target.missing) == len(target.sources)  # missing-in-trainer says so
        if not (target.is_alias or lacks_every_source):
            for rank, boxes in target.unwritten.items():
                causes.add("partly-filled", _never_written(boxes, target.parameter.shape or ()), target.key, [rank])
    return causes.findings()


def _never_written(parts: list[Box], shape: Shape) -> str:
    if parts == [full_box(shape)]:
        return "the loader never writes this tensor, so it keeps its old values"
    shown = " and ".join(f"[{show_box(part)}]" for part in sorted(parts)[:_SHOWN_PARTS])
    more = f" and {len(parts) - _SHOWN_PARTS} more slices" if len(parts) > _SHOWN_PARTS else ""
    return f"the loader never writes {shown}{more} of {list(shape)}, and raises no error"


def _by_reason(rule: str, reasons: Mapping[str, str], message: str) -> list[Finding]:
    causes = Causes()
    for name in sorted(reasons, key=natural_key):
        causes.add(rule, message.format(reasons[name]), name)
    return causes.findings()
