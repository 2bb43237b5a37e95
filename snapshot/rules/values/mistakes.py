"""The known ways to get a tensor wrong. Each is built from the trainer's values and tried like the right one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import numpy as np

from snapshot.core.copies import Box, Copy, box_shape, uncovered
from snapshot.core.roles import QKV, GateUp, sections
from snapshot.rules.values.received import Expected, Piece, Received, corner, matrix_shape
from snapshot.sync.applying import SourceReader, as_target
from snapshot.sync.routes import CutRoute, Route, Spans, within
from snapshot.tensors.data import Array
from snapshot.tensors.numbers import cast, number_type


class Mistake(NamedTuple):
    rule: str
    cause: str
    instead: str = ""  # what the place holds, where that differs from one place to the next


ANOTHER_RANK = "a rank holds another rank's part"
ALL_ZEROS = Mistake("values-differ", "all zeros, as if never written")
_INTERLEAVED = Mistake("values-differ", "gate and up are interleaved, one output of each in turn, not two halves")
_FROZEN = Mistake("values-differ", "this is the frozen base: its LoRA adapters were not merged in")
_PARTLY_FROZEN = Mistake("values-differ", "a part of it is the frozen base: one of its LoRA adapters was not merged in")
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
    "bfloat16": (
        _TRUNCATED,
        lambda values: (values.view(np.uint32) >> 16).astype(np.uint16).view(number_type("bfloat16")),
    ),
}


class Slot(NamedTuple):
    """One matrix of one rank: its tensor, or one expert of its stack."""

    route: Route
    reader: SourceReader
    rank: int
    place: int | None  # in the rank's stack
    expert: int | None
    copies: list[Copy]

    def expected(self, copies: list[Copy], *, frozen: bool = False) -> Expected:
        """A piece for each copy, and then zeros for what they leave. `frozen` leaves LoRA adapters out."""
        stack_axes = int(self.route.stacked)
        shape = self.route.shape[stack_axes:]
        boxes = [copy.target[stack_axes:] for copy in copies]
        pieces = [self._piece(box, copy, frozen) for box, copy in zip(boxes, copies, strict=True)]
        if sum(piece.values.size for piece in pieces) != math.prod(shape):
            pieces += [_piece(box, np.broadcast_to(np.float32(0), box_shape(box))) for box in uncovered(shape, boxes)]
        return pieces

    @property
    def is_merged(self) -> bool:
        derived = self.reader.derived
        return any(derived[copy.name].merges for copy in self.copies if copy.name in derived)

    def _piece(self, box: Box, copy: Copy, frozen: bool) -> Piece:
        derivation, read = self.reader.derived.get(copy.name), self.reader.read
        if derivation is None or not derivation.merges:
            return _piece(box, self.reader.values(copy))
        if frozen:
            return _piece(box, as_target(derivation.base(copy.source, read), copy))
        low, high = (_piece(box, as_target(bound, copy)).values for bound in derivation.bounds(copy.source, read))
        return _piece(box, self.reader.values(copy))._replace(bounds=(low, high))


def _piece(box: Box, values: Array) -> Piece:
    top, left, *_ = (*(0,) * (2 - len(box)), *(start for start, _ in box))
    return Piece(top, left * math.prod(box_shape(box)[2:]), values.reshape(matrix_shape(box_shape(box))))


def holds_expert(expert: int) -> Mistake:
    return Mistake("experts-permuted", "experts are in each other's places", f"expert {expert}")


def find_mistake(received: Received, slot: Slot) -> Mistake | None:
    for mistake, expected in _guesses(received, slot):
        if received.starts_like(expected) and received.fits(expected):
            return mistake
    return None


def _guesses(received: Received, slot: Slot) -> Iterator[tuple[Mistake, Expected]]:
    route = slot.route
    if slot.is_merged:
        frozen, merged = slot.expected(slot.copies, frozen=True), slot.expected(slot.copies)
        yield _FROZEN, frozen
        unmerged = [not received.fits([piece]) for piece in merged]
        yield _PARTLY_FROZEN, [pair[is_frozen] for *pair, is_frozen in zip(merged, frozen, unmerged, strict=True)]
    for mistake, copies in _wrong_cuts(route, slot) if isinstance(route, CutRoute) else _wrong_copies(slot):
        yield mistake, slot.expected(copies)
    right = slot.expected(slot.copies)
    if not slot.copies:
        return
    if len(route.shape) - route.stacked == 2 and min(received.bits.shape) > 1:
        yield from _wrong_element_orders(received, right)
    if isinstance(route, CutRoute) and isinstance(route.role.fused, GateUp):
        yield from _interleaved(received, right, 0 if route.role.transposed else 1)
    if right[0].values.dtype == np.float32 and received.dtype in _LOSSY_CASTS:
        mistake, narrow = _LOSSY_CASTS[received.dtype]

        def narrowed(pieces: Expected) -> Expected:
            # The parts of a fused key may differ in dtype, as when only some have an adapter.
            return [piece._replace(values=narrow(piece.values.astype(np.float32, copy=False))) for piece in pieces]

        if received.fits(narrowed(corner(right))):
            yield mistake, narrowed(right)


def _joined(pieces: Expected, shape: tuple[int, ...]) -> Array:
    whole = np.zeros(shape, pieces[0].values.dtype)
    for top, left, values, _ in pieces:
        whole[top : top + len(values), left : left + values.shape[1]] = values.astype(whole.dtype)
    return whole


def _wrong_element_orders(received: Received, right: Expected) -> Iterator[tuple[Mistake, Expected]]:
    """These guesses copy the whole matrix, so each is built only when its first few elements fit."""
    shape = received.bits.shape
    start = corner(right)[0].values[: min(shape), : min(shape)]
    if received.fits([Piece(0, 0, start[:, :1].T)]):
        yield _TRANSPOSED if shape[0] == shape[1] else _RESHAPED, [Piece(0, 0, _joined(right, shape).T.reshape(shape))]
    if received.fits([Piece(0, 0, start[:1].T)]):
        yield _RESHAPED, [Piece(0, 0, _joined(right, shape).reshape(shape[::-1]).T)]


def _interleaved(received: Received, right: Expected, axis: int) -> Iterator[tuple[Mistake, Expected]]:
    start = corner(right)[0].values
    if received.fits([Piece(0, 0, start[:, :1] if axis else start[:1])]):  # gate's first output is in its place
        whole = _joined(right, received.bits.shape)
        turns = np.arange(whole.shape[axis]).reshape(2, -1).T.ravel()
        for order in (turns, np.argsort(turns)):  # the sender interleaved them, or took halves to be interleaved
            yield _INTERLEAVED, [Piece(0, 0, whole.take(order, axis))]


def _wrong_copies(slot: Slot) -> Iterator[tuple[Mistake, list[Copy]]]:
    """What can be guessed from the copies alone: another rank's, or a fused tensor's parts in another order."""
    if len(slot.copies) in (2, 3):
        parts = sorted(slot.copies, key=lambda copy: copy.target)
        axes = [axis for axis, side in enumerate(parts[0].target) if side != parts[1].target[axis]]
        for order in list(permutations(parts))[1:] if len(axes) == 1 else ():
            names = ", ".join(copy.name.split(".")[-2:][0] for copy in order)
            rule = "halves-swapped" if len(parts) == 2 else "qkv-order"
            yield Mistake(rule, f"the parts come as {names}"), list(_end_to_end(order, axes[0]))
    for other in slot.route.other_ranks(slot.rank):
        copies = [copy for copy in slot.route.copies(other) if slot.place is None or copy.target[0][0] == slot.place]
        yield Mistake("wrong-shard", ANOTHER_RANK, f"rank {other}'s part"), copies


def _end_to_end(copies: Iterable[Copy], axis: int) -> Iterator[Copy]:
    start = 0
    for copy in copies:
        stop = start + box_shape(copy.target)[axis]
        yield copy._replace(target=(*copy.target[:axis], (start, stop), *copy.target[axis + 1 :]))
        start = stop


def _wrong_cuts(route: CutRoute, slot: Slot) -> Iterator[tuple[Mistake, list[Copy]]]:
    if not route.role.whole_shape:
        return
    where = slot.rank, slot.place or 0, slot.expert or 0
    width = sum(map(len, route.spans(slot.rank)))
    for mistake, spans in _wrong_spans(route, slot.rank % route.size):
        if sum(map(len, spans)) <= width:
            yield mistake, route.copies_of(spans, *where)
    if route.role.kind != "plain" and all(len(set(shape)) == 1 for shape in route.source_shapes):
        turned = replace(route, holding=route.holding._replace(out_in=not route.holding.out_in))
        yield _TRANSPOSED, turned.copies_of(route.spans(slot.rank), *where)


def _wrong_spans(route: CutRoute, rank: int) -> Iterator[tuple[Mistake, Spans]]:
    fused = route.role.fused
    if isinstance(fused, GateUp):
        yield _SWAPPED, _in_turn(route.blocks(rank)[::-1])
    if isinstance(fused, QKV):
        yield from _wrong_qkv(route, fused, rank)
    for other in range(route.size):
        if other != rank:
            yield Mistake("wrong-shard", ANOTHER_RANK, f"rank {other}'s part"), route.spans(other)
    if isinstance(fused, GateUp) and route.groups > 1:
        yield _SHARDS_AS_ONE, replace(route, groups=1).spans(rank)
    if route.size > 1:
        width = -(-sum(sections(route.role)) // route.size)
        share = range(rank * width, (rank + 1) * width)
        if fused is None:
            yield _PADDED_LATE, [share]
        else:
            yield _ONE_PIECE, within(replace(route, role=replace(route.role, split_axis=None)).spans(0), share)


def _wrong_qkv(route: CutRoute, qkv: QKV, rank: int) -> Iterator[tuple[Mistake, Spans]]:
    q, k, v = route.blocks(rank)
    own_kv_heads = max(1, qkv.kv_heads // route.size)
    widths = (qkv.heads // route.size // own_kv_heads * qkv.head_dim, qkv.head_dim, qkv.head_dim)
    groups = (
        within(block, range(head * width, (head + 1) * width))
        for head in range(own_kv_heads)
        for block, width in zip((q, k, v), widths, strict=True)
    )
    yield _GROUPED, _in_turn(groups)

    if route.groups > 1:
        cause = "the trainer's qkv, which is grouped by KV head, was split as if it were three blocks"
    else:
        cause = "the trainer's qkv, which is three blocks, was regrouped as if it were grouped by KV head"
    yield Mistake("qkv-order", cause), replace(route, groups=1 if route.groups > 1 else qkv.kv_heads).spans(rank)

    blocks = {"q": q, "k": k, "v": v}
    for order in list(permutations(blocks))[1:]:
        cause = f"the blocks come as {', '.join(order)}; FastDeploy wants q, k, v"
        yield Mistake("qkv-order", cause), _in_turn(blocks[name] for name in order)

    if qkv.kv_heads < route.size:
        cause = "a rank holds the wrong copy of a KV head; neighbouring ranks share one"
        for head in range(qkv.kv_heads):
            own = range(head * qkv.head_dim, (head + 1) * qkv.head_dim)
            yield Mistake("wrong-shard", cause, f"KV head {head}"), q + route.locate(1, own) + route.locate(2, own)


def _in_turn(blocks: Iterable[Spans]) -> Spans:
    return [span for block in blocks for span in block]
