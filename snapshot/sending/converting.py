"""Carries a plan out on the host: the trainer's tensors in, each rank's arrays out, a matrix or less at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from snapshot.core.copies import (
    Box,
    Copy,
    box_shape,
    box_size,
    common_box,
    full_box,
    paired_axes,
    relative_to,
    tiles,
    with_side,
    with_target,
)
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
from snapshot.weights.threads import Job, in_threads

Pieces = list[tuple[Copy, Array]]  # copies, each with the values that it puts into its target

_TILE = 1 << 21  # elements that are converted at a time for a file, few enough to stay in the processor's cache


class Converted(NamedTuple):
    """A slice of a rank's tensor. Those of one tensor come in row-major order."""

    rank: int
    key: str
    box: Box
    array: Array  # it may be a view of the trainer's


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
    return (converted for job in _jobs(reader, targets, ranks, in_tiles=False) for converted in job.run())


def convert_tiles(reader: TrainerReader, targets: Iterable[Target], ranks: Sequence[int]) -> Iterator[Converted]:
    """The same in smaller slices, which threads make ahead of the caller. The trainer must be in files."""
    return (converted for result in in_threads(_jobs(reader, targets, ranks, in_tiles=True)) for converted in result)


def convert_tensors(reader: TrainerReader, targets: Iterable[Target], rank: int) -> Iterator[tuple[str, Array]]:
    """Each key with an array of its own."""
    parameters = reader.plan.manifest.views[rank].parameters
    stacks: dict[str, Array] = {}
    for _, key, box, array in convert_matrices(reader, targets, [rank]):
        shape = parameters[key].shape or ()
        if array.shape == shape:
            yield key, array if array.flags.owndata else array.copy()
            continue
        expert = box[0][0]
        if expert == 0:
            stacks[key] = np.empty(shape, array.dtype)
        assign(window(stacks[key], box), array)
        if expert == shape[0] - 1:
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


def _jobs(
    reader: TrainerReader, targets: Iterable[Target], ranks: Sequence[int], *, in_tiles: bool
) -> Iterator[Job[list[Converted]]]:
    """The trainer is read here. A job only casts and arranges what was read, so any thread can run it."""
    previous = None
    for target, route, matrix in reader.prefetched(matrices_of(targets, ranks), lambda item: item[2].copies):
        if target is not previous:
            reader.local.release()
            previous = target
        if step := target.step(Quantize):
            with naming(f"{target.key}, for rank {matrix.rank}"):
                quantized = _quantized(reader, target, route.shape, step, matrix)
            yield Job(quantized.copy, kept_bytes=quantized[0].array.nbytes)
            continue
        # A merge is computed whole, since a matrix product's rounding depends on how it is sliced.
        can_be_sliced = in_tiles and not target.is_computed and None not in map(paired_axes, matrix.copies)
        whole = _box_of(matrix, route.shape)
        for box in tiles(whole, _TILE) if can_be_sliced and box_size(whole) else [whole]:
            pieces = [(copy, reader.values(copy)) for copy in _copies_into(box, matrix.copies)]
            size = box_size(box) * number_type(target.dtype).itemsize
            yield Job(partial(_converted, reader.plan, matrix.rank, target, box, pieces), size, size)


def _box_of(matrix: Matrix, shape: Shape) -> Box:
    """Where the matrix lies in a tensor of this shape."""
    box = full_box(shape)
    return box if matrix.position is None else with_side(box, 0, matrix.position, matrix.position + 1)


def _copies_into(box: Box, copies: Iterable[Copy]) -> list[Copy]:
    return [with_target(copy, part) for copy in copies if (part := common_box(copy.target, box)) is not None]


def _converted(plan: Plan, rank: int, target: Target, box: Box, pieces: Pieces) -> list[Converted]:
    return [Converted(rank, target.key, box, _filled(plan, box, target.dtype, pieces))]


def _quantized(reader: TrainerReader, target: Target, shape: Shape, step: Quantize, matrix: Matrix) -> list[Converted]:
    plan, copies = reader.plan, matrix.copies
    box, scale_box = _box_of(matrix, target.parameter.shape or ()), _box_of(matrix, step.scale_shape)

    def as_stored(copies: list[Copy]) -> Pieces:
        return [(copy, in_target(reader.read(copy.name, copy.source), copy)) for copy in copies]

    # Where an FP8 trainer's blocks are the rank's too, its values go as they are: quantizing again would lose more.
    is_fp8 = all(reader.stored_dtype(copy.name) == FP8 for copy in copies)
    if step.block and is_fp8 and (blocks := scale_copies(plan.derived, copies, shape, step.block, step.scale_key)):
        values = _filled(plan, box, FP8, as_stored(copies))
        scales = _filled(plan, scale_box, step.scale_dtype, as_stored(blocks))
    else:
        # FastDeploy casts a weight to the model's dtype before it quantizes; a weight-only scale has that dtype.
        dtype = "float32" if step.block else step.scale_dtype
        weight = _filled(plan, _box_of(matrix, shape), dtype, [(copy, reader.values(copy)) for copy in copies])
        values, scales = quantize(weight.reshape(shape[-2:]), step.method, step.block, step.scale_dtype, arch=step.arch)
    return [
        Converted(matrix.rank, target.key, box, values.reshape(box_shape(box))),
        Converted(matrix.rank, step.scale_key, scale_box, scales.reshape(box_shape(scale_box))),
    ]


def _filled(plan: Plan, box: Box, dtype: str, pieces: Pieces) -> Array:
    """A box of a rollout tensor. What no piece fills is zero."""
    is_covered = sum(box_size(copy.target) for copy, _ in pieces) == box_size(box)
    array = (np.empty if is_covered else np.zeros)(box_shape(box), number_type(dtype))
    for copy, given in pieces:
        # What was sent to a loader is only replayed, so that the comparison can report it.
        values = cast(given, dtype) if plan.trainer.origin.for_loader else checked_cast(given, dtype, copy.name)
        if copy.target == box and values.flags.c_contiguous:
            return values.view()
        assign(window(array, relative_to(copy.target, box)), values)
    return array


def checked_cast(given: Array, dtype: str, name: str) -> Array:
    values = cast(given, dtype)
    if not lost_in_cast(given, values):
        return values
    if not np.isfinite(widen(given)).all():
        raise SnapshotError(f"the trainer's {name} contains NaN or infinity. Has the training diverged?")
    raise SnapshotError(f"the trainer's {name} has values that overflow {dtype}")
