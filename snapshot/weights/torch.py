"""torch's tensors, sharded tensors and process groups. This is imported only once the caller has handed us one."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from snapshot.core.copies import Box, box_at, box_shape, slices
from snapshot.core.dtypes import is_float, number_name
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.core.shards import Placement, mesh_box, require_mesh_order
from snapshot.weights.arrays import ArrayTensor
from snapshot.weights.collectives import Collectives
from snapshot.weights.memory import Memory
from snapshot.weights.numbers import Array, Operations, integer_name, number_type
from snapshot.weights.tensor import DistributedTensor, LocalShard, Tensor


def wrap_torch(raw: Any) -> Tensor:
    if hasattr(raw, "device_mesh"):
        return _from_dtensor(raw)
    return _from_sharded_tensor(raw) if hasattr(raw, "local_shards") else _from_local(raw)


def _from_local(raw: Any) -> Tensor:
    """An asynchronous collective gives a wrapper, whose values may not have arrived."""
    return TorchTensor(raw.wait() if type(raw).__name__ == "AsyncCollectiveTensor" else raw)


def _from_dtensor(raw: Any) -> Tensor:
    shape, mesh = tuple(raw.shape), raw.device_mesh
    local = _from_local(raw._local_tensor)  # `to_local()` would add a step to autograd's graph
    placements = [
        Placement(type(one).__name__, one.dim % len(shape), getattr(one, "split_factor", 1))
        if hasattr(one, "dim")
        else Placement(type(one).__name__)
        for one in raw.placements
    ]
    require_mesh_order(placements, [entry.mesh_dims for entry in getattr(raw._spec, "shard_order", None) or ()])
    axes = {one.axis for one, count in zip(placements, mesh.shape, strict=True) if count > 1 and one.axis is not None}
    coordinate = mesh.get_coordinate()
    box = None if coordinate is None else mesh_box(shape, placements, tuple(mesh.shape), coordinate)
    if box is None or (0 in box_shape(box) and 0 in local.shape):
        return DistributedTensor(shape, _empty_shard(shape, raw.dtype, box), axes)
    return DistributedTensor(shape, LocalShard(box, local), axes)


def _from_sharded_tensor(raw: Any) -> Tensor:
    """What FSDP1's sharded state dict holds."""
    metadata, shards = raw.metadata(), raw.local_shards()
    shape = tuple(metadata.size)
    if len(shards) > 1:
        raise SnapshotError("it is a ShardedTensor with several shards on one rank, which is not supported")
    sizes = [shard.shard_sizes for shard in metadata.shards_metadata]
    axes = {axis for axis, length in enumerate(shape) if any(size[axis] != length for size in sizes)}
    if not shards or not shards[0].tensor.numel():
        return DistributedTensor(shape, _empty_shard(shape, metadata.tensor_properties.dtype), axes)
    local = TorchTensor(shards[0].tensor)
    return DistributedTensor(shape, LocalShard(box_at(shards[0].metadata.shard_offsets, local.shape), local), axes)


def _empty_shard(shape: Shape, dtype: Any, box: Box | None = None) -> LocalShard:
    if not shape:
        raise SnapshotError("it is a scalar that this process does not have, which is not supported")
    box = box or box_at([0] * len(shape), (0, *shape[1:]))
    return LocalShard(box, TorchTensor(torch.empty(box_shape(box), dtype=dtype)))


