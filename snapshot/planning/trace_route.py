"""The route that an engine's own loader was seen to take."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise, permutations

from snapshot.core.copies import Box, Copy, box_shape, uncovered, with_side
from snapshot.core.manifest import Shape
from snapshot.core.trace import Trace, Write
from snapshot.planning import steps
from snapshot.planning.route import PADDING, TRANSPOSED, Matrix, Mistake, Route, Section, another_ranks_shard

_FUSED_NAME = re.compile(r"gate_up|up_gate|qkv")


class Traces:
    """All ranks' traces, which the routes of one plan share."""

    def __init__(self, by_rank: Sequence[Trace]) -> None:
        self.by_rank = by_rank

    @cached_property
    def unread(self) -> dict[str, list[Box]]:
        """For each training name, the boxes that no rank reads through any key."""
        by_stack: dict[tuple[str, ...], set[Box]] = defaultdict(set)
        for trace in self.by_rank:
            for writes in trace.writes.values():
                for write in writes:
                    by_stack[write.names].add(write.source)
        by_name: dict[str, frozenset[Box]] = {}
        for names, sources in by_stack.items():
            boxes = frozenset(sources)
            by_name.update({name: by_name[name] | boxes if name in by_name else boxes for name in names})
        fed, left = self.by_rank[0].fed, cache(uncovered)
        return {name: parts for name, boxes in by_name.items() if (parts := left(fed[name].shape, boxes))}


