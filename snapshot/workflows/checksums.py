"""`snapshot.checksums`: what one process holds of either side, summed alone and packed into a dict for JSON."""

from __future__ import annotations

import base64
import hashlib
import os
import uuid
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np

from snapshot.core.errors import SnapshotError
from snapshot.core.patterns import split_indices
from snapshot.core.settings import Conventions, Settings
from snapshot.core.shards import Shard, TensorMeta
from snapshot.core.validation import checked
from snapshot.distributed.cache import SharedCache
from snapshot.distributed.group import Group
from snapshot.formats.manifest_writer import portable_json
from snapshot.launch.places import job_place, local_rank, replica_place
from snapshot.planning.assumed import assumed_plan
from snapshot.planning.plan import Plan, Target
from snapshot.rules.expert_lists import with_whole_lists
from snapshot.sending.reader import TrainerReader
from snapshot.trainers.trainer import Trainer
from snapshot.verify.checksums import (
    TrainerChecksums,
    TrainerShare,
    rollout_checksums,
    trainer_checksums,
    trainer_share,
    with_aliases,
)
from snapshot.verify.parts import Parts
from snapshot.verify.ties import TieSums, possible_tie_sums
from snapshot.version import __version__
from snapshot.weights.megatron import is_megatrons
from snapshot.weights.numbers import Array
from snapshot.workflows.checked_plan import require_mapping
from snapshot.workflows.rollouts import rank_layout, read_rollouts
from snapshot.workflows.sources import Source
from snapshot.workflows.trainers import open_trainer, plan_for

Content = TypeVar("Content")
Side = Literal["trainer", "rollout"]
_MARK = "snapshot_checksums"
_PROCESS = uuid.uuid4().hex  # a fork has the same, but another process id


class Envelope(msgspec.Struct, frozen=True):
    """The dict that travels. Only the release that wrote it reads it."""

    snapshot_checksums: str  # that release
    side: Side
    made_for: str  # a digest of the baseline and the settings
    call: str  # another for each call, which tells a doubled dict from a replica
    rank: int | None
    world_size: int | None  # of a trainer's job, where the process could tell
    layout: str  # what stays the same from step to step
    sums: str
    worker: str | None = None  # the same for each call on one live model of an engine
    replica: int = 0
    replicas: int | None = None  # how many its engine has, where the live model could tell


class TrainerLayout(NamedTuple):
    trainer: Trainer  # without its tensors, which the next three fields hold in less room
    names: list[str]
    kinds: list[TensorMeta]
    kind_of_name: list[int]
    routes: dict[str, str]  # a digest of the route that it followed for each key
    parts: Array
    coverage: Array


class TrainerSums(NamedTuple):
    checksums: TrainerChecksums  # without what the layout has
    ties: TieSums


class ChecksumOptions(NamedTuple):
    source: Source | None
    settings: Settings
    trainer_format: str | None
    trainer_degree: int | None


class Contract(NamedTuple):
    """What all processes derive alike from the baseline and the settings, without knowing the other side."""

    source: Source
    settings: Settings
    trainer_format: str
    parts: Parts
    made_for: Mapping[Side, str]


_contracts: SharedCache[Any, Contract] = SharedCache()
_trainers: SharedCache[Any, tuple[Plan, TrainerShare, str]] = SharedCache()


def contract_of(options: ChecksumOptions) -> Contract:
    source = options.source
    if source is None:
        raise SnapshotError("checksums need a baseline, so that both sides compute them over the same slices")
    settings = replace(options.settings.for_baseline(source.baseline_name), baselines_dir=Settings.baselines_dir)
    trainer_format = options.trainer_format or settings.trainer.format or "auto"

    def make() -> Contract:
        require_mapping(source)
        manifest = with_whole_lists(source.manifest)
        ranks = manifest.recipe.ranks if manifest.recipe else 1
        if "shapes" not in manifest.holds or len(manifest.views) < ranks:
            raise SnapshotError(
                f"checksums need a baseline with the shapes of all its ranks, and {source.name} lacks some"
            )
        # An engine's process need not know how the trainer is laid out.
        rollout = _digest(portable_json(manifest), settings.layout, sorted(settings.families.items()))
        made_for: dict[Side, str] = {"rollout": rollout, "trainer": _digest(rollout, settings.trainer, trainer_format)}
        # The parts are the same for every trainer, so the simplest is assumed.
        parts = Parts(assumed_plan(manifest, replace(settings, trainers=(Conventions(qkv_order="blocks"),))))
        return Contract(source, settings, trainer_format, parts, made_for)

    manifest = source.manifest
    inputs = source.name, manifest, manifest.recipe, manifest.provenance, settings, trainer_format
    return _contracts.get(Group(), inputs, make)


