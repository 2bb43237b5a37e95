"""The route that follows from a parameter spec. This is the only place that turns a spec into boxes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, combinations, permutations

from snapshot.core.copies import Box, Copy, full_box, uncovered
from snapshot.core.manifest import Shape
from snapshot.core.specs import (
    Fused,
    ParameterSpec,
    experts_of,
    rank_slices,
    section_spans,
    section_specs,
    sections,
    shard_count,
    sharded_axis,
    source_sections,
    unquantized_shape,
)
from snapshot.planning import steps
from snapshot.planning.route import PADDING, TRANSPOSED, Matrix, Mistake, Route, Section, another_ranks_shard
from snapshot.trainers.formats import SourceLayout

Spans = list[range]
_ONE_PIECE = Mistake(
    "wrong-shard", "the fused axis was sharded as a whole, but each of its parts must be sharded separately"
)
_PADDED_LATE = Mistake("wrong-shard", "the vocabulary was split before it was padded; FastDeploy pads first")


@dataclass(frozen=True)
class SpecRoute(Route):
    """Think of the trainer's sharded axis as one line, with separate tensors laid end to end. A fused tensor has
    `groups` equal groups, each with its share of every section: one for each KV head, or for each trainer rank.
    """

    key: str
    spec: ParameterSpec
    tensor_parallel_size: int
    layout: SourceLayout
    source_shapes: tuple[Shape, ...]  # of each name in a row of the layout; of one expert, where they are stacked
    groups: int = 1

    @cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        return unquantized_shape(self.spec, self.tensor_parallel_size)

    @property
    def stacked(self) -> bool:  # type: ignore[override]
        return self.spec.experts is not None

    @property
    def size(self) -> int:
        """The number of ranks that share the tensor, so 1 when it is not split."""
        return shard_count(self.spec, self.tensor_parallel_size)

    @property
    def transposes(self) -> bool:
        return self.spec.transposed != self.layout.out_in

    def copies(self, rank: int) -> list[Copy]:
        positions = enumerate(self.experts(rank)) if self.stacked else [(0, 0)]
        return self._copies(self.spans(rank), rank, positions)

    def copies_of(self, spans: Spans, rank: int, position: int, expert: int) -> list[Copy]:
        """The copies that lay these spans of one expert end to end, at `position` in the rank's stack."""
        return self._copies(spans, rank, [(position, expert)])

    def spans(self, rank: int) -> Spans:
        """The runs of the trainer's line that a rank holds, in order."""
        return [span for block in self.blocks(rank) for span in block]

    def blocks(self, rank: int) -> list[Spans]:
        """The same for each section."""
        if not self.spec.full_shape:
            return [[range(1)]]
        shares = rank_slices(self.spec, self.tensor_parallel_size, rank)
        return [self.locate(section, share) for section, share in enumerate(shares)] if self.spec.fused else [shares]

    def locate(self, section: int, span: range) -> Spans:
        """Where the trainer holds a run of one section."""
        return within(self._section_spans[section], span)

    @cached_property
    def _section_spans(self) -> dict[int, Spans]:
        assert self.spec.fused is not None
        count = len(self.source_shapes)
        if count == len(self.spec.fused.parts):  # as one tensor, so that a sender who regroups them can be modelled
            count = 1
        spans, start = {}, 0
        for source, indices in zip(
            section_specs(self.spec, count), source_sections(self.spec.fused, count), strict=True
        ):
            for index, section in enumerate(indices):
                in_source = section_spans(source, index, self.groups if source.fused else 1)
                spans[section] = [range(start + span.start, start + span.stop) for span in in_source]
            start += sum(sections(source))
        return spans

    @cached_property
    def _source_lengths(self) -> list[int]:
        axis = sharded_axis(self.spec)
        return [source.full_shape[axis] for source in section_specs(self.spec, len(self.source_shapes))]

    def experts(self, rank: int) -> range:
        return experts_of(self.spec, rank)

    def first_peer(self, rank: int) -> int:
        return rank % math.lcm(self.size, self.spec.expert_parallel_size)

    def steps(self) -> Iterator[steps.Step]:
        spec, source = self.spec, self.source_shapes[0]
        parts = str(spec.fused) if spec.fused and len(spec.fused.parts) > 1 else ""
        if self.stacked and self.layout.slots is None:
            yield steps.StackExperts()
        if spec.expert_parallel_size > 1:
            yield steps.SelectExperts()
        if len(self.source_shapes) > 1:
            yield steps.Fuse(parts)
        if spec.fused:
            # With one KV head on a rank, its group is three blocks already.
            if self.layout.grouped and self.groups > self.size:
                yield steps.RegroupQkv("three blocks" if spec.fused.is_qkv else "one block for each part")
            if any(part.is_replicated(self.size) for part in spec.fused.parts):
                yield steps.ReplicateKvHeads()
        if spec.padded_to and spec.padded_to > sum(sections(spec)) and not self.trainer_pads:
            yield steps.PadVocabulary()
        if self.size > 1:
            yield steps.SplitSections(self.size, parts) if parts else steps.Split(self.size)
        if self.transposes:
            yield steps.Transpose()
        if len(source) != len(spec.full_shape):
            yield steps.AddUnitAxis() if len(source) < len(spec.full_shape) else steps.DropUnitAxis()
        if self._scale is not None:
            yield steps.Divide(self.tensor_parallel_size)

    def sections(self, rank: int) -> tuple[int, tuple[Section, ...]]:
        spec = self.spec
        if not (spec.fused or spec.padded_to):
            return 0, ()
        shares = rank_slices(spec, self.tensor_parallel_size, rank)
        if spec.fused:
            lengths = {part.label: len(share) for part, share in zip(spec.fused.parts, shares, strict=True)}
        else:
            padding = len(range(max(shares[0].start, sum(sections(spec))), shares[0].stop))
            lengths = {"": len(shares[0]) - padding, PADDING: padding}
        axis = len(spec.full_shape) - 1 - sharded_axis(spec) if spec.transposed else sharded_axis(spec)
        ends = dict(zip(lengths, accumulate(lengths.values()), strict=True))
        return axis + self.stacked, tuple(Section(name, ends[name] - n, ends[name]) for name, n in lengths.items() if n)

    def slicing(self) -> Hashable:
        spec = self.spec
        return spec.split_axis if self.tensor_parallel_size > 1 else None, spec.expert_parallel_size, spec.padded_to

    def unread(self, ranks: Iterable[int], shapes: Mapping[str, Shape]) -> Mapping[str, list[Box]]:
        # Ranks with the same shard read the same, and all shards together are the tensor, bar the trainer's padding.
        count = max(self.size, self.spec.expert_parallel_size)
        if len(distinct := {rank % count for rank in ranks}) == count:
            return {}
        read: dict[str, list[Box]] = {name: [] for name in shapes}
        for copy in (copy for rank in distinct for copy in self.copies(rank)):
            read[copy.name].append(copy.source)
        return {name: uncovered(shapes[name], boxes) for name, boxes in read.items()}

    def copies_of_each_expert(self, rank: int) -> Iterator[tuple[int, list[Copy]]]:
        spans = self.spans(rank)
        return ((expert, self.copies_of(spans, 0, 0, expert)) for expert in range(self.spec.experts or 0))

    def copies_with_padding(self, rank: int) -> list[Copy] | None:
        if not self.trainer_pads:
            return None
        padded = self.source_shapes[0][:: -1 if self.layout.out_in else 1]
        return replace(self, spec=replace(self.spec, full_shape=padded)).copies(rank)

    def pattern(self, layer: str) -> Hashable:
        if not self.stacked:
            return id(self)
        names = "\n".join(self.layout.all_names()).replace(layer, "\0")
        key, spec = self.key.replace(layer, "\0"), replace(self.spec, scale_key=None)
        return names, replace(self, key=key, spec=spec, layout=self.layout._replace(names=()))

    def wrong_copies(self, matrix: Matrix) -> Iterator[tuple[Mistake, list[Copy]]]:
        if not self.spec.full_shape:
            return
        where = matrix.rank, matrix.position or 0, matrix.expert or 0
        width = sum(map(len, self.spans(matrix.rank)))
        for mistake, spans in _wrong_spans(self, matrix.rank % self.size):
            if sum(map(len, spans)) <= width:
                yield mistake, self.copies_of(spans, *where)
        if self.spec.kind != "plain" and all(len(set(shape)) == 1 for shape in self.source_shapes):
            transposed = replace(self, layout=self.layout._replace(out_in=not self.layout.out_in))
            yield TRANSPOSED, transposed.copies_of(self.spans(matrix.rank), *where)

    @property
    def trainer_pads(self) -> bool:
        """True when the trainer holds the vocabulary's padding itself."""
        source = self.source_shapes[0]
        return bool(self.spec.padded_to) and (source[::-1] if self.layout.out_in else source) != self.spec.full_shape

    @property
    def _scale(self) -> float | None:
        return 1 / self.tensor_parallel_size if self.spec.divided and self.tensor_parallel_size > 1 else None

    def _boxes(self, spans: Spans) -> list[tuple[int, Box, Box]]:
        """For each run that lies in one tensor: which of a row's tensors that is, its box there, and its target."""
        spec, whole = self.spec, full_box(self.spec.full_shape)
        if not whole:
            return [(0, full_box(self.source_shapes[0]), whole)]
        axis, lengths = sharded_axis(spec), self._source_lengths
        boxes = []
        filled = 0
        for span in _merged(spans):
            for part, (end, length) in enumerate(zip(accumulate(lengths), lengths, strict=True)):
                first, last = max(span.start - end + length, 0), min(span.stop - end + length, length)
                if first < last:
                    source = (*whole[:axis], (first, last), *whole[axis + 1 :])
                    target = (*whole[:axis], (filled, filled + last - first), *whole[axis + 1 :])
                    filled += last - first
                    if spec.kind == "plain":
                        part_shape = (*spec.full_shape[:axis], length, *spec.full_shape[axis + 1 :])
                        source = _with_unit_axes(source, part_shape, self.source_shapes[part])
                    source = source[::-1] if self.layout.out_in else source
                    boxes.append((part, source, target[::-1] if spec.transposed else target))
        return boxes

    def _copies(self, spans: Spans, rank: int, positions: Iterable[tuple[int, int]]) -> list[Copy]:
        """`positions` pairs each position in the rank's stack with its expert."""
        boxes, rows, slots = self._boxes(spans), self.layout.names, self.layout.slots
        key, stacked, transposes, scale = self.key, self.stacked, self.transposes, self._scale
        copies = []
        for position, expert in positions:
            names = rows[expert if slots is None else 0]
            source_at = () if slots is None else ((slots[expert], slots[expert] + 1),)
            target_at = ((position, position + 1),) if stacked else ()
            for part, source, target in boxes:
                copies.append(Copy(rank, key, target_at + target, names[part], source_at + source, transposes, scale))
        return copies