@dataclass(frozen=True)
class TraceRoute(Route):
    key: str
    traced_key: str  # another, when `key` is an alias
    shape: Shape
    traces: Traces
    ranks: tuple[int, ...]

    @property
    def stacked(self) -> bool:  # type: ignore[override]
        return len(self.shape) == 3 and "expert" in self.key

    def _writes(self, rank: int) -> tuple[Write, ...]:
        return self.traces.by_rank[rank].writes.get(self.traced_key, ())

    def copies(self, rank: int) -> list[Copy]:
        copies = self.traces.by_rank[rank].copies(rank, self.traced_key)
        if self.key != self.traced_key:
            copies = [copy._replace(key=self.key) for copy in copies]
        if not self.stacked:
            return copies
        return sorted((part for copy in copies for part in _by_expert(copy)), key=lambda part: part.target)

    def steps(self) -> Iterator[steps.Step]:
        trace, writes = self.traces.by_rank[self.ranks[-1]], self._writes(self.ranks[-1])
        if any(len(write.names) > 1 for write in writes):
            yield steps.StackExperts()
        if len(modules := dict.fromkeys(_module(write.names[0]) for write in writes)) > 1:
            yield steps.Fuse(", ".join(modules))
        if any(box_shape(write.source) != trace.fed[write.names[0]].shape for write in writes):
            yield steps.Slice()
        if any(write.transpose for write in writes):
            yield steps.Transpose()
        if self.traced_key in trace.zeroed:
            yield steps.PadWithZeros()

    def fused_source_axis(self) -> int | None:
        """The axis along which the trainer's own tensor fuses gate and up, or q, k and v, if it is such a tensor."""
        first = self._writes(self.ranks[0])[:1]
        if not first or not _FUSED_NAME.search(first[0].names[0]):
            return None
        return -2 if len(first[0].source) > 1 and not first[0].transpose else -1

    def sections(self, rank: int) -> tuple[int, tuple[Section, ...]]:
        names = {write.target[self.stacked :]: _section(write) for write in self._writes(rank)}
        names |= {box[self.stacked :]: PADDING for box in self.traces.by_rank[rank].zeroed.get(self.traced_key, ())}
        shape = self.shape[self.stacked :]
        split = [axis for axis, length in enumerate(shape) if any(box[axis] != (0, length) for box in names)] or [0]
        if len(split) > 1 or not shape:
            return 0, ()
        sections = tuple(Section(name, *box[split[0]]) for box, name in sorted(names.items()))
        is_tiling = all(before.stop == after.start for before, after in pairwise(sections))
        if not is_tiling or not sections or (sections[0].start, sections[-1].stop) != (0, shape[split[0]]):
            return 0, ()
        return split[0] + self.stacked, sections

    def first_peer(self, rank: int) -> int:
        return self._first_peers[rank]

    @cached_property
    def _first_peers(self) -> dict[int, int]:
        firsts: dict[tuple[Write, ...], int] = {}
        return {rank: firsts.setdefault(self._writes(rank), rank) for rank in self.ranks}

    def slicing(self) -> Hashable:
        ranks = range(len(self.traces.by_rank))
        boxes = tuple(tuple((write.source, write.target) for write in self._writes(rank)) for rank in ranks)
        return boxes if len(set(boxes)) > 1 else boxes[:1]

    def unread(self, ranks: Iterable[int], shapes: Mapping[str, Shape]) -> Mapping[str, list[Box]]:
        """Through any key, since a loader may split one tensor into several."""
        return {name: self.traces.unread[name] for name in self.traces.unread.keys() & shapes.keys()}

    def wrong_copies(self, matrix: Matrix) -> Iterator[tuple[Mistake, list[Copy]]]:
        """What can be guessed from the copies alone: a transposed source, parts in another order, or another rank's."""
        fed = self.traces.by_rank[matrix.rank].fed
        transposed = [_from_transposed(copy, fed[copy.name].shape or ()) for copy in matrix.copies]
        if transposed != matrix.copies:
            yield TRANSPOSED, transposed
        if len(matrix.copies) in (2, 3):
            parts = sorted(matrix.copies, key=lambda copy: copy.target)
            axes = [axis for axis, side in enumerate(parts[0].target) if side != parts[1].target[axis]]
            names = {write.target[self.stacked :]: _section(write) for write in self._writes(matrix.rank)}
            other_orders = list(permutations(parts))[1:] if len(axes) == 1 else []
            for order in other_orders:
                shown = (names.get(copy.target[self.stacked :]) or _module(copy.name) for copy in order)
                cause = f"the parts are in the order {', '.join(shown)}"
                yield Mistake("halves-swapped" if len(parts) == 2 else "qkv-order", cause), _end_to_end(order, axes[0])
        own_targets = [write.target for write in self._writes(matrix.rank)]
        for other in range(len(self.traces.by_rank)):
            if other != matrix.rank and [write.target for write in self._writes(other)] == own_targets:
                yield another_ranks_shard(f"rank {other}'s shard"), self.matrices(other)[matrix.position or 0].copies


def _module(name: str) -> str:
    return name.split(".")[-2:][0]


def _section(write: Write) -> str:
    return _module(write.saved_as or write.names[0])


def _from_transposed(copy: Copy, source_shape: Shape) -> Copy:
    """The copy's values if its source was transposed before it was sharded. Only a square one would still load."""
    if len(source_shape) < 2 or source_shape[-1] != source_shape[-2]:
        return copy
    return copy._replace(source=(*copy.source[:-2], copy.source[-1], copy.source[-2]), transpose=not copy.transpose)


def _by_expert(copy: Copy) -> list[Copy]:
    (first, last), *target = copy.target
    if last - first == 1 or len(copy.source) < 3 or box_shape(copy.source)[0] != last - first:
        return [copy]
    return [
        copy._replace(target=((row, row + 1), *target), source=((expert, expert + 1), *copy.source[1:]))
        for expert, row in enumerate(range(first, last), copy.source[0][0])
    ]


def _end_to_end(copies: Iterable[Copy], axis: int) -> list[Copy]:
    moved, start = [], 0
    for copy in copies:
        stop = start + box_shape(copy.target)[axis]
        moved.append(copy._replace(target=with_side(copy.target, axis, start, stop)))
        start = stop
    return moved
