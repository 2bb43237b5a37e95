"""A live rollout model whose ranks, and replicas of them, are spread over a group: who holds which, and its layout."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from snapshot.compare.comparison import compare
from snapshot.compare.verdict import JudgedDiff
from snapshot.core.dtypes import number_name
from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Causes, Outcome
from snapshot.core.manifest import Facet, Manifest, Parameter, View
from snapshot.core.settings import Settings
from snapshot.distributed.group import name_ranks
from snapshot.engines.live import capture_model, join_ranks
from snapshot.engines.rollout import KernelFacts, open_rollout
from snapshot.launch.places import stated_places
from snapshot.weights.tensor import Weights
from snapshot.workflows.sources import Source

_BY_RANK = "say which it is by giving a list by rank, such as [None, model] for rank 1 of 2"
_RULE_OF_KIND = {"removed": "never-sent", "added": "unknown-to-rollout"}


class RolloutRank(NamedTuple):
    """What a process tells the others of a rollout model that it holds."""

    manifest: Manifest
    places: dict[str, list[tuple[int, int]]]  # who says that it is which rank of how many
    numpy_int8: tuple[str, ...]  # keys that may be float8, which numpy lacks
    kernels: KernelFacts


class Rollout(NamedTuple):
    manifest: Manifest  # of all ranks, with the mapping and the config
    # Of each model that each of the group's ranks holds. None for one that is unlike its replicas.
    ranks: list[list[int | None]]
    layout: Outcome

    def by_rank(self, process: int, models: Sequence[Weights]) -> dict[int, Weights]:
        """The tensors of one process's models, by rollout rank."""
        return {rank: tensors for rank, tensors in zip(self.ranks[process], models, strict=True) if rank is not None}


def read_rollouts(
    given: Any, trainer_degree: int | None, *, plans_for_it: bool = False
) -> list[tuple[RolloutRank, Weights]]:
    """`given` is a model, None, or a list by rank with None for those held elsewhere. Each comes with its tensors.

    `plans_for_it` says that the plan will be made for the joined `Rollout`, and not for the baseline alone.
    """
    if isinstance(given, str | os.PathLike):
        raise SnapshotError("assert_synced takes a live rollout model; for files, use check(..., values=True)")
    if isinstance(given, Mapping) and given and all(type(rank) is int for rank in given):
        raise SnapshotError(f"a dict by rank does not show how many ranks the rollout model has; {_BY_RANK}")
    by_rank = isinstance(given, list | tuple)
    models: list[tuple[RolloutRank, Weights]] = []
    for rank, model in enumerate(given if by_rank else [given]):
        if model is not None:
            live = open_rollout(model)
            if not plans_for_it:
                live.give_up_on_requantized()
            kernels = live.inspect()
            manifest = capture_model(model, trainer_degree=trainer_degree, refuse_stale=True, tensors=live.tensors)
            tensors = live.weights
            places = {"the list": [(rank, len(given))]} if by_rank else stated_places(model)
            numpy_int8 = tuple(key for key, tensor in tensors.items() if tensor.may_be_float8)
            models.append((RolloutRank(manifest, places, numpy_int8, kernels), tensors))
    return models


def join_rollouts(of_ranks: Sequence[Sequence[RolloutRank]], baseline: Source | None, settings: Settings) -> Rollout:
    models = [model for of_process in of_ranks for model in of_process]
    if not models:
        raise SnapshotError("no rank was given a rollout model")
    size = _size(models, baseline)
    ranks, who = _ranks(models, size, one_each=all(len(of_process) <= 1 for of_process in of_ranks))
    layouts = [_layout(model, rank, size, baseline) for model, rank in zip(models, ranks, strict=True)]
    firsts = [layouts[ranks.index(rank)] for rank in range(size)]
    manifest, outcome, causes = join_ranks(firsts), Outcome(), Causes(size)
    if baseline is not None:
        outcome = _compare_layouts(baseline, manifest, settings, causes, "its baseline")
    unlike = [n for n, rank in enumerate(ranks) if layouts[n] != firsts[rank]]
    for n in unlike:
        replica = join_ranks([layouts[n] if rank == ranks[n] else first for rank, first in enumerate(firsts)])
        _compare_layouts(Source("replica", manifest), replica, Settings(), causes, "another replica")
    for model, rank in zip(models, ranks, strict=True):
        model.kernels.add_to(outcome, causes, rank)
    if unlike:
        outcome.undecided.append("the rollout model's replicas differ in their layout, so not all were compared")
    if who not in ("", "the list"):
        outcome.notices.append(f"each process's rollout rank was taken from {who}")
    outcome.findings = causes.findings()
    usable = (None if n in unlike else rank for n, rank in enumerate(ranks))
    return Rollout(manifest, [[next(usable) for _ in of_process] for of_process in of_ranks], outcome)


