"""One key on all of its ranks. Each of the trainer's tensors is read once, and let go before the next."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from snapshot.errors import SnapshotError
from snapshot.rules.values.faults import Fault
from snapshot.rules.values.fp8 import ReceivedFp8
from snapshot.rules.values.mistakes import ANOTHER_RANK, Mistake, find_mistake
from snapshot.rules.values.numbers import cast
from snapshot.rules.values.pieces import Cut, Expected, matrix_shape
from snapshot.rules.values.received import Received, corner
from snapshot.tensors.data import Array, read_array
from snapshot.tensors.metadata import dtype_of

_UNEXPLAINED = "no known mistake explains the values"
_ALL_ZEROS = "all zeros, as if never written"
_HAS_NAN = "there is NaN, which equals nothing"
_PERMUTED = "experts are in each other's places"


class Delivery(NamedTuple):
    """What one rank was sent for one key."""

    tensor: Any
    dtype: str
    scale: Any = None


@dataclass
class Comparison:
    key: str
    cut: Cut
    sources: Sequence[tuple[str, Any]]  # the trainer's names and tensors: one, or one for each expert
    trainer_transposes: bool
    _corners: dict[int, list[Expected]] = field(default_factory=dict)
    _stack: Array | None = None

    def faults(self, deliveries: Mapping[int, Delivery]) -> list[Fault]:
        arrays = {rank: self._read_delivery(rank, delivery) for rank, delivery in deliveries.items()}
        experts = self.cut.role.experts
        faults = []
        for expert in range(experts) if experts else [None]:
            ranks = [rank for rank in deliveries if expert is None or expert in self._experts_of(rank)]
            if not ranks:
                continue
            whole, dtype = self._whole(expert)
            for rank in ranks:
                received = self._received(*arrays[rank], deliveries[rank].dtype, rank, expert)
                expected = self.cut.take(whole, self.cut.spans(rank), dtype)
                if not received.fits(expected):
                    faults.append(self._explain(received, whole, expected, rank, expert))
        return list(self._misplaced_runs(faults))

    def _explain(self, received: Received, whole: Array, expected: Expected, rank: int, expert: int | None) -> Fault:
        zero = received.is_zero()  # zeros would fit any guess that happens to be zero
        if not zero:
            mistake = find_mistake(received, self.cut, whole, expected.dtype, rank)
            if mistake is None and expert is not None:
                mistake = self._other_expert(received, rank)
            if mistake is not None:
                return Fault(mistake, self.key, rank, expert)
        difference = received.difference(expected)
        cause = _ALL_ZEROS if zero else _HAS_NAN if difference.nan_sent else _UNEXPLAINED
        return Fault(Mistake("values-differ", cause), self.key, rank, expert, difference)

    def _other_expert(self, received: Received, rank: int) -> Mistake | None:
        part = rank % self.cut.size
        if part not in self._corners:
            experts = range(self.cut.role.experts or 0)
            self._corners[part] = [corner(self._expected(expert, rank)) for expert in experts]
        for expert, start in enumerate(self._corners[part]):
            if received.fits(start) and received.fits(self._expected(expert, rank)):
                return _holds_expert(expert)
        return None

    def _misplaced_runs(self, faults: list[Fault]) -> Iterator[Fault]:
        """Under expert parallelism, another rank's experts in their right order are a wrong shard."""
        for rank in sorted({fault.rank for fault in faults}):
            own = [fault for fault in faults if fault.rank == rank]
            held = [fault.mistake for fault in own]
            for other in range(self.cut.role.expert_parallel_size):
                if held == list(map(_holds_expert, self._experts_of(other))):
                    own = [Fault(Mistake("wrong-shard", ANOTHER_RANK, f"rank {other}'s experts"), self.key, rank, None)]
            yield from own

    def _experts_of(self, rank: int) -> range:
        role = self.cut.role
        count = (role.experts or 0) // role.expert_parallel_size
        first = rank % role.expert_parallel_size * count
        return range(first, first + count)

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
        return array, number_dtype(tensor)

    def _read_delivery(self, rank: int, delivery: Delivery) -> tuple[Array, Array | None]:
        where = f"{self.key}, sent to rank {rank}"
        bits = _read(delivery.tensor, where)
        if delivery.scale is None:
            return bits, None
        return bits, cast(_read(delivery.scale, f"the scale of {where}"), number_dtype(delivery.scale), "float32")

    def _received(self, bits: Array, scales: Array | None, dtype: str, rank: int, expert: int | None) -> Received:
        place = ... if expert is None else self._experts_of(rank).index(expert)
        matrix = bits[place].reshape(matrix_shape(bits[place].shape))
        if scales is None or self.cut.role.block is None:
            return Received(matrix, dtype)
        return ReceivedFp8(matrix, scales[place], self.cut.role.block)


def number_dtype(tensor: Any) -> str:
    """In Paddle, uint16 stands for bfloat16."""
    dtype = dtype_of(tensor)
    return "bfloat16" if dtype == "uint16" else dtype


def _holds_expert(expert: int) -> Mistake:
    return Mistake("experts-permuted", _PERMUTED, f"expert {expert}")


def _read(tensor: Any, where: str) -> Array:
    try:
        return read_array(tensor)
    except SnapshotError as error:
        raise SnapshotError(f"{where}: {error}") from error
