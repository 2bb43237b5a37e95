"""Files that each of torch's ranks saved by itself: verl's, and the sharded ones of HuggingFaceStorageWriter."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from snapshot.checkpoints.contents import Checkpoint, joined, some
from snapshot.core.copies import box_size, full_box
from snapshot.core.errors import SnapshotError
from snapshot.weights.tensor import LocalShard, ShardedTensor, Tensor, sharded_in_files

TORCH_RANK_FILE = re.compile(
    r"model_world_size_(?P<world_size>[0-9]{1,5})_rank_(?P<rank>[0-9]{1,5})\.pt"
    r"|shard-(?P<number>[0-9]{5})-model-[0-9]{5}-of-(?P<count>[0-9]{5})\.safetensors"
)


def require_every_rank(folder: Path, matches: list[re.Match[str]]) -> tuple[str, ...]:
    """Raises unless the names are those of one whole save. Gives a note on what they cannot tell."""
    if len(saves := {(match["world_size"], match["count"]): match[0] for match in matches}) > 1:
        raise SnapshotError(f"{folder}: more than one checkpoint ({some(list(saves.values()))}); keep one in a folder")
    notes: tuple[str, ...] = ()
    if world_size := matches[0]["world_size"]:
        ranks = set(range(int(world_size))) - {int(match["rank"]) for match in matches}
        missing = [f"model_world_size_{world_size}_rank_{rank}.pt" for rank in sorted(ranks)]
    else:
        numbers = {int(match["number"]) for match in matches}
        missing = [f"shard-{number:05}-model-*" for number in range(1, max(numbers)) if number not in numbers]
        notes = (f"{folder}: joined the shards of {len(numbers)} rank(s); the files do not tell if more ranks saved",)
    if missing:
        raise SnapshotError(f"{folder}: a rank's file is missing: {some(missing)}")
    return notes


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
            raise SnapshotError(f"{path}: the ranks disagree on the dtype or axes of {key!r}; they are not of one save")
        shards = [shard for part in parts for shard in _shards(part) if box_size(shard.box)]
        held = [part.shape for part in parts if any(box_size(shard.box) for shard in _shards(part))]
        shape = tuple(map(max, zip(*held or [parts[0].shape], strict=True)))  # safetensors record no global shape
        if 0 in shape:
            tensors[key] = parts[0]
            continue
        full = sharded_in_files(f"{path}: the shards of {key!r} {list(shape)}", shape, shards)
        tensors[key] = tied.setdefault(tuple((box, local.identity) for box, local in shards), full)
    return joined(tensors, files, *notes)


def _shards(tensor: Tensor) -> Collection[LocalShard]:
    return tensor.shards if isinstance(tensor, ShardedTensor) else [LocalShard(full_box(tensor.shape), tensor)]