def _size(models: Sequence[RolloutRank], baseline: Source | None) -> int:
    """How many ranks one replica has."""
    sizes = {model.manifest.recipe.ranks for model in models if model.manifest.recipe}
    if not sizes and baseline and (baseline.manifest.recipe or len(baseline.manifest.views) > 1):
        sizes = {max(len(baseline.manifest.views), baseline.manifest.recipe.ranks if baseline.manifest.recipe else 1)}
    sizes |= {size for model in models for _, size in model.places.get("the list", ())}
    if not sizes and any(one.is_split for model in models for one in model.manifest.parameters.values()):
        sizes = {size for model in models for found in model.places.values() for _, size in found if size > 1}
        if not sizes:
            raise SnapshotError(f"the rollout model is incomplete: it is one rank of an unknown number; {_BY_RANK}")
    if len(sizes) > 1:
        raise SnapshotError(
            f"the rollout model is reported to have {' and '.join(map(str, sorted(sizes)))} ranks, by its config or "
            "baseline, by the length of its list, or by different ranks of the group"
        )
    return sizes.pop() if sizes else 1


def _ranks(models: Sequence[RolloutRank], size: int, *, one_each: bool) -> tuple[list[int], str]:
    """Each model's rank, and who says so: the caller, or else the first source that makes whole replicas of them.

    FastDeploy's config, for one, says rank 0 in every process whose caller did not pass `local_rank`.
    """
    if size == 1:
        return [0] * len(models), ""
    answers = dict(_answers(models, size))
    if not answers and one_each and len(models) == size and not any("the list" in model.places for model in models):
        # As in `capture`, a group of one replica is its tensor-parallel group.
        return list(range(size)), "its rank in the group"
    for who, ranks in answers.items():
        if len(set(ranks)) == size:
            return ranks, who
    if answers:
        absent = sorted(set(range(size)) - set([*answers.values()][-1]))
        raise SnapshotError(
            f"the rollout model is incomplete: no rank in this call has its {name_ranks(absent)}, of {size}. Give the "
            f"group of all its ranks. Where a process has a different rank than fleet reports, {_BY_RANK}"
        )
    if len(models) < size:
        raise SnapshotError(
            f"the rollout model is incomplete: this call has {len(models)} of its {size} ranks. Give a list of all "
            "its ranks in order, such as [rank0, rank1], or the process group of all of them"
        )
    raise SnapshotError(f"it is not known which of the rollout model's {size} ranks each process runs; {_BY_RANK}")


def _answers(models: Sequence[RolloutRank], size: int) -> Iterator[tuple[str, list[int]]]:
    for who in dict.fromkeys(who for model in models for who in model.places):
        said = [model.places.get("the list") or model.places.get(who, ()) for model in models]
        ranks = [next((rank for rank, count in places if count == size), None) for places in said]
        if None not in ranks:
            yield who, [rank or 0 for rank in ranks]


