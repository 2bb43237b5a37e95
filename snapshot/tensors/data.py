"""The values of a stored or live tensor, or of a box of it, as a numpy array. A live one is not copied on the host."""

from __future__ import annotations

import math
import re
import sys
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snapshot.core.copies import Box, box_shape, slices, whole_box
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.tensors.metadata import dtype_of, is_lazy, is_torch, local_part, shape_of
from snapshot.tensors.stored import Shard, StoredTensor, read_extent, read_into

Array = NDArray[Any]

_NUMPY_NAME = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")


def read_array(tensor: Any) -> Array:
    """The values in their storage dtype: bfloat16 as uint16 bits, and float8 as int8 bits.

    The array may be a strided view of the tensor's own memory, so never write to it.
    Of a Paddle dist tensor or a DTensor it is the local part.
    """
    shape, dtype = shape_of(tensor), storage_dtype(dtype_of(tensor))
    if 0 in shape:  # Paddle reports a tensor with no elements as uninitialized
        return np.empty(shape, dtype)
    if isinstance(tensor, StoredTensor):
        return read_box(tensor, whole_box(shape))
    if is_torch(tensor):
        array = _read_torch(tensor)
    elif hasattr(tensor, "_is_initialized"):
        array = _read_paddle(tensor, dtype)
    else:
        array = _read_other(tensor)
    if array.shape != shape or array.itemsize != dtype.itemsize or array.dtype.hasobject:
        raise SnapshotError(
            f"the tensor is {dtype_of(tensor)} {list(shape)}, but its values are {array.dtype} {list(array.shape)}"
        )
    return _native(array).view(dtype)


def read_box(tensor: Any, box: Box) -> Array:
    """`read_array(tensor)[slices(box)]`, at the cost of the box: only its rows are read from a file or a device."""
    shape, dtype = shape_of(tensor), storage_dtype(dtype_of(tensor))
    if len(box) != len(shape) or not all(0 <= a <= b <= length for (a, b), length in zip(box, shape, strict=True)):
        raise SnapshotError(f"the box {[list(axis) for axis in box]} does not lie in a tensor of shape {list(shape)}")
    if 0 in box_shape(box):
        return np.empty(box_shape(box), dtype)
    if isinstance(tensor, StoredTensor):
        return _read_shards(tensor, box, dtype) if tensor.shards else _read_stored(tensor, box, dtype)
    can_slice = hasattr(tensor, "__getitem__") and not isinstance(tensor, tuple)  # a named tuple has no values
    if box_shape(box) != shape and can_slice and not (is_lazy(tensor) or in_host_memory(tensor)):
        return read_array(local_part(tensor)[slices(box)])
    return _cut(read_array(tensor), box)


def storage_dtype(name: str) -> np.dtype[Any]:
    """The numpy dtype that carries the bits of the named one, as in Paddle's `Tensor.numpy()`."""
    carrier = "uint16" if name == "bfloat16" else "int8" if name.startswith("float8") else name
    if not _NUMPY_NAME.fullmatch(carrier):
        raise SnapshotError(f"values of dtype {name} cannot be read")
    return np.dtype(carrier)


def in_host_memory(tensor: Any) -> bool:
    """True when `read_array` only borrows memory that the tensor holds anyway."""
    if isinstance(tensor, np.ndarray):
        return True
    if is_torch(tensor):
        return bool(tensor.device.type == "cpu")
    is_cpu_place = getattr(getattr(tensor, "place", None), "is_cpu_place", None)
    return is_cpu_place is not None and bool(is_cpu_place())


