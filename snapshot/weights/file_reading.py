"""Reads a box of a tensor from its file, at the cost of the box's rows."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from snapshot.core.copies import Box, box_shape
from snapshot.core.manifest import Shape
from snapshot.weights.numbers import Array, number_type, window
from snapshot.weights.stored import StoredTensor, read_extent, read_into


def read_bits(tensor: StoredTensor, box: Box) -> Array:
    if tensor.strides:
        return _read_strided(tensor, tensor.strides, box)
    dtype = number_type(tensor.dtype)
    dtype = dtype if dtype.kind == "c" else np.dtype(f"u{dtype.itemsize}")
    dtype = dtype.newbyteorder(">" if tensor.big_endian else "<")
    size = math.prod(tensor.shape) * dtype.itemsize
    if any(extent.as_text for extent in tensor.extents):  # where a row starts cannot be computed
        runs = [np.frombuffer(read_extent(extent), np.uint8) for extent in tensor.extents]
        data = runs[0] if len(runs) == 1 else np.concatenate(runs)
        tensor.require_size(data.size, size)
        return window(data.view(dtype).reshape(tensor.shape), box)
    tensor.require_size(sum(extent.length for extent in tensor.extents), size)
    if len(box) < 2:
        return _read_rows(tensor, box, dtype)
    # A system call for each part of a row would cost more than the bytes that it saves.
    rows = _read_rows(tensor, (*box[:-1], (0, tensor.shape[-1])), dtype)
    return rows[..., slice(*box[-1])]


def _read_strided(tensor: StoredTensor, strides: Shape, box: Box) -> Array:
    """Reads all that lies between the box's first element and its last."""

    def position(index: Iterable[int]) -> int:
        return sum(step * stride for step, stride in zip(index, strides, strict=True))

    flat = replace(tensor, shape=(position(length - 1 for length in tensor.shape) + 1,), strides=None)
    span = read_bits(flat, ((position(start for start, _ in box), position(stop - 1 for _, stop in box) + 1),))
    return np.lib.stride_tricks.as_strided(span, box_shape(box), [stride * span.itemsize for stride in strides])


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
