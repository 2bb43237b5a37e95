"""The trainer's projections of the tensors that a right sync may round, and their comparison with a rollout rank's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from snapshot.core.copies import Copy, common_box, paired_axes, parts_within, tiles, with_source
from snapshot.sending.reader import TrainerReader
from snapshot.trainers.derived import Derivation
from snapshot.verify import projections
from snapshot.verify.parts import Parts
from snapshot.verify.projections import BFLOAT16_NOISE, COUNT, Accumulator, Measured
from snapshot.verify.sums import MODULUS, coverage
from snapshot.weights.numbers import NUMPY, Array
from snapshot.weights.tensor import naming

# The mean of 16 squared normal variables exceeds 6 times its expectation with a chance of 2 in 10 ** 13.
_MARGIN = 6


class FactorShare(NamedTuple):
    """What one process holds of A or of B, for the products that go into one part."""

    part: int
    product: str  # the same for the A and the B that are multiplied
    is_b: bool
    coverage: int
    full_coverage: int
    values: Array  # [COUNT, rank]


class TrainerProjections(NamedTuple):
    """One process's. The first three have an element for each part that it holds a share of the base weights of."""

    parts: Array
    coverage: Array
    values: Array
    factors: list[FactorShare]


def trainer_projections(reader: TrainerReader, parts: Parts, process: int) -> TrainerProjections:
    plan, pieces = reader.plan, []
    for entry in parts.entries:
        target = plan.target(entry.key, entry.ranks[0])
        route = target.resolved_route
        # A process may hold an adapter without its base, as when one adapter serves experts that lie apart.
        if route and target.is_computed and not reader.weights.keys().isdisjoint(plan.stored_sources_of(target)):
            copies = (
                copy
                for copy in route.copies(entry.ranks[0])
                if (copy.name in reader.weights or copy.name in plan.derived) and paired_axes(copy)
            )
            pieces += [(entry.first + index, piece) for copy in copies for index, piece in entry.grid.split(copy)]
    totals = {number: total for total, number in enumerate(dict.fromkeys(number for number, _ in pieces))}
    base, covered, factors = Accumulator(len(totals), COUNT), [0] * len(totals), _Factors(reader, process)
    for number, copy in sorted(pieces, key=lambda pair: pair[1].name):  # so that a tensor in a file is read once
        derivation = plan.derived.get(copy.name, Derivation(copy.name))
        shards = plan.trainer.stored(copy.name).boxes_of(process)
        with naming(f"the trainer's {copy.name}"):
            for local in parts_within(copy, shards):
                if _project_base(reader, process, derivation, local, base, totals[number]):
                    covered[totals[number]] += coverage(local.target)
        factors.add(number, derivation, copy)
    reader.local.release()
    coverages = np.array([total % MODULUS for total in covered], np.uint64)
    values = base.totals().astype(np.float32)
    return TrainerProjections(np.array(list(totals), np.int32), coverages, values, factors.shares())


def _project_base(
    reader: TrainerReader, process: int, derivation: Derivation, copy: Copy, base: Accumulator, total: int
) -> bool:
    """False if the copy's FP8 values need scales that another process holds."""
    if derivation.scales is None:
        tensor, dtype = reader.local[copy.name], reader.stored_dtype(copy.name)
        for tile, operations, values in projections.float_tiles(tensor, copy.source, dtype):
            base.add(total, operations, *projections.project(operations, values, with_source(copy, tile)))
        return True
    needed = derivation.scales.box(copy.source)
    shards = reader.plan.trainer.stored(derivation.scales.name).shards
    is_elsewhere = any(process not in owners and common_box(needed, box) is not None for box, owners in shards)
    if is_elsewhere or not reader.plan.trainer.stored(derivation.scales.name).is_complete:
        return False
    for tile in tiles(copy.source, NUMPY.tile_elements):
        values = derivation.base(tile, reader.read)
        base.add(total, NUMPY, *projections.project(NUMPY, values, with_source(copy, tile)))
    return True


