"""A tensor that is a part of another one, such as one layer of a stack. Nothing is read or copied to make it."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from snapshot.core.copies import Box, box_shape, box_size, full_box, with_side
from snapshot.weights.tensor import LocalShard, ShardedTensor, Tensor

if TYPE_CHECKING:
    from snapshot.weights.numbers import Array, Operations
    from snapshot.weights.stored import StoredFile


class Window(Tensor):
    """`tensor[index][box]`, where `index` takes away leading axes."""

    __slots__ = ("box", "dtype", "index", "shape", "tensor")

    def __init__(self, tensor: Tensor, index: tuple[int, ...], box: Box) -> None:
        self.tensor, self.index, self.box = tensor, index, box
        self.shape, self.dtype = box_shape(box), tensor.dtype

    @property
    def framework(self) -> str | None:  # type: ignore[override]
        return self.tensor.framework

    @property
    def in_file(self) -> bool:  # type: ignore[override]
        return self.tensor.in_file

    @property
    def has_values(self) -> bool:
        return self.tensor.has_values

    @property
    def on_host(self) -> bool:
        return self.tensor.on_host

    @property
    def through_numpy(self) -> bool:
        return self.tensor.through_numpy

    @property
    def files(self) -> set[StoredFile]:
        return self.tensor.files

    def _in_tensor(self, box: Box) -> Box:
        sides = ((corner + start, corner + stop) for (start, stop), (corner, _) in zip(box, self.box, strict=True))
        return (*((position, position + 1) for position in self.index), *sides)

    def _read_bits(self, box: Box) -> Array:
        return self.tensor.read(self._in_tensor(box))[(0,) * len(self.index) + (...,)]

    def view(self, box: Box) -> Tensor:
        part: Any = self.tensor.view(self._in_tensor(box))
        return type(part)(part.raw[(0,) * len(self.index)]) if self.index else part  # type: ignore[no-any-return]

    def native(self, box: Box) -> tuple[Operations, Any]:
        return self.view(box).native(full_box(box_shape(box)))

    def largest_magnitude(self) -> float:
        return super().largest_magnitude() if self.in_file else self.view(full_box(self.shape)).largest_magnitude()


class ManyShards(ShardedTensor):
    """A tensor of which a process may hold several shards. Unless it holds all, they differ only in their rows."""

    __slots__ = ()

    @property
    def on_host(self) -> bool:
        return all(shard.tensor.on_host for shard in self.shards)

    @property
    def local(self) -> Tensor:
        """The shards, one below the other."""
        if len(self.shards) == 1:
            return self.shards[0].tensor
        if sum(map(box_size, {shard.box for shard in self.shards})) == math.prod(self.shape):
            return self
        tensors = [shard.tensor for shard in self.shards]
        ends = list(accumulate(tensor.shape[0] for tensor in tensors))
        packed = [
            LocalShard(with_side(full_box(tensor.shape), 0, end - tensor.shape[0], end), tensor)
            for tensor, end in zip(tensors, ends, strict=True)
        ]
        return ManyShards((ends[-1], *tensors[0].shape[1:]), self.dtype, packed)

    def largest_magnitude(self) -> float:
        magnitudes = [shard.tensor.largest_magnitude() for shard in self.shards]
        return math.nan if any(map(math.isnan, magnitudes)) else max(magnitudes, default=0.0)
