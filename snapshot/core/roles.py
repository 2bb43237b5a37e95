"""From a role to what one rank holds: its shape, and how the tensor is placed over ranks."""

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


_VOCABULARY_MULTIPLE = 64


def padded_vocabulary(size: int) -> int:
    return size + -size % _VOCABULARY_MULTIPLE


def rank_shape(role: Role, size: int) -> Shape:
    """The shape on every rank, at tensor-parallel size `size`."""
    shape = list(role.whole_shape)
    if role.padded_to is not None:
        shape[0 if role.kind == "embedding" else 1] = role.padded_to
    if role.split_axis is not None:
        shape[role.split_axis] = _share(role, shape[role.split_axis], size)
    if role.transposed:
        shape.reverse()
    if role.kind == "scale":
        shape = _scale_shape(role, shape)
    elif role.quantization == "wint4":  # two outputs share a byte
        shape[0] //= 2
    stack = () if role.experts is None else (role.experts // role.expert_parallel_size,)
    return (*stack, *shape)


def placement(role: Role, size: int) -> str:
    if role.expert_parallel_size > 1:
        return split_on(0)
    if size == 1 or role.split_axis is None:
        return REPLICATED
    axis = 1 - role.split_axis if role.transposed else role.split_axis
    if role.kind == "scale" and role.block is None and axis == 1:  # one scale for each output, and inputs are split
        return REPLICATED
    return split_on(axis if role.experts is None else axis + 1)


def _share(role: Role, length: int, size: int) -> int:
    if isinstance(role.fused, QKV):
        qkv = role.fused
        return (qkv.heads // size + 2 * max(1, qkv.kv_heads // size)) * qkv.head_dim
    return 2 * (length // 2 // size) if role.fused else length // size


def _scale_shape(role: Role, weight: list[int]) -> list[int]:
    if role.block is None:
        return weight[:1]
    return [-(-length // side) for length, side in zip(weight, role.block, strict=True)]
