"""Paddle's distributed checkpoints: a metadata pickle that says which block of each tensor lies in which file."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from snapshot.checkpoints.contents import Checkpoint, is_name, is_shape, joined
from snapshot.checkpoints.pickles import Record
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.core.validation import checked
from snapshot.tensors.stored import Shard, StoredTensor

_Length = Annotated[int, msgspec.Meta(ge=0)]
_Name = Annotated[str, msgspec.Meta(min_length=1)]
_Corners = tuple[Shape, Shape]  # where a block starts on each axis, and where it ends


class _Placed(msgspec.Struct, kw_only=True, gc=False):
    global_offset: tuple[_Length, ...]
    flattened_range: tuple[_Length, _Length] | None = None

    @property
    def place(self) -> object:
        """What tells one shard of a tensor from the others. Replicas have one place."""
        return self.global_offset, self.flattened_range


class _BlockKey(_Placed):
    tensor_key: _Name


class _BlockHeader(_Placed):
    local_shape: tuple[_Length, ...]
    global_shape: tuple[_Length, ...] | None = None  # older versions record neither of these two
    dtype: _Name | None = None


_P = TypeVar("_P", bound=_Placed)


def read_distributed(
    path: Path, metadata: Record, read_shards: Callable[[list[Any]], dict[str, Checkpoint]]
) -> Checkpoint:
    """Each tensor with its global shape. `metadata` is the content of `path`, and is used up."""
    described, storage = metadata.fields.get("state_dict_metadata"), metadata.fields.get("storage_metadata")
    if metadata.kind != "Metadata" or type(described) is not dict or type(storage) is not dict:
        raise SnapshotError(f"{path}: damaged: not the metadata of a distributed checkpoint")
    homes: dict[object, str] = {}
    where = f"{path}: damaged: a shard's description"
    for record, file_name in storage.items():
        index = _fields(record, _BlockKey, where)
        homes.setdefault((index.tensor_key, index.place), file_name)
    file_names = list(storage.values())
    storage.clear()  # records are dropped once they are used: there can be hundreds of thousands
    files = read_shards(file_names)
    tensors = {}
    for key in list(described):
        records = described.pop(key)
        if not is_name(key) or type(records) is not list or not records:
            raise SnapshotError(f"{path}: damaged: a tensor has no name or no shards")
        parts = [_fields(record, _BlockHeader, f"{where}, of {key!r}") for record in records]
        if len({(part.global_shape, part.dtype) for part in parts}) > 1:
            raise SnapshotError(
                f"{path}: the ranks disagree on the global shape or dtype of {key!r}; "
                "save a tensor-parallel model's sharded_state_dict(), not its state_dict()"
            )
        shards = {}
        for part in parts:
            home = homes.get((key, part.place))
            if home is None or key not in files[home].tensors:
                cause = f"{home} lacks it" if home else "no file is named for it"
                raise SnapshotError(f"{path}: the shard of {key!r} at {list(part.global_offset)} is missing: {cause}")
            shards[part.place] = _shard(path, key, part, files[home].tensors[key])
        tensors[key] = _whole(path, key, parts[0], tuple(shards.values()))
    return joined(tensors, files.values())._replace(notes=(), nested=False)


def _fields(record: Any, kind: type[_P], where: str) -> _P:
    return checked(record.fields if type(record) is Record else None, kind, where)


def _shard(path: Path, key: str, described: _BlockHeader, part: StoredTensor) -> Shard:
    shape = described.local_shape
    if len(shape) != len(described.global_offset) or not is_shape(shape):
        raise SnapshotError(f"{path}: damaged: a shard of {key!r} has no valid shape")
    start, stop = described.flattened_range or (0, math.prod(shape))
    flat = len(part.shape) == 1 and part.shape[0] == stop - start and stop <= math.prod(shape)
    dtype = described.dtype or part.dtype
    same_dtype = dtype == part.dtype or (part.dtype == "int8" and dtype in ("float8_e4m3fn", "float8_e5m2"))
    if not same_dtype or not (flat or (part.shape == shape and (start, stop) == (0, math.prod(shape)))):
        raise SnapshotError(
            f"{part.extents[0].path}: {key!r} is {part.dtype} {list(part.shape)}, which is not what {path.name} "
            "describes; the files may be from different saves"
        )
    return Shard(described.global_offset, shape, part, start)


def _whole(path: Path, key: str, first: _BlockHeader, shards: tuple[Shard, ...]) -> StoredTensor:
    shape, dtype = first.global_shape, first.dtype or shards[0].tensor.dtype
    if shape is None and len({len(shard.shape) for shard in shards}) == 1:
        ends = [map(sum, zip(shard.offset, shard.shape, strict=True)) for shard in shards]
        shape = tuple(map(max, zip(*ends, strict=True)))
    if shape is None or not is_shape(shape):
        raise SnapshotError(f"{path}: damaged: {key!r} has no valid global shape")
    if fault := coverage_fault(shape, shards):
        raise SnapshotError(f"{path}: the shards of {key!r} {list(shape)} {fault}")
    through_numpy = first.dtype is None and shards[0].tensor.through_numpy
    return StoredTensor(shape, dtype, shards=shards, through_numpy=through_numpy)


def coverage_fault(shape: Shape, shards: Sequence[Shard]) -> str | None:
    """Unless the shards hold each element exactly once: what is wrong, as the end of a sentence about them."""
    runs: dict[_Corners, list[tuple[int, int]]] = {}
    for shard in shards:
        ends = tuple(start + length for start, length in zip(shard.offset, shard.shape, strict=True))
        if len(ends) != len(shape) or any(end > length for end, length in zip(ends, shape, strict=True)):
            return "reach outside it"
        if count := math.prod(shard.tensor.shape):
            runs.setdefault((shard.offset, ends), []).append((shard.flat_start, count))
    # Flattened shards are runs within a block, and must follow one another.
    for block_runs in runs.values():
        filled = 0
        for start, count in sorted(block_runs):
            if start < filled:
                return "overlap"
            filled = start + count
    if _any_overlap(sorted(runs)):
        return "overlap"
    held = sum(count for block_runs in runs.values() for _, count in block_runs)
    if held < math.prod(shape):
        return f"hold only {held:,} of its {math.prod(shape):,} elements: a shard is missing"
    return None


def _any_overlap(blocks: list[_Corners]) -> bool:
    if len(blocks) < 2:
        return False
    # Sweep along the axis that is cut most often, so that the usual split costs one comparison for each block.
    axis = max(range(len(blocks[0][0])), key=lambda axis: len({starts[axis] for starts, _ in blocks}))
    reaching: list[_Corners] = []
    for starts, ends in sorted(blocks, key=lambda block: block[0][axis]):
        reaching = [block for block in reaching if block[1][axis] > starts[axis]]
        for other_starts, other_ends in reaching:
            if all(a < d and c < b for a, b, c, d in zip(starts, ends, other_starts, other_ends, strict=True)):
                return True
        reaching.append((starts, ends))
    return False
