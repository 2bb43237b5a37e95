"""Checkpoints in which each rank saved a file by itself, so that only the names tell how the files belong together."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import product
from pathlib import Path

from snapshot.checkpoints.configs import config_beside
from snapshot.checkpoints.contents import Checkpoint, join_files, joined, require_one, some
from snapshot.checkpoints.torch_file import named_numbers
from snapshot.core.copies import box_size, full_box
from snapshot.core.errors import SnapshotError
from snapshot.weights.stored import StoredFile
from snapshot.weights.tensor import LocalShard, RankParts, ShardedTensor, Tensor, sharded_in_files

TORCH_RANK_FILE = re.compile(
    r"model_world_size_(?P<world_size>[0-9]{1,5})_rank_(?P<rank>[0-9]{1,5})\.pt"
    r"|shard-(?P<number>[0-9]{5})-model-[0-9]{5}-of-(?P<count>[0-9]{5})\.safetensors"
)
PADDLE_RANK_FILE = re.compile(
    r"(?P<stem>.+)\.(?=[tp]p|moe)(tp(?P<tp>[0-9]{2}))?_?(pp(?P<pp>[0-9]{2}))?"
    r"_?((?P<moe>moe|moe_sharding)(?P<ep>[0-9]{2,3}))?\.(pdparams|safetensors)"
)
_TENSOR_PARALLEL_FIELDS = ("tensor_model_parallel_size", "tensor_parallel_degree")  # the second in older versions
_ROUTED_EXPERTS = re.compile(r"(?<!shared_)experts\.")

ReadFile = Callable[[Path], Checkpoint]


def read_torch_ranks(folder: Path, matches: list[re.Match[str]], read: ReadFile) -> Checkpoint:
    """verl's files, or the sharded ones of torch.distributed.checkpoint's HuggingFaceStorageWriter."""
    require_one(folder, list({(match["world_size"], match["count"]): match[0] for match in matches}.values()))
    notes = []
    if world_size := matches[0]["world_size"]:
        ranks = set(range(int(world_size))) - {int(match["rank"]) for match in matches}
        missing = [f"model_world_size_{world_size}_rank_{rank}.pt" for rank in sorted(ranks)]
        _require_one_step(folder, int(world_size))
    else:
        numbers = {int(match["number"]) for match in matches}
        missing = [f"shard-{number:05}-model-*" for number in range(1, max(numbers)) if number not in numbers]
        notes = [
            f"{folder}: joined the shards of {len(numbers)} rank(s); the files do not show whether more ranks saved"
        ]
    if missing:
        raise SnapshotError(f"{folder}: a rank's file is missing: {some(missing)}")
    return join_shards(folder, [read(folder / match[0]) for match in matches], *notes)


def _require_one_step(folder: Path, world_size: int) -> None:
    """verl's model files record no step, but each rank saves its learning-rate scheduler right after its model."""
    names_by_step: dict[int, str] = {}
    for rank in range(world_size):
        if os.path.isfile(path := folder / f"extra_state_world_size_{world_size}_rank_{rank}.pt"):
            for name, number in named_numbers(StoredFile.at(path).extent):
                if name == "last_epoch":
                    names_by_step.setdefault(number, path.name)
                    break  # any later ones belong to the schedulers that this one chains
    if len(names_by_step) > 1:
        steps = some([f"{name} is from step {step}" for step, name in names_by_step.items()])
        raise SnapshotError(f"{folder}: the ranks' files are from different saves: {steps}")


def read_paddle_ranks(folder: Path, matches: list[re.Match[str]], read: ReadFile) -> Checkpoint:
    """A PaddleFormers Trainer's files. Pipeline stages and experts join; tensor-parallel shards are kept apart."""
    require_one(folder, list({(m["stem"], not m["tp"], not m["pp"], m["moe"]): m[0] for m in matches}.values()))
    names = {(int(m["tp"] or 0), int(m["pp"] or 0), int(m["ep"] or 0)): m[0] for m in matches}
    ranks = max(rank for rank, _, _ in names) + 1
    if matches[0]["tp"]:
        ranks = max(ranks, _saved_tensor_parallel_size(folder))
    moe = matches[0]["moe"]
    _require_every_file(folder, names, moe, ranks)
    files = {place: read(folder / name) for place, name in sorted(names.items())}
    experts = _expert_keys(folder, files) if moe else set()
    replicas: dict[int, dict[int, list[Checkpoint]]] = defaultdict(lambda: defaultdict(list))
    for (rank, stage, _), file in files.items():
        replicas[rank][stage].append(file)
    by_rank = []
    for rank, by_stage in replicas.items():
        stage_names = {stage: name for (own_rank, stage, _), name in names.items() if own_rank == rank}
        for stage_files in by_stage.values():
            _require_same_keys(folder, "expert-parallel", stage_files, experts)
        by_rank.append(join_files(folder, {stage_names[s]: join_shards(folder, by_stage[s]) for s in by_stage}))
    if ranks == 1:
        note = (
            f"{folder}: assumed that {some(list(names.values()))} is the full model; the file names do not show how "
            "many ranks saved"
        )
        return joined(by_rank[0].tensors, by_rank, note)
    _require_same_keys(folder, "tensor-parallel", by_rank, experts)
    tensors: dict[str, Tensor] = {}
    for key in dict.fromkeys(key for rank in by_rank for key in rank.tensors):
        parts = [rank.tensors[key] for rank in by_rank if key in rank.tensors]
        if 1 < len(parts) < ranks:
            raise SnapshotError(f"{folder}: {len(parts)} of {ranks} tensor-parallel ranks have {key!r}, not one or all")
        tensors[key] = RankParts(parts) if len(parts) == ranks else parts[0]
    return joined(tensors, by_rank)