def _native(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _cut(array: Array, box: Box) -> Array:
    return array[(*slices(box), ...)]  # the ellipsis keeps a scalar an array


def _read_stored(tensor: StoredTensor, box: Box, dtype: np.dtype[Any]) -> Array:
    if tensor.column_major:
        return _read_stored(replace(tensor, shape=tensor.shape[::-1], column_major=False), box[::-1], dtype).T
    dtype = dtype.newbyteorder(">" if tensor.big_endian else "<")
    if any(extent.as_text for extent in tensor.extents):  # where a row starts cannot be computed
        runs = [np.frombuffer(read_extent(extent), np.uint8) for extent in tensor.extents]
        data = runs[0] if len(runs) == 1 else np.concatenate(runs)
        _require_size(tensor, data.size, dtype)
        return _native(_cut(data.view(dtype).reshape(tensor.shape), box))
    _require_size(tensor, sum(extent.length for extent in tensor.extents), dtype)
    if len(box) < 2:
        return _native(_read_rows(tensor, box, dtype))
    # A system call for each part of a row would cost more than the bytes that it saves.
    rows = _read_rows(tensor, (*box[:-1], (0, tensor.shape[-1])), dtype)
    return _native(rows[..., slice(*box[-1])])


def _require_size(tensor: StoredTensor, size: int, dtype: np.dtype[Any]) -> None:
    if size != math.prod(tensor.shape) * dtype.itemsize:
        path = tensor.extents[0].path
        raise SnapshotError(f"{path}: damaged: {size} bytes do not fit {tensor.dtype} {list(tensor.shape)}")


def _read_rows(tensor: StoredTensor, box: Box, dtype: np.dtype[Any]) -> Array:
    array = np.empty(box_shape(box), dtype)
    starts = _run_starts(tensor.shape, box, dtype.itemsize)
    runs = array.reshape(len(starts), -1).view(np.uint8)
    begin = 0  # where the extent starts among the tensor's bytes
    for extent in tensor.extents:
        if begin < starts[-1] + runs.shape[1] and starts[0] < begin + extent.length:
            with extent.file.opened() as stream:
                for start, run in zip(starts, runs, strict=True):
                    low, high = max(start, begin), min(start + len(run), begin + extent.length)
                    if low < high:
                        read_into(stream, extent.start + low - begin, run[low - start : high - start].data)
        begin += extent.length
    return array


def _run_starts(shape: Shape, box: Box, item_size: int) -> list[int]:
    """In C order a box is runs of bytes of one length: one for each index of the axes before the last that it cuts."""
    last_cut = max((axis for axis, length in enumerate(shape) if box[axis] != (0, length)), default=0)
    steps = [math.prod(shape[axis + 1 :]) * item_size for axis in range(len(shape))]
    corners = [range(start, stop if axis < last_cut else start + 1) for axis, (start, stop) in enumerate(box)]
    return [sum(index * step for index, step in zip(corner, steps, strict=True)) for corner in product(*corners)]


def _read_shards(tensor: StoredTensor, box: Box, dtype: np.dtype[Any]) -> Array:
    """The reader has made sure that the shards cover the tensor exactly once."""
    blocks: dict[tuple[Shape, Shape], list[Shard]] = {}
    for shard in tensor.shards:
        blocks.setdefault((shard.offset, shard.shape), []).append(shard)
    array = np.empty(box_shape(box), dtype)
    for (offset, shape), shards in blocks.items():
        common = [(max(a, at), min(b, at + length)) for (a, b), at, length in zip(box, offset, shape, strict=True)]
        if all(start < stop for start, stop in common):
            values = read_box(_block(shards), _moved(common, offset)).view(dtype)
            if values.shape == array.shape:
                return values
            _cut(array, _moved(common, tuple(start for start, _ in box)))[...] = values
    return array


def _moved(box: list[tuple[int, int]], origin: Shape) -> Box:
    return tuple((start - at, stop - at) for (start, stop), at in zip(box, origin, strict=True))


def _block(shards: list[Shard]) -> StoredTensor:
    """The block that one shard is, or that flattened shards make up."""
    first, shape = shards[0].tensor, shards[0].shape
    if len(shards) == 1 and first.shape == shape:
        return first
    if any(shard.tensor.big_endian != first.big_endian for shard in shards):
        raise SnapshotError(f"{first.extents[0].path}: the parts of a flattened shard differ in their byte order")
    in_order = sorted(shards, key=lambda shard: shard.flat_start)
    extents = tuple(extent for shard in in_order for extent in shard.tensor.extents)
    return replace(first, shape=shape, extents=extents, column_major=False)


def _read_torch(tensor: Any) -> Array:
    if is_lazy(tensor):
        raise SnapshotError("the tensor has no values: it is on the meta device or was freed; load the weights first")
    if any(placement.is_partial() for placement in getattr(tensor, "placements", ())):
        raise SnapshotError("the DTensor holds partial sums, not values; redistribute it first")
    torch = sys.modules["torch"]
    tensor = local_part(tensor)
    if tensor.layout is not torch.strided:
        raise SnapshotError("the tensor is sparse; pass `tensor.to_dense()`")
    try:
        tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
        if storage_dtype(dtype_of(tensor)).name != dtype_of(tensor):  # numpy has no such dtype
            tensor = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.int8)
        return np.asarray(tensor.numpy())
    except (RuntimeError, TypeError) as error:
        raise SnapshotError(f"the values of a {type(tensor).__name__} cannot be read: {error}") from error


class _Borrowed:
    """Shows numpy the memory of a Paddle tensor, and keeps that memory alive for as long as the array lives."""

    def __init__(self, tensor: Any, dtype: np.dtype[Any]) -> None:
        # `detach()` would not do: it is emptied along with the tensor by `_clear_data()`.
        dense = tensor.get_tensor()
        self.owner = type(dense)()
        self.owner._share_data_with(dense)
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "typestr": dtype.str,
            "shape": tuple(tensor.shape),
            "strides": None if tensor.is_contiguous() else tuple(step * dtype.itemsize for step in tensor.strides),
        }


def _read_paddle(tensor: Any, dtype: np.dtype[Any]) -> Array:
    if is_lazy(tensor):
        raise SnapshotError(
            "the tensor has no values: it is lazy (built under LazyGuard) or was cleared; load the weights first"
        )
    tensor = local_part(tensor)
    if hasattr(tensor, "is_dense") and not tensor.is_dense():
        raise SnapshotError("the tensor is sparse; pass `tensor.to_dense()`")
    if in_host_memory(tensor) and hasattr(tensor, "data_ptr"):
        return np.asarray(_Borrowed(tensor, dtype))
    return _read_other(tensor)


def _read_other(tensor: Any) -> Array:
    if isinstance(tensor, np.ndarray | np.generic):
        return np.asarray(tensor)
    if not hasattr(tensor, "numpy") and not hasattr(tensor, "__array__"):
        raise SnapshotError(f"a {type(tensor).__name__} has a shape and a dtype, but no values")
    try:
        return np.asarray(tensor.numpy() if hasattr(tensor, "numpy") else tensor)
    except Exception as error:  # each framework has errors of its own
        raise SnapshotError(f"the values of a {type(tensor).__name__} cannot be read: {error}") from error
