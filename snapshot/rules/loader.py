"""What a traced loader does wrong, mostly in silence. These rules take the place of those for a mapping."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from snapshot.core.copies import Box, show_box, whole_box
from snapshot.core.findings import Causes, Finding, Outcome
from snapshot.core.manifest import Manifest, Shape
from snapshot.core.patterns import natural_key
from snapshot.core.settings import Conventions
from snapshot.core.trace import Trace
from snapshot.rules.trainer_names import check_names
from snapshot.sync.plan import Plan
from snapshot.sync.traced import TRACE_AGAIN, fed_trainer, traced_plan, unfilled

_SHOWN_PARTS = 3


def check_loader(manifest: Manifest, plan: Plan | None) -> Outcome:
    """Without a `plan`, the trainer is the one that was traced."""
    outcome = Outcome(compared=len(manifest.mapping))
    if plan is None:
        plan = traced_plan(manifest, fed_trainer(manifest))
        outcome.findings += check_names(plan, Conventions()).findings
        _quantized_on_one_side(plan, outcome)
    outcome.findings += _partly_filled(plan)
    if plan.handed_over:
        outcome.findings += _integers_for_floats(plan)
    held, traces = plan.trainer.headers, plan.manifest.traces
    rejected = {name: error for trace in traces for name, error in trace.rejected.items() if name in held}
    outcome.findings += _by_reason("rejected-by-loader", rejected, "the loader raises {}")

    unclear = {key: operation for trace in traces for key, operation in trace.unclear_keys.items()}
    unclear |= {name: operation for trace in traces for name, operation in trace.unclear_names.items() if name in held}
    if unclear:
        outcome.findings += _by_reason("not-checked", unclear, "the tracer cannot follow the loader through {}")
        outcome.undecided.append(f"what the loader does with {len(unclear)} tensor(s) is not known")
    if untraced := held.keys() - traces[0].fed.keys() - plan.explained:
        message = f"these names were not traced, so the loader may skip them or raise; {TRACE_AGAIN}"
        outcome.findings.append(Finding("not-checked", tuple(sorted(untraced, key=natural_key)), message))
        # A plan does not send them, and one that it should send is left behind.
        gaps = outcome.partial if plan.handed_over else outcome.notices
        gaps.append(f"{len(untraced)} of the trainer's names were not traced, such as {min(untraced)}")
    if manifest.recipe and len(traces) < manifest.recipe.ranks:
        outcome.partial.append("the manifest holds only some ranks, so what the loader leaves behind is not known")
    return outcome


def _integers_for_floats(plan: Plan) -> list[Finding]:
    """To torch, uint16 is a number like any other. Only to numpy and Paddle can it stand for bfloat16."""
    causes = Causes(len(plan.manifest.views))
    for supply in plan:
        wanted = supply.parameter.dtype or ""
        for dtype in supply.source_dtypes if supply.route and "float" in wanted and not supply.second_name else ():
            if dtype and "float" not in dtype and (dtype != "uint16" or plan.trainer.for_loader):
                message = f"it comes as {dtype}, and the loader casts those whole numbers to {wanted}, not their bits"
                causes.add("sent-mismatch", message, supply.key, supply.ranks)
    return causes.findings()


def _partly_filled(plan: Plan) -> list[Finding]:
    causes = Causes(len(plan.manifest.views))
    traces = plan.manifest.traces
    if any({*trace.unclear_names.values()} - {*trace.unclear_keys.values()} for trace in traces):
        return []  # a name was lost from sight on its way, and may fill any gap
    for supply in plan:
        if supply.gap is None or supply.second_name:
            continue
        key, shape = supply.key, supply.parameter.shape or ()
        if supply.missing and len(supply.missing) == len(supply.names):  # missing-in-trainer says it all
            continue
        for rank in supply.ranks:
            trace = _without(traces[rank], key, set(supply.missing))
            if key not in trace.unclear_keys and (parts := unfilled(trace, key, shape)):
                causes.add("partly-filled", _never_written(parts, shape), key, [rank])
    return causes.findings()


def _without(trace: Trace, key: str, missing: set[str]) -> Trace:
    if not missing:
        return trace
    kept = (
        write._replace(names=(name,), target=target)
        for write in trace.writes[key]
        for name, target in write.targets()
        if name not in missing
    )
    return replace(trace, writes={key: tuple(kept)})


def _never_written(parts: list[Box], shape: Shape) -> str:
    if parts == [whole_box(shape)]:
        return "the loader never writes it, so it keeps its old values"
    shown = " and ".join(f"[{show_box(part)}]" for part in sorted(parts)[:_SHOWN_PARTS])
    more = f" and {len(parts) - _SHOWN_PARTS} more parts" * (len(parts) > _SHOWN_PARTS)
    return f"the loader never writes {shown}{more} of {list(shape)}, and does not say so"


def _quantized_on_one_side(plan: Plan, outcome: Outcome) -> None:
    """With a trainer, the check of shapes says this."""
    gaps = {supply.key: supply.gap.message for supply in plan if supply.names and supply.gap and not supply.route}
    if gaps:
        outcome.findings += _by_reason("not-checked", gaps, "{}")
        outcome.partial.append(f"{len(gaps)} tensor(s) could not be judged")


def _by_reason(rule: str, reasons: Mapping[str, str], message: str) -> list[Finding]:
    names: dict[str, list[str]] = defaultdict(list)
    for name in sorted(reasons, key=natural_key):
        names[reasons[name]].append(name)
    return [Finding(rule, tuple(found), message.format(reason)) for reason, found in names.items()]
