"""The plan of an engine whose loader was traced. It holds for the names and shapes that were fed, and no others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from snapshot.core.copies import Box, Copy, box_shape, uncovered
from snapshot.core.manifest import Manifest, Parameter, Shape, names_in
from snapshot.core.settings import Conventions
from snapshot.core.trace import Trace
from snapshot.sync.fitting import is_quantized
from snapshot.sync.plan import NOT_WHOLE, Gap, Plan, Supply, bits_gap
from snapshot.sync.routes import Route
from snapshot.sync.traced_names import in_trainers_names
from snapshot.sync.trainer import Header, Trainer
from snapshot.sync.trainer_formats import LITERAL

TRACE_AGAIN = "trace this trainer with `snapshot capture --engine vllm --trainer`"


def fed_trainer(manifest: Manifest) -> Trainer:
    """The trainer that the loader was traced with."""
    header = cache(lambda parameter: Header(parameter.shape, parameter.dtype))
    return Trainer({name: header(parameter) for name, parameter in manifest.traces[0].fed.items()})


class _Reads:
    """What all ranks together read of each training name."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self.traces = traces

    @cached_property
    def unread(self) -> dict[str, list[Box]]:
        by_stack: dict[tuple[str, ...], set[Box]] = defaultdict(set)
        for trace in self.traces:
            for writes in trace.writes.values():
                for write in writes:
                    by_stack[write.names].add(write.source)
        by_name: dict[str, frozenset[Box]] = {}
        for names, found in by_stack.items():
            boxes = frozenset(found)
            by_name.update({name: by_name[name] | boxes if name in by_name else boxes for name in names})
        fed, left = self.traces[0].fed, cache(uncovered)
        return {name: parts for name, boxes in by_name.items() if (parts := left(fed[name].shape, boxes))}


@dataclass(frozen=True)
class TracedRoute(Route):
    key: str
    traced_key: str  # another, when `key` is a second name of the tensor
    shape: Shape
    reads: _Reads
    ranks: tuple[int, ...]
    role: None = None

    @property
    def stacked(self) -> bool:  # type: ignore[override]
        return len(self.shape) == 3 and "expert" in self.key

    def copies(self, rank: int) -> list[Copy]:
        copies = self.reads.traces[rank].copies(rank, self.traced_key)
        if self.key != self.traced_key:
            copies = [copy._replace(key=self.key) for copy in copies]
        if not self.stacked:
            return copies
        return sorted((part for copy in copies for part in _by_expert(copy)), key=lambda part: part.target)

    def conversions(self) -> Iterator[str]:
        trace = self.reads.traces[self.ranks[-1]]
        writes = trace.writes.get(self.traced_key, ())
        if any(len(write.names) > 1 for write in writes):
            yield "stack experts"
        if len(parts := dict.fromkeys(write.names[0].split(".")[-2:][0] for write in writes)) > 1:
            yield f"fuse {', '.join(parts)}"
        if any(box_shape(write.source) != trace.fed[write.names[0]].shape for write in writes):
            yield "give each rank its slice"
        if any(write.transpose for write in writes):
            yield "transpose"
        if self.traced_key in trace.zeroed:
            yield "pad with zeros"

    def other_ranks(self, rank: int) -> Iterable[int]:
        return [other for other, trace in enumerate(self.reads.traces) if other != rank and self._is_like(trace, rank)]

    def _is_like(self, trace: Trace, rank: int) -> bool:
        ours = self.reads.traces[rank].writes.get(self.traced_key, ())
        return [write.target for write in ours] == [write.target for write in trace.writes.get(self.traced_key, ())]

    def unread(self, ranks: Iterable[int], shapes: dict[str, Shape]) -> dict[str, list[Box]]:
        """Through any key, since a loader may cut one tensor into several."""
        return {name: self.reads.unread[name] for name in self.reads.unread.keys() & shapes.keys()}


def _by_expert(copy: Copy) -> list[Copy]:
    (first, last), *target = copy.target
    if last - first == 1 or len(copy.source) < 3 or box_shape(copy.source)[0] != last - first:
        return [copy]
    return [
        copy._replace(target=((row, row + 1), *target), source=((expert, expert + 1), *copy.source[1:]))
        for expert, row in enumerate(range(first, last), copy.source[0][0])
    ]


