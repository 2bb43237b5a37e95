"""numpy arrays, and anything else that has a shape and a dtype."""

from __future__ import annotations

import math
from collections.abc import Hashable
from operator import index
from typing import Any

import numpy as np

from snapshot.core.copies import Box, box_shape, slices
from snapshot.core.dtypes import dtype_name
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.weights.memory import HOST, Memory
from snapshot.weights.numbers import Array, as_target, assign, cast, number_type, window
from snapshot.weights.tensor import Tensor


class ArrayTensor(Tensor):
    """It is read through numpy. The frameworks' tensors extend it, and keep on their device what they can."""

    __slots__ = ("dtype", "raw", "shape")

    def __init__(self, raw: Any) -> None:
        self.raw = raw
        try:
            self.shape = tuple(map(index, raw.shape))
            self.dtype = dtype_name(raw.dtype)
        except AttributeError as error:
            raise SnapshotError(f"not a tensor: a value of type {type(raw).__name__} has no {error.name}") from error
        except RuntimeError as error:  # a lazy module's parameter in torch
            raise SnapshotError(f"the tensor has no shape yet: {error}") from error
        except TypeError as error:
            raise SnapshotError(f"not a tensor: its shape, {raw.shape!r}, is not a list of integers") from error
        if self.shape and min(self.shape) < 0:
            raise SnapshotError(f"the shape {list(self.shape)} has an axis of unknown length")

    @property
    def on_host(self) -> bool:
        return isinstance(self.raw, np.ndarray)

    @property
    def through_numpy(self) -> bool:
        return isinstance(self.raw.dtype, np.dtype)

    @property
    def identity(self) -> Hashable:
        return id(self.raw)

    @property
    def split_axis(self) -> int | None:
        """As Paddle's parallel layers mark it. Expert weights are marked as distributed, but with no axis."""
        axis = getattr(self.raw, "split_axis", None)
        if type(axis) is not int or not 0 <= axis < len(self.shape) or not getattr(self.raw, "is_distributed", False):
            return None
        # FastDeploy's layers keep the mark as it was when they transpose a weight, or do not split it at all.
        return None if hasattr(self.raw, "output_dim") or hasattr(self.raw, "weight_loader") else axis

    @property
    def is_strided(self) -> bool:
        return hasattr(self.raw, "is_contiguous") and not self.raw.is_contiguous()

    def _read_bits(self, box: Box) -> Array:
        if self.on_host:
            return window(self._borrow(), box)
        raw = self.raw
        if not hasattr(raw, "numpy") and not hasattr(raw, "__array__"):
            raise SnapshotError(f"a {type(raw).__name__} has a shape and a dtype, but no values")
        if box_shape(box) != self.shape and hasattr(raw, "__getitem__"):
            return ArrayTensor(raw[slices(box)]).read()
        try:
            array = np.asarray(raw.numpy() if hasattr(raw, "numpy") else raw)
        except Exception as error:  # each framework has errors of its own
            raise SnapshotError(f"the values of a {type(raw).__name__} cannot be read: {error}") from error
        return window(array, box) if array.shape == self.shape else array

    def _borrow(self, *, writable: bool = False) -> Array:
        """The memory of a tensor on the host."""
        return np.asarray(self.raw)

    @property
    def memory(self) -> list[Memory]:
        raw = self.raw
        return [Memory(HOST, raw.ctypes.data, raw.itemsize, self.shape, raw.strides)] if self.on_host else []

    @property
    def is_writable(self) -> bool:
        return self.on_host and bool(self.raw.flags.writeable and self.raw.dtype.isnative)

    def write(self, box: Box, source: Tensor, transpose: bool = False, scale: float | None = None) -> None:
        values = as_target(source.read(), box_shape(box), transpose, scale)
        if not self.stands_for(values.dtype.name):
            values = cast(values, self.dtype)
        assign(window(self._borrow(writable=True), box), values)

    def unpack(self, start: int, shape: Shape, dtype: str) -> Tensor:
        item = number_type(dtype)
        return ArrayTensor(self.raw[start : start + math.prod(shape) * item.itemsize].view(item).reshape(shape))
