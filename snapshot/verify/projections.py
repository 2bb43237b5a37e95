"""Random projections of tensors that a right sync may round: quantized ones, and those with LoRA adapters merged.

A projection is the sum of a tensor's values, each times one pseudo-random sign for each of its coordinates in the
rollout tensor. Like a checksum it adds up over shards. The mean squared difference of two tensors' projections
estimates their squared distance, so it tells rounding from a wrong layout. That of an adapter's product follows from
its factors alone, as (u A)(B v), so A and B may lie on other processes than their base.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from snapshot.core.copies import Box, Copy, box_shape, common_box, paired_axes, tiles, with_side, with_source
from snapshot.core.dtypes import FP8
from snapshot.core.quantization import BITS
from snapshot.planning.steps import Quantize
from snapshot.trainers.derived import Factor, Product
from snapshot.verify.quantized import packing_order
from snapshot.verify.sums import random_words
from snapshot.weights.numbers import NUMPY, Array, Operations
from snapshot.weights.tensor import Tensor

COUNT = 16  # projections of each part
BFLOAT16_NOISE = 2.0**-16 / 3  # the most variance that rounding adds, as a part of the squared value
_FP8_NOISE = 2.0**-8 / 3
_SIGN_AXES = 32  # signs come from other random words than the weights of checksums do


@lru_cache(maxsize=512)
def _signs(operations: Operations, axis: int, start: int, stop: int) -> Any:
    """[stop - start, COUNT]"""
    bits = random_words(_SIGN_AXES + axis, start, stop)[:, None] >> np.arange(COUNT) & 1
    return operations.constant((1 - 2 * bits).astype(np.float32))


def _unit_signs(box: Box, apart_from: Sequence[int]) -> Array:
    """The product of the signs of the other axes, each of which the box has one index of."""
    signs = [_signs(NUMPY, axis, start, start + 1)[0] for axis, (start, _) in enumerate(box) if axis not in apart_from]
    return np.asarray(math.prod(signs, start=np.ones(COUNT)))


class Accumulator:
    """Adds up vectors that were computed on any device, and waits for each device only once."""

    def __init__(self, count: int, width: int) -> None:
        self._totals = np.zeros((count, width))
        self._pending: dict[Operations, list[tuple[int, Any, Any]]] = defaultdict(list)

    def add(self, total: int, operations: Operations, vector: Any, factor: Any = 1.0) -> None:
        self._pending[operations].append((total, vector, factor))

    def totals(self) -> Array:
        for operations, pending in self._pending.items():
            for (total, _, factor), vector in zip(
                pending, operations.to_host([one[1] for one in pending]), strict=True
            ):
                self._totals[total] += vector * factor
        self._pending.clear()
        return self._totals


def project(operations: Operations, values: Any, copy: Copy) -> tuple[Any, Array]:
    """Of the float32 values of a copy's source box: a vector on their device, and what to multiply it by."""
    axes = [axis for _, axis in sorted(paired_axes(copy) or ())] or [0]
    signs = [_signs(operations, axis, *copy.target[axis]) for axis in axes]
    values = values.reshape([len(range(*copy.target[axis])) for axis in axes]) @ signs[-1]
    for of_axis in reversed(signs[:-1]):
        values = (values * of_axis).sum(-2)
    return values, _unit_signs(copy.target, axes) * (1 if copy.scale is None else copy.scale)


def float_tiles(tensor: Tensor, box: Box, dtype: str) -> Iterator[tuple[Box, Operations, Any]]:
    for tile in tiles(box, _tile_elements(tensor)):
        operations, values = tensor.native(tile)
        yield tile, operations, operations.cast(operations.bitcast(values, dtype), "float32")


def _tile_elements(tensor: Tensor) -> int:
    return NUMPY.tile_elements if tensor.local.on_host else Operations.tile_elements


class Measured(NamedTuple):
    """Of each part of a rollout rank. The last two are sums over its elements."""

    projections: Array
    squares: Array
    noise: Array  # the variance that its quantization adds


class RolloutProjector:
    def __init__(self, count: int) -> None:
        self._projections, self._squares, self._noise = (Accumulator(count, width) for width in (COUNT, 1, 1))

    def add(self, total: int, tensor: Tensor, box: Box, dtype: str) -> None:
        for tile, operations, values in float_tiles(tensor, box, dtype):
            self._add_values(total, operations, values, tile, 0)

    def add_quantized(self, total: int, tensor: Tensor, scales: Tensor, box: Box, step: Quantize) -> None:
        """`box` has whole rows of one matrix, in the tensor before it was quantized."""
        for tile in tiles(box, max(_tile_elements(tensor), box[-1][1])):
            if step.block is not None:
                self._add_values(total, *_from_fp8(tensor, scales, tile, step), tile, _FP8_NOISE)
                continue
            operations, steps = scales.native(tile[:-1])
            steps = operations.cast(steps, "float32").reshape([-1])
            values = _unpacked(tensor, tile, step) * steps.reshape([-1, 1])
            self._add_values(total, operations, values, tile, 0)
            self._noise.add(total, operations, steps @ steps, box[-1][1] / 12)  # an error is uniform within its step

    def _add_values(self, total: int, operations: Operations, values: Any, tile: Box, relative_noise: float) -> None:
        self._projections.add(total, operations, *project(operations, values, Copy(0, "", tile, "", tile)))
        flat = values.reshape([-1])
        squares = flat @ flat
        self._squares.add(total, operations, squares)
        if relative_noise:
            self._noise.add(total, operations, squares, relative_noise)

    def measured(self) -> Measured:
        totals = (one.totals().astype(np.float32) for one in (self._projections, self._squares, self._noise))
        projections, squares, noise = totals
        return Measured(projections, squares[:, 0], noise[:, 0])


