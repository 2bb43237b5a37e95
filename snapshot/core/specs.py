"""Parameter specs: what a rollout tensor is, and which shard of it each rank holds. Predictions and plans read them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from snapshot.core.manifest import REPLICATED, Shape, split_on

Kind = Literal["plain", "linear", "router", "embedding", "head", "scale"]
Quantization = Literal["wint8", "wint4", "block_wise_fp8"]


class Part(NamedTuple):
    """One section of a fused axis, such as the k of a qkv."""

    label: str  # what reports call it
    size: int  # in the full tensor
    heads: int | None = None  # ranks hold whole heads. With fewer heads than ranks, neighbouring ranks share one
    module: str | None = None  # the trainer's module, where a user declares that it may hold this part separately

    def is_replicated(self, ranks: int) -> bool:
        return self.heads is not None and self.heads < ranks

    def divides_over(self, ranks: int) -> bool:
        return (self.heads or self.size) % ranks == 0 or (self.heads is not None and ranks % self.heads == 0)

    def rank_slice(self, ranks: int, rank: int) -> range:
        shards = min(ranks, self.heads or ranks)
        shard, width = rank * shards // ranks, self.size // shards
        return range(shard * width, (shard + 1) * width)


class Fused(NamedTuple):
    """An axis that is made of parts. A rank holds its slice of the first part, then of the second, and so on."""

    parts: tuple[Part, ...]
    axis: int = -1  # of the full shape. If the tensor is sharded, it is along this axis

    @property
    def kv_heads(self) -> int:
        """The number of groups in a trainer that groups the parts by KV head; 0 unless every part has heads."""
        return min(part.heads or 0 for part in self.parts)

    @property
    def is_qkv(self) -> bool:
        return self.kv_heads > 0 and len(self.parts) == 3 and self.parts[1].heads == self.parts[2].heads

    @property
    def is_gate_up(self) -> bool:
        return self.axis == -1 and [(part.size, part.heads) for part in self.parts] == [(self.parts[0].size, None)] * 2

    def __str__(self) -> str:
        *first, last = (part.label for part in self.parts)
        return f"{', '.join(first)} and {last}" if first else last


def fused_qkv(heads: int, kv_heads: int, head_dim: int) -> Fused:
    counts = {"q": heads, "k": kv_heads, "v": kv_heads}
    return Fused(tuple(Part(label, count * head_dim, count) for label, count in counts.items()))


def fused_gate_up(width: int) -> Fused:
    return Fused((Part("gate", width), Part("up", width)))


@dataclass(frozen=True)
class ParameterSpec:
    """How each rank's tensor follows from the full, unquantized one.

    The steps, in order: pad, split, transpose, stack, quantize. A scale repeats the fields of its weight.
    """

    kind: Kind
    # Of one expert, for a stack. Linears, routers and the head are [in, out]; the embedding is [vocabulary, hidden].
    full_shape: Shape
    split_axis: int | None = None  # the axis of full_shape that tensor parallelism divides
    fused: Fused | None = None
    padded_to: int | None = None  # the length of the vocabulary axis after padding, before the split
    transposed: bool = False  # stored as [out, in], as every quantized weight is
    experts: int | None = None  # for a stack: how many experts all ranks hold together
    expert_parallel_size: int = 1  # above 1, rank r holds the r-th run of whole experts
    quantization: Quantization | None = None
    block: tuple[int, int] | None = None  # of block-wise FP8
    scale_key: str | None = None  # of a quantized weight
    weight_key: str | None = None  # of a scale
    dtype: str | None = None  # as the rollout model stores it
    same_as: str | None = None  # the key whose tensor this is an alias of
    divided: bool = False  # each rank holds the full tensor times 1/size: a bias that is added before the all-reduce
    tower: bool = False  # of a vision tower, whose qkv is three blocks in every trainer
    trainer_out_in: bool = False  # PaddleFormers holds it as [out, in], unlike its linears
    split_replicas: int = 1  # above 1, it is split over the ranks of this many data-parallel replicas, not of one


_VOCABULARY_MULTIPLE = 64


def padded_vocabulary(size: int) -> int:
    return size + -size % _VOCABULARY_MULTIPLE


def sharded_axis(spec: ParameterSpec) -> int:
    """The axis of the full shape that is fused, or that is split over ranks."""
    return spec.fused.axis % len(spec.full_shape) if spec.fused else spec.split_axis or 0


def sections(spec: ParameterSpec) -> tuple[int, ...]:
    """The lengths of the fused parts, or of the one section that the sharded axis has."""
    return tuple(part.size for part in spec.fused.parts) if spec.fused else (spec.full_shape[sharded_axis(spec)],)


def source_sections(fused: Fused, count: int) -> list[list[int]]:
    """For each of the `count` tensors in which a trainer holds the parts, the indices of those that it has."""
    by_source: dict[object, list[int]] = {}
    for index, part in enumerate(fused.parts):
        source = None if count == 1 else index if count == len(fused.parts) else part.module
        by_source.setdefault(source, []).append(index)
    return list(by_source.values())


def section_specs(spec: ParameterSpec, count: int) -> list[ParameterSpec]:
    """The spec of each of the `count` tensors in which a trainer holds it."""
    if count == 1 or spec.fused is None:
        return [spec]
    specs, shape = [], list(spec.full_shape)
    for indices in source_sections(spec.fused, count):
        parts = tuple(spec.fused.parts[index] for index in indices)
        shape[spec.fused.axis] = sum(part.size for part in parts)
        fused = spec.fused._replace(parts=parts) if len(parts) > 1 else None
        specs.append(replace(spec, full_shape=tuple(shape), fused=fused))
    return specs


def fits(spec: ParameterSpec, shape: Shape, out_in: bool) -> bool:
    """True when a trainer's shape is the spec's full shape, give or take vocabulary padding and axes of length 1."""
    if spec.kind == "plain":
        return without_unit_axes(shape) == without_unit_axes(spec.full_shape)
    axis = sharded_axis(spec)
    padded = tuple(spec.padded_to or length if n == axis else length for n, length in enumerate(spec.full_shape))
    return (shape[::-1] if out_in else shape) in (spec.full_shape, padded)


def without_unit_axes(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def section_spans(spec: ParameterSpec, section: int, groups: int) -> list[range]:
    """Where a fused tensor holds one section. Each of its `groups` has its share of every section."""
    widths = [length // groups for length in sections(spec)]
    starts = (group * sum(widths) + sum(widths[:section]) for group in range(groups))
    return [range(start, start + widths[section]) for start in starts]


def shard_count(spec: ParameterSpec, size: int) -> int:
    """The number of ranks that the split axis is divided over, at tensor-parallel size `size`."""
    return 1 if spec.split_axis is None else size * spec.split_replicas


def rank_slices(spec: ParameterSpec, size: int, rank: int) -> list[range]:
    """The slice of each section that a rank holds. What lies past the vocabulary's end is padding."""
    size = shard_count(spec, size)
    parts = spec.fused.parts if spec.fused else (Part("", spec.padded_to or sections(spec)[0]),)
    return [part.rank_slice(size, rank % size) for part in parts]


