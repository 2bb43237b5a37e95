"""What a rollout parameter is, and which share of it each rank holds. Predictions and the sync plan both read this."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from snapshot.core.manifest import REPLICATED, Shape, split_on

Kind = Literal["plain", "linear", "router", "embedding", "head", "scale"]
Quantization = Literal["wint8", "wint4", "block_wise_fp8"]


@dataclass(frozen=True)
class QKV:
    """The last axis fuses q, k and v. A rank holds its q heads, then its k heads, then its v heads."""

    heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class GateUp:
    """The last axis fuses gate and up. A rank holds its slice of gate, then its slice of up."""


@dataclass(frozen=True)
class Role:
    """How each rank's tensor follows from the whole, unquantized one.

    The steps, in order: pad, split, transpose, stack, quantize. A scale repeats the fields of its weight.
    """

    kind: Kind
    # Of one expert, for a stack. Linears, routers and the head are [in, out]; the embedding is [vocabulary, hidden].
    whole_shape: Shape
    split_axis: int | None = None  # the axis of whole_shape that tensor parallelism divides
    fused: QKV | GateUp | None = None
    padded_to: int | None = None  # the length of the vocabulary axis after padding, before the split
    transposed: bool = False  # stored as [out, in], as every quantized weight is
    experts: int | None = None  # for a stack: how many experts all ranks hold together
    expert_parallel_size: int = 1  # above 1, rank r holds the r-th run of whole experts
    quantization: Quantization | None = None
    block: tuple[int, int] | None = None  # of block-wise FP8
    scale_key: str | None = None  # of a quantized weight
    weight_key: str | None = None  # of a scale
    dtype: str | None = None  # as the rollout model stores it
    same_as: str | None = None  # the key whose tensor this is a second name for
    divided: bool = False  # each rank holds the whole tensor times 1/size: a bias that is added before the all-reduce
    tower: bool = False  # of a vision tower, whose qkv is three blocks in every trainer
    trainer_out_in: bool = False  # PaddleFormers holds it as [out, in], unlike its linears
    split_replicas: int = 1  # above 1, it is split over the ranks of this many data-parallel replicas, not of one


_VOCABULARY_MULTIPLE = 64


def padded_vocabulary(size: int) -> int:
    return size + -size % _VOCABULARY_MULTIPLE


def divided_axis(role: Role) -> int:
    """The axis of the whole shape that is fused, or that ranks share."""
    return len(role.whole_shape) - 1 if role.fused else role.split_axis or 0


def sections(role: Role) -> tuple[int, ...]:
    """The lengths of q, k and v, or of gate and up, or of the one section that the divided axis has."""
    length = role.whole_shape[divided_axis(role)]
    if isinstance(qkv := role.fused, QKV):
        return tuple(heads * qkv.head_dim for heads in (qkv.heads, qkv.kv_heads, qkv.kv_heads))
    return (length // 2,) * 2 if role.fused else (length,)


def section_spans(role: Role, section: int, groups: int) -> list[range]:
    """Where a fused tensor holds one section. Each of its `groups` has its share of every section."""
    widths = [length // groups for length in sections(role)]
    starts = (group * sum(widths) + sum(widths[:section]) for group in range(groups))
    return [range(start, start + widths[section]) for start in starts]


def shard_count(role: Role, size: int) -> int:
    """The number of ranks that the split axis is divided over, at tensor-parallel size `size`."""
    return 1 if role.split_axis is None else size * role.split_replicas


def shares(role: Role, size: int, rank: int) -> list[range]:
    """The run of each section that a rank holds. What lies past the vocabulary's end is padding."""
    size = shard_count(role, size)
    rank %= size
    widths = [length // size for length in ((role.padded_to,) if role.padded_to else sections(role))]
    runs = [range(rank * width, (rank + 1) * width) for width in widths]
    if isinstance(qkv := role.fused, QKV) and qkv.kv_heads < size:  # neighbouring ranks hold the same KV head
        start = rank * qkv.kv_heads // size * qkv.head_dim
        runs[1:] = [range(start, start + qkv.head_dim)] * 2
    return runs


def experts_of(role: Role, rank: int) -> range:
    """The experts of a stack that a rank holds, by their place in the mapping's list."""
    count = (role.experts or 0) // role.expert_parallel_size
    first = rank % role.expert_parallel_size * count
    return range(first, first + count)


def unquantized_shape(role: Role, size: int) -> Shape:
    """What every rank holds at tensor-parallel size `size`, before quantization packs it."""
    shape = list(role.whole_shape)
    if shape:
        shape[divided_axis(role)] = sum(map(len, shares(role, size, 0)))
    stack = () if role.experts is None else (len(experts_of(role, 0)),)
    return (*stack, *(shape[::-1] if role.transposed else shape))


def rank_shape(role: Role, size: int) -> Shape:
    """The shape that every rank stores."""
    shape = unquantized_shape(role, size)
    if role.quantization is None:
        return shape
    *stack, outputs, inputs = shape
    if role.kind != "scale":
        return (*stack, outputs // 2, inputs) if role.quantization == "wint4" else shape  # two outputs share a byte
    if role.block is None:
        return (*stack, outputs)
    return (*stack, -(-outputs // role.block[0]), -(-inputs // role.block[1]))


def placement(role: Role, size: int) -> str:
    if role.expert_parallel_size > 1:
        return split_on(0)
    if role.split_axis is None or shard_count(role, size) == 1:
        return REPLICATED
    axis = 1 - role.split_axis if role.transposed else role.split_axis
    if role.kind == "scale" and role.block is None and axis == 1:  # one scale for each output, and inputs are split
        return REPLICATED
    return split_on(axis if role.experts is None else axis + 1)
