"""The checksum of a tensor, which adds up over shards and is taken on the device where each shard lies.

It is the sum, modulo 2 ** 64, of each element's bits times one pseudo-random weight for each of its coordinates in the
rollout tensor. So any process can sum its own shard in any orientation, and nothing is gathered or transposed. The
bits are taken 16 at a time, since a sum of wider words can miss a change in their top bits, such as of every sign.
-0.0 counts as 0.0. A tensor with NaN or infinity has no checksum.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain, groupby
from typing import Any, NamedTuple

import numpy as np

from snapshot.core.copies import Box, Copy, box_size, paired_axes, tiles, with_source
from snapshot.sending.reader import CachedFiles
from snapshot.weights.numbers import (
    NUMPY,
    SIGN_MAGNITUDE,
    Array,
    Operations,
    cast,
    integer_name,
    lost_in_cast,
    magnitude_of,
    number_type,
)
from snapshot.weights.tensor import LocalShard, ShardedTensor, Tensor, Weights, naming
from snapshot.weights.threads import Job, in_threads

MODULUS = 1 << 64
_LANE_AXIS = 63  # the 16-bit lanes of an element are weighted as if they were one more axis
_LONGEST_CACHED = 1 << 15
_MOST_TILES_READ = 4  # at a time, where several pieces lie side by side


class Piece(NamedTuple):
    """A copy whose source lies in a shard of this process. Its checksum is that of what it puts into its target."""

    total: int  # which of the results it adds to
    copy: Copy
    stored_dtype: str
    dtype: str  # of the target


class _TileSums(NamedTuple):
    operations: Operations
    piece: Piece
    factor: int  # the weights of the axes on which the tile has one index
    scalars: list[Any]  # on their device: the bits of the largest magnitude, and then the sum of each lane


def random_words(axis: int, start: int, stop: int) -> Array:
    """SplitMix64 of the axis and each index, so that every process has the same without a table or a seed."""
    words = (np.arange(start + 1, stop + 1, dtype=np.uint64) + np.uint64(axis << 48)) * np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ words >> np.uint64(31)).view(np.int64)


def _weights(operations: Operations, axis: int, start: int, stop: int) -> Any:
    return operations.constant(random_words(axis, start, stop) | 1)  # odd, so that a product of them loses no bits


_cached_weights = lru_cache(maxsize=4096)(_weights)


@lru_cache(maxsize=1 << 16)
def _weight_sum(axis: int, start: int, stop: int) -> int:
    return sum(int(_weights(NUMPY, axis, *run).sum()) for (run,) in tiles(((start, stop),), 1 << 20))


def coverage(box: Box) -> int:
    """The checksum of a box of ones. That of shards adds up to the full tensor's only if none is missing or doubled."""
    return math.prod(_weight_sum(axis, *side) for axis, side in enumerate(box)) % MODULUS


def take_checksums(pieces: Iterable[Piece], weights: Weights, whose: str, count: int) -> tuple[Array, Array]:
    """`count` checksums, and for each whether it is valid. Pieces of the same rows should follow each other."""
    results: dict[Operations, list[tuple[Piece, int, list[Any]]]] = defaultdict(list)
    for operations, piece, factor, scalars in chain.from_iterable(in_threads(_jobs(pieces, weights, whose))):
        results[operations].append((piece, factor, scalars))
    sums, valid = [0] * count, np.ones(count, bool)
    for operations, of_device in results.items():
        on_host = iter(operations.to_host([scalar for *_, scalars in of_device for scalar in scalars]).tolist())
        for piece, factor, scalars in of_device:
            largest, *lanes = (next(on_host) for _ in scalars)
            valid[piece.total] &= _is_valid(largest, piece.dtype)
            sums[piece.total] += factor * sum(x * _weight_sum(_LANE_AXIS, n, n + 1) for n, x in enumerate(lanes))
    return np.array([total % MODULUS for total in sums], np.uint64), valid


def _is_valid(largest: int, dtype: str) -> bool:
    return largest < _first_invalid(dtype) if dtype in SIGN_MAGNITUDE else not largest


@lru_cache
def _first_invalid(dtype: str) -> int:
    """The bits of infinity, or those of NaN in a dtype that has no infinity."""
    infinity = cast(np.array([np.inf]), dtype).view(integer_name(dtype))
    assert not math.isfinite(magnitude_of(infinity[0], dtype))
    return int(infinity[0])


