"""The interface to one tensor, and the tensor that is made of shards. Importing this does not import numpy."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from snapshot.core.copies import Box, box_shape, box_size, common_box, full_box, lies_in, relative_to, show_box
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.core.shards import TensorMeta, boxes_of_ranks, coverage_fault, shards_at, unsharded

if TYPE_CHECKING:
    from snapshot.weights.memory import Memory
    from snapshot.weights.numbers import Array, Operations
    from snapshot.weights.stored import StoredFile


class Tensor:
    """A shape, a dtype, and values that can be read a box at a time. Each framework and file has a subclass."""

    __slots__ = ()
    shape: Shape
    dtype: str
    framework: str | None = None  # "torch" or "paddle", for a live tensor
    in_file = False

    @property
    def has_values(self) -> bool:
        """False for a tensor that is lazy, on the meta device, or freed."""
        return True

    @property
    def on_host(self) -> bool:
        """True when reading only borrows memory that the tensor holds anyway."""
        return False

    @property
    def has_rows_in_file(self) -> bool:
        """True when any thread can read some rows from a file, at the cost of those rows alone."""
        return False

    @property
    def through_numpy(self) -> bool:
        """True for an array, or a tensor that was saved as one. Paddle's float8 is int8 there."""
        return False

    @property
    def identity(self) -> Hashable:
        """Equal for the aliases of one tensor, for as long as the caller holds them all."""
        return id(self)

    @property
    def split_axis(self) -> int | None:
        """The axis that a parallel layer says it has split, where the tensor is a shard that does not say which."""
        return None

    @property
    def is_strided(self) -> bool:
        """True for a framework's view whose elements do not lie in memory in their order."""
        return False

    @property
    def local(self) -> Tensor:
        """Of a live distributed tensor, this process's shard. Any other tensor is its own."""
        return self

    @property
    def files(self) -> set[StoredFile]:
        return set()

    @property
    def meta(self) -> TensorMeta:
        if self.split_axis is not None:
            return TensorMeta(None, self.dtype)
        return unsharded(self.shape, self.dtype, self.may_be_float8)

    @property
    def may_be_float8(self) -> bool:
        return self.dtype == "int8" and self.through_numpy

    def joined(self, shape: Shape) -> Tensor:
        """The tensor, once the plan has chosen among its candidate shapes."""
        return self

    def stands_for(self, dtype: str) -> bool:
        """True when its bits are numbers of `dtype`, though numpy may have had no name for that."""
        same = {self.dtype, dtype} in ({dtype}, {"uint16", "bfloat16"})
        return same or (self.may_be_float8 and dtype.startswith("float8"))

    def read(self, box: Box | None = None) -> Array:
        """The numbers in a box, or all of them. The array may be a view of the tensor, so never write to it."""
        from snapshot.weights.numbers import as_numbers, empty

        if box is None:
            box = full_box(self.shape)
        elif not lies_in(box, self.shape):
            raise SnapshotError(f"the slice [{show_box(box)}] is outside a tensor of shape {list(self.shape)}")
        if 0 in (shape := box_shape(box)):  # Paddle reports a tensor with no elements as uninitialized
            return empty(shape, self.dtype)
        return as_numbers(self._read_bits(box), shape, self.dtype)

    def _read_bits(self, box: Box) -> Array:
        raise NotImplementedError

    def view(self, box: Box) -> Tensor:
        """A box of the tensor. That of a live one stays on its device."""
        from snapshot.weights.arrays import ArrayTensor

        return ArrayTensor(self.read(box))

    def native(self, box: Box) -> tuple[Operations, Any]:
        """A box to compute on where it lies, with the operations for that: numpy's, unless it is on a device."""
        from snapshot.weights.numbers import NUMPY

        return NUMPY, self.read(box)

    def largest_magnitude(self) -> float:
        """Of a floating-point tensor. It is NaN if any element is."""
        from snapshot.weights.numbers import largest_magnitude

        return largest_magnitude(self)

    @property
    def memory(self) -> list[Memory]:
        """Where a live tensor's elements lie, with an entry for each shard."""
        return []

    @property
    def is_writable(self) -> bool:
        return False

    def write(self, box: Box, source: Tensor, transpose: bool = False, scale: float | None = None) -> None:
        """Fills a box in place from `source`, as a `Copy` does."""
        raise NotImplementedError

    def unpack(self, start: int, shape: Shape, dtype: str) -> Tensor:
        """Of a live vector of bytes: the tensor that lies in it from byte `start` on, which shares its memory."""
        raise NotImplementedError


Weights = Mapping[str, Tensor]


class LocalShard(NamedTuple):
    box: Box  # in the full tensor
    tensor: Tensor


