"""One key on all of its ranks. Each of the trainer's tensors is read once, and let go before the next."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.rules.values.experts import experts_of, holds_expert, name_misplaced_runs
from snapshot.rules.values.faults import Fault
from snapshot.rules.values.fp8 import ReceivedFp8
from snapshot.rules.values.mistakes import Mistake, find_mistake
from snapshot.rules.values.pairing import Delivery
from snapshot.rules.values.pieces import Cut, Expected, matrix_shape
from snapshot.rules.values.received import Received, corner
from snapshot.tensors.data import Array, read_array
from snapshot.tensors.metadata import dtype_of, number_name
from snapshot.tensors.numbers import cast

_UNEXPLAINED = "no known mistake explains the values"
_ALL_ZEROS = "all zeros, as if never written"
_HAS_NAN = "there is NaN, which equals nothing"
_PADDING = "the vocabulary's padding is not zero"


@dataclass
class Comparison:
    key: str
    cut: Cut
    sources: Sequence[tuple[str, Any]]  # the trainer's names and tensors: one, or one for each expert
    trainer_transposes: bool
    _corners: dict[int, list[Expected]] = field(default_factory=dict)
    _stack: Array | None = None

    def faults(self, deliveries: Mapping[int, Delivery]) -> list[Fault]:
        role = self.cut.role
        arrays = {rank: self._read_delivery(rank, delivery) for rank, delivery in deliveries.items()}
        spans = {rank: self.cut.spans(rank) for rank in deliveries}
        faults = []
        for expert in range(role.experts) if role.experts else [None]:
            ranks = [rank for rank in deliveries if expert is None or expert in experts_of(role, rank)]
            if not ranks:
                continue
            whole, dtype = self._whole(expert)
            # A trainer that holds the vocabulary's padding itself may send that, or zeros.
            bare = whole[:, : self.cut.length] if self.cut.axis else whole[: self.cut.length]
            rights = [bare] if bare.shape == whole.shape else [bare, whole]
            for rank in ranks:
                received = self._received(*arrays[rank], deliveries[rank].dtype, rank, expert)
                if not any(received.fits(self.cut.take(right, spans[rank], dtype)) for right in rights):
                    faults.append(self._explain(received, bare, dtype, rank, expert))
        return name_misplaced_runs(role, faults)

    def _explain(self, received: Received, whole: Array, dtype: str, rank: int, expert: int | None) -> Fault:
        expected = self.cut.take(whole, self.cut.spans(rank), dtype)
        mistake: Mistake | None
        if received.is_zero():  # zeros would fit any guess that happens to be zero
            mistake = Mistake("values-differ", _ALL_ZEROS)
        else:
            mistake = find_mistake(received, self.cut, whole, dtype, rank) or self._other_expert(received, rank)
        if mistake is not None and mistake.rule != "values-differ":
            return Fault(mistake, self.key, rank, expert)
        difference = received.difference(expected)
        if mistake is None:
            only_padding = self.cut.role.padded_to and received.fits(expected._replace(pieces=expected.pieces[:1]))
            cause = _HAS_NAN if difference.nan_sent else _PADDING if only_padding else _UNEXPLAINED
            mistake = Mistake("values-differ", cause)
        return Fault(mistake, self.key, rank, expert, difference)

    def _other_expert(self, received: Received, rank: int) -> Mistake | None:
        part = rank % self.cut.size
        if part not in self._corners:
            experts = range(self.cut.role.experts or 0)
            self._corners[part] = [corner(self._expected(expert, rank)) for expert in experts]
        for expert, start in enumerate(self._corners[part]):
            if received.fits(start) and received.fits(self._expected(expert, rank)):
                return holds_expert(expert)
        return None

    def _expected(self, expert: int, rank: int) -> Expected:
        whole, dtype = self._whole(expert)
        return self.cut.take(whole, self.cut.spans(rank), dtype)

    def _whole(self, expert: int | None) -> tuple[Array, str]:
        """The trainer's tensor as a matrix, in the role's own orientation."""
        role = self.cut.role
        name, tensor = self.sources[expert if expert and len(self.sources) > 1 else 0]
        array = self._stack if self._stack is not None else _read(tensor, f"the trainer's {name}")
        if expert is not None and array.ndim > len(role.whole_shape):  # the trainer holds the stack itself
            self._stack, array = array, array[expert]
        if role.kind == "plain":
            array = array.reshape(role.whole_shape)
        array = array.T if self.trainer_transposes else array.reshape(matrix_shape(array.shape))
        return array, number_name(dtype_of(tensor))

    def _read_delivery(self, rank: int, delivery: Delivery) -> tuple[Array, Array | None]:
        where = f"{self.key}, sent to rank {rank}"
        bits = _read(delivery.tensor, where)
        if delivery.scale is None:
            return bits, None
        scales = _read(delivery.scale, f"the scale of {where}")
        return bits, cast(scales, number_name(dtype_of(delivery.scale)), "float32")

    def _received(self, bits: Array, scales: Array | None, dtype: str, rank: int, expert: int | None) -> Received:
        role = self.cut.role
        place = ... if expert is None else experts_of(role, rank).index(expert)
        matrix = bits[place].reshape(matrix_shape(bits[place].shape))
        if scales is None or role.block is None:
            return Received(matrix, dtype)
        return ReceivedFp8(matrix, scales[place], role.block)


def _read(tensor: Any, where: str) -> Array:
    try:
        return read_array(tensor)
    except SnapshotError as error:
        raise SnapshotError(f"{where}: {error}") from error
