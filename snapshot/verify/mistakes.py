"""The known ways to get a tensor wrong. Each is built from the trainer's values and tried like the right one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from snapshot.core.copies import Box, Copy, box_shape, box_size, uncovered, with_target
from snapshot.planning.plan import Target
from snapshot.planning.route import TRANSPOSED, Matrix, Mistake, Route
from snapshot.sending.reader import TrainerReader, in_target
from snapshot.verify.faults import Fault, holds_expert
from snapshot.verify.received import Expected, Piece, Received, corner, matrix_shape
from snapshot.weights.numbers import Array, cast, number_type

ALL_ZEROS = Mistake("values-differ", "the tensor is all zeros, as if it was never written")
_UNEXPLAINED = Mistake("values-differ", "the values differ from the trainer's, and match no common mistake")
_INTERLEAVED = Mistake("values-differ", "gate and up are interleaved, but must be concatenated as two halves")
_FROZEN = Mistake("values-differ", "the values are the frozen base weights: the LoRA adapters were not merged in")
_PARTLY_FROZEN = Mistake(
    "values-differ", "part of the tensor is the frozen base weight: one of its LoRA adapters was not merged in"
)
_RESHAPED = Mistake("transposed", "the matrix has the right shape, but its elements are in the transposed order")
_THROUGH_BFLOAT16 = Mistake("values-differ", "the values were rounded to bfloat16 on the way")
_TRUNCATED = Mistake("values-differ", "the cast to bfloat16 truncated the low bits instead of rounding")
# By the dtype received: how a float32 tensor may have lost bits, and the bfloat16 that it then became.
_LOSSY_CASTS: dict[str, tuple[Mistake, Callable[[Array], Array]]] = {
    "float32": (_THROUGH_BFLOAT16, lambda values: cast(values, "bfloat16")),
    "bfloat16": (
        _TRUNCATED,
        lambda values: (values.view(np.uint32) >> 16).astype(np.uint16).view(number_type("bfloat16")),
    ),
}


class Expectation(NamedTuple):
    """The values that copies would put into one matrix of one rank."""

    reader: TrainerReader
    route: Route
    matrix: Matrix

    def pieces(self, copies: list[Copy], *, frozen: bool = False) -> Expected:
        """`frozen` leaves LoRA adapters out."""
        if len(self.route.shape) - self.route.stacked > 2:
            copies = [with_target(copy, box) for copy in copies for box in self._column_runs(copy.target)]
        return [self._piece(copy, frozen) for copy in copies]

    def padding(self, copies: list[Copy] | None = None) -> Expected:
        """Zeros for what the copies leave."""
        shape = self.route.shape[self.route.stacked :]
        boxes = [copy.target[self.route.stacked :] for copy in (self.matrix.copies if copies is None else copies)]
        left = [] if sum(map(box_size, boxes)) == math.prod(shape) else uncovered(shape, boxes)
        return [self._at(box, np.broadcast_to(np.float32(0), box_shape(box))) for box in left]

    def of(self, copies: list[Copy], *, frozen: bool = False) -> Expected:
        return self.pieces(copies, frozen=frozen) + self.padding(copies)

    def is_met_by(self, received: Received) -> bool:
        if received.fits(self.of(self.matrix.copies)):
            return True
        padded = self.route.copies_with_padding(self.matrix.rank)
        return padded is not None and received.fits(self.of(padded))

    @property
    def is_merged(self) -> bool:
        derived = self.reader.plan.derived
        return any(derived[copy.name].merges for copy in self.matrix.copies if copy.name in derived)

    def _piece(self, copy: Copy, frozen: bool) -> Piece:
        derivation, read = self.reader.plan.derived.get(copy.name), self.reader.read
        box = copy.target[self.route.stacked :]
        if derivation is None or not derivation.merges:
            return self._at(box, self.reader.values(copy))
        if frozen:
            return self._at(box, in_target(derivation.base(copy.source, read), copy))
        low, high = (self._at(box, in_target(bound, copy)).values for bound in derivation.bounds(copy.source, read))
        return self._at(box, self.reader.values(copy))._replace(bounds=(low, high))

    def _column_runs(self, box: Box) -> Iterator[Box]:
        """Further axes fold into the columns, so a box that slices one of them is several runs of columns."""
        first, shape = self.route.stacked + 1, self.route.shape
        last = max((axis for axis in range(first, len(box)) if box[axis] != (0, shape[axis])), default=first)
        for index in product(*(range(*side) for side in box[first:last])):
            yield (*box[:first], *((n, n + 1) for n in index), *box[last:])

    def _at(self, box: Box, values: Array) -> Piece:
        top, left, *further = (*(0,) * (2 - len(box)), *(start for start, _ in box))
        for start, length in zip(further, self.route.shape[self.route.stacked + 2 :], strict=True):
            left = left * length + start
        return Piece(top, left, values.reshape(matrix_shape(box_shape(box))))


class MistakeFinder:
    """Says what is wrong with the matrices of one key."""

    def __init__(self, reader: TrainerReader, looks_elsewhere: bool) -> None:
        self.reader, self.looks_elsewhere = reader, looks_elsewhere
        self._corners: dict[tuple[Copy, ...], Expected] = {}

    def faults(self, target: Target, received: Received, route: Route, matrix: Matrix) -> list[Fault]:
        expected = Expectation(self.reader, route, matrix)
        if expected.is_met_by(received):
            return []
        mistake = ALL_ZEROS if received.is_zero() else None  # zeros would fit any guess that happens to be zero
        guesses = _guesses(target, received, expected)
        mistake = mistake or next((one for one, guess in guesses if _fits(received, guess)), None)
        mistake = mistake or self._other_expert(received, expected) or self._other_tensor(target, received, expected)
        if mistake is not None and mistake.rule != "values-differ":
            return [Fault(mistake, target.key, matrix.rank, matrix.expert)]
        difference = received.difference(expected.of(matrix.copies))
        if mistake is None and difference.nan_sent:
            mistake = Mistake("values-differ", "the tensor contains NaN or infinity")
        elif mistake is None and received.fits(expected.pieces(matrix.copies)):
            mistake = Mistake("values-differ", "the padding is not zero")
        return [Fault(mistake or _UNEXPLAINED, target.key, matrix.rank, matrix.expert, difference)]

    def _other_expert(self, received: Received, expected: Expectation) -> Mistake | None:
        for expert, copies in expected.route.copies_of_each_expert(expected.matrix.rank):
            if (first := tuple(copies[:1])) not in self._corners:
                self._corners[first] = corner(expected.pieces(copies[:1]))
            if received.fits(self._corners[first]) and received.fits(expected.of(copies)):
                return holds_expert(expert)
        return None

    def _other_tensor(self, target: Target, received: Received, expected: Expectation) -> Mistake | None:
        """Such as the embedding in an untied head, or another layer's norm."""
        plan, right_copies = self.reader.plan, expected.matrix.copies
        if not self.looks_elsewhere or len(target.sources) != 1 or not right_copies:
            return None
        source, first = plan.trainer.tensors[target.sources[0]], right_copies[0]
        start = tuple((begin, begin + 1) for begin, _ in first.source)
        top, left, *_ = expected.pieces([first])[0]
        for name, meta in plan.trainer.tensors.items():
            if meta == source and name not in plan.derived and name != first.name:
                value = self.reader.weights[name].read(start).reshape(1, 1)
                copies = [copy._replace(name=name) for copy in right_copies]
                if received.fits([Piece(top, left, value)]) and received.fits(expected.of(copies)):
                    return Mistake("values-differ", "the values are those of another trainer tensor", name)
        return None


