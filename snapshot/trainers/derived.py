"""A trainer's tensor that is computed from several stored ones: FP8 values times their scales, plus LoRA adapters.

It has the name, the shape and so the boxes of its base tensor. Any box of it follows from boxes of its ingredients.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from snapshot.core.copies import Box, Copy, box_shape, relative_to, slices, with_side
from snapshot.core.manifest import Shape

if TYPE_CHECKING:
    from snapshot.weights.numbers import Array

    # A box of a stored tensor, by its name, in a true number dtype.
    Read = Callable[[str, Box], Array]
    Window = tuple[int | slice, ...]  # the index of one matrix's elements in an array

# The most that rounding to a dtype changes a value, as a part of the value.
ROUNDING = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24, "float64": 2.0**-24}
_SMALLEST_FLOAT16 = 2.0**-24


class Scales(NamedTuple):
    """The base tensor is quantized. Each block of it is multiplied by one element of the tensor `name`."""

    name: str
    block: Shape  # a length for each axis of the base tensor
    shape: Shape  # of the scales, which may lack the axes that are one block long

    def box(self, box: Box) -> Box:
        blocks = tuple((a // side, -(-b // side)) for (a, b), side in zip(box, self.block, strict=True))
        return blocks[: len(self.shape)]


class Run(NamedTuple):
    """Outputs that lie next to each other both in the base matrix and in the adapter."""

    in_base: int
    in_adapter: int
    length: int


class Factor(NamedTuple):
    """The box of A or of B that goes into one product."""

    name: str
    box: Box
    rank_axis: int
    rank_step: int  # the product takes every so-many-th index of the box along its rank axis
    axis: int  # the other axis that is longer than 1
    base_axis: int  # the axis of the base tensor that `axis` runs along

    @property
    def box_to_read(self) -> Box:
        """Where the experts are interleaved, it is the same for all, so that one read serves them all."""
        start, stop = self.box[self.rank_axis]
        before = start % self.rank_step
        return with_side(self.box, self.rank_axis, start - before, stop + self.rank_step - 1 - before)

    def matrix(self, read: Read) -> Array:
        """As [length, rank], in the stored dtype."""
        values = read(self.name, self.box_to_read).swapaxes(self.rank_axis, -1)
        return values.reshape(-1, values.shape[-1])[:, self.box[self.rank_axis][0] % self.rank_step :: self.rank_step]


class Product(NamedTuple):
    """A matrix in the base tensor, or a run of its outputs, and the factors whose product is added to it."""

    box: Box
    a: Factor
    b: Factor


class Merge(NamedTuple):
    """Adds `scaling` times A B, as [in, out], to a base matrix, or to matrices of a stack of experts."""

    a: str  # [in, rank]
    b: str  # [rank, out]
    rank: int
    scaling: float
    out_in: bool  # A and B are stored transposed, as peft does
    base_out_in: bool
    runs: tuple[Run, ...]  # several where only one of the two fuses q, k and v, or each does in its own order
    # How many experts A and B hold. Paddle's have a leading axis for them. peft's A is [experts * rank, in], and its B
    # is [out, rank * experts], with the expert as the fastest index.
    experts: int | None = None
    expert: int | None = None  # where only one of the adapter and the base is a stack: the other's place in it

    def factors(self, box: Box) -> Iterator[Product]:
        """For each matrix and each run that a box of the base meets."""
        inputs_axis, outputs_axis = (len(box) - 1, len(box) - 2) if self.base_out_in else (len(box) - 2, len(box) - 1)
        start, stop = box[outputs_axis]
        for expert, matrix in self._matrices(box):
            for in_base, in_adapter, length in self.runs:
                first, last = max(start, in_base), min(stop, in_base + length)
                if first < last:
                    outputs = (first - in_base + in_adapter, last - in_base + in_adapter)
                    a, b = self._stored(expert, box[inputs_axis], outputs)
                    yield Product(
                        with_side(matrix, outputs_axis, first, last),
                        Factor(self.a, *a, inputs_axis),
                        Factor(self.b, *b, outputs_axis),
                    )

    def _matrices(self, box: Box) -> list[tuple[int, Box]]:
        if len(box) == 2:
            return [(self.expert or 0, box)]
        slots = [slot for slot in range(*box[0]) if self.expert in (None, slot)]
        return [(slot, with_side(box, 0, slot, slot + 1)) for slot in slots]

    def _stored(
        self, expert: int, inputs: tuple[int, int], outputs: tuple[int, int]
    ) -> list[tuple[Box, int, int, int]]:
        """For A and for B: the box, the rank's axis and step, and the other axis."""
        if self.out_in:
            step, expert = (self.experts, expert) if self.experts else (1, 0)
            rows, columns = (
                (expert * self.rank, (expert + 1) * self.rank),
                (expert, expert + (self.rank - 1) * step + 1),
            )
            return [((rows, inputs), 0, 1, 1), ((outputs, columns), 1, step, 0)]
        stack, ranks = ((expert, expert + 1),) if self.experts else (), (0, self.rank)
        row, column = len(stack), len(stack) + 1
        return [((*stack, inputs, ranks), column, 1, row), ((*stack, ranks, outputs), row, 1, column)]