def traced_plan(
    manifest: Manifest, trainer: Trainer, declared: Conventions | None = None, *, translates: bool = False
) -> Plan:
    """A key that the engine fills itself, such as an attention scale, has neither a route nor a gap."""
    manifest, notices = in_trainers_names(manifest, trainer, declared or Conventions(), unwraps=translates)
    traces = manifest.traces
    planner = _TracedPlanner(manifest, trainer)
    supplies = {
        key: [planner.supply(Supply(key, ranks, parameter)) for parameter, _, ranks in variants]
        for key, variants in manifest.variants.items()
    }
    explained = {name for trace in traces for name in (*trace.rejected, *trace.unclear_names)}
    if not planner.all_ranks or any(trace.unclear_keys for trace in traces):  # any name may go where we cannot see
        explained |= traces[0].fed.keys()
    return Plan(manifest, trainer, LITERAL, supplies, notices, frozenset(explained), handed_over=not translates)


class _TracedPlanner:
    def __init__(self, manifest: Manifest, trainer: Trainer) -> None:
        self.trainer, self.views, self.traces = trainer, manifest.views, manifest.traces
        self.reads = _Reads(self.traces)
        self.all_ranks = manifest.recipe is None or len(self.traces) >= manifest.recipe.ranks
        self.ties = [view.ties() for view in self.views]  # in a pipeline, only the last stage ties its head

    def supply(self, supply: Supply) -> Supply:
        traces, view = [self.traces[rank] for rank in supply.ranks], self.views[supply.ranks[0]]
        twins = [supply.key, *sorted(self.ties[supply.ranks[0]].get(supply.key, ()))]
        key = next((twin for twin in twins if twin in view.mapping or twin in traces[0].unclear_keys), supply.key)
        names, headers, shape = names_in(view.mapping.get(key)), self.trainer.headers, supply.parameter.shape or ()
        route, supply.second_name = TracedRoute(supply.key, key, shape, self.reads, supply.ranks), key != supply.key
        if operations := [trace.unclear_keys[key] for trace in traces if key in trace.unclear_keys]:
            supply.gap = Gap("unknown layout", f"the tracer cannot follow the loader through {operations[0]}")
        elif any(unfilled(trace, key, shape) for trace in traces):
            supply.gap = Gap("fault", "the loader does not fill it")
        if not names:
            if key in traces[0].zeroed and not supply.gap:
                supply.route = route
            return supply
        supply.names = names
        supply.missing = tuple(name for name in names if name not in headers)
        if supply.missing:
            supply.gap = Gap("fault", "the trainer lacks a training name")
            return supply
        pairs = dict.fromkeys(zip(map(headers.__getitem__, names), map(traces[0].fed.__getitem__, names), strict=True))
        supply.source_dtypes = tuple(dict.fromkeys(header.dtype for header, _ in pairs))
        if not (gap := self._misfit(supply, pairs)):
            supply.route = route
        supply.gap = gap or supply.gap or bits_gap(supply) or (None if self.all_ranks else _SOME_RANKS)
        return supply

    def _misfit(self, supply: Supply, pairs: Mapping[tuple[Header, Parameter], None]) -> Gap | None:
        if not self.trainer.holds_shapes:
            return Gap("unknown layout", "the trainer holds no shapes, and a trace holds only for those that were fed")
        if any(header.shape is None for header, _ in pairs):
            return NOT_WHOLE
        supply.misfits += [
            f"the trainer has {list(header.shape or ())}, and the loader was traced with {list(fed.shape or ())}. "
            f"To see what it does with that, {TRACE_AGAIN}"
            for header, fed in pairs
            if header.shape != fed.shape
        ]
        if supply.misfits:
            return Gap("fault", "the shapes do not fit")
        if set(map(is_quantized, supply.source_dtypes)) != {is_quantized(supply.parameter.dtype)}:
            return Gap("unknown layout", "one side is quantized, and the loader only casts")
        return None


_SOME_RANKS = Gap("ranks", "the manifest holds only some ranks; give that of all ranks")


def unfilled(trace: Trace, key: str, shape: Shape) -> list[Box]:
    """The parts of a rank's tensor that its loader leaves as they were."""
    if key in trace.never_loaded:
        return []
    return uncovered(shape, [*(write.target for write in trace.writes.get(key, ())), *trace.zeroed.get(key, ())])
