"""The known ways to get a tensor wrong. Each is built from the trainer's values and tried like the right one."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

import numpy as np

from snapshot.layouts.roles import QKV, GateUp
from snapshot.rules.values.pieces import Cut, Expected, Spans, run
from snapshot.rules.values.received import Received
from snapshot.tensors.data import Array


class Mistake(NamedTuple):
    rule: str
    cause: str
    instead: str = ""  # what the place holds, where that differs from one place to the next


ANOTHER_RANK = "a rank holds another rank's part"
_TRANSPOSED = Mistake("transposed", "the matrix is transposed")
_RESHAPED = Mistake("transposed", "the matrix has the right shape, but its elements lie in the transposed order")


def find_mistake(received: Received, cut: Cut, whole: Array, dtype: str, rank: int) -> Mistake | None:
    for mistake, expected in _guesses(cut, whole, dtype, rank, received.bits.shape):
        if received.starts_like(expected) and received.fits(expected):
            return mistake
    return None


def _guesses(
    cut: Cut, whole: Array, dtype: str, rank: int, shape: tuple[int, ...]
) -> Iterator[tuple[Mistake, Expected]]:
    right = cut.spans(rank)
    for mistake, spans in _wrong_spans(cut, rank % cut.size):
        # A guess must cover every value that the right answer covers, and no more than the tensor holds.
        expected = cut.take(whole, spans, dtype)
        if 0 < _length(right) <= _length(spans) <= shape[expected.axis]:
            yield mistake, expected
    if len(cut.role.whole_shape) != 2 or min(shape) < 2:
        return
    if whole.shape[0] == whole.shape[1]:
        yield _TRANSPOSED, cut.take(whole.T, right, dtype)
    expected = cut.take(whole, right, dtype)
    if _length(right) == shape[expected.axis]:
        part = np.concatenate(expected.pieces, axis=expected.axis)
        yield _TRANSPOSED if shape[0] == shape[1] else _RESHAPED, Expected([part.T.reshape(shape)], 0, dtype)
        if shape[0] != shape[1]:
            yield _RESHAPED, Expected([part.reshape(shape[::-1]).T], 0, dtype)


def _wrong_spans(cut: Cut, rank: int) -> Iterator[tuple[Mistake, Spans]]:
    fused = cut.role.fused
    if isinstance(fused, GateUp):
        yield Mistake("halves-swapped", "up comes before gate; FastDeploy wants gate first"), cut.spans(rank)[::-1]
    if isinstance(fused, QKV):
        yield from _wrong_qkv(cut, fused, rank)
    for other in range(cut.size):
        if other != rank:
            yield Mistake("wrong-shard", ANOTHER_RANK, f"rank {other}'s part"), cut.spans(other)
    if cut.size > 1:
        width = -(-cut.length // cut.size)
        cause = "the fused axis was split in one piece; each of its parts must be split on its own"
        if fused is None:
            cause = "the vocabulary was split before it was padded; FastDeploy pads first"
        yield Mistake("wrong-shard", cause), [slice(rank * width, min((rank + 1) * width, cut.length))]


def _wrong_qkv(cut: Cut, qkv: QKV, rank: int) -> Iterator[tuple[Mistake, Spans]]:
    q, k, v = cut.qkv_blocks(rank)
    q_heads, k_heads, v_heads = (_heads(block, qkv.head_dim) for block in (q, k, v))
    per_group = len(q_heads) // len(k_heads)
    grouped = [
        span
        for group, pair in enumerate(zip(k_heads, v_heads, strict=True))
        for span in (*q_heads[run(group * per_group, per_group)], *pair)
    ]
    yield Mistake("qkv-order", "q, k and v are grouped by KV head; FastDeploy wants three blocks on each rank"), grouped
    if cut.grouped:
        cause = "the trainer's qkv, which is grouped by KV head, was split as if it were three blocks"
    else:
        cause = "the trainer's qkv, which is three blocks, was regrouped as if it were grouped by KV head"
    yield Mistake("qkv-order", cause), cut._replace(grouped=not cut.grouped).spans(rank)
    blocks = {"q": q, "k": k, "v": v}
    for order in list(permutations(blocks))[1:]:
        cause = f"the blocks come as {', '.join(order)}; FastDeploy wants q, k, v"
        yield Mistake("qkv-order", cause), [span for name in order for span in blocks[name]]
    if qkv.kv_heads < cut.size:
        cause = "a rank holds the wrong copy of a KV head; neighbouring ranks share one"
        for head in range(qkv.kv_heads):
            spans = [span for block in cut.qkv_blocks(rank, head) for span in block]
            yield Mistake("wrong-shard", cause, f"KV head {head}"), spans


def _heads(spans: Spans, head_dim: int) -> Spans:
    return [run(start, head_dim) for span in spans for start in range(span.start, span.stop, head_dim)]


def _length(spans: Spans) -> int:
    return sum(max(0, span.stop - span.start) for span in spans)
