"""What a rollout parameter is: the one description behind its predicted shape, its shape check and its value check."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from snapshot.manifest import Shape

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