def within(spans: Spans, part: range) -> Spans:
    """A part of what the spans give when they are laid end to end."""
    pieces = []
    position = 0
    for span in spans:
        if piece := span[max(part.start - position, 0) : max(part.stop - position, 0)]:
            pieces.append(piece)
        position += len(span)
    return pieces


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


def _wrong_spans(route: SpecRoute, rank: int) -> Iterator[tuple[Mistake, Spans]]:
    fused = route.spec.fused
    if fused:
        yield from _wrong_orders(route, fused, rank)
        yield from _wrong_slices(route, fused, rank)
    for other in range(route.size):
        if other != rank:
            yield another_ranks_shard(f"rank {other}'s shard"), route.spans(other)
    if fused and not route.layout.grouped and route.groups > 1:
        cause = f"the trainer's shards, each with its own {fused}, were concatenated without regrouping"
        yield Mistake("wrong-shard", cause), replace(route, groups=1).spans(rank)
    if route.size > 1:
        width = -(-sum(sections(route.spec)) // route.size)
        share = range(rank * width, (rank + 1) * width)
        if fused is None:
            yield _PADDED_LATE, [share]
        else:
            yield _ONE_PIECE, within(replace(route, spec=replace(route.spec, split_axis=None)).spans(0), share)


def _wrong_orders(route: SpecRoute, fused: Fused, rank: int) -> Iterator[tuple[Mistake, Spans]]:
    """The rank's own values, or the trainer's, taken in another order."""
    blocks, labels = route.blocks(rank), [part.label for part in fused.parts]
    if fused.kv_heads:
        count = max(1, fused.kv_heads // route.size)
        widths = [sum(map(len, block)) // count for block in blocks]
        groups = (
            within(block, range(group * width, (group + 1) * width))
            for group in range(count)
            for block, width in zip(blocks, widths, strict=True)
        )
        cause = f"{fused} are grouped by KV head; FastDeploy expects each as one block on each rank"
        yield Mistake("qkv-order", cause), _in_turn(groups)

        in_blocks = "three blocks" if len(blocks) == 3 else "in blocks"
        if route.groups > 1:
            cause = f"the trainer's qkv, which is grouped by KV head, was split as if it were {in_blocks}"
        else:
            cause = f"the trainer's qkv, which is {in_blocks}, was regrouped as if it were grouped by KV head"
        yield Mistake("qkv-order", cause), replace(route, groups=1 if route.groups > 1 else fused.kv_heads).spans(rank)

    for order in _other_orders(len(blocks)):
        if len(blocks) == 2:
            cause = f"{labels[1]} comes before {labels[0]}; FastDeploy expects {labels[0]} first"
        else:
            cause = (
                f"the blocks are in the order {', '.join(labels[n] for n in order)}; FastDeploy expects "
                f"{', '.join(labels)}"
            )
        yield Mistake("qkv-order" if fused.kv_heads else "halves-swapped", cause), _in_turn(blocks[n] for n in order)


def _other_orders(count: int) -> list[tuple[int, ...]]:
    """All orders of up to four parts. More parts have too many, so only exchanges of two are tried."""
    if count <= 4:
        return list(permutations(range(count)))[1:]
    return [tuple({a: b, b: a}.get(n, n) for n in range(count)) for a, b in combinations(range(count), 2)]


def _wrong_slices(route: SpecRoute, fused: Fused, rank: int) -> Iterator[tuple[Mistake, Spans]]:
    """Some parts are the rank's own, and others are another rank's."""
    right = route.blocks(rank)
    cause = "the wrong KV head was sent; a replicated head goes to neighbouring ranks"
    for heads in sorted({part.heads for part in fused.parts if part.heads and part.is_replicated(route.size)}):
        for head in range(heads):
            other = route.blocks(head * route.size // heads)
            mixed = (other[n] if part.heads == heads else right[n] for n, part in enumerate(fused.parts))
            yield Mistake("wrong-shard", cause, f"KV head {head}"), _in_turn(mixed)
    for n, (part, first) in enumerate(zip(fused.parts, route.blocks(0), strict=True)):
        if first != right[n]:  # the sender forgot this part's offset
            yield another_ranks_shard(f"rank 0's slice of {part.label}"), _in_turn([*right[:n], first, *right[n + 1 :]])


def _in_turn(blocks: Iterable[Spans]) -> Spans:
    return [span for block in blocks for span in block]
