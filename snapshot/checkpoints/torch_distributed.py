"""torch.distributed.checkpoint: `.metadata` says where each chunk of a tensor lies, and each chunk is a torch.save."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snapshot.checkpoints.contents import Checkpoint, is_name, shard_paths, some
from snapshot.checkpoints.megatron import recorded_settings
from snapshot.checkpoints.pickles import Record
from snapshot.checkpoints.torch_file import Archive, as_shape, expecting_torch_layout, model_names
from snapshot.core.copies import Box, box_at
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.weights.stored import Extent, StoredFile, StoredTensor
from snapshot.weights.tensor import LocalShard, Tensor, sharded_in_files

if TYPE_CHECKING:
    from snapshot.weights.numbers import Array

_OTHER_SAVE = "the files may be from different saves"


@dataclass(eq=False, slots=True)
class _Chunk(Tensor):
    """Its archive is opened only when its values are needed: there can be hundreds of thousands."""

    shape: Shape
    dtype: str
    key: str
    extent: Extent
    stored: StoredTensor | None = None
    in_file = True

    @property
    def files(self) -> set[StoredFile]:
        return {self.extent.file}

    def _read_bits(self, box: Box) -> Array:
        if self.stored is None:
            archive = Archive(self.extent)
            stored = archive.tensor(self.key, archive.pickled)
            if type(stored) is not StoredTensor or (stored.shape, stored.dtype) != (self.shape, self.dtype):
                raise SnapshotError(f"{archive.path}: {self.key!r} is not what .metadata describes; {_OTHER_SAVE}")
            self.stored = stored
        return self.stored.read(box)


def read_torch_distributed(path: Path, metadata: Record) -> Checkpoint:
    """Each tensor of the model, with its global shape. `metadata` is the content of `path`."""
    with expecting_torch_layout(path):
        entries, storage = metadata.fields["state_dict_metadata"], metadata.fields["storage_data"]
        paths = shard_paths(path, (place.fields["relative_path"] for place in storage.values()))
        files = {name: StoredFile.at(shard_path) for name, shard_path in paths.items()}
        extents = _chunk_extents(path, storage, files)
        if not all(map(is_name, entries)):
            raise SnapshotError(f"{path}: damaged: a tensor has no name")
        others = dict.fromkeys(key for key, entry in entries.items() if entry.kind == "BytesStorageMetadata")
        # For each flat key, the planner records the keys of the nested dicts that it was joined from.
        nesting = metadata.fields.get("planner_data") or {}
        prefixes = {key: "".join(f"{outer}." for outer in nesting.get(key, ())[:-1]) for key in entries}
        names, notes = model_names(path, {key: prefix for key, prefix in prefixes.items() if key not in others})
        tensors = {name: _full_tensor(path, key, entries[key].fields, extents) for name, key in names.items()}
    if others:
        notes += (f"{path.name}: left out what is not a tensor: {some(list(others))}",)
    nested = any(prefixes[key] for key in names.values())
    settings_on = recorded_settings(path.parent, extents)
    return Checkpoint(tensors, notes, nested, tuple(files.values()), frozenset(["torch"]), settings_on=settings_on)


def _chunk_extents(path: Path, storage: dict[Record, Record], files: dict[str, StoredFile]) -> dict[object, Extent]:
    """By a tensor's key and a chunk's offsets in it."""
    extents: dict[object, Extent] = {}
    ends = dict.fromkeys(files, 0)
    for index, place in storage.items():
        if transforms := place.fields.get("transform_descriptors"):
            raise SnapshotError(f"{path}: its chunks are encoded with {some(transforms)}; save without extensions")
        name, (start, length) = place.fields["relative_path"], (place.fields["offset"], place.fields["length"])
        extents[index.fields["fqn"], index.fields.get("offset")] = Extent(files[name], start, length)
        ends[name] = max(ends[name], start + length)
    for name, file in files.items():
        if file.size != ends[name]:
            cause = "the file is cut off" if file.size < ends[name] else _OTHER_SAVE
            raise SnapshotError(f"{file.path}: {cause}: {path.name} describes {ends[name]:,} bytes, not {file.size:,}")
    return extents


def _full_tensor(path: Path, key: str, entry: dict[str, Any], extents: dict[object, Extent]) -> Tensor:
    shape, properties = as_shape(entry["size"]), entry["properties"]
    dtype = (properties.fields.get("dtype") or properties.state[0]).name
    shards = []
    for chunk in entry["chunks"]:
        offsets, sizes = as_shape(chunk.fields["offsets"]), as_shape(chunk.fields["sizes"])
        if 0 in sizes and 0 not in shape:  # of an uneven split. Its offsets may lie outside the tensor
            continue
        if (key, offsets) not in extents:
            raise SnapshotError(f"{path}: the shard of {key!r} at {list(offsets)} is missing: no file is named for it")
        shards.append(LocalShard(box_at(offsets, sizes), _Chunk(sizes, dtype, key, extents[key, offsets])))
    return sharded_in_files(f"{path}: the shards of {key!r} {list(shape)}", shape, shards)
