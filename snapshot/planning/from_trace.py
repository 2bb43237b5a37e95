"""The plan of an engine whose loader was traced. It holds for the names and shapes that were fed, and no others."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from snapshot.core.copies import Box, uncovered
from snapshot.core.dtypes import is_quantized
from snapshot.core.manifest import Manifest, Shape, names_in
from snapshot.core.settings import Conventions
from snapshot.core.trace import Trace
from snapshot.planning.plan import (
    MISSING_SOURCE,
    NOT_WHOLE,
    SHAPE_MISMATCH,
    Cause,
    LoaderFacts,
    Plan,
    Target,
    Unresolved,
    unknown_cast,
    unknown_layout,
    with_steps,
)
from snapshot.planning.requantized import with_requantized
from snapshot.planning.trace_names import in_trainers_names
from snapshot.planning.trace_route import TraceRoute, Traces
from snapshot.trainers.derived import Derivation
from snapshot.trainers.formats import LITERAL
from snapshot.trainers.trainer import Trainer

TRACE_AGAIN = "trace this trainer with `snapshot capture --engine vllm --trainer`"
_SOME_RANKS = Unresolved(Cause.UNKNOWN_RANK, "the manifest covers only some ranks; give a manifest of all ranks")
_UNKNOWN_ORDER = Unresolved(
    Cause.UNKNOWN_ORDER,
    "the loader takes all of gate and then all of up (or q, k and v), but the trainer's fused tensor comes from "
    "tensor-parallel shards. If it has that order anyway, declare fused_shards = 1 in [tool.snapshot.trainer]",
)


def plan_from_trace(
    manifest: Manifest, trainer: Trainer, derived: Mapping[str, Derivation], declared: Conventions, *, translates: bool
) -> Plan:
    manifest, notices = in_trainers_names(manifest, trainer, declared, unwraps=translates)
    planner = _Planner(manifest, trainer, declared)
    targets = {
        key: tuple(with_steps(planner.target(Target(key, ranks, one)), derived) for one, _, ranks in variants)
        for key, variants in manifest.variants.items()
    }
    plan = Plan(manifest, trainer, LITERAL, targets, derived, tuple(notices), planner.loader_facts(not translates))
    return with_requantized(plan)


class _Planner:
    def __init__(self, manifest: Manifest, trainer: Trainer, declared: Conventions) -> None:
        self.trainer, self.declared, self.views, self.traces = trainer, declared, manifest.views, manifest.traces
        self.shared = Traces(self.traces)
        self.all_ranks = manifest.recipe is None or len(self.traces) >= manifest.recipe.ranks
        self.ties = [view.ties() for view in self.views]  # in a pipeline, only the last stage ties its head
        # A name that was lost from sight on its way may fill any part that seems unwritten.
        self.lost_a_name = any({*one.unclear_names.values()} - {*one.unclear_keys.values()} for one in self.traces)

    def loader_facts(self, gets_everything: bool) -> LoaderFacts:
        traces, tensors = self.traces, self.trainer.tensors
        rejected = {name: error for trace in traces for name, error in trace.rejected.items() if name in tensors}
        unclear_names = {name: why for trace in traces for name, why in trace.unclear_names.items() if name in tensors}
        unclear_keys = {key: why for trace in traces for key, why in trace.unclear_keys.items()}
        loses_track = any({*one.unclear_names.values()} != {*one.unclear_keys.values()} for one in traces)
        may_use_any = (loses_track and unclear_keys) or not self.all_ranks
        may_use = frozenset(traces[0].fed if may_use_any else (*rejected, *unclear_names))
        lacking = frozenset(
            name
            for trace in traces
            for name in trace.unclear_names
            if name not in tensors or tensors[name].shape not in (None, trace.fed[name].shape)
        )
        untraced = frozenset(tensors.keys() - traces[0].fed.keys())
        untraceable = unclear_keys | unclear_names
        return LoaderFacts(
            rejected, untraceable, untraced, may_use, gets_everything, True, not self.all_ranks, loses_track, lacking
        )

    def target(self, target: Target) -> Target:
        first, view = self.traces[target.ranks[0]], self.views[target.ranks[0]]
        aliases = [target.key, *sorted(self.ties[target.ranks[0]].get(target.key, ()))]
        key = next((alias for alias in aliases if alias in view.mapping or alias in first.unclear_keys), target.key)
        sources, shape = names_in(view.mapping.get(key)), target.parameter.shape or ()
        missing = tuple(name for name in sources if name not in self.trainer.tensors)
        traces = {rank: self.traces[rank] for rank in target.ranks}
        operations = [trace.unclear_keys[key] for trace in traces.values() if key in trace.unclear_keys]
        unwritten = {
            rank: boxes
            for rank, trace in traces.items()
            if key not in trace.unclear_keys and (boxes := _unwritten(trace, key, shape, set(missing)))
        }
        unresolved = None
        if missing:
            unresolved = MISSING_SOURCE
        elif operations:
            unresolved = unknown_layout(f"the tracer cannot follow the loader through {operations[0]}")
        elif unwritten:
            unresolved = Unresolved(Cause.FAULT, "the loader does not fill it")
        target = replace(
            target,
            sources=sources,
            missing=missing,
            unwritten={} if self.lost_a_name else unwritten,
            unresolved=unresolved,
            is_alias=key != target.key,
        )
        route = TraceRoute(target.key, key, shape, self.shared, target.ranks)
        if sources:
            return target if missing else self._routed(target, route)
        if unresolved:
            return target
        return replace(target, route=route) if key in first.zeroed else replace(target, filled_by_engine=True)

    def _routed(self, target: Target, route: TraceRoute) -> Target:
        tensors, fed = self.trainer.tensors, self.traces[0].fed
        pairs = dict.fromkeys(zip(map(tensors.__getitem__, target.sources), map(fed.__getitem__, target.sources)))  # noqa: B905
        target = replace(target, source_dtypes=tuple(dict.fromkeys(meta.dtype for meta, _ in pairs)))
        if not self.trainer.has_shapes:
            message = "the trainer records no shapes, and a trace is valid only for the shapes that were traced"
            return replace(target, unresolved=unknown_layout(message))
        if any(meta.shape is None for meta, _ in pairs):
            return replace(target, unresolved=NOT_WHOLE)
        if any(meta.shape != traced.shape for meta, traced in pairs):
            # Without its layer's prefix, so that all layers with the same fault share one finding.
            shapes = [(".".join(name.split(".")[-2:]), tensors[name].shape, fed[name].shape) for name in target.sources]
            mismatches = tuple(
                f"the trainer has {list(shape or ())} for `{name}`, and the loader was traced with "
                f"{list(traced or ())}. To see what it does with that, {TRACE_AGAIN}"
                for name, shape, traced in dict.fromkeys(shapes)
                if shape != traced
            )
            return replace(target, mismatches=mismatches, unresolved=SHAPE_MISMATCH)
        if set(map(is_quantized, target.source_dtypes)) != {is_quantized(target.parameter.dtype)}:
            return replace(target, unresolved=unknown_layout("one side is quantized, and the loader only casts"))
        unresolved = target.unresolved or unknown_cast(target) or (None if self.all_ranks else _SOME_RANKS)
        if (axis := route.fused_source_axis()) is not None and any(
            self.trainer.fused_shards(meta, axis, self.declared.fused_shards) != 1 for meta, _ in pairs
        ):
            unresolved = unresolved or _UNKNOWN_ORDER
        return replace(target, route=route, unresolved=unresolved)


def _unwritten(trace: Trace, key: str, shape: Shape, missing: set[str]) -> list[Box]:
    """The parts of a rank's tensor that its loader leaves as they were, when it is not sent the `missing` names."""
    if key in trace.never_loaded:
        return []
    writes = trace.writes.get(key, ())
    if missing:
        written = [target for write in writes for name, target in write.targets() if name not in missing]
    else:
        written = [write.target for write in writes]
    return uncovered(shape, [*written, *trace.zeroed.get(key, ())])
