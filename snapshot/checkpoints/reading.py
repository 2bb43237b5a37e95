"""A path to its tensors: which files of a folder are the checkpoint, which reader each needs, and how they join."""

from __future__ import annotations

import gc
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import Any

from snapshot.checkpoints.contents import Checkpoint, is_name, join_files, joined, require_one, some
from snapshot.checkpoints.distributed import read_distributed
from snapshot.checkpoints.pickles import Record, walk_pickle
from snapshot.checkpoints.rank_files import (
    PADDLE_RANK_FILE,
    TORCH_RANK_FILE,
    join_shards,
    read_paddle_ranks,
    read_torch_ranks,
)
from snapshot.checkpoints.safetensors_file import read_safetensors
from snapshot.checkpoints.state_dicts import read_pdparams
from snapshot.checkpoints.torch_distributed import read_torch_distributed
from snapshot.checkpoints.torch_file import read_torch_file
from snapshot.core.errors import SnapshotError
from snapshot.core.files import SNIFFED_BYTES, FileFormat, format_of, parse_json, read_text
from snapshot.core.patterns import natural_key
from snapshot.weights.stored import Extent, StoredFile, require_one_version
from snapshot.weights.tensor import ShardedTensor

_NUMBERED_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{1,6})-of-(?P<count>[0-9]{1,6})\.[a-z]+")

# Where the Trainers of PaddleFormers and transformers put a distributed checkpoint, one level below its configs.
INNER_FOLDERS = ("model_state", "pytorch_model_fsdp_0")
_WEIGHTS = (".safetensors", ".pdparams")
_TORCH_WEIGHTS = (".bin", ".pt", ".pth")
# What a trainer saves beside the model.
_TRAINING_STATE = ("optimizer", "optim_", "master_weight", "scheduler", "rng_state", "training_args", "scaler.")


def read_checkpoint(path: Path) -> Checkpoint:
    collecting = gc.isenabled()
    gc.disable()  # the collector would go over the growing tables again and again, and find nothing
    try:
        checkpoint = _read_folder(path) if os.path.isdir(path) else _read_named_file(path)
    finally:
        if collecting:
            gc.enable()
    if not checkpoint.tensors:
        raise SnapshotError(f"{path}: the checkpoint has no tensors")
    require_one_version(checkpoint.files)
    return checkpoint


def _read_folder(folder: Path) -> Checkpoint:
    names, notes = _checkpoint_files(folder)
    if names[0] in INNER_FOLDERS:
        return _read_folder(folder / names[0])
    for pattern, read_ranks in ((TORCH_RANK_FILE, read_torch_ranks), (PADDLE_RANK_FILE, read_paddle_ranks)):
        if matches := [match for match in map(pattern.fullmatch, names) if match]:
            require_one(folder, [matches[0][0], *(name for name in names if not pattern.fullmatch(name))])
            return read_ranks(folder, matches, _read_file)
    checkpoint = join_files(folder, {name: _read_entry(folder / name) for name in names})
    whole = folder / "model.safetensors"  # transformers loads it in preference to an index, and vLLM does not
    if os.path.isfile(whole) and all(file.path != whole for file in checkpoint.files):
        require_one(folder, [names[0], whole.name])
    return checkpoint._replace(notes=notes + checkpoint.notes)


def _read_named_file(path: Path) -> Checkpoint:
    if (rank_file := TORCH_RANK_FILE.fullmatch(path.name)) and rank_file["world_size"] != "1":
        raise SnapshotError(f"{path}: the file has only one rank's shards; give its folder")
    if path.suffix == ".distcp" and _format_of(StoredFile.at(path)) == "zip":
        raise SnapshotError(f"{path}: the file has only chunks without names; give its folder")
    checkpoint = _read_entry(path)
    numbered = _NUMBERED_SHARD.fullmatch(path.name)
    if path.suffix == ".distcp" or (numbered and int(numbered["count"]) != 1):
        note = f"{path.name} is one shard of a checkpoint; give its folder to read all of it"
        return checkpoint._replace(notes=(note, *checkpoint.notes))
    return checkpoint


def _read_entry(path: Path, *, as_shard: bool = False) -> Checkpoint:
    """A file of full tensors, or one that names such files, which a shard may not."""
    checkpoint = _read_file(path, as_shard=as_shard)
    has_shards = len(checkpoint.files) == 1 and ShardedTensor in map(type, checkpoint.tensors.values())
    return join_shards(path, [checkpoint]) if has_shards else checkpoint


def _read_file(path: Path, *, as_shard: bool = False) -> Checkpoint:
    file = StoredFile.at(path)
    kind = _format_of(file)
    if kind == "safetensors":
        checkpoint = read_safetensors(file)
    elif kind == "zip":
        checkpoint = read_torch_file(file)
    elif kind != "pickle":
        if as_shard:
            raise SnapshotError(f"{path}: named as a shard, but it is JSON")
        checkpoint = _read_index(path)
    elif type(pickled := walk_pickle(Extent(file, 0, file.size))) is not Record or as_shard:
        checkpoint = read_pdparams(path, pickled)
    elif "storage_data" in pickled.fields:
        checkpoint = read_torch_distributed(path, pickled, lambda names: _shard_paths(path, names))
    else:
        checkpoint = read_distributed(path, pickled, lambda names: _read_shards(path, names))
    return checkpoint._replace(files=(file, *checkpoint.files))


