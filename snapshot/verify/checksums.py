"""What one process says of the tensors that it holds, of either side. It needs nothing from any other process."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from snapshot.core.copies import Box, Copy, full_box, paired_axes, parts_within
from snapshot.core.dtypes import is_float, number_name
from snapshot.core.manifest import View
from snapshot.core.progress import track
from snapshot.planning.plan import Plan
from snapshot.sending.reader import CachedFiles, TrainerReader
from snapshot.verify.parts import Entry, Parts, boxes_of
from snapshot.verify.projections import Measured, RolloutProjector, stored_boxes
from snapshot.verify.rounded import TrainerProjections, trainer_projections
from snapshot.verify.sums import MODULUS, Piece, coverage, take_checksums
from snapshot.verify.zeros import zero_weights
from snapshot.weights.numbers import Array
from snapshot.weights.tensor import Tensor, Weights, naming


class ShardSum(NamedTuple):
    """The checksum of what one process holds of a tensor. Replicas have the same coverage."""

    coverage: int
    checksum: int | None  # None for NaN or infinity


class TrainerChecksums(NamedTuple):
    process: int
    parts: Array  # the numbers of the parts that it has a share in; the next three have an element for each
    coverage: Array
    sums: Array
    valid: Array
    by_name: Mapping[str, ShardSum]  # of the replicated tensors from which values are computed
    projections: TrainerProjections | None  # None if no tensor is quantized or merged
    zeros: str | None  # why its weights cannot be a trained model's


class RolloutChecksums(NamedTuple):
    rank: int
    process: int
    sums: Array  # for each part of the rank
    valid: Array
    measured: Measured | None
    absent: Mapping[str, str]  # the keys that it cannot speak for, with the reason


class TrainerShare(NamedTuple):
    """The work of one process of the trainer. It follows from the layouts alone, so it serves every step."""

    process: int
    pieces: list[Piece]
    parts: Array
    coverage: Array
    replicated: list[str]


def trainer_share(plan: Plan, parts: Parts, process: int, *, is_alone: bool = False) -> TrainerShare:
    """A process that has planned alone does not know which of its shards have replicas."""
    local_boxes = {name: boxes for name, meta in plan.trainer.tensors.items() if (boxes := meta.boxes_of(process))}
    totals: dict[int, int] = {}  # for the number of a part, its index among the results
    covered: list[int] = []
    pieces = []
    for entry in parts.entries:
        target = plan.target(entry.key, entry.ranks[0])
        if (
            (route := target.resolved_route) is None
            or target.is_computed
            or local_boxes.keys().isdisjoint(target.sources)
        ):
            continue
        for copy in route.copies_with_padding(entry.ranks[0]) or route.copies(entry.ranks[0]):
            for index, piece in (pair for local in _local_parts(copy, local_boxes) for pair in entry.grid.split(local)):
                if (total := totals.setdefault(entry.first + index, len(totals))) == len(covered):
                    covered.append(0)
                covered[total] = (covered[total] + coverage(piece.target)) % MODULUS
                pieces.append(Piece(total, piece, number_name(plan.trainer.stored(copy.name).dtype), target.dtype))
    pieces.sort(key=lambda piece: (piece.copy.name, piece.copy.source))  # so that a file is read once for all ranks
    computed = {name for target in plan if target.is_computed for name in plan.stored_sources_of(target)}
    replicated = [
        name
        for name in sorted(computed)
        if any(process in owners and (is_alone or len(owners) > 1) for _, owners in plan.trainer.stored(name).shards)
    ]
    return TrainerShare(process, pieces, np.array(list(totals), np.int32), np.array(covered, np.uint64), replicated)


def _local_parts(copy: Copy, local_boxes: Mapping[str, list[Box]]) -> Iterator[Copy]:
    """A copy that merges or splits axes gets no checksum, and is left to a comparison of values."""
    if copy.name in local_boxes and paired_axes(copy) is not None:
        yield from parts_within(copy, local_boxes[copy.name])


def trainer_checksums(reader: TrainerReader, parts: Parts, share: TrainerShare) -> TrainerChecksums:
    pieces = track(share.pieces, "Checksumming the trainer's tensors", len(share.pieces))
    sums, valid = take_checksums(pieces, reader.weights, "the trainer's", len(share.parts))
    by_name = {name: shard_sum(name, reader.weights[name]) for name in share.replicated}
    is_computed = any(target.is_computed and target.resolved_route for target in reader.plan)
    projected = trainer_projections(reader, parts, share.process) if is_computed else None
    zeros = zero_weights(reader.plan, reader.weights)
    return TrainerChecksums(share.process, share.parts, share.coverage, sums, valid, by_name, projected, zeros)


def shard_sum(name: str, tensor: Tensor, *, transposed: bool = False, as_float32: bool = False) -> ShardSum:
    """Of a trainer's tensor in its own coordinates."""
    stored = number_name(tensor.dtype)
    dtype = "float32" if as_float32 and is_float(stored) and stored != "float64" else stored
    boxes = [full_box(tensor.shape)] if tensor.meta.shape is None else [shard.box for shard in tensor.meta.shards]
    copies = [Copy(0, name, box[::-1] if transposed else box, name, box, transposed) for box in boxes]
    sums, valid = take_checksums((Piece(0, copy, stored, dtype) for copy in copies), {name: tensor}, "the trainer's", 1)
    return ShardSum(sum(coverage(copy.target) for copy in copies) % MODULUS, int(sums[0]) if valid[0] else None)