def _layout(model: RolloutRank, rank: int, size: int, baseline: Source | None) -> Manifest:
    """The live tensors of one rank. What the model cannot say of itself comes from the baseline."""
    live = model.manifest
    if baseline is None:
        if "mapping" not in live.holds:
            raise SnapshotError(
                "the rollout model has no get_name_mappings_to_training(), so give a baseline that has its mapping"
            )
        return live
    contract, has_mapping = baseline.manifest, "mapping" in live.holds
    if not has_mapping and len(contract.views) != size and "shapes" in contract.holds:
        raise SnapshotError(
            f"{baseline.name} covers {len(contract.views)} rank(s), and not all {size}; give a baseline of all ranks"
        )
    known = contract.views[min(rank, len(contract.views) - 1)]
    parameters = {}
    for key, parameter in live.union.parameters.items():
        promised, dtype = known.parameters.get(key, Parameter()), parameter.dtype or ""
        if promised.dtype and (
            number_name(promised.dtype) == number_name(dtype)
            or (promised.dtype.startswith("float8") and key in model.numpy_int8)
        ):
            dtype = promised.dtype
        # Bare tensors do not show how they are split, and a copy of a state dict loses its ties.
        base = parameter if has_mapping or promised.shape is None else promised
        parameters[key] = base._replace(shape=parameter.shape, dtype=dtype, digest=None)
    if has_mapping:
        return Manifest(
            [View(parameters, live.union.mapping)], live.holds, live.provenance, live.recipe or contract.recipe
        )
    # As in what is sent, an alias may be left out, and so may what the engine fills by itself.
    aliases = (alias for key, names in known.ties().items() if key in parameters for alias in sorted(names))
    # A tensor in an unknown layout is no change. `kernels` keeps it from passing.
    unknown = dict(model.kernels.unknown)
    unread = [key for key in known.parameters if unknown and (key in unknown or key.rpartition(".")[0] in unknown)]
    for key in [*aliases, *sorted(known.trace.never_loaded if known.trace else ()), *unread]:
        if key in known.parameters and key not in parameters:
            parameters[key] = known.parameters[key]._replace(digest=None)
    if known.trace and model.kernels.requantized:
        known = known._replace(trace=replace(known.trace, requantized=dict(model.kernels.requantized)))
    holds: list[Facet] = ["shapes", *(contract.holds - {"digests"})]
    return Manifest([known._replace(parameters=parameters)], holds, contract.provenance, contract.recipe)


def _compare_layouts(contract: Source, live: Manifest, settings: Settings, causes: Causes, what: str) -> Outcome:
    old = contract.manifest
    if "digests" in old.holds:  # values change at every step
        views = (
            view._replace(parameters={key: one._replace(digest=None) for key, one in view.parameters.items()})
            for view in old.views
        )
        old = Manifest(views, old.holds - {"digests"}, old.provenance, old.recipe)
    comparison = compare(old, live, old_name=contract.name, new_name="the rollout model")
    for change in JudgedDiff([replace(comparison, baseline=contract.baseline_name)], known=settings.known).changes:
        message = f"the rollout model differs from {what}: {', '.join(filter(None, (change.kind, change.detail)))}"
        for key in change.new_keys or change.old_keys:
            rule = _RULE_OF_KIND.get(change.kind, "sent-mismatch")
            causes.add(rule, message, key, change.ranks or range(len(live.views)))
    notices = [notice for notice in comparison.notices if notice not in live.provenance.notes]  # a report has those
    outcome = Outcome(compared=comparison.compared, notices=notices)
    if comparison.lacking:
        outcome.partial.append(f"the rollout model lacks what {contract.name} records: {', '.join(comparison.lacking)}")
    return outcome


def rank_layout(model: RolloutRank, rank: int, baseline: Source, settings: Settings) -> Outcome:
    """One live rank against its part of the baseline, for a process that sees no other rank."""
    live, causes = _layout(model, rank, len(baseline.manifest.views), baseline), Causes()
    of_rank = baseline._replace(manifest=baseline.manifest.rank(rank))
    outcome = _compare_layouts(of_rank, live, settings, causes, "its baseline")
    model.kernels.add_to(outcome, causes, rank)
    outcome.findings = [replace(finding, ranks=(rank,)) for finding in causes.findings()]
    if others := live.parameters.keys() - of_rank.manifest.parameters.keys():
        outcome.partial.append(
            f"{len(others)} tensor(s) that the baseline lacks have no checksum, such as {min(others)}"
        )
    return outcome