def _format_of(file: StoredFile) -> FileFormat:
    path, size, _ = file
    with file.opened() as stream:
        start = stream.read(SNIFFED_BYTES)
    kind = format_of(start, path)
    if kind in ("json", "text") and size < 9:
        cause = f"is cut off after {size} byte(s)" if size else "is empty"
        raise SnapshotError(f"{path}: the file {cause}")
    if kind == "text":
        raise SnapshotError(f"{path}: not a checkpoint: not safetensors, torch's zip, or a pickle of protocol 2 to 5")
    return kind


def list_folder(folder: Path) -> list[str]:
    try:
        return sorted((entry.name for entry in folder.iterdir() if not entry.name.startswith(".")), key=natural_key)
    except OSError as error:
        raise SnapshotError(f"{folder}: cannot be read: {error.strerror}") from error


def _checkpoint_files(folder: Path) -> tuple[list[str], tuple[str, ...]]:
    """The files to read (one index, one metadata file, or the weights themselves), and what to say of the choice."""
    names = [name for name in list_folder(folder) if not name.startswith(_TRAINING_STATE)]
    names += [".metadata"] if os.path.exists(folder / ".metadata") else []  # torch's is a hidden file
    weights = [name for name in names if name.endswith(_WEIGHTS)]
    if rank_files := [name for name in names if TORCH_RANK_FILE.fullmatch(name)]:
        return list(dict.fromkeys(rank_files + weights)), ()
    if indexes := [name for name in names if name.endswith(".index.json")]:
        # An index of PyTorch files often lies beside that of the same weights as safetensors.
        indexes = [name for name in indexes if name.removesuffix(".index.json").endswith(_WEIGHTS)] or indexes
        require_one(folder, indexes)
        others = [name for name in weights if not _NUMBERED_SHARD.fullmatch(name)]
        return indexes, (f"{folder}: read through {indexes[0]}; it also contains {some(others)}",) if others else ()
    if saves := [name for name in names if name.endswith(".metadata")]:
        if not all(name.removesuffix(".metadata").isdigit() for name in saves):
            require_one(folder, saves)
        return saves[-1:], (f"{folder}: read the latest of {len(saves)} saves, {saves[-1]}",) if saves[1:] else ()
    if any(re.fullmatch(r".*\.distcp|[0-9]+_[0-9]+\.safetensors", name) for name in names):
        raise SnapshotError(f"{folder}: the shards of a distributed checkpoint, but its .metadata file is missing")
    inner = [name for name in INNER_FOLDERS if os.path.isdir(folder / name)]
    if inner and not weights and folder.name not in INNER_FOLDERS:
        require_one(folder, inner)
        return inner, ()
    if not (weights := weights or [name for name in names if name.endswith(_TORCH_WEIGHTS)]):
        raise SnapshotError(
            f"{folder}: no checkpoint here: no .safetensors, .pdparams, .bin, .pt, .pth, index or .metadata file"
        )
    require_one(folder, list({Path(name).suffix: name for name in weights}.values()))
    _require_every_number(folder, weights)
    return weights, (f"{folder}: there is no index, so its {len(weights)} files were joined",) if weights[1:] else ()


def _require_every_number(folder: Path, names: list[str]) -> None:
    numbers: dict[tuple[str, int], set[int]] = {}
    for match in filter(None, map(_NUMBERED_SHARD.fullmatch, names)):
        numbers.setdefault((match["stem"], int(match["count"])), set()).add(int(match["number"]))
    for (stem, count), found in numbers.items():
        last = max(count - (0 in found), *found)  # some writers count from 0, and some give a count of 0
        if missing := [str(number) for number in range(1, last + 1) if number not in found]:
            raise SnapshotError(f"{folder}: missing shard: number {some(missing)} of the {last} called {stem}")


def _read_index(path: Path) -> Checkpoint:
    document = parse_json(read_text(path), path)
    weight_map = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(weight_map, dict):
        raise SnapshotError(f'{path}: not a checkpoint: this JSON has no "weight_map" of tensor names to files')
    files = _read_shards(path, weight_map.values())
    tensors = {}
    for key, name in weight_map.items():
        if key not in files[name].tensors:
            raise SnapshotError(f"{path}: the index puts {key!r} in {name}, which does not contain it")
        tensors[key] = files[name].tensors[key]
    unlisted = {
        name: Checkpoint({key: tensor for key, tensor in file.tensors.items() if key not in tensors})
        for name, file in files.items()
    }
    extra = join_files(path.parent, unlisted).tensors
    note = f"{path.name} does not list {some(list(extra))}, which its shards contain; they are included"
    return joined(tensors | extra, files.values(), *([note] if extra else []))


def _read_shards(index: Path, names: Iterable[Any]) -> dict[str, Checkpoint]:
    """The files that an index or a metadata file names, each read once."""
    return {name: _read_entry(path, as_shard=True) for name, path in _shard_paths(index, names).items()}


def _shard_paths(index: Path, names: Iterable[Any]) -> dict[str, Path]:
    names = list(names)
    if not {str}.issuperset(map(type, names)) or not all(map(is_name, set(names))):
        raise SnapshotError(f"{index}: damaged: a shard's file name is not text")
    distinct = sorted(set(names))
    for name in distinct:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise SnapshotError(f"{index}: the shard {name!r} is outside the checkpoint's folder")
    if missing := [name for name in distinct if not os.path.exists(index.parent / name)]:
        raise SnapshotError(f"{index}: missing shard: {some(missing)} ({len(missing)} of {len(distinct)} files)")
    return {name: index.parent / name for name in distinct}
