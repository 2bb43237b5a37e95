"""`assert_synced` on checksums that were carried here from the processes that hold the two sides."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from snapshot.core.errors import SnapshotError
from snapshot.core.findings import Causes, Outcome
from snapshot.distributed.cache import SharedCache
from snapshot.distributed.group import Group, name_ranks
from snapshot.planning.ties import undecided_pairs
from snapshot.report.document import counted
from snapshot.report.reports import CheckReport
from snapshot.verify.checksums import RolloutChecksums, TrainerChecksums
from snapshot.verify.parts import boxes_of
from snapshot.verify.ties import equal_by_value
from snapshot.verify.verifier import verify
from snapshot.weights.megatron import is_megatrons
from snapshot.weights.numbers import Array
from snapshot.workflows import checksums
from snapshot.workflows.checked_plan import CheckedPlan
from snapshot.workflows.checksums import ChecksumOptions, Contract, Envelope, TrainerLayout, TrainerSums, unpack
from snapshot.workflows.trainers import plan_for
from snapshot.workflows.verification import History, require_whole_trainer


@dataclass
class _Prepared:
    """What follows from the trainer's layouts alone."""

    checked: CheckedPlan
    layouts: list[TrainerLayout]
    is_usable: list[Array]  # for each process and part: it followed the route that the whole trainer's plan has


_prepared: SharedCache[Any, _Prepared] = SharedCache()


def carried_report(
    rollout: Any, trainer: Any, options: ChecksumOptions, group: Group, *, allow_partial: bool
) -> CheckReport:
    """A side that is live or a checkpoint here is summed like the others. Rank 0 of the group compares them for all."""
    contract = checksums.contract_of(options)
    of_trainer = _of_trainer(trainer, contract)  # first, since FSDP1 makes it a collective
    post = _of_rollout(rollout, contract, options), of_trainer, checksums.is_checksums(rollout)
    of_rollouts, of_trainers, are_lists = zip(*group.gather(post), strict=True)
    rollouts, trainers = _once_for_the_group(of_rollouts), _once_for_the_group(of_trainers)
    outcomes, history = {}, History(min((envelope.call for envelope in rollouts), default=None))
    if group.rank == 0:
        _require_every_process(rollouts, trainers, contract)
        outcomes = _outcomes(rollouts, sorted(trainers, key=lambda one: (one.rank or 0, one.layout)), contract, history)
        if any(are_lists):  # a live model is plainly just itself, but a list may have lost entries
            _count_replicas(rollouts, contract, outcomes["values"])
    manifest = contract.source.manifest
    report = CheckReport(
        f"rollout model against {contract.source.name}",
        group.gather(outcomes)[0],
        ranks=len(manifest.views),
        predicted=manifest.predicted,
        notices=manifest.provenance.notes,
        allow_partial=allow_partial,
        known=contract.settings.known,
    )
    if report.ok:
        history.remember()
    return report


def _of_rollout(given: Any, contract: Contract, options: ChecksumOptions) -> list[Envelope]:
    if checksums.is_checksums(given):
        return checksums.read_envelopes(given, "rollout", contract)
    models = enumerate(given) if isinstance(given, list | tuple) else [(None, given)]
    return [
        checksums.of_rollout(one, rank, contract, options.trainer_degree) for rank, one in models if one is not None
    ]


def _of_trainer(given: Any, contract: Contract) -> list[Envelope]:
    if checksums.is_checksums(given) or (isinstance(given, list | tuple) and not is_megatrons(given)):
        return checksums.read_envelopes(given, "trainer", contract)
    envelope = checksums.of_trainer(given, (None, None), contract)
    return [] if envelope is None else [envelope]


def _once_for_the_group(of_ranks: Sequence[list[Envelope]]) -> list[Envelope]:
    """Several ranks of a group may pass the same list."""
    return [envelope for given in dict.fromkeys(map(tuple, of_ranks)) for envelope in given]


def _require_every_process(rollouts: list[Envelope], trainers: list[Envelope], contract: Contract) -> None:
    for side, envelopes in (("rollout model", rollouts), ("trainer", trainers)):
        if not envelopes:
            raise SnapshotError(f"there are no checksums of the {side}")
        if len({envelope.worker or envelope.call for envelope in envelopes}) < len(envelopes):
            raise SnapshotError(f"the {side}'s list contains one process's checksums twice")
    counts, size = Counter(envelope.rank for envelope in rollouts), len(contract.source.manifest.views)
    if absent := [rank for rank in range(size) if counts[rank] < max(counts.values())]:
        others = f", and {max(counts.values())} of another" if max(counts.values()) > 1 else ""
        raise SnapshotError(
            f"the rollout model is incomplete: there are {counts[absent[0]]} checksums of its "
            f"{name_ranks(absent)}{others}. Give those of every rank of every replica, and pass `rank` where a "
            "process cannot tell its own"
        )
    counts = Counter(envelope.rank for envelope in trainers if envelope.rank is not None)
    size = max((envelope.world_size or (envelope.rank or 0) + 1 for envelope in trainers), default=0) if counts else 0
    if odd := [rank for rank in range(size) if counts[rank] != 1]:
        raise SnapshotError(
            f"the trainer is incomplete: of its {size} processes, {name_ranks(odd)} gave checksums "
            f"{'twice' if counts[odd[0]] else 'not at all'}. If only some processes run the trainer, number those "
            "with `rank`"
        )


