"""Paddle's tensors, sharded tensors and process groups. This is imported only once the caller has handed us one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate, permutations
from typing import Any

import numpy as np
import paddle

from snapshot.core.copies import Box, box_at, box_shape, full_box, slices
from snapshot.core.dtypes import dtype_name, is_float
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.core.shards import Placement, mesh_box
from snapshot.weights.arrays import ArrayTensor
from snapshot.weights.collectives import Collectives
from snapshot.weights.memory import HOST, Memory
from snapshot.weights.numbers import Array, Operations, integer_name, number_type, window
from snapshot.weights.tensor import DistributedTensor, LocalShard, Tensor


def wrap_paddle(raw: Any) -> Tensor:
    return _from_dist_tensor(raw) if raw.is_dist() else PaddleTensor(raw)


def from_sharded_weight(weight: Any, local: Tensor) -> Tensor:
    """An entry of `sharded_state_dict()`, whose `local_tensor` is `local`."""
    if getattr(weight, "is_flattened", False):
        raise SnapshotError("it is a flattened shard, as in optimizer state; give the model's tensors")
    shape = tuple(map(int, weight.global_shape))
    # A layer that splits its weight and has no `sharded_state_dict()` of its own calls each shard the full tensor.
    if isinstance(local, DistributedTensor) or (shape == local.shape and local.split_axis is not None):
        return local
    if not len(shape) == len(weight.global_offset) == len(local.shape):
        raise SnapshotError(f"a shard of {list(local.shape)} does not fit in a tensor of {list(shape)}")
    axes = {axis for axis, length in enumerate(shape) if local.shape[axis] != length}
    shard = LocalShard(box_at(weight.global_offset, local.shape), local)
    return DistributedTensor(shape, shard, axes, fused_per_shard=True)


def _from_dist_tensor(raw: Any) -> Tensor:
    """An auto-parallel tensor."""
    shape, mesh, rank = tuple(map(int, raw.shape)), raw.process_mesh, paddle.distributed.get_rank()
    placements = [_placement(one, len(shape)) for one in raw.placements]
    placements += [Placement("Replicate")] * (len(mesh.shape) - len(placements))
    axes = {one.axis for one, count in zip(placements, mesh.shape, strict=True) if count > 1 and one.axis is not None}
    if rank in mesh.process_ids:
        coordinate = list(map(int, np.unravel_index(mesh.process_ids.index(rank), mesh.shape)))
        box = mesh_box(shape, placements, tuple(mesh.shape), coordinate)
        return DistributedTensor(shape, LocalShard(box, _LocalValue(raw)), axes)
    nothing = ArrayTensor(np.empty((0, *shape[1:]), number_type(dtype_name(raw.dtype))))  # another pipeline stage's
    return DistributedTensor(shape, LocalShard(full_box(nothing.shape), nothing), axes)


def _placement(placement: Any, axes: int) -> Placement:
    if not placement.is_shard():
        return Placement("Replicate" if placement.is_replicated() else "Partial")
    if getattr(placement, "get_co_shard_order", int)() or getattr(placement, "get_split_factor", lambda: 1)() > 1:
        return Placement("Shard with a shard_order or a split_factor")
    return Placement("Shard", placement.get_dim() % axes)


class PaddleTensor(ArrayTensor):
    __slots__ = ()
    framework = "paddle"

    @property
    def has_values(self) -> bool:
        return 0 in self.shape or bool(self.raw._is_initialized())

    @property
    def on_host(self) -> bool:
        return bool(self.raw.place.is_cpu_place())

    def _dense(self) -> Any:
        if not self.has_values:
            raise SnapshotError(
                "the tensor has no values: it is lazy (built under LazyGuard) or was cleared; load the weights first"
            )
        if not self.raw.is_dense():
            raise SnapshotError("the tensor is sparse; pass `tensor.to_dense()`")
        return self.raw

    def _slice(self, box: Box) -> Any:
        values = self._dense().detach()
        return values if box_shape(box) == self.shape else values[slices(box)]

    def _borrow(self, *, writable: bool = False) -> Array:
        return np.asarray(_Borrowed(self._dense(), number_type(self.dtype), writable))

    def _read_bits(self, box: Box) -> Array:
        if self.has_values and self.on_host:
            return window(self._borrow(), box)
        # `numpy()` alone would copy the whole allocation behind a view, which may be a fused buffer of many tensors.
        return np.asarray(self._slice(box)._copy_to(paddle.CPUPlace(), True).numpy())

    def view(self, box: Box) -> Tensor:
        return super().view(box) if self.on_host else PaddleTensor(self._slice(box))

    def native(self, box: Box) -> tuple[Operations, Any]:
        if not self.has_values or self.on_host:
            return super().native(box)
        place = self.raw.place
        return _OPERATIONS.setdefault(str(place), _PaddleOperations(place)), self._slice(box)

    @property
    def memory(self) -> list[Memory]:
        if 0 in self.shape or not self.is_writable:
            return []
        device, size = HOST if self.on_host else str(self.raw.place), self.raw.element_size()
        strides = tuple(stride * size for stride in self.raw.strides)
        return [Memory(device, self.raw.data_ptr(), size, self.shape, strides)]

    @property
    def is_writable(self) -> bool:
        return self.has_values and bool(self.raw.is_dense())

    def write(self, box: Box, source: Tensor, transpose: bool = False, scale: float | None = None) -> None:
        if self.on_host:  # numpy is ten times as fast as Paddle's assignment to a slice
            return super().write(box, source, transpose, scale)
        if isinstance(source, PaddleTensor):
            values = source._dense().detach()._copy_to(self.raw.place, True)
        else:
            values = _from_numpy(source.read(), self.raw.place)
        if scale is not None:
            values = values.astype("float32") * scale
        target, values = self._dense().detach(), values.astype(self.raw.dtype)
        if self.dtype.startswith("float8"):  # Paddle cannot assign or transpose it
            target, values = target.view("int8"), values.view("int8")
        if transpose:
            values = values.transpose([*range(values.ndim - 2), values.ndim - 1, values.ndim - 2])
        if box:
            target[slices(box)] = values.reshape(box_shape(box))
        else:  # a scalar has no slices, and reshaping it makes a copy
            paddle.assign(values.reshape([]), target)

    def unpack(self, start: int, shape: Shape, dtype: str) -> Tensor:
        if self.on_host:
            return ArrayTensor(self._borrow(writable=True)).unpack(start, shape, dtype)
        # A view as another item size reads from the wrong place if the tensor has an offset, so slice afterwards.
        first = start // number_type(dtype).itemsize
        return PaddleTensor(self.raw.view(getattr(paddle, dtype))[first : first + math.prod(shape)].reshape(shape))


class _LocalValue(PaddleTensor):
    """This process's shard of an auto-parallel tensor."""

    __slots__ = ("whole",)

    def __init__(self, whole: Any) -> None:
        self.whole, self.shape, self.dtype = whole, tuple(map(int, whole._local_shape)), dtype_name(whole.dtype)
        self.raw = whole._local_value() if whole._is_initialized() else whole

    @property
    def identity(self) -> int:
        return id(self.whole)


