"""The shape and dtype of anything that has them. No data is touched, and no framework is imported."""

from __future__ import annotations

import re
import sys
from collections.abc import Hashable
from functools import lru_cache
from operator import index
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.tensors.stored import StoredTensor

_DTYPE_NAME = re.compile(r"[a-z][a-z0-9_]*")
# The members of Paddle's old VarType, which print under these names until Paddle has patched them.
_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
    "fp8_e4m3fn": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
    "bool_": "bool",
}


def shape_of(tensor: Any, dist: bool | None = None) -> Shape:
    """The shape that this rank holds: of a Paddle dist tensor or a DTensor, the local part's. `dist` spares asking."""
    dist = is_dist(tensor) if dist is None else dist
    if is_dtensor(tensor):
        tensor, dist = local_part(tensor), False
    try:
        shape = tuple(map(index, tensor._local_shape if dist else tensor.shape))
    except AttributeError as error:
        raise _not_a_tensor(tensor, "shape") from error
    except RuntimeError as error:  # a lazy module's parameter in torch
        raise SnapshotError(f"the tensor has no shape yet: {error}") from error
    except TypeError as error:
        raise SnapshotError(f"not a tensor: its shape, {tensor.shape!r}, is not a list of whole numbers") from error
    if shape and min(shape) < 0:
        raise SnapshotError(f"the shape {list(shape)} has an axis of unknown length")
    return shape


def dtype_of(tensor: Any) -> str:
    """The dtype's bare name, such as "bfloat16", whichever framework it comes from."""
    dtype = getattr(tensor, "dtype", None)
    if dtype is None:
        raise _not_a_tensor(tensor, "dtype")
    try:
        return _cached_name(dtype)
    except TypeError:  # it cannot be hashed
        return _name(dtype)


def number_name(dtype: str) -> str:
    """In Paddle, uint16 stands for bfloat16."""
    return "bfloat16" if dtype == "uint16" else dtype


def is_dist(tensor: Any) -> bool:
    """True for a Paddle dist tensor, whose `shape` is the global one."""
    test = getattr(tensor, "is_dist", None)
    return callable(test) and test() is True


def is_torch(tensor: Any) -> bool:
    torch = sys.modules.get("torch")  # whoever holds a torch tensor has imported it
    return torch is not None and isinstance(tensor, getattr(torch, "Tensor", ()))


def is_dtensor(tensor: Any) -> bool:
    """True for torch's DTensor, whose `shape` is the global one."""
    return is_torch(tensor) and hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> Any:
    """What this rank holds of a distributed tensor. Any other tensor is its own."""
    if is_dtensor(tensor):
        return tensor._local_tensor  # `to_local()` would add a step to autograd's graph
    return tensor._local_value() if is_dist(tensor) else tensor


def is_lazy(tensor: Any) -> bool:
    """True for a tensor that has elements and no memory for them: under LazyGuard, on the meta device, or freed."""
    if is_torch(tensor):
        storage = _torch_storage(tensor)
        return (tensor.is_meta or (storage is not None and not storage.nbytes())) and 0 not in shape_of(tensor)
    test = getattr(tensor, "_is_initialized", None)
    return callable(test) and not test() and 0 not in shape_of(tensor)


def tensor_identity(tensor: Any) -> Hashable:
    """Equal for the keys that share one tensor, for as long as the caller holds them all.

    torch's `state_dict()` makes a new object for each key, so there it is the place in the storage that counts.
    """
    if isinstance(tensor, StoredTensor):
        return tensor.identity
    if is_torch(tensor) and (storage := _torch_storage(tensor)) is not None:
        local = local_part(tensor)
        # Not the address of the data, which is 0 for every meta tensor and every empty one.
        return storage._cdata, local.storage_offset(), tuple(local.shape), local.stride(), local.dtype
    return id(tensor)


def _torch_storage(tensor: Any) -> Any:
    try:
        return local_part(tensor).untyped_storage()
    except (RuntimeError, ValueError):  # a sparse tensor has none
        return None


def went_through_numpy(tensor: Any) -> bool:
    """True for an array, or a tensor that was saved as one. Paddle's float8 is int8 there."""
    return tensor.through_numpy if isinstance(tensor, StoredTensor) else hasattr(tensor.dtype, "byteorder")


def _name(dtype: Any) -> str:
    if isinstance(dtype, type):  # numpy.float32
        text = dtype.__name__
    elif hasattr(dtype, "byteorder"):  # a numpy dtype, which may print as ">f4"
        text = dtype.name
    else:
        text = str(dtype)
    name = text.rpartition(".")[2].lower()
    if not _DTYPE_NAME.fullmatch(name):
        raise SnapshotError(f"not a tensor: {text!r} is not the name of a dtype")
    return _ALIASES.get(name, name)


# Typed, because the members of Paddle's two enums hash as their numbers.
_cached_name = lru_cache(maxsize=256, typed=True)(_name)


def _not_a_tensor(value: Any, lacking: str) -> SnapshotError:
    return SnapshotError(f"not a tensor: a value of type {type(value).__name__} has no {lacking}")