class TorchTensor(ArrayTensor):
    __slots__ = ()
    framework = "torch"

    @property
    def has_values(self) -> bool:
        storage = self._storage()
        return 0 in self.shape or not (self.raw.is_meta or (storage is not None and not storage.nbytes()))

    @property
    def on_host(self) -> bool:
        return bool(self.raw.device.type == "cpu")

    @property
    def identity(self) -> Hashable:
        """`state_dict()` makes a new object for each alias, so it is the place in the storage that counts."""
        if (storage := self._storage()) is None:
            return id(self.raw)
        # Not the address of the data, which is 0 for every meta tensor and every empty one.
        return storage._cdata, self.raw.storage_offset(), self.shape, self.raw.stride(), self.dtype

    def _storage(self) -> Any:
        try:
            return self.raw.untyped_storage()
        except (RuntimeError, ValueError):  # a sparse tensor has none
            return None

    def _slice(self, box: Box | None = None) -> Any:
        if not self.has_values:
            raise SnapshotError("the tensor has no values: it is on the meta device or was freed; load the weights")
        if self.raw.layout is not torch.strided:
            raise SnapshotError("the tensor is sparse; pass `tensor.to_dense()`")
        values = self.raw.detach()
        if self.dtype == "uint16":
            values = values.view(torch.bfloat16)
        return values if box is None or box_shape(box) == self.shape else values[slices(box)]

    def _read_bits(self, box: Box) -> Array:
        values = self._slice(box)
        try:
            values = values.resolve_conj().resolve_neg().cpu()
            bits = values.view(_dtype(integer_name(self.dtype))) if is_float(self.dtype) else values
            return np.asarray(bits.numpy())
        except (RuntimeError, TypeError) as error:
            raise SnapshotError(f"the values of a {type(self.raw).__name__} cannot be read: {error}") from error

    def view(self, box: Box) -> Tensor:
        return TorchTensor(self._slice(box))

    def native(self, box: Box) -> tuple[Operations, Any]:
        return super().native(box) if self.on_host else (_operations(self.raw.device), self._slice(box))

    def largest_magnitude(self) -> float:
        if self.raw.element_size() == 1 or 0 in self.shape:  # torch has no reductions of float8
            return super().largest_magnitude()
        least, greatest = torch.aminmax(self._slice())
        return float(torch.maximum(-least, greatest))

    @property
    def memory(self) -> list[Memory]:
        if not self.has_values or self.raw.layout is not torch.strided:
            return []
        if self._is_wrapper():
            names = self.raw.__tensor_flatten__()[0] if hasattr(self.raw, "__tensor_flatten__") else []
            return [memory for name in names for memory in wrap_torch(getattr(self.raw, name)).memory]
        size = self.raw.element_size()
        strides = tuple(stride * size for stride in self.raw.stride())
        return [Memory(str(self.raw.device), self.raw.data_ptr(), size, self.shape, strides)]

    @property
    def is_writable(self) -> bool:
        """A slice of a wrapper subclass may be a copy, such as its dequantized values."""
        return self.has_values and self.raw.layout is torch.strided and not self._is_wrapper()

    def _is_wrapper(self) -> bool:
        """A wrapper subclass, such as torchao's, has its values in other tensors, and a storage at address 0."""
        return bool(self.raw.data_ptr() == self.raw.storage_offset() * self.raw.element_size())

    def write(self, box: Box, source: Tensor, transpose: bool = False, scale: float | None = None) -> None:
        values = source._slice() if isinstance(source, TorchTensor) else _from_numpy(source.read())
        if transpose:
            values = values.mT
        if scale is not None:
            values = values.float() * scale
        target, values = self._slice(box), values.reshape(box_shape(box))
        # An engine's tensors may have been made in this mode, and can be written only in it. A view of a wrapper
        # subclass cannot be taken in it.
        with torch.inference_mode():
            target.copy_(values)

    def unpack(self, start: int, shape: Shape, dtype: str) -> Tensor:
        run = self.raw[start : start + math.prod(shape) * number_type(dtype).itemsize]
        return TorchTensor(run.view(_dtype(dtype)).view(shape))


def _dtype(name: str) -> Any:
    return getattr(torch, number_name(name))


def _from_numpy(array: Array) -> Any:
    name = array.dtype.name
    bits = array.view(integer_name(name)) if is_float(name) else array
    return torch.from_numpy(np.require(bits, requirements=["C", "W"])).view(_dtype(name))


class _TorchOperations(Operations):
    def __init__(self, device: Any) -> None:
        self.device = device

    def constant(self, array: Array) -> Any:
        return _from_numpy(array).to(self.device)

    def cast(self, values: Any, dtype: str) -> Any:
        return values.to(_dtype(dtype))

    def bitcast(self, values: Any, dtype: str) -> Any:
        return values.view(_dtype(dtype))

    def to_host(self, results: Sequence[Any]) -> Array:
        return np.asarray(torch.stack(list(results)).cpu().numpy())


_operations = cache(_TorchOperations)


class TorchCollectives(Collectives):
    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def all_gather_object(self, value: Any) -> list[Any]:
        values = [None] * self.size
        torch.distributed.all_gather_object(values, value, group=self.group)
        return values

    def new_bucket(self, size: int) -> Tensor:
        # The device that torch sends objects from, and so one that the backend is known to take.
        device = torch.distributed.distributed_c10d._get_object_coll_device(self.group)
        return TorchTensor(torch.empty(size, dtype=torch.uint8, device=device))

    def all_to_all(self, sent: Tensor, sent_sizes: Sequence[int], received: Tensor, sizes: Sequence[int]) -> None:
        assert isinstance(sent, TorchTensor) and isinstance(received, TorchTensor)
        torch.distributed.all_to_all_single(received.raw, sent.raw, list(sizes), list(sent_sizes), group=self.group)
