"""Carries a plan out on the host: the trainer's tensors in, each rank's arrays out, one matrix at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from snapshot.core.copies import Box, Copy, box_shape, box_size
from snapshot.core.dtypes import FP8
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.planning.plan import Plan, Target
from snapshot.planning.route import Matrix, Route
from snapshot.planning.steps import Quantize
from snapshot.sending.quantizers import quantize
from snapshot.sending.reader import TrainerReader, in_target
from snapshot.trainers.derived import scale_copies
from snapshot.weights.numbers import Array, assign, cast, lost_in_cast, number_type, widen, window
from snapshot.weights.tensor import Tensor, naming


class Converted(NamedTuple):
    """A rank's tensor, or one expert of it. The array may be a view of the trainer's."""

    rank: int
    key: str
    position: int | None  # in the rank's stack
    array: Array


def stored_forms(plan: Plan, rank: int) -> dict[str, tuple[Shape, str]]:
    """The shape and dtype of each array that the rank gets. It gets none for what its engine fills by itself."""
    sent = (target for target in plan.of_rank(rank) if target.is_sent)
    return {target.key: (target.parameter.shape or (), target.dtype) for target in sent}


def matrices_of(targets: Iterable[Target], ranks: Sequence[int]) -> Iterator[tuple[Target, Route, Matrix]]:
    """A stack goes expert by expert, each to all ranks, so that each of the trainer's tensors is read once."""
    for target in targets:
        if route := target.resolved_route:
            matrices = [matrix for rank in ranks if rank in target.ranks for matrix in route.matrices(rank)]
            yield from ((target, route, one) for one in sorted(matrices, key=lambda matrix: matrix.position or 0))


def convert_matrices(reader: TrainerReader, targets: Iterable[Target], ranks: Sequence[int]) -> Iterator[Converted]:
    """Each matrix of these targets on these ranks, followed by its scales if it is quantized."""
    last = None
    for target, route, matrix in reader.prefetched(matrices_of(targets, ranks), lambda item: item[2].copies):
        if target is not last:
            reader.local.release()
            last = target
        if (step := target.step(Quantize)) is None:
            array = _filled(reader, route.shape, target.dtype, matrix, matrix.copies, reader.values)
            yield Converted(matrix.rank, target.key, matrix.position, array)
            continue
        with naming(f"{target.key}, for rank {matrix.rank}"):
            values, scales = _quantized(reader, route.shape, step, matrix)
        yield Converted(matrix.rank, target.key, matrix.position, values)
        yield Converted(matrix.rank, step.scale_key, matrix.position, scales)


def convert_tensors(reader: TrainerReader, targets: Iterable[Target], rank: int) -> Iterator[tuple[str, Array]]:
    """Each key with an array of its own."""
    shapes = reader.plan.manifest.views[rank].parameters
    stacks: dict[str, Array] = {}
    for _, key, position, array in convert_matrices(reader, targets, [rank]):
        if position is None:
            yield key, array if array.flags.owndata else array.copy()
            continue
        if position == 0:
            stacks[key] = np.empty(shapes[key].shape or (), array.dtype)
        assign(stacks[key][position, ...], array)
        if position == len(stacks[key]) - 1:
            yield key, stacks.pop(key)


class _AsConverted(Tensor):
    in_file = True  # as with a file, every read is work, and so it is cached

    def __init__(self, reader: TrainerReader, target: Target, rank: int, key: str, shape: Shape, dtype: str) -> None:
        self.shape, self.dtype = shape, dtype
        self._make: Callable[[], Array] = lambda: dict(convert_tensors(reader, [target], rank))[key]

    def _read_bits(self, box: Box) -> Array:
        return window(self._make(), box)


def as_converted(reader: TrainerReader, rank: int) -> dict[str, Tensor]:
    """What a rank holds once the plan is carried out. The values of each tensor are made when they are read."""
    tensors: dict[str, Tensor] = {}
    for target in (target for target in reader.plan.of_rank(rank) if target.resolved_route):
        forms = [(target.key, target.parameter.shape or (), target.dtype)]
        forms += [(step.scale_key, step.scale_shape, step.scale_dtype)] if (step := target.step(Quantize)) else []
        tensors |= {form[0]: _AsConverted(reader, target, rank, *form) for form in forms}
    return tensors


def _quantized(reader: TrainerReader, shape: Shape, step: Quantize, matrix: Matrix) -> tuple[Array, Array]:
    copies = matrix.copies
    # Where an FP8 trainer's blocks are the rank's too, its values go as they are: quantizing again would lose more.
    is_fp8 = all(reader.stored_dtype(copy.name) == FP8 for copy in copies)
    if (
        step.block
        and is_fp8
        and (blocks := scale_copies(reader.plan.derived, copies, shape, step.block, step.scale_key))
    ):

        def stored(copy: Copy) -> Array:
            return in_target(reader.read(copy.name, copy.source), copy)

        values = _filled(reader, shape, FP8, matrix, copies, stored)
        return values, _filled(reader, step.scale_shape, step.scale_dtype, matrix, blocks, stored)
    # FastDeploy casts a weight to the model's dtype before it quantizes; a weight-only scale has that dtype.
    values = _filled(reader, shape, "float32" if step.block else step.scale_dtype, matrix, copies, reader.values)
    return quantize(values, step.method, step.block, step.scale_dtype, arch=step.arch)


def _filled(
    reader: TrainerReader,
    shape: Shape,
    dtype: str,
    matrix: Matrix,
    copies: list[Copy],
    values_of: Callable[[Copy], Array],
) -> Array:
    """The tensor that the copies fill; of a stack, their one expert."""
    stacked = matrix.position is not None
    shape, boxes = shape[stacked:], [copy.target[stacked:] for copy in copies]
    is_covered = sum(map(box_size, boxes)) == math.prod(shape)
    array = (np.empty if is_covered else np.zeros)(shape, number_type(dtype))
    for copy, box in zip(copies, boxes, strict=True):
        given = values_of(copy).reshape(box_shape(box))
        # What was sent to a loader is only replayed, so that the comparison can report it.
        values = cast(given, dtype) if reader.plan.trainer.origin.for_loader else checked_cast(given, dtype, copy.name)
        if is_covered and len(copies) == 1 and values.flags.c_contiguous:
            return values.view()
        assign(window(array, box), values)
    return array


def checked_cast(given: Array, dtype: str, name: str) -> Array:
    values = cast(given, dtype)
    if not lost_in_cast(given, values):
        return values
    if not np.isfinite(widen(given)).all():
        raise SnapshotError(f"the trainer's {name} contains NaN or infinity. Has the training diverged?")
    raise SnapshotError(f"the trainer's {name} has values that overflow {dtype}")