def _count_replicas(rollouts: list[Envelope], contract: Contract, outcome: Outcome) -> None:
    """The list may join several engines, each with its own replicas. The baseline speaks for one that cannot tell."""
    manifest = contract.source.manifest
    compared, recipe = len(rollouts) // len(manifest.views), manifest.recipe
    outcome.notices.append(f"compared {counted(compared, 'replica')} of the rollout model")
    for size in {envelope.replicas for envelope in rollouts}:
        counts = Counter((one.replica, one.rank) for one in rollouts if one.replicas == size)
        if size:
            most = max(counts.values())
            places = product(range(size), range(len(manifest.views)))
            absent = sorted({replica for replica, rank in places if counts[replica, rank] < most})
            shortfall = f"the engine has {size} data-parallel replicas, and the list lacks those numbered {absent}"
            is_short = bool(absent)
            if is_short and most > 1:
                raise SnapshotError(f"{shortfall}, or has others twice")
        else:
            recorded = recipe.data_parallel_size // recipe.replicas if recipe else 1
            shortfall = f"the baseline has {recorded} data-parallel replicas, and the list has {compared}"
            is_short = compared % recorded > 0
        if is_short:
            outcome.partial.append(f"{shortfall}. Give the checksums of every worker of every replica")


def _prepare(trainers: Sequence[Envelope], contract: Contract) -> _Prepared:
    layouts = [unpack(envelope.layout, TrainerLayout) for envelope in trainers]
    of_ranks = [
        replace(one.trainer, tensors=dict(zip(one.names, map(one.kinds.__getitem__, one.kind_of_name), strict=True)))
        for one in layouts
    ]
    plan = plan_for(contract.source.manifest, of_ranks, contract.settings, contract.trainer_format)
    require_whole_trainer(plan, "Give the checksums of all its processes")
    for name, meta in plan.trainer.tensors.items():
        if len(meta.shards) > 1 and len({len(shard.owners) for shard in meta.shards}) > 1:
            raise SnapshotError(f"the trainer's list has some shards of {name} more often than others")
    routes, is_usable = checksums.route_digests(plan), []
    for layout in layouts:
        usable = np.ones(contract.parts.count, bool)
        for entry in contract.parts.entries if layout.routes != routes else ():
            if layout.routes.get(entry.key) != routes[entry.key]:
                usable[entry.first : entry.first + len(boxes_of(entry.grid))] = False
        is_usable.append(usable)
    layouts = [layout._replace(names=[], kind_of_name=[], routes={}) for layout in layouts]
    return _Prepared(CheckedPlan(plan, contract.settings), layouts, is_usable)


def _outcomes(
    rollouts: list[Envelope], trainers: list[Envelope], contract: Contract, history: History
) -> dict[str, Outcome]:
    inputs = contract.made_for, [envelope.layout for envelope in trainers]
    prepared = _prepared.get(Group(), inputs, lambda: _prepare(trainers, contract))
    sums = [unpack(envelope.sums, TrainerSums) for envelope in trainers]
    plan = prepared.checked.plan
    pairs = undecided_pairs(plan)
    equal = equal_by_value(plan, pairs, [one.ties for one in sums])
    of_trainer = [
        _usable(one.checksums, process, layout, usable)
        for process, (one, layout, usable) in enumerate(zip(sums, prepared.layouts, prepared.is_usable, strict=True))
    ]
    of_rollouts = [unpack(one.sums, RolloutChecksums)._replace(process=n) for n, one in enumerate(rollouts)]
    with np.errstate(all="ignore"):
        result = verify(plan, contract.parts, of_trainer, of_rollouts)
        history.find_stale(result, contract.parts, of_rollouts, Group())
    result.undecided += [f"the checksums do not show that {a} equals {b}" for a, b in pairs if (a, b) not in equal]
    if result.faults and len(rollouts) > len(contract.source.manifest.views):
        entries = sorted({replica.process for replica, _ in result.faults})
        result.notices.append(f"the wrong values are in the entries {entries} of the rollout model's list")
    layout = _joined([unpack(envelope.layout, Outcome) for envelope in rollouts], len(contract.source.manifest.views))
    return {"layout": layout, **prepared.checked.outcomes(equal), "values": result.outcome()}


def _usable(sums: TrainerChecksums, process: int, layout: TrainerLayout, is_usable: Array) -> TrainerChecksums:
    """Without the parts for which the process, planning alone, followed another route."""
    kept, projected = is_usable[layout.parts], sums.projections
    if projected is not None:
        rows = is_usable[projected.parts]
        factors = [share for share in projected.factors if is_usable[share.part]]
        projected = type(projected)(projected.parts[rows], projected.coverage[rows], projected.values[rows], factors)
    arrays = layout.parts[kept], layout.coverage[kept], sums.sums[kept], sums.valid[kept]
    return TrainerChecksums(process, *arrays, sums.by_name, projected, sums.zeros)


def _joined(of_ranks: Sequence[Outcome], size: int) -> Outcome:
    """Each rank has compared its own layout with the baseline's."""
    causes = Causes(size)
    for finding in (finding for outcome in of_ranks for finding in outcome.findings):
        for key in finding.keys:
            causes.add(finding.rule, finding.message, key, finding.ranks)
    texts: Mapping[str, Any] = {
        name: list(dict.fromkeys(text for outcome in of_ranks for text in getattr(outcome, name)))
        for name in ("notices", "partial", "undecided")
    }
    return Outcome(causes.findings(), max(outcome.compared for outcome in of_ranks), **texts)
