"""Carrying a plan out: the trainer's tensors in, each rank's tensors out, one key at a time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from snapshot.core.copies import Copy, box_shape, box_size, overlap, slices
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.sync.plan import Plan, Supply
from snapshot.sync.quantizers import FP8, quantize
from snapshot.sync.routes import Route
from snapshot.tensors.data import Array, read_array
from snapshot.tensors.metadata import dtype_of, number_name, shape_of
from snapshot.tensors.numbers import cast, number_type

_STRIP = 16


class SourceReader:
    """Gives the values that a copy takes. It keeps the last few tensors, since neighbouring copies share them."""

    _KEPT = 3  # q, k and v

    def __init__(self, plan: Plan, tensors: Mapping[str, Any]) -> None:
        self._headers, self._tensors = plan.trainer.headers, tensors
        self._kept: dict[str, Array] = {}

    def values(self, copy: Copy) -> Array:
        """In the target box's shape and in a true number dtype. It is a view where it can be, so never write to it."""
        values: Array = self.whole(copy.name)[(*slices(copy.source), ...)]
        if copy.transpose:
            values = values.swapaxes(-1, -2)
        if copy.scale is not None:
            values = values.astype(np.float32) * np.float32(copy.scale)
        return values.reshape(box_shape(copy.target))

    def release(self) -> None:
        self._kept.clear()

    def whole(self, name: str) -> Array:
        if name not in self._kept:
            if len(self._kept) == self._KEPT:
                del self._kept[next(iter(self._kept))]
            try:
                self._kept[name] = self._read(name)
            except SnapshotError as error:
                raise SnapshotError(f"the trainer's {name}: {error}") from error
        return self._kept[name]

    def _read(self, name: str) -> Array:
        if name not in self._tensors:
            raise SnapshotError("it is not among the tensors given, though it was when the plan was made")
        tensor, planned = self._tensors[name], self._headers[name].shape
        if shape_of(tensor) != planned:
            raise SnapshotError(f"it is {list(shape_of(tensor))}, but the plan was made for {list(planned or ())}")
        return read_array(tensor).view(number_type(number_name(dtype_of(tensor))))


def apply_plan(plan: Plan, tensors: Mapping[str, Any], rank: int) -> Iterator[tuple[str, Array]]:
    """Every key of the rank with an array of its own. The plan must have no gap."""
    reader, table = SourceReader(plan, tensors), stored_forms(plan, rank)
    for supply in plan.of_rank(rank):
        arrays: dict[str, Array] = {}
        for _, key, place, part in parts_of(plan, supply, [rank], reader):
            if place is None:
                arrays[key] = part if part.flags.owndata else part.copy()
                continue
            if key not in arrays:
                arrays[key] = np.empty(table[key][0], part.dtype)
            _assign(arrays[key][place, ...], part)
        yield from arrays.items()


def stored_forms(plan: Plan, rank: int) -> dict[str, tuple[Shape, str]]:
    """The shape and dtype of each array that the rank gets."""
    return {supply.key: (supply.parameter.shape or (), _stored_dtype(supply)) for supply in plan.of_rank(rank)}


def _stored_dtype(supply: Supply) -> str:
    if supply.route and supply.role and supply.role.block:
        return FP8  # a manifest that came through numpy calls it int8
    return number_name(supply.parameter.dtype or "")


class Part(NamedTuple):
    """A rank's tensor, or one expert of it. The array may be a view of the trainer's."""

    rank: int
    key: str
    place: int | None  # in the stack
    array: Array


def parts_of(plan: Plan, supply: Supply, ranks: Sequence[int], reader: SourceReader) -> Iterator[Part]:
    """The key's tensor on these ranks, and its scale if it is quantized. For the scale's own supply, nothing.

    A stack goes expert by expert, each to all ranks, so that the reader reads each tensor once and keeps little.
    """
    if (route := supply.route) is None:
        return
    copies: dict[tuple[int, int | None], list[Copy]] = defaultdict(list)
    for rank in ranks:
        for copy in route.copies(rank):
            copies[rank, copy.target[0][0] if route.stacked else None].append(copy)
    places: Sequence[int | None] = range(route.shape[0]) if route.stacked else [None]
    role = supply.role
    for place, rank in product(places, ranks):
        fill = partial(_filled, route, copies[rank, place], reader)
        if role is None or role.quantization is None or role.scale_key is None:
            yield Part(rank, supply.key, place, fill(_stored_dtype(supply)))
            continue
        scale_dtype = number_name(plan.manifest.views[rank].parameters[role.scale_key].dtype or "")
        # FastDeploy casts a weight to the model's dtype before it quantizes; a weight-only scale has that dtype.
        matrix = fill("float32" if role.block else scale_dtype)
        try:
            codes, scales = quantize(matrix, role.quantization, role.block, scale_dtype, arch=plan.packing)
        except SnapshotError as error:
            raise SnapshotError(f"{supply.key}, for rank {rank}: {error}") from error
        yield Part(rank, supply.key, place, codes)
        yield Part(rank, role.scale_key, place, scales)
    reader.release()


def _filled(route: Route, copies: list[Copy], reader: SourceReader, dtype: str) -> Array:
    shape = route.shape[route.stacked :]
    boxes = tuple(copy.target[route.stacked :] for copy in copies)
    covered = sum(map(box_size, boxes)) == math.prod(shape) and not overlap(boxes)
    array = (np.empty if covered else np.zeros)(shape, number_type(dtype))
    for copy, box in zip(copies, boxes, strict=True):
        values = reader.values(copy).reshape(box_shape(box))
        values = cast(values, values.dtype.name, dtype)
        if covered and len(copies) == 1 and values.flags.c_contiguous:
            return values.view()
        _assign(array[(*slices(box), ...)], values)
    return array


def _assign(target: Array, values: Array) -> None:
    if values.itemsize <= 8:  # numpy copies its own integers far faster than the types of ml_dtypes
        target, values = target.view(f"u{values.itemsize}"), values.view(f"u{values.itemsize}")
    if values.ndim != 2 or values.strides[0] >= values.strides[1]:
        target[...] = values
        return
    # Transposing all at once would miss the cache on every element.
    for start in range(0, values.shape[1], _STRIP):
        target[:, start : start + _STRIP] = values[:, start : start + _STRIP]
