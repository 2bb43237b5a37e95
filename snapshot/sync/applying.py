"""Carrying a plan out: the trainer's tensors in, each rank's tensors out, one key at a time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from snapshot.core.copies import Box, Copy, box_shape, box_size, overlap, slices
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.core.roles import Role
from snapshot.sync.derived import scale_copies
from snapshot.sync.plan import Plan, Supply
from snapshot.sync.quantizers import FP8, quantize
from snapshot.sync.routes import Route
from snapshot.tensors.data import Array, read_array
from snapshot.tensors.metadata import dtype_of, number_name
from snapshot.tensors.numbers import all_finite, cast, number_type, overflowed

_TILE = (1024, 256)


class SourceReader:
    """Gives the values that a copy takes. It keeps the last few tensors, since neighbouring copies share them."""

    def __init__(self, plan: Plan, tensors: Mapping[str, Any]) -> None:
        self._trainer, self._tensors = plan.trainer, tensors
        self.derived = plan.trainer.derived
        self._kept: dict[str, Array] = {}
        self._most_kept = 3 * (4 if plan.trainer.derived else 1)  # q, k and v; each with its scales, A and B

    def values(self, copy: Copy) -> Array:
        """In the target box's shape and in a true number dtype. It is a view where it can be, so never write to it."""
        if derivation := self._trainer.derived.get(copy.name):
            return as_target(derivation.values(copy.source, self.read), copy)
        return as_target(self.read(copy.name, copy.source), copy)

    def finite_values(self, copy: Copy) -> Array:
        return self._finite(self.values(copy), copy)

    def stored_values(self, copy: Copy) -> Array:
        return self._finite(as_target(self.read(copy.name, copy.source), copy), copy)

    def _finite(self, values: Array, copy: Copy) -> Array:
        """What was sent to a loader is only replayed, so that the comparison can report it."""
        if not self._trainer.for_loader and not all_finite(values):
            raise SnapshotError(f"the trainer's {copy.name} holds NaN or infinity. Has the training diverged?")
        return values

    def read(self, name: str, box: Box) -> Array:
        """A box of a tensor as it is stored. Every read of a copy goes through here."""
        values: Array = self.whole(name)[(*slices(box), ...)]
        return values

    def release(self) -> None:
        self._kept.clear()

    def whole(self, name: str) -> Array:
        if name not in self._kept:
            if len(self._kept) == self._most_kept:
                del self._kept[next(iter(self._kept))]
            try:
                self._kept[name] = self._load(name)
            except SnapshotError as error:
                raise SnapshotError(f"the trainer's {name}: {error}") from error
        return self._kept[name]

    def _load(self, name: str) -> Array:
        tensor = (self._trainer.beside if name in self._trainer.beside else self._tensors)[name]
        # As planned, which is float8 for codes that came through numpy as int8.
        return read_array(tensor).view(number_type(number_name(self._trainer.stored(name).dtype or dtype_of(tensor))))


def as_target(values: Array, copy: Copy) -> Array:
    """The values of the copy's source box, as they go into its target box."""
    if copy.transpose:
        values = values.swapaxes(-1, -2)
    if copy.scale is not None:
        values = values.astype(np.float32) * np.float32(copy.scale)
    return values.reshape(box_shape(copy.target))


class Converted(Mapping[str, Array]):
    """What a rank holds once the plan is carried out. Each array is made when it is asked for, and is the caller's."""

    def __init__(self, plan: Plan, tensors: Mapping[str, Any], rank: int) -> None:
        self._plan, self._tensors, self._rank = plan, tensors, rank
        self._supplies: dict[str, Supply] = {}
        for supply in plan.of_rank(rank):
            if supply.route and not supply.gap:
                keys = (supply.key, supply.role.scale_key if supply.role else None)
                self._supplies |= dict.fromkeys(filter(None, keys), supply)
        self._last: dict[str, Array] = {}  # a weight and its scale are made together

    def __getitem__(self, key: str) -> Array:
        if key not in self._last:
            self._last = {}  # let the last go before the next is made
            self._last = self._arrays(self._supplies[key])
        return self._last[key]

    def __contains__(self, key: object) -> bool:
        return key in self._supplies

    def __iter__(self) -> Iterator[str]:
        return iter(self._supplies)

    def __len__(self) -> int:
        return len(self._supplies)

    def _arrays(self, supply: Supply) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        reader = SourceReader(self._plan, self._tensors)
        for _, key, place, part in parts_of(self._plan, supply, [self._rank], reader):
            if place is None:
                arrays[key] = part if part.flags.owndata else part.copy()
                continue
            if key not in arrays:
                arrays[key] = np.empty((*(supply.parameter.shape or ())[:1], *part.shape), part.dtype)
            assign(arrays[key][place, ...], part)
        return arrays