def stored_boxes(box: Box, step: Quantize) -> tuple[Box, Box]:
    """Where a quantized tensor and its scales keep these rows. In wint8 and wint4, two stored rows hold a group."""
    first, last = box[-2]
    if step.block is not None:
        return box, (*box[:-2], (first // step.block[0], -(-last // step.block[0])), (0, step.scale_shape[-1]))
    group = 16 // BITS[step.method]
    return with_side(box, len(box) - 2, first // group * 2, -(-last // group) * 2), box[:-1]


def _from_fp8(tensor: Tensor, scales: Tensor, tile: Box, step: Quantize) -> tuple[Operations, Any]:
    operations, values = tensor.native(tile)
    rows, columns = (np.arange(*side) // length for side, length in zip(tile[-2:], step.block or (), strict=True))
    _, blocks = stored_boxes(tile, step)
    factors = operations.cast(scales.native(blocks)[1], "float32").reshape(box_shape(blocks)[-2:])
    factors = factors[:, operations.constant(columns)][operations.constant(rows - rows[0])]
    return operations, operations.cast(operations.bitcast(values, FP8), "float32").reshape(factors.shape) * factors


def _unpacked(tensor: Tensor, tile: Box, step: Quantize) -> Any:
    """The signed values of wint8 or wint4 as float32."""
    (first, last), (_, inputs), width = *tile[-2:], BITS[step.method]
    operations, stored = tensor.native(stored_boxes(tile, step)[0])
    byte, nibble = np.divmod(packing_order(inputs, width), 8 // width)
    stored = operations.cast(operations.bitcast(stored, "int8"), "int32").reshape([-1, 2 * inputs])
    stored = operations.integers(stored[:, operations.constant(byte)])
    values = operations.cast(operations.bit_field(stored, 0, width), "float32")
    if width == 4:
        high = operations.cast(operations.bit_field(stored, 4, 4), "float32")
        values = values + (high - values) * operations.constant(nibble.astype(np.float32))
    return values.reshape([-1, inputs])[first % (16 // width) :][: last - first] - 2.0 ** (width - 1)


def project_factor(tensor: Tensor, shards: Iterable[Box], factor: Factor, copy: Copy) -> Iterator[tuple[Box, Array]]:
    """Each box that these shards hold of a factor, with its [COUNT, rank] share. The copy's source is the product."""
    ranks = range(*factor.box[factor.rank_axis], factor.rank_step)
    target_axis = _target_axis(copy, factor.base_axis)
    for local in filter(None, (common_box(factor.box, shard) for shard in shards)):
        (first, last), (start, stop) = local[factor.rank_axis], local[factor.axis]
        taken = [position for position, index in enumerate(ranks) if first <= index < last]
        share = np.zeros((COUNT, len(ranks)))
        if not taken:  # the shard lies between two indices of an expert
            yield local, share
            continue
        operations, values = tensor.native(local)
        own_ranks = slice(ranks[taken[0]] - first, None, factor.rank_step)
        shift = copy.target[target_axis][0] - factor.box[factor.axis][0] if target_axis is not None else 0
        ones = np.ones((1, COUNT), np.float32)
        signs = (
            operations.constant(ones)
            if target_axis is None
            else _signs(operations, target_axis, start + shift, stop + shift)
        )
        if factor.rank_axis < factor.axis:
            values = operations.cast(values.reshape([last - first, stop - start])[own_ranks], "float32")
            share[:, taken] = operations.to_host([values @ signs])[0].T
        else:
            values = operations.cast(values.reshape([stop - start, last - first])[:, own_ranks], "float32")
            share[:, taken] = operations.to_host([signs.T @ values])[0]
        yield local, share


def product_signs(copy: Copy, product: Product) -> Array:
    """What the factors' shares leave out: the signs of the target's other axes, such as the expert's, and a scale."""
    axes = [axis for factor in (product.a, product.b) if (axis := _target_axis(copy, factor.base_axis)) is not None]
    return _unit_signs(copy.target, axes) * (1 if copy.scale is None else copy.scale)


def _target_axis(copy: Copy, source_axis: int) -> int | None:
    """None for an axis of which the copy takes one index."""
    return dict(paired_axes(copy) or ()).get(source_axis)


def products_of(copy: Copy, products: Iterable[Product]) -> Iterator[tuple[Copy, Product]]:
    return ((with_source(copy, product.box), product) for product in products)