def _fits(received: Received, guess: Expected) -> bool:
    return received.fits(corner(guess)) and received.fits(guess)


def _guesses(target: Target, received: Received, expected: Expectation) -> Iterator[tuple[Mistake, Expected]]:
    _, route, matrix = expected
    right = expected.of(matrix.copies)
    if expected.is_merged:
        frozen = expected.of(matrix.copies, frozen=True)
        yield _FROZEN, frozen
        yield _PARTLY_FROZEN, [one if received.fits([one]) else base for one, base in zip(right, frozen, strict=True)]
    for mistake, copies in route.wrong_copies(matrix):
        yield mistake, expected.of(copies)
    if not matrix.copies:
        return
    if len(route.shape) - route.stacked == 2 and min(received.stored.shape) > 1:
        yield from _wrong_element_orders(received, right)
    if target.spec and target.spec.fused and target.spec.fused.is_gate_up:
        yield from _interleaved(received, right, 0 if target.spec.transposed else 1)
    if right[0].values.dtype == np.float32 and received.stored.dtype.name in _LOSSY_CASTS:
        mistake, narrow = _LOSSY_CASTS[received.stored.dtype.name]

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
    shape = received.stored.shape
    start = corner(right)[0].values[: min(shape), : min(shape)]
    if received.fits([Piece(0, 0, start[:, :1].T)]):
        yield TRANSPOSED if shape[0] == shape[1] else _RESHAPED, [Piece(0, 0, _joined(right, shape).T.reshape(shape))]
    if received.fits([Piece(0, 0, start[:1].T)]):
        yield _RESHAPED, [Piece(0, 0, _joined(right, shape).reshape(shape[::-1]).T)]


def _interleaved(received: Received, right: Expected, axis: int) -> Iterator[tuple[Mistake, Expected]]:
    start = corner(right)[0].values
    if received.fits([Piece(0, 0, start[:, :1] if axis else start[:1])]):  # gate's first output is in its place
        whole = _joined(right, received.stored.shape)
        turns = np.arange(whole.shape[axis]).reshape(2, -1).T.ravel()
        for order in (turns, np.argsort(turns)):  # the sender interleaved them, or took halves to be interleaved
            yield _INTERLEAVED, [Piece(0, 0, whole.take(order, axis))]