def _require_every_file(folder: Path, names: dict[tuple[int, int, int], str], moe: str | None, ranks: int) -> None:
    _, stages, expert_ranks = (max(numbers) + 1 for numbers in zip(*names, strict=True))
    # `moe` counts data-parallel ranks. `moe_sharding` counts ranks that run through the tensor-parallel ones.
    period = min(ranks, expert_ranks) if moe == "moe_sharding" else 1
    for rank, stage, expert_rank in product(range(ranks), range(stages), range(-(-expert_ranks // period) * period)):
        if rank % period == expert_rank % period and (rank, stage, expert_rank) not in names:
            raise SnapshotError(
                f"{folder}: a rank's file is missing beside {some(list(names.values()))}: that of tensor-parallel rank "
                f"{rank}, pipeline stage {stage}{f', expert-parallel rank {expert_rank}' if moe else ''}. "
                "FastDeploy's files for each rollout rank go to --sent"
            )


def _saved_tensor_parallel_size(folder: Path) -> int:
    """The names do not tell that the last rank is missing, but the config that the Trainer saves beside them does."""
    sizes = map(config_beside(folder).get, _TENSOR_PARALLEL_FIELDS)
    return min(max((size for size in sizes if type(size) is int), default=1), 1000)


def _expert_keys(folder: Path, files: dict[tuple[int, int, int], Checkpoint]) -> set[str]:
    """The keys of the routed experts. PaddleFormers numbers experts over all ranks, so each key has one owner."""
    owners: dict[str, int] = {}
    for (_, _, expert_rank), file in files.items():
        for key in filter(_ROUTED_EXPERTS.search, file.tensors):
            if owners.setdefault(key, expert_rank) != expert_rank:
                raise SnapshotError(
                    f"{folder}: expert-parallel ranks {owners[key]} and {expert_rank} both have {key!r}, and the "
                    "files do not say which experts each has. Save a distributed checkpoint of sharded_state_dict()"
                )
    return set(owners)


def _require_same_keys(folder: Path, kind: str, ranks: list[Checkpoint], experts: set[str]) -> None:
    for rank, checkpoint in enumerate(ranks):
        if odd := (checkpoint.tensors.keys() ^ ranks[0].tensors.keys()) - experts:
            raise SnapshotError(
                f"{folder}: {kind} ranks 0 and {rank} are from different saves: only one has {some(sorted(odd))}"
            )


def join_shards(path: Path, files: Collection[Checkpoint], *notes: str) -> Checkpoint:
    """Full tensors from each file's shards. A plain tensor starts at the origin, so that equal ones are replicas."""
    by_key: dict[str, list[Tensor]] = defaultdict(list)
    for file in files:
        for key, tensor in file.tensors.items():
            by_key[key].append(tensor)
    tensors: dict[str, Tensor] = {}
    tied: dict[object, Tensor] = {}  # keys that share their storage on every rank become one tensor
    for key, parts in by_key.items():
        if len(parts) == 1 and not isinstance(parts[0], ShardedTensor):
            tensors[key] = parts[0]
            continue
        if len({(part.dtype, len(part.shape)) for part in parts}) > 1:
            raise SnapshotError(
                f"{path}: the ranks disagree on the dtype or axes of {key!r}; they are from different saves"
            )
        shards = [shard for part in parts for shard in _shards(part) if box_size(shard.box)]
        shapes = [part.shape for part in parts if any(box_size(shard.box) for shard in _shards(part))]
        shape = tuple(map(max, zip(*shapes or [parts[0].shape], strict=True)))  # safetensors record no global shape
        if 0 in shape:
            tensors[key] = parts[0]
            continue
        full = sharded_in_files(f"{path}: the shards of {key!r} {list(shape)}", shape, shards)
        tensors[key] = tied.setdefault(tuple((box, local.identity) for box, local in shards), full)
    return joined(tensors, files, *notes)


def _shards(tensor: Tensor) -> Collection[LocalShard]:
    return tensor.shards if isinstance(tensor, ShardedTensor) else [LocalShard(full_box(tensor.shape), tensor)]
