"""How one rollout tensor is filled from the trainer's. This is the only place that turns a role into boxes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from snapshot.core.copies import Box, Copy, uncovered, whole_box
from snapshot.core.manifest import Shape
from snapshot.core.roles import (
    QKV,
    GateUp,
    Role,
    divided_axis,
    experts_of,
    section_spans,
    sections,
    shard_count,
    shares,
    unquantized_shape,
)
from snapshot.sync.trainer_formats import Holding

Spans = list[range]


class Route(ABC):
    """The copies that fill one key. In a stack, each copy fills a part of one expert. What none writes is zero."""

    key: str
    shape: Shape  # on each rank, before quantization
    stacked: bool  # the first axis counts experts
    role: Role | None  # None when the copies are all that is known of the tensor

    @abstractmethod
    def copies(self, rank: int) -> list[Copy]: ...

    @abstractmethod
    def conversions(self) -> Iterable[str]:
        """What a sync must do to the trainer's tensors, casts and quantization aside, in the words of a report."""

    def other_ranks(self, rank: int) -> Iterable[int]:
        """The ranks whose copies a sender could mistake for this one's."""
        return ()

    def unread(self, ranks: Iterable[int], shapes: dict[str, Shape]) -> dict[str, list[Box]]:
        """For each of the trainer's tensors in `shapes`, the boxes that reach none of these ranks."""
        read: dict[str, list[Box]] = {name: [] for name in shapes}
        for rank in ranks:
            for copy in self.copies(rank):
                read[copy.name].append(copy.source)
        return {name: uncovered(shapes[name], boxes) for name, boxes in read.items()}


