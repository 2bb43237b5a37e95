"""Paddle's distributed checkpoints: a metadata pickle that says which block of each tensor lies in which file."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from snapshot.checkpoints.contents import Checkpoint, is_name, is_shape, joined
from snapshot.checkpoints.pickles import Record
from snapshot.core.copies import Box, box_at, box_shape, box_size
from snapshot.core.errors import SnapshotError
from snapshot.core.validation import checked
from snapshot.weights.stored import StoredTensor
from snapshot.weights.tensor import LocalShard, Tensor, sharded_in_files

_Length = Annotated[int, msgspec.Meta(ge=0)]
_Name = Annotated[str, msgspec.Meta(min_length=1)]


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
    where = f"{path}: damaged: a shard's metadata"
    for record, file_name in storage.items():
        index = _fields(record, _BlockKey, where)
        homes.setdefault((index.tensor_key, index.place), file_name)
    file_names = list(storage.values())
    storage.clear()  # records are dropped once they are used: there can be hundreds of thousands
    files = read_shards(file_names)
    tensors: dict[str, Tensor] = {}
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
        stored = {}
        for part in parts:
            home = homes.get((key, part.place))
            if home is None or key not in files[home].tensors:
                cause = f"{home} lacks it" if home else "no file is named for it"
                raise SnapshotError(f"{path}: the shard of {key!r} at {list(part.global_offset)} is missing: {cause}")
            stored[part.place] = part, _as_described(path, key, part, files[home].tensors[key])
        tensors[key] = _full_tensor(path, key, list(stored.values()))
    return joined(tensors, files.values())._replace(notes=(), nested=False)


def _fields(record: Any, kind: type[_P], where: str) -> _P:
    return checked(record.fields if type(record) is Record else None, kind, where)


def _as_described(path: Path, key: str, described: _BlockHeader, part: Tensor) -> StoredTensor:
    if not isinstance(part, StoredTensor):
        raise SnapshotError(
            f"{path}: damaged: the file that is named for {key!r} contains one of torch's sharded tensors"
        )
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
    # Only numpy's int8 is ambiguous, and the metadata settles it.
    return replace(part, dtype=dtype, through_numpy=False) if described.dtype and part.dtype == "int8" else part


def _full_tensor(path: Path, key: str, stored: Sequence[tuple[_BlockHeader, StoredTensor]]) -> Tensor:
    runs: dict[Box, list[tuple[int, StoredTensor]]] = defaultdict(list)
    for described, part in stored:
        box = box_at(described.global_offset, described.local_shape)
        runs[box].append(((described.flattened_range or (0, 0))[0], part))
    shape = stored[0][0].global_shape
    if shape is None and len(set(map(len, runs))) == 1:
        shape = tuple(max(stop for _, stop in sides) for sides in zip(*runs, strict=True))
    if shape is None or not is_shape(shape):
        raise SnapshotError(f"{path}: damaged: {key!r} has no valid global shape")
    where = f"{path}: the shards of {key!r} {list(shape)}"
    shards = [LocalShard(box, _unflattened(where, box, parts)) for box, parts in runs.items()]
    return sharded_in_files(where, shape, shards, fused_per_shard=True)


def _unflattened(where: str, box: Box, runs: list[tuple[int, StoredTensor]]) -> StoredTensor:
    """A block that is stored as it is, or as flat runs of its elements, each with where it starts."""
    if len(runs) == 1 and runs[0][1].shape == box_shape(box):
        return runs[0][1]
    runs = sorted((run for run in runs if math.prod(run[1].shape)), key=lambda run: run[0]) or runs
    filled = 0
    for start, part in runs:
        if start < filled or part.big_endian != runs[0][1].big_endian:
            raise SnapshotError(f"{where} overlap, or differ in their byte order")
        filled = start + math.prod(part.shape)
    if (held := sum(math.prod(part.shape) for _, part in runs)) < box_size(box):
        raise SnapshotError(f"{where} cover only {held:,} of a block's {box_size(box):,} elements: a shard is missing")
    extents = tuple(extent for _, part in runs for extent in part.extents)
    return replace(runs[0][1], shape=box_shape(box), extents=extents, strides=None)
