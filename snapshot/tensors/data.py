"""The values of a stored or live tensor as a numpy array, without a copy where that is possible."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snapshot.core.errors import SnapshotError
from snapshot.tensors.metadata import dtype_of, is_dist, is_lazy, shape_of
from snapshot.tensors.stored import StoredTensor, read_extent

Array = NDArray[Any]

_NUMPY_NAME = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")


def read_array(tensor: Any) -> Array:
    """The values in their storage dtype: bfloat16 as uint16 bits, and float8 as int8 bits.

    The array may be a strided view of the tensor's own memory or of its file, so never write to it.
    Of a Paddle dist tensor it is the local part.
    """
    shape, dtype = shape_of(tensor), storage_dtype(dtype_of(tensor))
    if 0 in shape:  # Paddle reports a tensor with no elements as uninitialized
        return np.empty(shape, dtype)
    if isinstance(tensor, StoredTensor):
        array = _assemble(tensor, dtype) if tensor.shards else _read_stored(tensor, dtype)
    elif hasattr(tensor, "_is_initialized"):
        array = _read_paddle(tensor, dtype)
    else:
        array = _read_other(tensor)
    if array.shape != shape or array.itemsize != dtype.itemsize or array.dtype.hasobject:
        raise SnapshotError(
            f"the tensor is {dtype_of(tensor)} {list(shape)}, but its values are {array.dtype} {list(array.shape)}"
        )
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return array.view(dtype)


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
    is_cpu_place = getattr(getattr(tensor, "place", None), "is_cpu_place", None)
    return is_cpu_place is not None and bool(is_cpu_place())


def _read_stored(tensor: StoredTensor, dtype: np.dtype[Any]) -> Array:
    dtype = dtype.newbyteorder(">" if tensor.big_endian else "<")
    runs = [np.frombuffer(read_extent(extent), np.uint8) for extent in tensor.extents]
    data = runs[0] if len(runs) == 1 else np.concatenate(runs)
    path = tensor.extents[0].path
    if data.size != math.prod(tensor.shape) * dtype.itemsize:
        raise SnapshotError(f"{path}: damaged: {data.size} bytes do not fit {tensor.dtype} {list(tensor.shape)}")
    return data.view(dtype).reshape(tensor.shape, order="F" if tensor.column_major else "C")


def _assemble(tensor: StoredTensor, dtype: np.dtype[Any]) -> Array:
    """The reader has made sure that the shards cover the tensor exactly once."""
    if len(tensor.shards) == 1:
        return read_array(tensor.shards[0].tensor).view(dtype).reshape(tensor.shape)
    whole = np.empty(tensor.shape, dtype)
    for offset, shape, part, flat_start in tensor.shards:
        block = whole[(*(slice(start, start + length) for start, length in zip(offset, shape, strict=True)), ...)]
        values = read_array(part).view(dtype)
        if values.size == block.size:
            block[...] = values.reshape(shape)
        else:
            block.flat[flat_start : flat_start + values.size] = values.ravel()
    return whole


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
    if is_dist(tensor):
        tensor = tensor._local_value()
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
