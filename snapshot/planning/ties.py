"""The trainer's tensors that the plan needs to be equal, though the trainer stores them apart.

A checkpoint may store a tied weight twice, and FSDP2 unties one that spans two of its groups. Only values can tell.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

from snapshot.planning.plan import Plan
from snapshot.trainers.formats import HEAD

Pair = tuple[str, str]


def unused_heads(plan: Plan) -> Iterator[Pair]:
    """Each head that feeds nothing, with each tensor that the rollout model may compute with in its place."""
    if not (plan.loader.casts or plan.manifest.ties_head):
        return
    tensors = plan.trainer.tensors
    used = {name for target in plan for name in target.sources} & tensors.keys()
    for head in sorted(filter(HEAD.search, tensors.keys() - used)):
        shapes = {either for shape in tensors[head].possible_shapes for either in (shape, shape[::-1])}
        alike = [name for name in used if not shapes or tensors[name].shape in shapes]
        yield from ((head, name) for name in sorted([name for name in alike if "embed" in name] or alike))


def sources_of_aliases(plan: Plan) -> Iterator[Pair]:
    """The sources of two keys that are one tensor in the rollout model."""
    # In a pipeline, only the last stage ties its head.
    for keys in sorted({tuple(sorted(keys)) for view in plan.manifest.distinct_views for keys in view.ties().values()}):
        targets = [target for key in keys for target in plan.targets.get(key, ()) if not target.missing]
        for one, other in combinations(targets, 2):
            if one.key != other.key and not set(one.ranks).isdisjoint(other.ranks):
                yield from zip(one.sources, other.sources, strict=False)


def head_and_embedding(plan: Plan) -> Iterator[Pair]:
    """Their sources, where the config ties them and the rollout model has a tensor for each."""
    ends = {target.spec.kind: target.sources[0] for target in plan if target.spec and target.route and target.sources}
    if plan.manifest.ties_head and "head" in ends and "embedding" in ends:
        yield ends["head"], ends["embedding"]


def undecided_pairs(plan: Plan) -> list[Pair]:
    pairs = [*unused_heads(plan), *sources_of_aliases(plan)]
    pairs += head_and_embedding(plan) if plan.trainer.origin.for_loader else ()
    return [pair for pair in dict.fromkeys(pairs) if _decided(plan, *pair) is None]


def are_one(plan: Plan, name: str, other: str) -> bool:
    decided = _decided(plan, name, other)
    if decided is None:
        decided = plan.equal_by_value.get((name, other))
    if decided is None:  # the values are not at hand, so the config decides
        return plan.manifest.ties_head and any(map(HEAD.search, (name, other)))
    return decided


def _decided(plan: Plan, name: str, other: str) -> bool | None:
    if name == other:
        return True
    if any(one in plan.derived and plan.derived[one].merges for one in (name, other)):
        return False  # an adapter sets them apart, whatever their bases hold
    ties = plan.trainer.ties  # a rank that holds only one of the two has no tie for it
    return True if other in ties.get(name, ()) and name in ties.get(other, ()) else None


def may_need_to_equal_another(plan: Plan) -> list[str]:
    """For a plan of one process's tensors: those that may be in a pair once the whole trainer is known."""
    aliased = {key for view in plan.manifest.distinct_views for key in view.ties()}
    names = {name for target in plan if target.key in aliased for name in target.sources}
    if plan.manifest.ties_head or (plan.loader.casts and not any(map(HEAD.search, plan.manifest.mapping))):
        names.update(name for name in plan.trainer.tensors if HEAD.search(name) or "embed" in name)
    return sorted(names.intersection(plan.trainer.tensors) - plan.trainer.ties.keys())
