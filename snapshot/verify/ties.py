"""Whether two tensors that a trainer stores apart hold the same values, however each is sharded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import product

from snapshot.planning.plan import Plan
from snapshot.planning.ties import Pair, may_need_to_equal_another
from snapshot.trainers.views import viewed_weights
from snapshot.verify.checksums import ShardSum, add_shards, shard_sum
from snapshot.weights.tensor import Weights

TieSums = Mapping[tuple[str, bool], ShardSum]  # by name, and by whether it is transposed


def tie_sums(plan: Plan, pairs: Sequence[Pair], weights: Weights) -> TieSums:
    """Of this process's shards."""
    wanted = {(name, False) for name, _ in pairs} | {(pair[1], way) for pair in pairs for way in _ways(plan, pair)}
    return _sums(viewed_weights(weights, plan.trainer.views), sorted(wanted))


def possible_tie_sums(plan: Plan, weights: Weights) -> TieSums:
    """For a process that has planned alone, and cannot know the pairs. `weights` are those of the plan's views."""
    names = [name for name in may_need_to_equal_another(plan) if plan.trainer.tensors[name].shape is not None]
    matrices = [name for name in names if len(plan.trainer.tensors[name].shape or ()) == 2]
    return _sums(weights, [*product(names, [False]), *product(matrices, [True])])


def _sums(weights: Weights, wanted: Iterable[tuple[str, bool]]) -> TieSums:
    sums = {}
    for name, transposed in wanted:
        if name in weights and weights[name].has_values:
            # Ranks' files need not be joined the right way, as long as both tensors are joined alike.
            shapes = weights[name].meta.candidate_shapes
            tensor = weights[name].joined(shapes[:2][-1]) if shapes else weights[name]
            sums[name, transposed] = shard_sum(name, tensor, transposed=transposed, as_float32=True)
    return sums


def equal_by_value(plan: Plan, pairs: Sequence[Pair], of_processes: Sequence[TieSums]) -> dict[Pair, bool]:
    """A pair is left out where the shards at hand do not tell."""
    verdicts = {}
    for name, other in pairs:
        first, *seconds = (
            add_shards(sums[wanted] for sums in of_processes if wanted in sums)
            for wanted in ((name, False), *((other, way) for way in _ways(plan, (name, other))))
        )
        comparable = [second for second in seconds if second.coverage == first.coverage != 0]
        has_values = all(
            any((one, way) in sums for sums in of_processes for way in (False, True)) for one in (name, other)
        )
        if comparable or (has_values and all(plan.trainer.stored(one).is_complete for one in (name, other))):
            verdicts[name, other] = first.checksum is not None and first in comparable
    return verdicts


def _ways(plan: Plan, pair: Pair) -> list[bool]:
    """Whether the second must be transposed to have the first's shape. A square one may lie either way."""
    first, second = (plan.trainer.stored(name).shape for name in pair)
    if first is None or second is None or len(first) != 2 or first != second[::-1]:
        return [False]
    return [False, True] if first == second else [True]