@dataclass(frozen=True)
class Derivation:
    name: str  # of the base tensor
    scales: Scales | None = None
    merges: tuple[Merge, ...] = ()

    @property
    def label(self) -> str:
        """What a sender's copies call it. No trainer has that name, so none can copy the base by mistake."""
        return f"{'merged' if self.merges else 'dequantized'}({self.name})"

    @property
    def others(self) -> list[str]:
        """The stored tensors that it is computed from, beside the base."""
        return [*([self.scales.name] if self.scales else []), *(half for one in self.merges for half in (one.a, one.b))]

    def needs(self, box: Box) -> list[tuple[str, Box]]:
        """All that `read` is asked for to compute this box."""
        needs = [(self.name, box), *([(self.scales.name, self.scales.box(box))] if self.scales else [])]
        for merge in self.merges:
            needs += [(half.name, half.box_to_read) for _, a, b in merge.factors(box) for half in (a, b)]
        return list(dict.fromkeys(needs))

    def base(self, box: Box, read: Read) -> Array:
        """The values without the adapters."""
        values = read(self.name, box)
        if self.scales is None:
            return values
        import numpy as np

        scales = read(self.scales.name, self.scales.box(box)).astype(np.float32)
        scales = scales.reshape(scales.shape + (1,) * (len(box) - scales.ndim))
        for axis, ((start, stop), side) in reversed(list(enumerate(zip(box, self.scales.block, strict=True)))):
            if scales.shape[axis] > 1:
                scales = scales.take(np.arange(start, stop) // side - start // side, axis)
        numbers = np.arange(256, dtype=np.uint8).view(values.dtype).astype(np.float32).take(values.view(np.uint8))
        numbers *= scales
        return numbers

    def values(self, box: Box, read: Read) -> Array:
        """As float32."""
        values = self.base(box, read).astype("float32", copy=self.scales is None)
        for window, delta, _ in self._deltas(box, read, with_error=False):
            values[window] += delta
        return values

    def bounds(self, box: Box, read: Read) -> tuple[Array, Array]:
        """The least and the greatest float32 values that a right merge can give, before the sync's own cast.

        A merge may round the product, the scaled product and the sum, each to the trainer's dtype. peft merges
        several adapters one by one, and so rounds the sum after each.
        """
        import numpy as np

        from snapshot.weights.numbers import number_type

        base = self.base(box, read)
        dtype = number_type("bfloat16") if self.scales else base.dtype
        low, high = base.astype(np.float32), base.astype(np.float32)
        deltas = list(self._deltas(box, read, with_error=True, base_dtype=dtype.name))
        for window, delta, error in deltas:
            if self.scales:  # the dequantized base may be rounded too
                error += np.abs(base[window]) * np.float32(ROUNDING[dtype.name])
            low[window] += delta - error
            high[window] += delta + error
        if len(self.merges) > 1 and len(deltas) > 1:
            slack = _earlier_roundings(base, deltas, dtype.name)
            low, high = low - slack, high + slack
        np.minimum(low, low.astype(dtype).astype(np.float32), out=low)
        np.maximum(high, high.astype(dtype).astype(np.float32), out=high)
        return low, high

    def as_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"base": self.name}
        if self.scales:
            fields |= {"scales": self.scales.name, "block": list(self.scales.block)}
        if self.merges:
            fields["adapters"] = [
                merge._asdict() | {"runs": [run._asdict() for run in merge.runs]} for merge in self.merges
            ]
        return fields

    def _deltas(
        self, box: Box, read: Read, *, with_error: bool, base_dtype: str = "float32"
    ) -> Iterator[tuple[Window, Array, Any]]:
        for merge in self.merges:
            for product in merge.factors(box):
                a, b = product.a.matrix(read), product.b.matrix(read)
                dtypes = (a.dtype.name, b.dtype.name, base_dtype)
                a, b = a.astype("float32"), b.astype("float32")
                left, right = (b, a.T) if merge.base_out_in else (a, b.T)
                delta: Array = left @ right
                delta *= merge.scaling
                error = None
                if with_error:
                    # A float32 sum of `rank` terms, here and in the trainer, is exact only relative to their sizes.
                    error = abs(left) @ (abs(right) * (2 * (merge.rank + 2) * ROUNDING["float32"] * abs(merge.scaling)))
                    error += abs(delta) * (2.01 * max(ROUNDING[dtype] for dtype in dtypes))
                    if "float16" in dtypes:  # it has few exponents, so a small product loses more
                        error += (delta != 0) * (_SMALLEST_FLOAT16 * (1 + abs(merge.scaling)) / 2)
                *slot, rows, columns = slices(relative_to(product.box, box))
                yield (*(side.start for side in slot), rows, columns), delta, error


