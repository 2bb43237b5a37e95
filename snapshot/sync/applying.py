"""Carrying a plan out: the trainer's tensors in, each rank's tensors out, one key at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from snapshot.core.copies import Copy, box_shape, slices
from snapshot.core.errors import SnapshotError
from snapshot.sync.plan import Plan, Supply
from snapshot.sync.routes import Route
from snapshot.tensors.data import Array, read_array
from snapshot.tensors.metadata import dtype_of, number_name, shape_of
from snapshot.tensors.numbers import cast, number_type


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
    """Every key of the rank with its array. The plan must have no gap."""
    reader = SourceReader(plan, tensors)
    for supply in plan.of_rank(rank):
        yield from arrays_of(plan, supply, rank, reader)
        reader.release()


def arrays_of(plan: Plan, supply: Supply, rank: int, reader: SourceReader) -> Iterator[tuple[str, Array]]:
    """The key's array, and then its scale's if it is quantized. For the scale's own supply, nothing."""
    route, role = supply.route, supply.role
    if route is None:
        return
    if role is None or role.quantization is None or role.scale_key is None:
        yield supply.key, _filled(route, rank, reader, number_name(supply.parameter.dtype or ""))
        return
    from snapshot.sync.quantizers import quantize

    scale_dtype = number_name(plan.manifest.views[rank].parameters[role.scale_key].dtype or "")
    # FastDeploy casts a weight to the model's dtype before it quantizes; a weight-only scale has that dtype.
    weight = _filled(route, rank, reader, "float32" if role.block else scale_dtype)
    matrices = weight if route.stacked else weight[None]
    pairs = [quantize(matrix, role.quantization, role.block, scale_dtype, arch=plan.packing) for matrix in matrices]
    for key, parts in zip((supply.key, role.scale_key), zip(*pairs, strict=True), strict=True):
        yield key, np.stack(parts) if route.stacked else parts[0]


def _filled(route: Route, rank: int, reader: SourceReader, dtype: str) -> Array:
    array = np.zeros(route.shape, number_type(dtype))
    for copy in route.copies(rank):
        values = reader.values(copy)
        array[(*slices(copy.target), ...)] = cast(values, values.dtype.name, dtype)
    return array