def apply_plan(plan: Plan, tensors: Mapping[str, Any], rank: int) -> Iterator[tuple[str, Array]]:
    """Every key of the rank with its array. The plan must have no gap."""
    return iter(Converted(plan, tensors, rank).items())


def stored_forms(plan: Plan, rank: int) -> dict[str, tuple[Shape, str]]:
    """The shape and dtype of each array that the rank gets. It gets none for what its engine fills by itself."""
    sent = (supply for supply in plan.of_rank(rank) if supply.route or supply.is_derived_scale)
    return {supply.key: (supply.parameter.shape or (), _stored_dtype(supply)) for supply in sent}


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
        own = copies[rank, place]
        if role is None or role.quantization is None or role.scale_key is None:
            array = _filled(route.shape, route.stacked, _stored_dtype(supply), own, reader.finite_values)
            yield Part(rank, supply.key, place, array)
            continue
        try:
            codes, scales = _quantized(plan, route, role, rank, own, reader)
        except SnapshotError as error:
            raise SnapshotError(f"{supply.key}, for rank {rank}: {error}") from error
        yield Part(rank, supply.key, place, codes)
        yield Part(rank, role.scale_key, place, scales)
    reader.release()


def _quantized(
    plan: Plan, route: Route, role: Role, rank: int, copies: list[Copy], reader: SourceReader
) -> tuple[Array, Array]:
    trainer, scale_key = plan.trainer, role.scale_key or ""
    scale = plan.manifest.views[rank].parameters[scale_key]
    scale_dtype = number_name(scale.dtype or "")
    # Where an FP8 trainer's blocks are the rank's too, its codes go as they are: quantizing again would lose more.
    is_fp8 = all(trainer.stored(copy.name).dtype == FP8 for copy in copies)
    if role.block and is_fp8 and (blocks := scale_copies(trainer.derived, copies, route.shape, role.block, scale_key)):
        return (
            _filled(route.shape, route.stacked, FP8, copies, reader.stored_values),
            _filled(scale.shape or (), route.stacked, scale_dtype, blocks, reader.stored_values),
        )
    # FastDeploy casts a weight to the model's dtype before it quantizes; a weight-only scale has that dtype.
    matrix = _filled(route.shape, route.stacked, "float32" if role.block else scale_dtype, copies, reader.values)
    return quantize(matrix, role.quantization or "", role.block, scale_dtype, arch=plan.packing)


def _filled(shape: Shape, stacked: bool, dtype: str, copies: list[Copy], values_of: Callable[[Copy], Array]) -> Array:
    """The tensor that the copies fill; of a stack, their one expert."""
    shape, boxes = shape[stacked:], tuple(copy.target[stacked:] for copy in copies)
    covered = sum(map(box_size, boxes)) == math.prod(shape) and not overlap(boxes)
    array = (np.empty if covered else np.zeros)(shape, number_type(dtype))
    for copy, box in zip(copies, boxes, strict=True):
        given = values_of(copy).reshape(box_shape(box))
        with np.errstate(over="ignore"):
            values = cast(given, given.dtype.name, dtype)
        if overflowed(given, values):
            raise SnapshotError(f"the trainer's {copy.name} has values beyond {dtype}, which a cast would lose")
        if covered and len(copies) == 1 and values.flags.c_contiguous:
            return values.view()
        assign(array[(*slices(box), ...)], values)
    return array


def assign(target: Array, values: Array) -> None:
    if values.itemsize <= 8:  # numpy copies its own integers far faster than the types of ml_dtypes
        target, values = target.view(f"u{values.itemsize}"), values.view(f"u{values.itemsize}")
    if values.ndim != 2 or values.strides[0] >= values.strides[1]:
        target[...] = values
        return
    # Transposing steps by the length of a row, often a power of two, which the cache handles worst. So each tile
    # goes through a buffer with rows of another length.
    height, width = map(min, _TILE, values.shape)
    staging = np.empty((width, height | 32), values.dtype)
    for left, top in product(range(0, values.shape[1], _TILE[1]), range(0, len(values), _TILE[0])):
        window = slice(top, top + height), slice(left, left + width)
        tile = values[window].T
        staged = staging[: tile.shape[0], : tile.shape[1]]
        staged[...] = tile
        target[window] = staged.T