def _jobs(pieces: Iterable[Piece], weights: Weights, whose: str) -> Iterator[Job[list[_TileSums]]]:
    cached = CachedFiles(weights, 2)
    for (name, rows), group in groupby(pieces, lambda piece: (piece.copy.name, piece.copy.source[:-1])):
        if (stored := weights[name]).has_rows_in_file:
            side_by_side = list(group)
            most = NUMPY.tile_elements * min(len(side_by_side), _MOST_TILES_READ)
            for tile in tiles((*rows, (0, stored.shape[-1])), max(most, stored.shape[-1])):
                size = box_size(tile) * number_type(stored.dtype).itemsize
                yield Job(partial(_read_and_sum, f"{whose} {name}", stored, tile, side_by_side), size, size)
            continue
        with naming(f"{whose} {name}"):
            tensor = cached[name]
            most = NUMPY.tile_elements if tensor.local.on_host else Operations.tile_elements
            for piece in group:
                for tile in tiles(piece.copy.source, most):
                    yield _job(piece, with_source(piece.copy, tile), tensor)


def _read_and_sum(what: str, stored: Tensor, rows: Box, pieces: list[Piece]) -> list[_TileSums]:
    """The thread that sums the rows reads them too, so that they are still in its cache."""
    with naming(what):
        tensor = ShardedTensor(stored.shape, stored.dtype, [LocalShard(rows, stored.view(rows))])
    boxes = [(piece, (*rows[:-1], piece.copy.source[-1])) for piece in pieces]
    return [sums for piece, box in boxes for sums in _job(piece, with_source(piece.copy, box), tensor).run()]


def _job(piece: Piece, tile: Copy, tensor: Tensor) -> Job[list[_TileSums]]:
    dtypes = {piece.dtype, piece.stored_dtype}
    on_device = dtypes.issubset(SIGN_MAGNITUDE) or dtypes == {"int8"}
    operations, values = tensor.native(tile.source) if on_device else (NUMPY, tensor.read(tile.source))
    sides = [(axis, *tile.target[axis]) for _, axis in sorted(paired_axes(tile) or ())]  # in the source's order
    vectors = [(_cached_weights if b - a <= _LONGEST_CACHED else _weights)(operations, n, a, b) for n, a, b in sides]
    factor = math.prod(_weight_sum(axis, a, b) for axis, (a, b) in enumerate(tile.target) if b - a == 1)
    values = operations.bitcast(values, piece.stored_dtype).reshape([b - a for _, a, b in sides] or [1])
    job = partial(_sum_tile, operations, piece, factor, values, vectors or [operations.constant(np.ones(1, np.int64))])
    size = box_size(tile.source) * number_type(piece.stored_dtype).itemsize if operations is NUMPY else 0
    return Job(job, size, size)


def _sum_tile(operations: Operations, piece: Piece, factor: int, values: Any, vectors: list[Any]) -> list[_TileSums]:
    if piece.copy.scale is not None:
        values = operations.cast(values, "float32") * operations.constant(np.array(piece.copy.scale, np.float32))
    if piece.dtype in SIGN_MAGNITUDE:
        largest, lanes = _float_lanes(operations, values, piece.dtype)
    elif piece.dtype == piece.stored_dtype == "int8":
        largest, lanes = operations.constant(np.array(0, np.int64)), [operations.integers(values)]
    else:
        largest, lanes = _other_lanes(values, piece.dtype)
    sums = []
    for lane in lanes:
        for vector in reversed(vectors):
            lane = operations.weighted_sum(lane, vector)
        sums.append(lane)
    return [_TileSums(operations, piece, factor, [largest, *sums])]


def _float_lanes(operations: Operations, values: Any, dtype: str) -> tuple[Any, list[Any]]:
    """The bits of the largest magnitude, which tell NaN and infinity, and the lanes."""
    size = number_type(dtype).itemsize
    bits = operations.bitcast(operations.cast(values, dtype), integer_name(dtype))
    integers = operations.without_negative_zero(bits, size)
    lanes = [operations.bit_field(integers, 16 * n, 16) for n in range(size // 2)] if size > 2 else [integers]
    return operations.largest_magnitude(bits, size), lanes


def _other_lanes(given: Array, dtype: str) -> tuple[int, list[Array]]:
    """Wider integers, complex numbers and rare floats are few and small, so they are summed on the host."""
    values = cast(given, dtype)
    is_lost = lost_in_cast(given, values)
    values = np.ascontiguousarray(values + 0 if values.dtype.kind == "c" else values)  # -0.0 + 0 is 0.0
    lanes = values[..., None].view("i1" if values.itemsize == 1 else "i2")
    return int(is_lost), list(np.moveaxis(lanes, -1, 0))