def experts_of(spec: ParameterSpec, rank: int) -> range:
    """The experts of a stack that a rank holds, by their place in the mapping's list."""
    count = (spec.experts or 0) // spec.expert_parallel_size
    first = rank % spec.expert_parallel_size * count
    return range(first, first + count)


def unquantized_shape(spec: ParameterSpec, size: int) -> Shape:
    """What every rank holds at tensor-parallel size `size`, before quantization packs it."""
    shape = list(spec.full_shape)
    if shape:
        shape[sharded_axis(spec)] = sum(map(len, rank_slices(spec, size, 0)))
    stack = () if spec.experts is None else (len(experts_of(spec, 0)),)
    return (*stack, *(shape[::-1] if spec.transposed else shape))


def rank_shape(spec: ParameterSpec, size: int) -> Shape:
    """The shape that every rank stores."""
    shape = unquantized_shape(spec, size)
    if spec.quantization is None:
        return shape
    *stack, outputs, inputs = shape
    if spec.kind != "scale":
        return (*stack, outputs // 2, inputs) if spec.quantization == "wint4" else shape  # two outputs share a byte
    if spec.block is None:
        return (*stack, outputs)
    return (*stack, -(-outputs // spec.block[0]), -(-inputs // spec.block[1]))


def placement(spec: ParameterSpec, size: int) -> str:
    if spec.expert_parallel_size > 1:
        return split_on(0)
    if spec.split_axis is None or shard_count(spec, size) == 1:
        return REPLICATED
    axis = 1 - spec.split_axis if spec.transposed else spec.split_axis
    if spec.kind == "scale" and spec.block is None and axis == 1:  # one scale for each output, and inputs are split
        return REPLICATED
    return split_on(axis if spec.experts is None else axis + 1)