def _earlier_roundings(base: Array, deltas: list[tuple[Window, Array, Any]], dtype: str) -> Array:
    """The most that rounding the sum after each adapter but the last moves a value, in whatever order they come."""
    import numpy as np

    largest = np.abs(base.astype(np.float32))
    for window, delta, error in deltas:
        largest[window] += abs(delta) + error
    one_rounding = largest * np.float32(1.01 * ROUNDING[dtype]) + np.float32(_SMALLEST_FLOAT16 * (dtype == "float16"))
    total, least = np.zeros_like(largest), np.full_like(largest, np.inf)
    for window, delta, error in deltas:
        moved = np.minimum(one_rounding[window], abs(delta) + error)  # at worst the sum is rounded back to what it was
        total[window] += moved
        least[window] = np.minimum(least[window], np.where(delta == 0, np.inf, moved))
    return np.asarray(np.maximum(total - least, 0))


def labelled(copies: list[Copy], derived: Mapping[str, Derivation]) -> list[Copy]:
    """The copies as a sender gets them."""
    return [copy._replace(name=derived[copy.name].label) if copy.name in derived else copy for copy in copies]


def scale_copies(
    derived: Mapping[str, Derivation], copies: Sequence[Copy], shape: Shape, block: tuple[int, int], scale_key: str
) -> list[Copy] | None:
    """Where each block of an FP8 rollout tensor lies in one block of the trainer's, the copies that fill its scales.

    The tensor's own copies then take the stored values as they are. None when it must be quantized anew.
    """
    of_scales = []
    for copy in copies:
        derivation = derived.get(copy.name)
        scales = derivation.scales if derivation and not derivation.merges else None
        if scales is None or copy.scale is not None or len(scales.shape) != len(copy.source):
            return None
        order = -1 if copy.transpose else 1
        source, target = copy.source[-2:][::order], copy.target[-2:]
        if scales.block[-2:][::order] != block or box_shape(source) != box_shape(target):
            return None
        for (first, _), (start, stop), side, length in zip(source, target, block, shape[-2:], strict=True):
            if first % side or start % side or (stop % side and stop != length):
                return None
        blocks = Scales(scale_key, (*(1,) * (len(shape) - 2), *block), shape).box(copy.target)
        of_scales.append(copy._replace(key=scale_key, target=blocks, name=scales.name, source=scales.box(copy.source)))
    return of_scales or None
