"""Digests of the parts of copies, which the rank that holds a source and the rank that holds its target take alike.

They are SHA-256 of the numbers in the target's order and dtype, with -0.0 as 0.0.
"""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from snapshot.core.copies import Copy, box_size, slices, whole_box
from snapshot.core.errors import SnapshotError
from snapshot.sync.applying import as_target, assign
from snapshot.sync.shards import paired_axes, part_of
from snapshot.tensors.data import Array, in_host_memory, read_array
from snapshot.tensors.digests import thread_count
from snapshot.tensors.metadata import is_lazy, local_part
from snapshot.tensors.numbers import all_finite, cast, number_type, overflowed

Label = TypeVar("Label")
Index = tuple[slice, ...]

_TILE = 1 << 20  # elements that a thread takes at a time
_SMALL = 1 << 15  # hashing these takes less time than handing them to a thread
_TRANSPOSED_ROWS = 2048  # of the target, so that the source is read in long runs
_WAITING = 24  # tiles; those that came from a device take up memory
_BAND = 1 << 21  # elements that are judged by value at a time
_SAMPLED_BANDS = 4


@dataclass(frozen=True)
class RowSample:
    """One row in `step` of each copy's target, and at least one. `step` + 1 turns in a row cover every row."""

    step: int = 1
    turn: int = 0

    def rows(self, count: int) -> range:
        step = min(self.step, count)
        # Each round starts a row earlier. Else a job that checks two replicas in turn would see half the rows of each.
        return range((self.turn - self.turn // step) % step, count, step)

    def bands(self, copy: Copy) -> Iterator[Copy]:
        """The same share in a few runs of rows, since values are fetched by the box. Each is of a bounded size."""
        axes = paired_axes(copy)
        if axes is None or len(axes) < 2:
            yield copy
            return
        axis = axes[0][0]
        first, last = copy.source[axis]
        most = max(1, _BAND * (last - first) // box_size(copy.source))
        height = max(1, min(most, (last - first) // (self.step * _SAMPLED_BANDS))) if self.step > 1 else most
        starts = range(first, last, height)
        for band in self.rows(len(starts)):
            side = starts[band], min(starts[band] + height, last)
            yield part_of(copy, (*copy.source[:axis], side, *copy.source[axis + 1 :]))


class Hashed(NamedTuple):
    """One end of a copy that has paired axes: a box of a tensor that this rank holds."""

    name: str
    window: Index
    axes: tuple[int, ...]  # those that are longer than 1, in the target's order
    stored: str  # the dtype that its bits stand for
    dtype: str  # the target's
    copy: Copy
    is_source: bool


def source_end(copy: Copy, stored: str, dtype: str) -> Hashed:
    axes = tuple(axis for axis, _ in paired_axes(copy) or ())
    return Hashed(copy.name, slices(copy.source), axes, stored, dtype, copy, True)


def target_end(copy: Copy, dtype: str) -> Hashed:
    axes = tuple(axis for _, axis in paired_axes(copy) or ())
    return Hashed(copy.key, slices(copy.target), axes, dtype, dtype, copy, False)


def digest_ends(
    ends: Mapping[Label, Iterable[Hashed]], tensors: Mapping[str, Any], whose: str, sample: RowSample
) -> dict[Label, bytes | None]:
    """One digest for each label's ends, in their order. None equals nothing: it is for NaN, infinity and overflow."""
    tiles: dict[Label, list[bytes | None]] = {label: [] for label in ends}
    waiting: deque[tuple[list[bytes | None], int, Future[bytes | None]]] = deque()

    def collect(down_to: int) -> None:
        while len(waiting) > down_to:
            digests, place, future = waiting.popleft()
            digests[place] = future.result()

    reader = _TileReader(tensors, whose)
    with ThreadPoolExecutor(thread_count()) as pool, np.errstate(all="ignore"):
        for label, digests in tiles.items():
            for end in ends[label]:
                for index in _tiles(end, sample):
                    bits = reader.read(end.name, index)  # only this thread calls the framework
                    if bits.size <= _SMALL:
                        digests.append(_digest(bits, end))
                    else:
                        waiting.append((digests, len(digests), pool.submit(_digest_quietly, bits, end)))
                        digests.append(None)
                        collect(_WAITING)
        collect(0)
    return {
        label: None if None in digests else hashlib.sha256(b"".join(filter(None, digests))).digest()
        for label, digests in tiles.items()
    }


def _tiles(end: Hashed, sample: RowSample) -> Iterator[Index]:
    """They follow from the copy alone, so both ends have the same. A vector is one row."""
    if len(end.axes) < 2:
        yield end.window
        return
    index = list(end.window)
    # A sample takes rows of every matrix in a stack, and not some of the matrices.
    down, across = end.axes[-2 if sample.step > 1 else 0], end.axes[-1]
    top, left, right = index[down].start, index[across].start, index[across].stop
    count = index[down].stop - top
    rows, width = sample.rows(count), right - left
    depth = box_size(end.copy.target) // (count * width)
    if end.copy.transpose:
        width = min(width, max(1, _TILE // (min(len(rows), _TRANSPOSED_ROWS) * depth)))
    height = max(1, _TILE // (width * depth))
    for first in range(0, len(rows), height):
        band = rows[first : first + height]
        index[down] = slice(top + band[0], top + band[-1] + 1, band.step)
        for start in range(left, right, width):
            index[across] = slice(start, min(start + width, right))
            yield tuple(index)


class _TileReader:
    """A tensor on the host is borrowed, once. Of one on a device, only the tile is copied."""

    def __init__(self, tensors: Mapping[str, Any], whose: str) -> None:
        self._tensors, self._whose = tensors, whose
        self._borrowed: dict[str, Array] = {}

    def read(self, name: str, index: Index) -> Array:
        if name in self._borrowed:
            return self._borrowed[name][(*index, ...)]
        tensor = self._tensors[name]
        try:
            if in_host_memory(tensor):
                self._borrowed[name] = read_array(tensor)
                return self.read(name, index)
            if not index or is_lazy(tensor) or isinstance(tensor, tuple) or not hasattr(tensor, "__getitem__"):
                return read_array(tensor)[(*index, ...)]
            return read_array(local_part(tensor)[index])
        except SnapshotError as error:
            raise SnapshotError(f"{self._whose} {name}: {error}") from error


def _digest_quietly(bits: Array, end: Hashed) -> bytes | None:
    with np.errstate(all="ignore"):  # each thread has its own
        return _digest(bits, end)


def _digest(bits: Array, end: Hashed) -> bytes | None:
    values = bits.view(number_type(end.stored))
    if end.is_source and (end.copy.transpose or end.copy.scale is not None):
        shape = (*values.shape[:-2], *values.shape[-2:][::-1]) if end.copy.transpose else values.shape
        values = as_target(values, end.copy._replace(target=whole_box(shape)))
    if not values.flags.c_contiguous:
        values, scattered = np.empty(values.squeeze().shape, values.dtype), values.squeeze()
        assign(values, scattered)
    is_scaled = end.is_source and end.copy.scale is not None
    given = values.reshape(-1)
    values, dtype = cast(given, "float32" if is_scaled else end.stored, end.dtype), end.dtype
    if overflowed(given, values):
        return None
    if dtype.startswith("complex"):
        values, dtype = values.view(values.real.dtype), values.real.dtype.name
    if "float" in dtype:
        if not end.is_source and not all_finite(values):
            return None
        if values.view(f"i{values.itemsize}").min() == -(1 << 8 * values.itemsize - 1):  # only the sign is set
            values = values + np.zeros((), values.dtype)  # -0.0 + 0.0 is 0.0
    return hashlib.sha256(values.view(np.uint8).data).digest()