def add_shards(shards: Iterable[ShardSum]) -> ShardSum:
    """Each replica counts once. There is no checksum if replicas disagree."""
    distinct = set(shards)
    coverages, checksums = {one.coverage for one in distinct}, [one.checksum for one in distinct]
    is_sound = len(coverages) == len(distinct) and None not in checksums
    return ShardSum(sum(coverages) % MODULUS, sum(filter(None, checksums)) % MODULUS if is_sound else None)


def with_aliases(view: View, weights: Weights) -> Weights:
    """An alias need not be given, since its tensor is there under another key."""
    given = {key: sorted(aliases & weights.keys()) for key, aliases in view.ties().items()}
    return {**{key: weights[aliases[0]] for key, aliases in given.items() if aliases}, **weights}


def rollout_checksums(
    parts: Parts, weights: Weights, rank: int, process: int, projected: Container[str] | None
) -> RolloutChecksums:
    """`projected` are the keys whose values may be rounded. None is for every matrix, since any may have an adapter."""
    entries, numbers, starts = parts.of_rank(rank)
    absent, pieces, rounded = {}, [], []
    for entry, start in zip(entries, starts.tolist(), strict=True):
        if reason := _why_absent(entry, weights):
            absent[entry.key] = reason
        elif entry.is_summed:
            pieces += _pieces(entry, start, rank)
            is_matrix = is_float(entry.dtype) and len(entry.grid.shape) > 1
            if (entry.quantize or is_matrix) and (projected is None or entry.key in projected):
                rounded.append((entry, start))
    shown = track(pieces, f"Checksumming rank {rank}'s tensors", len(pieces))
    sums, valid = take_checksums(shown, weights, "the rollout model's", len(numbers))
    measured = _measure(rounded, CachedFiles(weights, 2), len(numbers)) if rounded else None
    return RolloutChecksums(rank, process, sums, valid, measured, absent)


def _pieces(entry: Entry, start: int, rank: int) -> list[Piece]:
    """A quantized part's checksum is of its bytes and scales, and is compared only with its own earlier ones."""
    pieces = []
    for total, box in enumerate(boxes_of(entry.grid), start):
        stored = [(entry.key, box, entry.dtype)]
        if step := entry.quantize:
            values, scales = stored_boxes(box, step)
            stored = [(entry.key, values, entry.dtype), (step.scale_key, scales, step.scale_dtype)]
        pieces += [Piece(total, Copy(rank, key, box, key, box), dtype, dtype) for key, box, dtype in stored]
    return pieces


def _measure(entries: Iterable[tuple[Entry, int]], weights: Weights, count: int) -> Measured:
    projector = RolloutProjector(count)
    for entry, start in entries:
        with naming(f"the rollout model's {entry.key}"):
            for total, box in enumerate(boxes_of(entry.grid), start):
                if step := entry.quantize:
                    projector.add_quantized(total, weights[entry.key], weights[step.scale_key], box, step)
                else:
                    projector.add(total, weights[entry.key], box, entry.dtype)
    return projector.measured()


def _why_absent(entry: Entry, weights: Weights) -> str | None:
    wanted = [("it", entry.key, entry.shape, entry.dtype)]
    wanted += [("its scale", step.scale_key, step.scale_shape, step.scale_dtype)] if (step := entry.quantize) else []
    for what, key, shape, dtype in wanted:
        if key not in weights:
            return f"{what} was not sent"
        if weights[key].shape != shape:
            return f"{what} was sent in the wrong shape"
        if not (weights[key].stands_for(dtype) or (step and step.block and weights[key].dtype == "int8")):
            return f"{what} was sent in the wrong dtype"
    return None
