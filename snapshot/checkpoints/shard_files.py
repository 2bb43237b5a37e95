"""A checkpoint in several files: those that an index names, or those that lie in one folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import Any

from snapshot.checkpoints.contents import Checkpoint, is_name, some
from snapshot.core.errors import SnapshotError
from snapshot.core.files import parse_json, read_text
from snapshot.tensors.stored import StoredTensor

ReadFile = Callable[[Path], Checkpoint]


def read_index(path: Path, read_file: ReadFile) -> Checkpoint:
    document = parse_json(read_text(path), path)
    weight_map = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(weight_map, dict):
        raise SnapshotError(f'{path}: not a checkpoint: this JSON has no "weight_map" of tensor names to files')
    files = read_shards(path, weight_map.values(), read_file)
    tensors = {}
    for key, name in weight_map.items():
        if key not in files[name].tensors:
            raise SnapshotError(f"{path}: the index puts {key!r} in {name}, which does not hold it")
        tensors[key] = files[name].tensors[key]
    unlisted = {
        name: Checkpoint({key: tensor for key, tensor in file.tensors.items() if key not in tensors}, file.notes)
        for name, file in files.items()
    }
    extra, notes, _ = join_files(path.parent, unlisted)
    if extra:
        notes += (f"{path.name} does not list {some(list(extra))}, which its shards hold; they are included",)
    return Checkpoint(tensors | extra, notes, any(file.nested for file in files.values()))


def read_shards(index: Path, names: Iterable[Any], read_file: ReadFile) -> dict[str, Checkpoint]:
    """The files that an index or a metadata file names, each read once."""
    names = list(names)
    if not {str}.issuperset(map(type, names)) or not all(map(is_name, set(names))):
        raise SnapshotError(f"{index}: damaged: a shard's file name is not text")
    distinct = sorted(set(names))
    for name in distinct:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise SnapshotError(f"{index}: the shard {name!r} lies outside the checkpoint's folder")
    if missing := [name for name in distinct if not os.path.exists(index.parent / name)]:
        raise SnapshotError(f"{index}: missing shard: {some(missing)} ({len(missing)} of {len(distinct)} files)")
    return {name: read_file(index.parent / name) for name in distinct}


def join_files(folder: Path, files: dict[str, Checkpoint]) -> Checkpoint:
    tensors: dict[str, StoredTensor] = {}
    for name, file in files.items():
        if shared := tensors.keys() & file.tensors.keys():
            key = min(shared)
            other = next(other for other in files if key in files[other].tensors)
            raise SnapshotError(
                f"{folder}: {other} and {name} both hold {key!r}, so they are not parts of one checkpoint. "
                "Name one file; a folder with a file for each rollout rank goes to --sent"
            )
        tensors |= file.tensors
    notes = tuple(note for file in files.values() for note in file.notes)
    return Checkpoint(tensors, notes, any(file.nested for file in files.values()))
