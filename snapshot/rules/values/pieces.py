"""Which pieces of the trainer's tensor a rank should hold. Pieces are views, so nothing is copied."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from snapshot.layouts.roles import QKV, GateUp, Role
from snapshot.rules.shapes_storage import padded_shape
from snapshot.tensors.data import Array

Spans = list[slice]


class Expected(NamedTuple):
    """Matrices that lie side by side along `axis`, oriented as the rollout model stores them."""

    pieces: Sequence[Array]
    axis: int
    dtype: str


class Cut(NamedTuple):
    """How a role's whole tensor, seen as a matrix, is shared out."""

    role: Role
    size: int  # the number of ranks that share it, so 1 when it is not split
    grouped: bool  # the trainer's qkv is grouped by KV head

    @property
    def axis(self) -> int:
        role = self.role
        return 1 if role.fused or len(role.whole_shape) < 2 else role.split_axis or 0

    @property
    def length(self) -> int:
        """Of the divided axis, without padding."""
        return matrix_shape(self.role.whole_shape)[self.axis]

    def spans(self, rank: int) -> Spans:
        """The runs of the divided axis that a rank holds, in order. Vocabulary padding is in none of them."""
        rank %= self.size
        if isinstance(self.role.fused, QKV):
            return [span for block in self.qkv_blocks(rank) for span in block]
        if isinstance(self.role.fused, GateUp):
            half = self.length // 2
            width = half // self.size
            return [run(start + rank * width, width) for start in (0, half)]
        width = matrix_shape(padded_shape(self.role))[self.axis] // self.size
        return [slice(min(rank * width, self.length), min((rank + 1) * width, self.length))]

    def qkv_blocks(self, rank: int, first_kv_head: int | None = None) -> tuple[Spans, Spans, Spans]:
        """The rank's q, k and v. With fewer KV heads than ranks, neighbouring ranks hold the same one."""
        qkv = self.role.fused
        assert isinstance(qkv, QKV)
        rank %= self.size
        heads, kv_heads, per_group = qkv.heads, qkv.kv_heads, qkv.heads // qkv.kv_heads
        first = rank * kv_heads // self.size if first_kv_head is None else first_kv_head
        own_q = range(rank * heads // self.size, (rank + 1) * heads // self.size)
        own_kv = range(first, first + max(1, kv_heads // self.size))
        if self.grouped:
            q = [head + 2 * (head // per_group) for head in own_q]
            k = [head * (per_group + 2) + per_group for head in own_kv]
            v = [position + 1 for position in k]
        else:
            q = list(own_q)
            k = [heads + head for head in own_kv]
            v = [position + kv_heads for position in k]
        return _runs(q, qkv.head_dim), _runs(k, qkv.head_dim), _runs(v, qkv.head_dim)

    def take(self, whole: Array, spans: Spans, dtype: str) -> Expected:
        pieces = [whole[:, span] if self.axis else whole[span] for span in spans]
        if self.role.transposed:
            return Expected([piece.T for piece in pieces], 1 - self.axis, dtype)
        return Expected(pieces, self.axis, dtype)


def run(start: int, length: int) -> slice:
    return slice(start, start + length)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """A vector is one row. Further axes fold into the columns."""
    rows, *rest = shape if len(shape) > 1 else (1, *shape)
    columns = 1
    for length in rest:
        columns *= length
    return rows, columns


def _runs(heads: list[int], head_dim: int) -> Spans:
    spans: Spans = []
    for head in heads:
        if spans and spans[-1].stop == head * head_dim:
            spans[-1] = slice(spans[-1].start, (head + 1) * head_dim)
        else:
            spans.append(run(head * head_dim, head_dim))
    return spans
