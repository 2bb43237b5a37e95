"""The known ways to get a tensor wrong. Each is built from the trainer's values and tried like the right one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import numpy as np

from snapshot.core.roles import QKV, GateUp
from snapshot.rules.values.pieces import Cut, Expected, Spans, joined, run, within
from snapshot.rules.values.received import Received, corner
from snapshot.tensors.data import Array
from snapshot.tensors.numbers import cast


class Mistake(NamedTuple):
    rule: str
    cause: str
    instead: str = ""  # what the place holds, where that differs from one place to the next


ANOTHER_RANK = "a rank holds another rank's part"
_TRANSPOSED = Mistake("transposed", "the matrix is transposed")
_RESHAPED = Mistake("transposed", "the matrix has the right shape, but its elements lie in the transposed order")
_SWAPPED = Mistake("halves-swapped", "up comes before gate; FastDeploy wants gate first")
_GROUPED = Mistake("qkv-order", "q, k and v are grouped by KV head; FastDeploy wants three blocks on each rank")
_ONE_PIECE = Mistake("wrong-shard", "the fused axis was split in one piece; each of its parts must be split on its own")
_PADDED_LATE = Mistake("wrong-shard", "the vocabulary was split before it was padded; FastDeploy pads first")
_SHARDS_AS_ONE = Mistake("wrong-shard", "the trainer's shards, each with its own gate and up, were joined as they are")
_THROUGH_BFLOAT16 = Mistake("values-differ", "the values were rounded to bfloat16 on the way")
_TRUNCATED = Mistake("values-differ", "the cast to bfloat16 cut off the low bits instead of rounding")
# By the dtype received: how a float32 tensor may have lost bits, and the bfloat16 that it then became.
_LOSSY_CASTS: dict[str, tuple[Mistake, Callable[[Array], Array]]] = {
    "float32": (_THROUGH_BFLOAT16, lambda values: cast(values, "float32", "bfloat16")),
    "bfloat16": (_TRUNCATED, lambda values: (values.view(np.uint32) >> 16).astype(np.uint16)),
}


def find_mistake(received: Received, cut: Cut, whole: Array, dtype: str, rank: int) -> Mistake | None:
    for mistake, expected in _guesses(received, cut, whole, dtype, rank):
        if received.starts_like(expected) and received.fits(expected):
            return mistake
    return None


def _guesses(received: Received, cut: Cut, whole: Array, dtype: str, rank: int) -> Iterator[tuple[Mistake, Expected]]:
    for mistake, spans in _wrong_spans(cut, rank % cut.size):
        if sum(span.stop - span.start for span in spans) <= cut.width:
            yield mistake, cut.take(whole, spans, dtype)
    right = cut.take(whole, cut.spans(rank), dtype)
    if len(cut.role.whole_shape) == 2 and min(received.bits.shape) > 1:
        if whole.shape[0] == whole.shape[1]:
            yield _TRANSPOSED, cut.take(whole.T, cut.spans(rank), dtype)
        yield from _wrong_element_orders(received, right)
    if dtype == "float32" and received.dtype in _LOSSY_CASTS:
        mistake, narrow = _LOSSY_CASTS[received.dtype]
        if received.fits(Expected([narrow(corner(right).pieces[0])], 0, "bfloat16")):
            yield mistake, Expected(list(map(narrow, right.pieces)), right.axis, "bfloat16")


def _wrong_element_orders(received: Received, right: Expected) -> Iterator[tuple[Mistake, Expected]]:
    """These guesses copy the whole matrix, so each is built only when its first few elements fit."""
    shape = received.bits.shape
    start = corner(right).pieces[0][: min(shape), : min(shape)]
    if received.fits(right._replace(pieces=[start[:, :1].T])):
        part = np.concatenate(right.pieces, axis=right.axis)
        yield _TRANSPOSED if shape[0] == shape[1] else _RESHAPED, right._replace(pieces=[part.T.reshape(shape)])
    if received.fits(right._replace(pieces=[start[:1].T])):
        part = np.concatenate(right.pieces, axis=right.axis)
        yield _RESHAPED, right._replace(pieces=[part.reshape(shape[::-1]).T])


def _wrong_spans(cut: Cut, rank: int) -> Iterator[tuple[Mistake, Spans]]:
    fused = cut.role.fused
    if isinstance(fused, GateUp):
        yield _SWAPPED, joined(cut.blocks(rank)[::-1])
    if isinstance(fused, QKV):
        yield from _wrong_qkv(cut, fused, rank)
    for other in range(cut.size):
        if other != rank:
            yield Mistake("wrong-shard", ANOTHER_RANK, f"rank {other}'s part"), cut.spans(other)
    if isinstance(fused, GateUp) and cut.groups > 1:
        yield _SHARDS_AS_ONE, replace(cut, groups=1).spans(rank)
    if cut.size > 1:
        width = -(-cut.length // cut.size)
        share = run(rank * width, width)
        if fused is None:
            yield _PADDED_LATE, [share]
        else:
            yield _ONE_PIECE, within(replace(cut, size=1).spans(0), share)


def _wrong_qkv(cut: Cut, qkv: QKV, rank: int) -> Iterator[tuple[Mistake, Spans]]:
    q, k, v = cut.blocks(rank)
    own_kv_heads = max(1, qkv.kv_heads // cut.size)
    widths = (qkv.heads // cut.size // own_kv_heads * qkv.head_dim, qkv.head_dim, qkv.head_dim)
    groups = (
        within(block, run(head * width, width))
        for head in range(own_kv_heads)
        for block, width in zip((q, k, v), widths, strict=True)
    )
    yield _GROUPED, joined(groups)
    if cut.groups > 1:
        cause = "the trainer's qkv, which is grouped by KV head, was split as if it were three blocks"
    else:
        cause = "the trainer's qkv, which is three blocks, was regrouped as if it were grouped by KV head"
    yield Mistake("qkv-order", cause), replace(cut, groups=1 if cut.groups > 1 else qkv.kv_heads).spans(rank)
    blocks = {"q": q, "k": k, "v": v}
    for order in list(permutations(blocks))[1:]:
        cause = f"the blocks come as {', '.join(order)}; FastDeploy wants q, k, v"
        yield Mistake("qkv-order", cause), joined(blocks[name] for name in order)
    if qkv.kv_heads < cut.size:
        cause = "a rank holds the wrong copy of a KV head; neighbouring ranks share one"
        for head in range(qkv.kv_heads):
            own = run(head * qkv.head_dim, qkv.head_dim)
            yield Mistake("wrong-shard", cause, f"KV head {head}"), q + cut.locate(1, own) + cut.locate(2, own)