@dataclass(frozen=True)
class CutRoute(Route):
    """A route that follows from a role and from how the trainer holds the tensor.

    Think of the trainer's divided axis as one line, with separate q, k and v laid end to end. It has `groups` equal
    groups, each with its share of every section: one for each KV head, or for each of the trainer's own ranks.
    """

    key: str
    role: Role
    tensor_parallel_size: int
    holding: Holding
    source_shapes: tuple[Shape, ...]  # of each name in a row of the holding; of one expert, where they are stacked
    groups: int = 1

    @cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        return unquantized_shape(self.role, self.tensor_parallel_size)

    @property
    def stacked(self) -> bool:  # type: ignore[override]
        return self.role.experts is not None

    @property
    def size(self) -> int:
        """The number of ranks that share the tensor, so 1 when it is not split."""
        return shard_count(self.role, self.tensor_parallel_size)

    @property
    def transposes(self) -> bool:
        return self.role.transposed != self.holding.out_in

    def copies(self, rank: int) -> list[Copy]:
        places = enumerate(experts_of(self.role, rank)) if self.stacked else [(0, 0)]
        return self._copies(self.spans(rank), rank, places)

    def copies_of(self, spans: Spans, rank: int, place: int, expert: int) -> list[Copy]:
        """The copies that lay these spans of one expert end to end, at `place` in the rank's stack."""
        return self._copies(spans, rank, [(place, expert)])

    def spans(self, rank: int) -> Spans:
        """The runs of the trainer's line that a rank holds, in order."""
        return [span for block in self.blocks(rank) for span in block]

    def blocks(self, rank: int) -> list[Spans]:
        """The same for each section."""
        if not self.role.whole_shape:
            return [[range(1)]]
        held = shares(self.role, self.tensor_parallel_size, rank)
        return [self.locate(section, share) for section, share in enumerate(held)] if self.role.fused else [held]

    def locate(self, section: int, span: range) -> Spans:
        """Where the trainer holds a run of one section."""
        return within(section_spans(self.role, section, self.groups), span)

    def conversions(self) -> Iterator[str]:
        role, source = self.role, self.source_shapes[0]
        parts = {QKV: "q, k and v", GateUp: "gate and up"}.get(type(role.fused))
        if self.stacked and self.holding.slots is None:
            yield "stack experts"
        if role.expert_parallel_size > 1:
            yield "give each rank its own experts"
        if len(self.source_shapes) > 1:
            yield f"fuse {parts}"
        if isinstance(role.fused, QKV):
            # With one KV head on a rank, its group is three blocks already.
            if self.holding.grouped and role.fused.kv_heads > self.size:
                yield "regroup qkv into three blocks"
            if role.fused.kv_heads < self.size:
                yield "replicate KV heads"
        if role.padded_to and role.padded_to > sum(sections(role)) and not self.trainer_pads:
            yield "pad the vocabulary"
        if self.size > 1:
            yield f"split {f'{parts} each ' if parts else ''}over {self.size} ranks"
        if self.transposes:
            yield "transpose"
        if len(source) != len(role.whole_shape):
            yield "add a unit axis" if len(source) < len(role.whole_shape) else "drop a unit axis"
        if self._scale is not None:
            yield f"divide by {self.tensor_parallel_size}"

    def unread(self, ranks: Iterable[int], shapes: dict[str, Shape]) -> dict[str, list[Box]]:
        # Ranks with the same share read the same, and all shares together are the whole, bar the trainer's padding.
        count = max(self.size, self.role.expert_parallel_size)
        distinct = {rank % count for rank in ranks}
        return {} if len(distinct) == count else super().unread(distinct, shapes)

    @property
    def trainer_pads(self) -> bool:
        """True when the trainer holds the vocabulary's padding itself."""
        source = self.source_shapes[0]
        return bool(self.role.padded_to) and (source[::-1] if self.holding.out_in else source) != self.role.whole_shape

    @property
    def _scale(self) -> float | None:
        return 1 / self.tensor_parallel_size if self.role.divided and self.tensor_parallel_size > 1 else None

    def _boxes(self, spans: Spans) -> list[tuple[int, Box, Box]]:
        """For each run that lies in one tensor: which of a row's tensors that is, its box there, and its target."""
        role, whole = self.role, whole_box(self.role.whole_shape)
        if not whole:
            return [(0, whole_box(self.source_shapes[0]), whole)]
        axis, lengths = divided_axis(role), sections(role)
        lengths = lengths if len(self.source_shapes) > 1 else (sum(lengths),)
        boxes = []
        filled = 0
        for span in _merged(spans):
            for part, (end, length) in enumerate(zip(accumulate(lengths), lengths, strict=True)):
                first, last = max(span.start - end + length, 0), min(span.stop - end + length, length)
                if first < last:
                    source = (*whole[:axis], (first, last), *whole[axis + 1 :])
                    target = (*whole[:axis], (filled, filled + last - first), *whole[axis + 1 :])
                    filled += last - first
                    if role.kind == "plain":
                        part_shape = (*role.whole_shape[:axis], length, *role.whole_shape[axis + 1 :])
                        source = _with_unit_axes(source, part_shape, self.source_shapes[part])
                    source = source[::-1] if self.holding.out_in else source
                    boxes.append((part, source, target[::-1] if role.transposed else target))
        return boxes

    def _copies(self, spans: Spans, rank: int, places: Iterable[tuple[int, int]]) -> list[Copy]:
        """`places` pairs each place in the rank's stack with its expert."""
        boxes, rows, slots = self._boxes(spans), self.holding.names, self.holding.slots
        key, stacked, transposes, scale = self.key, self.stacked, self.transposes, self._scale
        copies = []
        for place, expert in places:
            names = rows[expert if slots is None else 0]
            source_at = () if slots is None else ((slots[expert], slots[expert] + 1),)
            target_at = ((place, place + 1),) if stacked else ()
            for part, source, target in boxes:
                copies.append(Copy(rank, key, target_at + target, names[part], source_at + source, transposes, scale))
        return copies


def within(spans: Spans, part: range) -> Spans:
    """A part of what the spans give when they are laid end to end."""
    found = []
    position = 0
    for span in spans:
        if piece := span[max(part.start - position, 0) : max(part.stop - position, 0)]:
            found.append(piece)
        position += len(span)
    return found


def _merged(spans: Spans) -> Spans:
    merged: Spans = []
    for span in spans:
        if merged and merged[-1].stop == span.start:
            merged[-1] = range(merged[-1].start, span.stop)
        else:
            merged.append(span)
    return merged


def _with_unit_axes(box: Box, shape: Shape, other: Shape) -> Box:
    """The same box in a tensor whose shape differs only by axes of length 1."""
    sides = (side for side, length in zip(box, shape, strict=True) if length != 1)
    return tuple((0, 1) if length == 1 else next(sides) for length in other)