class ShardedTensor(Tensor):
    """A full tensor, with the shards of it that this process holds. Boxes are always those of the full tensor."""

    __slots__ = ("dtype", "fused_per_shard", "shape", "shards")

    def __init__(self, shape: Shape, dtype: str, shards: Sequence[LocalShard], *, fused_per_shard: bool = False):
        self.shape, self.dtype, self.shards, self.fused_per_shard = shape, dtype, shards, fused_per_shard

    @property
    def framework(self) -> str | None:  # type: ignore[override]
        return self.shards[0].tensor.framework if self.shards else None

    @property
    def in_file(self) -> bool:  # type: ignore[override]
        return any(shard.tensor.in_file for shard in self.shards[:1])

    @property
    def has_values(self) -> bool:
        return all(shard.tensor.has_values for shard in self.shards)

    @property
    def meta(self) -> TensorMeta:
        shards = shards_at(tuple(shard.box for shard in self.shards))
        return TensorMeta(self.shape, self.dtype, shards, (), self.fused_per_shard, self.may_be_float8)

    @property
    def files(self) -> set[StoredFile]:
        return {file for shard in self.shards for file in shard.tensor.files}

    @property
    def memory(self) -> list[Memory]:
        return [memory for shard in self.shards for memory in shard.tensor.memory]

    @property
    def through_numpy(self) -> bool:
        return all(shard.tensor.through_numpy for shard in self.shards)

    def _read_bits(self, box: Box) -> Array:
        from snapshot.weights.numbers import assemble

        pieces: dict[Box, Array] = {}
        for around, tensor in self.shards:
            if (common := common_box(box, around)) is not None:
                values = tensor.read(relative_to(common, around))
                if (first := pieces.setdefault(common, values)) is not values and first.tobytes() != values.tobytes():
                    raise SnapshotError(
                        "several ranks' files contain it, with different values: they are from different steps, or "
                        "the replicas have drifted apart"
                    )
        if sum(map(box_size, pieces)) != box_size(box):
            raise SnapshotError(f"this process has only a shard of [{show_box(box)}], and not all of it")
        return assemble(box, pieces.items(), self.dtype)

    def _shard_around(self, box: Box) -> LocalShard | None:
        """The one live shard that holds the whole box, if there is one."""
        live = () if self.in_file else self.shards
        return next((shard for shard in live if common_box(box, shard.box) == box), None)

    def view(self, box: Box) -> Tensor:
        shard = self._shard_around(box)
        return super().view(box) if shard is None else shard.tensor.view(relative_to(box, shard.box))

    def native(self, box: Box) -> tuple[Operations, Any]:
        shard = self._shard_around(box)
        return super().native(box) if shard is None else shard.tensor.native(relative_to(box, shard.box))


def sharded_in_files(
    where: str, shape: Shape, shards: Sequence[LocalShard], *, fused_per_shard: bool = False
) -> Tensor:
    """Raises unless the shards hold every element. Equal boxes are replicas. `where` starts an error's sentence."""
    if fault := coverage_fault(shape, tuple(shard.box for shard in shards)):
        raise SnapshotError(f"{where} {fault}")
    return ShardedTensor(shape, shards[0].tensor.dtype, shards, fused_per_shard=fused_per_shard)


class DistributedTensor(ShardedTensor):
    """A live tensor of which each process holds one shard, which may be empty."""

    __slots__ = ("split_axes",)

    def __init__(self, shape: Shape, shard: LocalShard, split_axes: set[int], *, fused_per_shard: bool = False):
        super().__init__(shape, shard.tensor.dtype, [shard], fused_per_shard=fused_per_shard)
        self.split_axes = split_axes
        if not lies_in(shard.box, shape) or box_shape(shard.box) != shard.tensor.shape:
            local = list(shard.tensor.shape)
            raise SnapshotError(f"its shard of {local} does not fit at [{show_box(shard.box)}] in {list(shape)}")

    @property
    def local(self) -> Tensor:
        return self.shards[0].tensor

    @property
    def identity(self) -> Hashable:
        return self.local.identity


class RankParts(Tensor):
    """One tensor in the files of each tensor-parallel rank. They do not say along which axis, if any, it is split."""

    __slots__ = ("dtype", "parts", "shape")
    in_file = True

    def __init__(self, parts: Sequence[Tensor]) -> None:
        self.parts, self.shape, self.dtype = parts, parts[0].shape, parts[0].dtype

    @property
    def meta(self) -> TensorMeta:
        shape, count = self.shape, len(self.parts)
        if any((part.shape, part.dtype) != (shape, self.dtype) for part in self.parts):
            return TensorMeta(None, self.dtype)
        split = [(*shape[:axis], length * count, *shape[axis + 1 :]) for axis, length in enumerate(shape)]
        return TensorMeta(None, self.dtype, (), (shape, *split), True, self.parts[0].may_be_float8)

    @property
    def identity(self) -> Hashable:
        return tuple(part.identity for part in self.parts)

    @property
    def files(self) -> set[StoredFile]:
        return {file for part in self.parts for file in part.files}

    def joined(self, shape: Shape) -> ShardedTensor:
        boxes = boxes_of_ranks(self.shape, shape, len(self.parts))
        return ShardedTensor(shape, self.dtype, list(map(LocalShard, boxes, self.parts)), fused_per_shard=True)

    def _read_bits(self, box: Box) -> Array:
        raise SnapshotError("it is sharded over several ranks' files, along an unknown axis")


@contextmanager
def naming(what: str) -> Iterator[None]:
    """Says which tensor an error is about, since a tensor does not know its name."""
    try:
        yield
    except SnapshotError as error:
        raise SnapshotError(f"{what}: {error}") from error