class _Borrowed:
    """Shows numpy the memory of a Paddle tensor, and keeps that memory alive for as long as the array lives."""

    def __init__(self, tensor: Any, dtype: np.dtype[Any], writable: bool) -> None:
        # `detach()` would not do: it is emptied along with the tensor by `_clear_data()`.
        dense = tensor.get_tensor()
        self.owner = type(dense)()
        self.owner._share_data_with(dense)
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), not writable),
            "typestr": dtype.str if dtype.kind == "c" else f"<u{dtype.itemsize}",
            "shape": tuple(tensor.shape),
            "strides": None if tensor.is_contiguous() else tuple(step * dtype.itemsize for step in tensor.strides),
        }


def _from_numpy(array: Array, place: Any) -> Any:
    name = array.dtype.name
    if not is_float(name):
        return paddle.to_tensor(array, place=place)
    bits = np.ascontiguousarray(array.view(integer_name(name)))
    return paddle.to_tensor(bits, place=place).view(getattr(paddle, name)).reshape(array.shape)


class _PaddleOperations(Operations):
    def __init__(self, place: Any) -> None:
        self.place = place

    def constant(self, array: Array) -> Any:
        return _from_numpy(array, self.place)

    def cast(self, values: Any, dtype: str) -> Any:
        return values.astype(getattr(paddle, dtype))

    def bitcast(self, values: Any, dtype: str) -> Any:
        return values.view(getattr(paddle, dtype))

    def to_host(self, results: Sequence[Any]) -> Array:
        return np.asarray(paddle.stack(list(results)).numpy())


_OPERATIONS: dict[str, _PaddleOperations] = {}


class PaddleCollectives(Collectives):
    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, group.rank, group.nranks
        if self.rank < 0:
            if paddle.distributed.get_world_size() > 1:
                raise SnapshotError("this process is not a member of the group that it was given")
            self.rank, self.size = 0, 1  # in a world of one, fleet's groups say that they have no members

    def all_gather_object(self, value: Any) -> list[Any]:
        values: list[Any] = []
        paddle.distributed.all_gather_object(values, value, group=self.group)
        return values

    def new_bucket(self, size: int) -> Tensor:
        if not all(paddle.get_flags("FLAGS_use_stride_kernel").values()):  # a slice would be a copy, and never arrive
            raise SnapshotError("tensors cannot move between ranks while FLAGS_use_stride_kernel is off")
        return PaddleTensor(paddle.empty([size], "uint8"))

    def all_to_all(self, sent: Tensor, sent_sizes: Sequence[int], received: Tensor, sizes: Sequence[int]) -> None:
        """Paddle's gloo backend has none. Sends cannot deadlock when every rank takes the pairs in one order."""
        assert isinstance(sent, PaddleTensor) and isinstance(received, PaddleTensor)
        sent_ends, ends = list(accumulate(sent_sizes)), list(accumulate(sizes))
        for sender, receiver in permutations(range(self.size), 2):
            if sender == self.rank and sent_sizes[receiver]:
                run = sent.raw[sent_ends[receiver] - sent_sizes[receiver] : sent_ends[receiver]]
                paddle.distributed.send(run, self.group.ranks[receiver], self.group)
            elif receiver == self.rank and sizes[sender]:
                run = received.raw[ends[sender] - sizes[sender] : ends[sender]]
                paddle.distributed.recv(run, self.group.ranks[sender], self.group)
