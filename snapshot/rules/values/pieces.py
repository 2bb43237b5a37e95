"""Which pieces of the trainer's tensor a rank should hold. Pieces are views, so nothing is copied."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from snapshot.core.manifest import Shape
from snapshot.core.roles import QKV, GateUp, Role, rank_shape
from snapshot.tensors.data import Array

Spans = list[slice]


class Expected(NamedTuple):
    """Matrices that lie side by side along `axis`, oriented as the rollout model stores them."""

    pieces: Sequence[Array]
    axis: int
    dtype: str


@dataclass(frozen=True)
class Cut:
    """How a role's whole tensor, seen as a matrix, is shared out.

    The divided axis has sections: q, k and v, or gate and up, or just one. The trainer holds them in `groups` equal
    groups, each with its share of every section. So qkv that is grouped by KV head has one group for each KV head.
    """

    role: Role
    size: int  # the number of ranks that share it, so 1 when it is not split
    groups: int = 1

    @cached_property
    def axis(self) -> int:
        role = self.role
        return 1 if role.fused or len(role.whole_shape) < 2 else role.split_axis or 0

    @cached_property
    def length(self) -> int:
        """Of the divided axis, without padding."""
        return matrix_shape(self.role.whole_shape)[self.axis]

    @cached_property
    def width(self) -> int:
        """Of the divided axis on one rank, with padding."""
        one_matrix = replace(self.role, transposed=False, experts=None, expert_parallel_size=1, quantization=None)
        return matrix_shape(rank_shape(one_matrix, self.size))[self.axis]

    @cached_property
    def sections(self) -> tuple[int, ...]:
        fused = self.role.fused
        if isinstance(fused, QKV):
            return tuple(heads * fused.head_dim for heads in (fused.heads, fused.kv_heads, fused.kv_heads))
        return (self.length // 2,) * 2 if isinstance(fused, GateUp) else (self.length,)

    def spans(self, rank: int) -> Spans:
        """The runs of the trainer's divided axis that a rank holds, in order."""
        return joined(self.blocks(rank))

    def blocks(self, rank: int) -> list[Spans]:
        """The rank's share of each section. With fewer KV heads than ranks, neighbouring ranks hold the same one."""
        rank %= self.size
        fused = self.role.fused
        if fused is None:
            return [[run(rank * self.width, self.width)]]
        shares = [run(rank * (length // self.size), length // self.size) for length in self.sections]
        if isinstance(fused, QKV) and fused.kv_heads < self.size:
            shares[1:] = [run(rank * fused.kv_heads // self.size * fused.head_dim, fused.head_dim)] * 2
        return [self.locate(section, share) for section, share in enumerate(shares)]

    def locate(self, section: int, span: slice) -> Spans:
        """Where the trainer holds a run of one section."""
        shares = [length // self.groups for length in self.sections]
        starts = (group * sum(shares) + sum(shares[:section]) for group in range(self.groups))
        return within([run(start, shares[section]) for start in starts], span)

    def take(self, whole: Array, spans: Spans, dtype: str) -> Expected:
        """What the spans leave of the rank's width is vocabulary padding, which FastDeploy fills with zeros."""
        pieces = [whole[:, span] if self.axis else whole[span] for span in spans]
        if (padding := self.width - sum(piece.shape[self.axis] for piece in pieces)) > 0:
            pieces.append(np.zeros((len(whole), padding) if self.axis else (padding, whole.shape[1]), whole.dtype))
        if self.role.transposed:
            return Expected([piece.T for piece in pieces], 1 - self.axis, dtype)
        return Expected(pieces, self.axis, dtype)


def run(start: int, length: int) -> slice:
    return slice(start, start + length)


def joined(blocks: Iterable[Spans]) -> Spans:
    return [span for block in blocks for span in block]


def within(spans: Spans, part: slice) -> Spans:
    """A part of what the spans give when they are laid end to end."""
    found = []
    position = 0
    for span in spans:
        first, last = max(part.start - position, 0), min(part.stop - position, span.stop - span.start)
        if first < last:
            found.append(slice(span.start + first, span.start + last))
        position += span.stop - span.start
    return found


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """A vector is one row. Further axes fold into the columns."""
    rows, *rest = shape if len(shape) > 1 else (1, *shape)
    return rows, math.prod(rest)