def take_checksums(model: Any, side: str, rank: int | None, options: ChecksumOptions) -> dict[str, Any]:
    checked(side, Side, "side")
    checked(rank, int | None, "rank")
    if model is None or (isinstance(model, list | tuple) and not is_megatrons(model)):
        raise SnapshotError("checksums takes the model or the tensors of one process")
    contract = contract_of(options)
    envelope: Envelope | None
    if side == "rollout":
        envelope = of_rollout(model, rank, contract, options.trainer_degree)
    else:
        envelope = of_trainer(model, (job_place() if rank is None else (rank, None)) or (None, None), contract)
    if envelope is None:
        raise SnapshotError("the trainer is empty. If only rank 0 has tensors, take checksums there alone, with rank=0")
    return msgspec.structs.asdict(envelope)


def of_rollout(model: Any, rank: int | None, contract: Contract, trainer_degree: int | None) -> Envelope:
    manifest = contract.source.manifest
    if rank is None:
        rank = local_rank(model, len(manifest.views), "Say which rank the model is: pass rank=N to snapshot.checksums")
    view = manifest.rank(rank).union
    [(live, weights)] = read_rollouts(model, trainer_degree)
    layout = rank_layout(live, rank, contract.source, contract.settings)
    with np.errstate(all="ignore"):  # NaN and overflow are findings, not warnings
        sums = rollout_checksums(contract.parts, with_aliases(view, weights), rank, 0, None)
    made_for = contract.made_for["rollout"]
    envelope = Envelope(__version__, "rollout", made_for, uuid.uuid4().hex, rank, None, _pack(layout), _pack(sums))
    if (place := replica_place(model)) is None:
        return envelope
    spanned = manifest.recipe.replicas if manifest.recipe else 1  # those that share out the experts count as one
    worker = f"{_PROCESS}-{os.getpid()}-{id(model)}"
    return msgspec.structs.replace(envelope, worker=worker, replica=place[0] // spanned, replicas=place[1] // spanned)


def of_trainer(model: Any, place: tuple[int | None, int | None], contract: Contract) -> Envelope | None:
    """None if this process has no tensors of the trainer."""
    opened = open_trainer(model, contract.settings)
    weights, trainer, made_for = opened.require_weights("checksums"), opened.trainer, contract.made_for["trainer"]
    if trainer is None:
        return None
    plan, share, layout = _trainers.get(Group(), (trainer, made_for), lambda: _plan_alone(trainer, contract))
    reader = TrainerReader(plan, weights)
    with np.errstate(all="ignore"):
        sums = trainer_checksums(reader, contract.parts, share)
        ties = possible_tie_sums(plan, reader.weights)
    sums = sums._replace(parts=sums.parts[:0], coverage=sums.coverage[:0])
    return Envelope(__version__, "trainer", made_for, uuid.uuid4().hex, *place, layout, _pack(TrainerSums(sums, ties)))


def _plan_alone(trainer: Trainer, contract: Contract) -> tuple[Plan, TrainerShare, str]:
    """A process may hold some of a stack's experts. The others are taken to be like them, and to lie elsewhere."""
    manifest, settings = contract.source.manifest, contract.settings
    plan = plan_for(manifest, [trainer], settings, contract.trainer_format)
    elsewhere: dict[str, TensorMeta] = {}
    for target in (target for target in plan if 0 < len(target.missing) < len(target.sources)):
        local = {split_indices(n)[0]: plan.trainer.stored(n) for n in target.sources if n in plan.trainer.tensors}
        like = {
            key: meta._replace(shards=tuple(Shard(box, ()) for box, _ in meta.shards)) for key, meta in local.items()
        }
        elsewhere |= {name: meta for name in target.missing if (meta := like.get(split_indices(name)[0]))}
    if elsewhere:
        completed = replace(trainer, tensors={**trainer.tensors, **elsewhere})
        plan = plan_for(manifest, [completed], settings, contract.trainer_format)
    share = trainer_share(plan, contract.parts, 0, is_alone=True)
    kinds = {meta: index for index, meta in enumerate(dict.fromkeys(trainer.tensors.values()))}
    kind_of_name = [kinds[meta] for meta in trainer.tensors.values()]
    layout = replace(trainer, tensors={}), list(trainer.tensors), list(kinds), kind_of_name
    return plan, share, _pack(TrainerLayout(*layout, route_digests(plan), share.parts, share.coverage))


def route_digests(plan: Plan) -> dict[str, str]:
    """Equal for a key that two plans fill alike. One that was made from a part of the trainer may do otherwise."""
    return {key: _digest(*map(_route_outline, targets)) for key, targets in plan.targets.items()}


def _route_outline(target: Target) -> object:
    route = target.resolved_route
    return route and (target.steps, route.copies(target.ranks[0])[:16], target.sources[-1:], len(target.sources))


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def is_checksums(given: Any) -> bool:
    if isinstance(given, list | tuple):
        return any(map(is_checksums, given))
    if isinstance(given, str):  # still encoded, which read_envelopes says
        return given.lstrip().startswith(("{", "[")) and f'"{_MARK}"' in given
    return isinstance(given, Mapping) and (_MARK in given or _is_failure(given))


def _is_failure(entry: Mapping[str, Any]) -> bool:
    """What a worker sends in place of checksums, where an exception would not reach the caller or harm the engine."""
    return len(entry) == 1 and isinstance(entry.get("error"), str)


def read_envelopes(given: Any, side: Side, contract: Contract) -> list[Envelope]:
    envelopes = []
    for position, entry in enumerate(given if isinstance(given, list | tuple) else [given]):
        where = f"entry {position} of the {side}'s checksums"
        if isinstance(entry, str) and is_checksums(entry):
            raise SnapshotError(f"{where} is still a JSON string; decode it with json.loads")
        if not is_checksums(entry) or isinstance(entry, list | tuple):
            raise SnapshotError(f"{where} is {type(entry).__name__}, and not what snapshot.checksums returns")
        if _is_failure(entry):
            raise SnapshotError(f"{where} could not be taken: {entry['error']}")
        if entry[_MARK] != __version__:
            raise SnapshotError(f"{where} is from rollout-snapshot {entry[_MARK]}; install {__version__} there too")
        envelope = checked(dict(entry), Envelope, where)
        if envelope.side != side:
            raise SnapshotError(f'{where} was taken with side="{envelope.side}". The rollout model\'s come first')
        if envelope.made_for != contract.made_for[side]:
            raise SnapshotError(
                f"{where} was taken for another baseline or with other settings than {contract.source.name} has "
                "here. Give every process the same baseline, settings and trainer_format"
            )
        envelopes.append(envelope)
    return envelopes


def _pack(content: object) -> str:
    return base64.b64encode(zlib.compress(msgspec.msgpack.encode(content, enc_hook=_from_array), 1)).decode()


def unpack(text: str, kind: type[Content]) -> Content:
    try:
        return msgspec.msgpack.decode(zlib.decompress(base64.b64decode(text)), type=kind, dec_hook=_to_array)
    except (ValueError, TypeError, zlib.error, msgspec.MsgspecError) as error:
        raise SnapshotError(f"a process's checksums were corrupted in transit: {error}") from error


def _from_array(array: Array) -> object:
    return array.dtype.str, array.shape, array.tobytes()


def _to_array(kind: object, packed: Any) -> Array:
    dtype, shape, data = packed
    return np.frombuffer(data, dtype).reshape(shape)