class _Factors:
    """Products that share their A, as the runs of a fused layer do, are taken as one, with their Bs added up."""

    def __init__(self, reader: TrainerReader, process: int) -> None:
        self._reader, self._process = reader, process
        self._shares: dict[tuple[int, str, bool], FactorShare] = {}

    def add(self, part: int, derivation: Derivation, copy: Copy) -> None:
        for merge in derivation.merges:
            for piece, product in projections.products_of(copy, merge.factors(copy.source)):
                name = f"{product.a.name}{product.a.box}"
                for is_b, factor in ((False, product.a), (True, product.b)):
                    if not is_b and (part, name, False) in self._shares:
                        continue
                    empty = FactorShare(part, name, is_b, 0, 0, np.zeros((COUNT, merge.rank)))
                    *_, covered, full_coverage, values = self._shares.get((part, name, is_b), empty)
                    weights = merge.scaling * projections.product_signs(piece, product)[:, None] if is_b else 1
                    if shards := self._reader.plan.trainer.stored(factor.name).boxes_of(self._process):
                        tensor = self._reader.local[factor.name]
                        for local, share in projections.project_factor(tensor, shards, factor, piece):
                            covered, values = covered + coverage(local), values + share * weights
                    sums = covered % MODULUS, (full_coverage + coverage(factor.box)) % MODULUS
                    self._shares[part, name, is_b] = FactorShare(part, name, is_b, *sums, values)

    def shares(self) -> list[FactorShare]:
        return [share._replace(values=share.values.astype(np.float32)) for share in self._shares.values()]


class ProjectionTotals(NamedTuple):
    """The trainer's projections, added up over its processes. Each array has a row for each part."""

    base: Array
    adapters: Array
    merges: Array  # how many products go into it
    is_complete: Array


def add_up(parts: Parts, processes: Sequence[TrainerProjections]) -> ProjectionTotals:
    numbers, covered, values = (
        np.concatenate([getattr(process, field) for process in processes]) for field in ("parts", "coverage", "values")
    )
    base, is_complete, _ = parts.add_up(numbers, covered, values.astype(np.float64))
    is_complete |= parts.is_padding
    adapters, merges = np.zeros((parts.count, COUNT)), np.zeros(parts.count, int)
    shares: dict[tuple[int, str], list[dict[int, FactorShare]]] = defaultdict(lambda: [{}, {}])
    for share in (share for process in processes for share in process.factors):
        shares[share.part, share.product][share.is_b][share.coverage] = share  # a replica counts once
    for (part, _), halves in shares.items():
        is_complete[part] &= all(sum(half) % MODULUS == next(iter(half.values())).full_coverage for half in halves)
        a, b = (sum(share.values.astype(np.float64) for share in half.values()) for half in halves)
        adapters[part] += np.sum(a * b, axis=1)
        merges[part] += 1
    return ProjectionTotals(base, adapters, merges, is_complete)


class Agreement(NamedTuple):
    """Each array has an element for each part of one rollout rank."""

    is_decided: Array
    matches: Array
    like_frozen: Array  # the adapters' effect is within the tolerance


def rounding_variance(measured: Measured) -> Array:
    return np.asarray(measured.noise + BFLOAT16_NOISE * measured.squares.astype(np.float64))


def compare_projections(totals: ProjectionTotals, numbers: Array, measured: Measured) -> Agreement:
    base, adapters, merges = totals.base[numbers], totals.adapters[numbers], totals.merges[numbers]
    adapters_squares = np.mean(adapters**2, axis=1)
    # A merge may round the product and the scaled product, and each merge after the first rounds the sum again.
    merging = 2 * adapters_squares + np.maximum(merges - 1, 0) * measured.squares
    tolerance = _MARGIN * (rounding_variance(measured) + BFLOAT16_NOISE * merging)
    error = np.mean((measured.projections - base - adapters) ** 2, axis=1)
    matches = (error <= tolerance) & np.isfinite(tolerance)
    # Two unrelated tensors are twice their squares apart. A tolerance near that would let any layout pass.
    is_too_coarse = matches & (tolerance > measured.squares / 2)
    return Agreement(
        totals.is_complete[numbers] & ~is_too_coarse, matches, (merges > 0) & (adapters_squares <= tolerance)
    )
