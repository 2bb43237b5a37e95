"""Paddle's distributed checkpoints: a metadata pickle that says which block of each tensor lies in which file."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from snapshot.checkpoints.contents import Checkpoint, is_name, is_shape
from snapshot.checkpoints.coverage import coverage_fault
from snapshot.checkpoints.pickle_objects import Record
from snapshot.checkpoints.shard_files import read_shards
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.tensors.stored import Shard, StoredTensor


class _Place(NamedTuple):
    """What tells one shard of a tensor from the others."""

    offset: Shape
    flat_range: Shape | None


def read_distributed(path: Path, metadata: Record, read_file: Callable[[Path], Checkpoint]) -> Checkpoint:
    """Each tensor with its global shape. `metadata` is the content of `path`, and is used up."""
    described, storage = metadata.fields.get("state_dict_metadata"), metadata.fields.get("storage_metadata")
    if metadata.kind != "Metadata" or type(described) is not dict or type(storage) is not dict:
        raise SnapshotError(f"{path}: damaged: not the metadata of a distributed checkpoint")
    homes: dict[tuple[str, _Place], str] = {}
    for index, file_name in storage.items():
        fields = _fields(path, index)
        if not is_name(key := fields.get("tensor_key")):
            raise SnapshotError(f"{path}: damaged: a shard belongs to no tensor")
        homes.setdefault((key, _place(path, fields)), file_name)
    file_names = list(storage.values())
    storage.clear()  # records are dropped once they are used: there can be hundreds of thousands
    files = read_shards(path, file_names, read_file)
    tensors = {}
    for key in list(described):
        records = described.pop(key)
        if not is_name(key) or type(records) is not list or not records:
            raise SnapshotError(f"{path}: damaged: a tensor has no name or no shards")
        shards: dict[_Place, Shard] = {}  # replicas have one place
        all_fields = [_fields(path, record) for record in records]
        _require_agreement(path, key, all_fields)
        for fields in all_fields:
            place = _place(path, fields)
            home = homes.get((key, place))
            if home is None or key not in files[home].tensors:
                where = f"{home} lacks it" if home else "no file is named for it"
                raise SnapshotError(f"{path}: the shard of {key!r} at {list(place.offset)} is missing: {where}")
            shards[place] = _shard(path, key, fields, place, files[home].tensors[key])
        tensors[key] = _whole(path, key, all_fields[0], tuple(shards.values()))
    return Checkpoint(tensors)


def _fields(path: Path, record: Any) -> dict[Any, Any]:
    if type(record) is not Record:
        raise SnapshotError(f"{path}: damaged: a shard has no description")
    return record.fields


def _require_agreement(path: Path, key: str, all_fields: list[dict[Any, Any]]) -> None:
    shape, dtype = all_fields[0].get("global_shape"), all_fields[0].get("dtype")
    if not (shape is None or is_shape(shape)) or not (dtype is None or is_name(dtype)):
        raise SnapshotError(f"{path}: damaged: {key!r} has no valid global shape or dtype")
    if any(fields.get("global_shape") != shape or fields.get("dtype") != dtype for fields in all_fields):
        raise SnapshotError(
            f"{path}: the ranks disagree on the global shape or dtype of {key!r}; "
            "save a tensor-parallel model's sharded_state_dict(), not its state_dict()"
        )


def _place(path: Path, fields: dict[Any, Any]) -> _Place:
    offset, flat_range = fields.get("global_offset"), fields.get("flattened_range")
    if not _is_position(offset) or not (flat_range is None or (_is_position(flat_range) and len(flat_range) == 2)):
        raise SnapshotError(f"{path}: damaged: a shard has no valid offset")
    return _Place(tuple(offset or ()), flat_range and tuple(flat_range))


def _is_position(value: Any) -> bool:
    return type(value) in (tuple, list) and all(type(number) is int and number >= 0 for number in value)


def _shard(path: Path, key: str, fields: dict[Any, Any], place: _Place, part: StoredTensor) -> Shard:
    shape = fields.get("local_shape")
    if not is_shape(shape) or len(shape) != len(place.offset):
        raise SnapshotError(f"{path}: damaged: a shard of {key!r} has no valid shape")
    start, stop = place.flat_range or (0, math.prod(shape))
    flat = len(part.shape) == 1 and part.shape[0] == stop - start and stop <= math.prod(shape)
    dtype = fields.get("dtype", part.dtype)  # older versions record none
    same_dtype = dtype == part.dtype or (part.dtype == "int8" and dtype in ("float8_e4m3fn", "float8_e5m2"))
    if not same_dtype or not (flat or (part.shape == tuple(shape) and (start, stop) == (0, math.prod(shape)))):
        raise SnapshotError(
            f"{part.extents[0].path}: {key!r} is {part.dtype} {list(part.shape)}, which is not what {path.name} "
            "describes; the files may be from different saves"
        )
    return Shard(place.offset, tuple(shape), part, start)


def _whole(path: Path, key: str, first: dict[Any, Any], shards: tuple[Shard, ...]) -> StoredTensor:
    shape, dtype = first.get("global_shape"), first.get("dtype", shards[0].tensor.dtype)
    if shape is None and len({len(shard.shape) for shard in shards}) == 1:  # older versions record none
        ends = [map(sum, zip(shard.offset, shard.shape, strict=True)) for shard in shards]
        shape = tuple(map(max, zip(*ends, strict=True)))
    if not is_shape(shape):
        raise SnapshotError(f"{path}: damaged: {key!r} has no valid global shape")
    if fault := coverage_fault(tuple(shape), shards):
        raise SnapshotError(f"{path}: the shards of {key!r} {list(shape)} {fault}")
    through_numpy = "dtype" not in first and shards[0].tensor.through_numpy
    return StoredTensor(tuple(shape), dtype, shards=shards, through_numpy=through_numpy)
