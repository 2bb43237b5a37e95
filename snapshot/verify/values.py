"""Comparisons that need both sides' values: of tensors that a right sync may round, and to name a mistake."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snapshot.core.copies import Copy, box_size, full_box, paired_axes, parts_within, with_side, with_source
from snapshot.core.progress import track
from snapshot.planning.plan import Cause, Target
from snapshot.planning.route import Matrix, Route
from snapshot.planning.steps import Quantize
from snapshot.sending.converting import matrices_of
from snapshot.sending.reader import CachedFiles, TrainerReader
from snapshot.verify.faults import Fault, name_misplaced_experts
from snapshot.verify.mistakes import ALL_ZEROS, Expectation, MistakeFinder
from snapshot.verify.quantized import received_quantized
from snapshot.verify.received import Received, matrix_shape
from snapshot.weights.numbers import Array, cast, number_type, widen
from snapshot.weights.tensor import Weights, naming

KeyOnRank = tuple[str, int]
_BAND = 1 << 21  # elements that are compared at a time
_SAMPLED_BANDS = 4
_VOCABULARY = re.compile(r"embed|head|wte")


@dataclass(frozen=True)
class RowSample:
    """One run of rows in `step` of each copy, and at least one. `step` + 1 turns in a row cover every row."""

    step: int = 1
    turn: int = 0

    def bands(self, copy: Copy) -> Iterator[Copy]:
        axes = paired_axes(copy)
        if axes is None or len(axes) < 2:
            yield copy
            return
        axis = axes[0][0]
        first, last = copy.source[axis]
        most = max(1, _BAND * (last - first) // box_size(copy.source))
        height = max(1, min(most, (last - first) // (self.step * _SAMPLED_BANDS))) if self.step > 1 else most
        starts = range(first, last, height)
        step = min(self.step, len(starts))
        # Each round starts a run earlier. Else a job that checks two replicas in turn would see half the rows of each.
        for start in starts[(self.turn - self.turn // step) % step :: step]:
            yield with_source(copy, with_side(copy.source, axis, start, min(start + height, last)))


class Agreement(NamedTuple):
    agrees: dict[KeyOnRank, bool]
    like_frozen: set[str]  # keys that agree with their LoRA adapters merged and without


class ValueComparer:
    def __init__(self, reader: TrainerReader, rollouts: Mapping[int, Weights]) -> None:
        """`rollouts` are the rollout ranks that this process holds."""
        self.reader, self.plan = reader, reader.plan
        self.rollouts = {rank: CachedFiles(weights, 2) for rank, weights in rollouts.items()}

    def compare(self, ranks_of_keys: Mapping[str, list[int]], sample: RowSample) -> Agreement:
        agrees = {(key, rank): True for key, ranks in ranks_of_keys.items() for rank in ranks}
        like_frozen = set()
        work = (
            (target, route, matrix, [band for copy in matrix.copies for band in self._bands(copy, sample)])
            for key in track(ranks_of_keys, "Comparing values", len(ranks_of_keys))
            for target, route, matrix in matrices_of(self.plan.targets[key], ranks_of_keys[key])
        )
        for target, route, matrix, bands in self.reader.prefetched(work, lambda item: item[3]):
            if agrees[target.key, matrix.rank]:
                received, expected = self._received(target, matrix), Expectation(self.reader, route, matrix)
                is_right = all(received.fits(expected.pieces([band])) for band in bands)
                if not (is_right and (received.fits(expected.padding()) or expected.is_met_by(received))):
                    agrees[target.key, matrix.rank] = False
                elif expected.is_merged and all(received.fits(expected.pieces([band], frozen=True)) for band in bands):
                    like_frozen.add(target.key)
        return Agreement(agrees, like_frozen)

    def _bands(self, copy: Copy, sample: RowSample) -> Iterator[Copy]:
        """A sample has rows of each of the trainer's shards."""
        if sample.step == 1 or not paired_axes(copy):
            return sample.bands(copy)
        shards = (shard.box for shard in self.plan.trainer.stored(copy.name).shards)
        return (band for piece in parts_within(copy, shards) for band in sample.bands(piece))

    def explain(self, key: str, ranks: list[int], *, looks_elsewhere: bool = False) -> dict[int, list[Fault]]:
        """What is wrong on each rank. `looks_elsewhere` searches the trainer's other tensors too, which is slow."""
        faults: dict[int, list[Fault]] = {rank: [] for rank in ranks}
        finder = MistakeFinder(self.reader, looks_elsewhere)
        for target, route, matrix in matrices_of(self.plan.targets[key], ranks):
            faults[matrix.rank] += finder.faults(target, self._received(target, matrix), route, matrix)
        self.reader.local.release()
        return {rank: name_misplaced_experts(self.plan.target(key, rank).spec, faults[rank]) for rank in ranks}

    def look_at_unresolved(self, target: Target, ranks: list[int]) -> dict[int, list[Fault]]:
        """A tensor that cannot be compared still fails if it is no rank's shard, or is all zeros."""
        cause = target.unresolved and target.unresolved.cause
        if cause is Cause.UNKNOWN_RANK and target.route:
            return {rank: self._unless_any_ranks(target, target.route, rank) for rank in ranks}
        if cause is not Cause.UNKNOWN_LAYOUT or not target.sources:
            return {}
        blank = [rank for rank in ranks if not widen(self._read(rank, target.key, None)).any()]
        shapes = {name: self.plan.trainer.stored(name).shape or () for name in target.sources if blank}
        filled = sum(np.count_nonzero(self.reader.read(name, full_box(shape))) for name, shape in shapes.items())
        # In any layout, zeros must come from the trainer's, unless they pad a vocabulary.
        too_few_zeros = sum(map(math.prod, shapes.values())) - filled < math.prod(target.parameter.shape or ())
        is_wrong = len(blank) == len(self.plan.manifest.views) or (too_few_zeros and not _VOCABULARY.search(target.key))
        return {rank: [Fault(ALL_ZEROS, target.key, rank, None)] for rank in blank if filled and is_wrong}

    def _unless_any_ranks(self, target: Target, route: Route, rank: int) -> list[Fault]:
        received = [self._received(target, matrix) for matrix in route.matrices(rank)]
        recipe = self.plan.manifest.recipe
        for other in range(recipe.ranks if recipe else 1):
            expectations = (Expectation(self.reader, route, matrix) for matrix in route.matrices(other))
            if all(map(Expectation.is_met_by, expectations, received)):
                return []
        finder, pairs = MistakeFinder(self.reader, False), zip(received, route.matrices(rank), strict=True)
        return [fault for one, matrix in pairs for fault in finder.faults(target, one, route, matrix)]

    def _received(self, target: Target, matrix: Matrix) -> Received:
        values = self._read(matrix.rank, target.key, matrix.position)
        if (step := target.step(Quantize)) is None:
            return Received(values.view(number_type(target.dtype)).reshape(matrix_shape(values.shape)))
        scales = cast(self._read(matrix.rank, step.scale_key, matrix.position), "float32")
        return received_quantized(values, scales, step.method, step.block, step.arch)

    def _read(self, rank: int, key: str, position: int | None) -> Array:
        with naming(f"the rollout model's {key}"):
            tensor = self.rollouts[rank][key]
            if position is None:
                return tensor.read()
            return tensor.read(with_side(full_box(tensor.shape), 0, position, position + 1))[0, ...]
