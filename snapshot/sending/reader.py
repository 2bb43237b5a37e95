"""Reads any box of the trainer's tensors: from a file, from this process's shards, or from the rank that owns it."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from snapshot.core.copies import Box, Copy, box_shape, box_size, common_box, relative_to
from snapshot.core.dtypes import number_name
from snapshot.core.errors import SnapshotError
from snapshot.distributed import transfer
from snapshot.distributed.group import Group
from snapshot.planning.plan import Plan
from snapshot.trainers.views import viewed_weights
from snapshot.weights.arrays import ArrayTensor
from snapshot.weights.numbers import Array, as_target, assign, empty, number_type, window
from snapshot.weights.tensor import Tensor, Weights, naming

Item = TypeVar("Item")
_LARGEST_COMPARED = 1 << 14  # elements of a replicated shard
_MOST_FETCHED = 4  # boxes that are kept beyond a prefetch, since each guess at a mistake reads the same ones again


class CachedFiles(Mapping[str, Tensor]):
    """Reads a tensor in a file in full, and keeps the last few: one read is faster than one for each rank's slice."""

    def __init__(self, weights: Weights, most_kept: int) -> None:
        self._weights, self._most_kept = weights, most_kept
        self._kept: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._kept and self._weights[name].in_file:
            if len(self._kept) == self._most_kept:
                del self._kept[next(iter(self._kept))]
            self._kept[name] = ArrayTensor(self._weights[name].read())
        return self._kept.get(name) or self._weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def release(self) -> None:
        self._kept.clear()


class TrainerReader:
    def __init__(self, plan: Plan, weights: Weights, group: Group | None = None) -> None:
        self.plan, self.group = plan, group or Group()
        self.weights = weights = viewed_weights(weights, plan.trainer.views)
        for name, meta in (*plan.trainer.tensors.items(), *plan.trainer.ingredients.items()):
            if meta.fused_per_shard and meta.shape is not None and name in weights:
                self.weights[name] = weights[name].joined(meta.shape)
        self.local = CachedFiles(self.weights, 12 if plan.derived else 3)  # q, k and v; each with its scales, A and B
        self.transfer = transfer.Transfer(self.group, plan.trainer.stored, self.view)
        self._prefetched: dict[tuple[str, Box], Array] = {}
        self._fetched: dict[tuple[str, Box], Array] = {}

    def stored_dtype(self, name: str) -> str:
        """As planned, which is float8 for values that came through numpy as int8."""
        return number_name(self.plan.trainer.stored(name).dtype)

    def view(self, name: str, box: Box) -> Tensor:
        """A box that this process holds, on its device."""
        if number_name(self.weights[name].dtype) != self.stored_dtype(name):
            return ArrayTensor(self.read(name, box))
        with naming(f"the trainer's {name}"):
            return self.local[name].view(box)

    def read(self, name: str, box: Box) -> Array:
        """A box of a tensor as it is stored, on the host. It may be a view, so never write to it."""
        if self.is_local(name, box):
            with naming(f"the trainer's {name}"):
                return self.local[name].read(box).view(number_type(self.stored_dtype(name)))
        if (name, box) in self._prefetched:
            return self._prefetched[name, box]
        if (name, box) not in self._fetched:
            self._fetched = dict(list(self._fetched.items())[1 - _MOST_FETCHED :]) | self._fetch([(name, box)])
        return self._fetched[name, box]

    def require_equal_replicas(self) -> None:
        """A collective. It compares only small tensors: norms and buffers are cheap, and drift if anything does."""
        if self.group.size == 1:
            return
        local = {}
        for name in self.plan.stored_sources:
            for box, owners in self.plan.trainer.stored(name).shards:
                if len(owners) > 1 and self.group.rank in owners and box_size(box) <= _LARGEST_COMPARED:
                    local[name, box] = zlib.crc32(self.read(name, box).tobytes())
        firsts: dict[tuple[str, Box], tuple[int, int]] = {}
        for rank, checksums in enumerate(self.group.gather(local)):
            for (name, box), checksum in checksums.items():
                first_rank, first = firsts.setdefault((name, box), (rank, checksum))
                if first != checksum:
                    raise SnapshotError(
                        f"the trainer's replicas of {name} differ between ranks {first_rank} and {rank}, so there is "
                        "no one right value to send. Broadcast it from the rank that is right"
                    )

    def values(self, copy: Copy) -> Array:
        """What the copy puts into its target box, before the cast."""
        derivation = self.plan.derived.get(copy.name)
        values = derivation.values(copy.source, self.read) if derivation else self.read(copy.name, copy.source)
        return in_target(values, copy)

    def prefetched(self, items: Iterable[Item], copies_of: Callable[[Item], Iterable[Copy]]) -> Iterator[Item]:
        """The items, with what their copies read from other ranks fetched a bucket at a time."""
        if self.group.size == 1:
            yield from items
            return
        batch, boxes, size = [], dict[tuple[str, Box], None](), 0
        for item in items:
            batch.append(item)
            for name, box in (read for copy in copies_of(item) for read in self.plan.reads_of(copy)):
                if (name, box) not in boxes and not self.is_local(name, box):
                    boxes[name, box] = None
                    size += box_size(box) * number_type(self.stored_dtype(name)).itemsize
            if size >= transfer.BUCKET_BYTES:
                yield from self._with_boxes(batch, boxes)
                batch, boxes, size = [], {}, 0
        yield from self._with_boxes(batch, boxes)

    def _with_boxes(self, items: list[Item], boxes: Iterable[tuple[str, Box]]) -> Iterator[Item]:
        self._prefetched = self._fetch(boxes)
        yield from items
        self._prefetched = {}

    def is_local(self, name: str, box: Box) -> bool:
        shards = self.plan.trainer.stored(name).shards if self.group.size > 1 else ()
        return all(self.group.rank in owners or common_box(box, shard) is None for shard, owners in shards) and (
            name in self.weights
        )

    def _fetch(self, boxes: Iterable[tuple[str, Box]]) -> dict[tuple[str, Box], Array]:
        arrays = {(name, box): empty(box_shape(box), self.stored_dtype(name)) for name, box in boxes}
        for (name, box), piece_box, piece in self.transfer.stream((wanted, *wanted) for wanted in arrays):
            with naming(f"the trainer's {name}"):
                assign(window(arrays[name, box], relative_to(piece_box, box)), piece.read())
        return arrays


def in_target(values: Array, copy: Copy) -> Array:
    return as_target(values, box_shape(copy.target), copy.transpose, copy.scale)
