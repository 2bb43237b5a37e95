"""One key on all of its ranks, one matrix at a time. Each of the trainer's tensors is read once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from snapshot.core.copies import Copy
from snapshot.core.errors import SnapshotError
from snapshot.core.roles import experts_of
from snapshot.rules.values.faults import Fault, name_misplaced_runs
from snapshot.rules.values.mistakes import ALL_ZEROS, Mistake, Slot, find_mistake, holds_expert
from snapshot.rules.values.quantized import received_quantized
from snapshot.rules.values.received import Piece, Received, corner, matrix_shape
from snapshot.sync.applying import SourceReader
from snapshot.sync.plan import Plan, Supply
from snapshot.sync.routes import CutRoute, Route
from snapshot.tensors.data import Array, read_array, read_box
from snapshot.tensors.metadata import dtype_of, number_name
from snapshot.tensors.numbers import cast, number_type

_UNEXPLAINED = "no known mistake explains the values"
_HAS_NAN = "there is NaN or infinity"
_PADDING = "the vocabulary's padding is not zero"


class Sent(NamedTuple):
    """What one rank was sent for one key."""

    tensor: Any
    dtype: str  # that its bits stand for
    scale: Any = None


@dataclass
class KeyComparison:
    plan: Plan
    supply: Supply
    route: Route
    reader: SourceReader
    looks_elsewhere: bool = False  # for the values among the trainer's other tensors, which is slow
    like_frozen: bool = False  # set when right values are also those of the base without its adapters
    _corners: dict[tuple[Copy, ...], list[Piece]] = field(default_factory=dict)

    def faults(self, arrivals: Mapping[int, Sent]) -> list[Fault]:
        arrays = {rank: self._read(sent, rank) for rank, sent in arrivals.items()}
        slots = [slot for rank in arrivals for slot in self._slots(rank)]
        faults = []
        for slot in sorted(slots, key=lambda slot: slot.expert or 0):  # all ranks' parts of one expert together
            received = self._received(*arrays[slot.rank], arrivals[slot.rank].dtype, slot)
            if not self._is_right(received, slot):
                faults.append(self._explain(received, slot))
            elif slot.is_merged and not self.like_frozen:
                self.like_frozen = received.fits(slot.expected(slot.copies, frozen=True))
        return name_misplaced_runs(self.route.role, faults)

    def fits(self, sent: Sent, rank: int) -> bool:
        return all(self._is_right(received, slot) for slot, received in self.matrices(sent, rank))

    def matrices(self, sent: Sent, rank: int) -> Iterator[tuple[Slot, Received]]:
        arrays = self._read(sent, rank)
        return ((slot, self._received(*arrays, sent.dtype, slot)) for slot in self._slots(rank))

    def _slots(self, rank: int) -> list[Slot]:
        route = self.route
        if not route.stacked:
            return [Slot(route, self.reader, rank, None, None, route.copies(rank))]
        by_place: dict[int, list[Copy]] = defaultdict(list)
        for copy in route.copies(rank):
            by_place[copy.target[0][0]].append(copy)
        experts = experts_of(route.role, rank) if isinstance(route, CutRoute) else range(route.shape[0])
        return [Slot(route, self.reader, rank, place, expert, by_place[place]) for place, expert in enumerate(experts)]

    def _is_right(self, received: Received, slot: Slot) -> bool:
        if received.fits(slot.expected(slot.copies)):
            return True
        route = self.route
        if not (isinstance(route, CutRoute) and route.trainer_pads):
            return False
        # A trainer that holds the vocabulary's padding itself may send that, or zeros.
        padded = route.source_shapes[0][::-1] if route.holding.out_in else route.source_shapes[0]
        return received.fits(
            slot.expected(replace(route, role=replace(route.role, whole_shape=padded)).copies(slot.rank))
        )

    def _explain(self, received: Received, slot: Slot) -> Fault:
        # Zeros would fit any guess that happens to be zero.
        mistake = ALL_ZEROS if received.is_zero() else find_mistake(received, slot)
        mistake = mistake or self._other_expert(received, slot) or self._other_tensor(received, slot)
        if mistake is not None and mistake.rule != "values-differ":
            return Fault(mistake, self.supply.key, slot.rank, slot.expert)
        expected = slot.expected(slot.copies)
        difference = received.difference(expected)
        if mistake is None:
            only_padding = received.fits(expected[: len(slot.copies)])
            cause = _HAS_NAN if difference.nan_sent else _PADDING if only_padding else _UNEXPLAINED
            mistake = Mistake("values-differ", cause)
        return Fault(mistake, self.supply.key, slot.rank, slot.expert, difference)

    def _other_expert(self, received: Received, slot: Slot) -> Mistake | None:
        for expert, copies in self._every_expert(slot):
            if (first := tuple(copies[:1])) not in self._corners:
                self._corners[first] = corner(slot.expected(copies))
            if received.fits(self._corners[first]) and received.fits(slot.expected(copies)):
                return holds_expert(expert)
        return None

    def _other_tensor(self, received: Received, slot: Slot) -> Mistake | None:
        """Such as the embedding in an untied head, or another layer's norm."""
        trainer = self.plan.trainer
        if not self.looks_elsewhere or trainer.tensors is None or len(self.supply.names) != 1 or not slot.copies:
            return None
        own, first = trainer.headers[self.supply.names[0]], slot.copies[0]
        start = tuple((begin, begin + 1) for begin, _ in first.source)
        top, left, *_ = slot.expected([first])[0]
        for name, header in trainer.headers.items():
            if header == own and name not in trainer.derived and name != first.name and name in trainer.tensors:
                value = read_box(trainer.tensors[name], start).view(number_type(number_name(header.dtype or "")))
                copies = [copy._replace(name=name) for copy in slot.copies]
                if received.fits([Piece(top, left, value.reshape(1, 1))]) and received.fits(slot.expected(copies)):
                    return Mistake("values-differ", "another of the trainer's tensors is in its place", name)
        return None

    def _every_expert(self, slot: Slot) -> Iterator[tuple[int, list[Copy]]]:
        """The copies that would put this rank's part of each expert in the slot."""
        route = self.route
        if isinstance(route, CutRoute):
            spans = route.spans(slot.rank)
            for expert in range(route.role.experts or 0):
                yield expert, route.copies_of(spans, 0, 0, expert)
        elif route.stacked:
            yield from ((other.expert or 0, other.copies) for other in self._slots(slot.rank))

    def _read(self, sent: Sent, rank: int) -> tuple[Array, Array | None]:
        bits = read_sent(sent.tensor, self.supply.key, rank)
        if sent.scale is None:
            return bits, None
        scales = read_sent(sent.scale, f"the scale of {self.supply.key}", rank)
        return bits, cast(scales, number_name(dtype_of(sent.scale)), "float32")

    def _received(self, bits: Array, scales: Array | None, dtype: str, slot: Slot) -> Received:
        role, place = self.supply.role, ... if slot.place is None else slot.place
        if scales is None or role is None or role.quantization is None:
            return Received(bits[place].reshape(matrix_shape(bits[place].shape)), dtype)
        return received_quantized(bits[place], scales[place], role.quantization, role.block, self.plan.packing)


def read_sent(tensor: Any, what: str, rank: int) -> Array:
    try:
        return read_array(tensor)
    except SnapshotError as error:
        raise SnapshotError(f"{what}, sent to rank {rank}: {error}") from error
