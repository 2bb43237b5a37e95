"""A path to its tensors: which files of a folder are the checkpoint, which reader each needs, and how they join."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snapshot.checkpoints.configs import INNER_FOLDERS
from snapshot.checkpoints.contents import Checkpoint, join_files, joined, require_one, shard_paths, some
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
from snapshot.core.files import accessing, file_format, parse_json, read_text
from snapshot.core.garbage import collector_paused
from snapshot.core.patterns import natural_key
from snapshot.weights.stored import StoredFile, require_one_version
from snapshot.weights.tensor import ShardedTensor

_NUMBERED_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{1,6})-of-(?P<count>[0-9]{1,6})\.[a-z]+")
_PADDLE_SAVE = re.compile(r"[0-9]+\.metadata")
_DISTRIBUTED_SHARD = re.compile(r".*\.distcp|[0-9]+_[0-9]+\.safetensors")
_INDEX = ".index.json"
_TORCH_WEIGHTS = (".bin", ".pt", ".pth")
_WEIGHTS = (".safetensors", ".pdparams", *_TORCH_WEIGHTS)
# What a trainer saves beside the model, the table that Paddle leaves in a folder of safetensors that it has loaded,
# and the indexes of the TensorFlow and Flax copies that a published model may come with.
_NOT_THE_MODEL = re.compile(
    r"optimizer|optim_|master_weight|scheduler|rng_state|training_args|scaler\.|extra_state_|common\.pt"
    r"|.*\.auto_generated\.metadata|.*\.(h5|msgpack)\.index\.json"
)


@collector_paused()
def read_checkpoint(path: Path) -> Checkpoint:
    checkpoint = _read_folder(path) if os.path.isdir(path) else _read_named_file(path)
    if not checkpoint.tensors:
        raise SnapshotError(f"{path}: the checkpoint has no tensors")
    require_one_version(checkpoint.files)
    return checkpoint


def _read_folder(folder: Path) -> Checkpoint:
    """Every other checkpoint in the folder is either refused or named in a note, since it may be the newer one."""
    candidates = _checkpoints_in(folder)
    names = _choose(folder, candidates)
    checkpoint = _read_files(folder, names)
    read = {*(folder / name for name in names), *(file.path for file in checkpoint.files)}
    unread = [name for files in candidates.values() for name in files if folder / name not in read]
    # transformers loads such a file in preference to an index, and vLLM does not.
    rivals = [name for name in unread if name in ("model.safetensors", names[0].removesuffix(_INDEX))]
    require_one(folder, [names[0], *rivals])
    note = f"{folder}: read {some(names)}, and not {some(unread)}; name that file if it is the checkpoint that you mean"
    return checkpoint.with_note(note) if unread else checkpoint


def _checkpoints_in(folder: Path) -> dict[str, list[str]]:
    """The names that may hold weights, grouped by checkpoint. Plain weight files are grouped under their suffix."""
    names = [name for name in list_folder(folder) if not _NOT_THE_MODEL.match(name)]
    names += [".metadata"] if os.path.exists(folder / ".metadata") else []  # torch's is a hidden file
    has_metadata = any(name.endswith(".metadata") for name in names)
    candidates = defaultdict(list)
    for name in names:
        is_inner = name in INNER_FOLDERS and folder.name not in INNER_FOLDERS and os.path.isdir(folder / name)
        if _DISTRIBUTED_SHARD.fullmatch(name):
            if not has_metadata:
                raise SnapshotError(f"{folder}: {name} is a distributed shard, but its .metadata file is missing")
        elif TORCH_RANK_FILE.fullmatch(name):
            candidates["torch's ranks"].append(name)
        elif _PADDLE_SAVE.fullmatch(name):
            candidates["Paddle's saves"].append(name)
        elif name.endswith(_WEIGHTS):
            candidates[Path(name).suffix].append(name)
        elif is_inner or name.endswith((".metadata", _INDEX)):
            candidates[name].append(name)
    return candidates


def _choose(folder: Path, candidates: dict[str, list[str]]) -> list[str]:
    """The checkpoint that transformers and vLLM would load. Raises where their preferences do not leave just one."""
    names = {name for files in candidates.values() for name in files}
    kinds = list(candidates)
    if names & {"model.safetensors", "model.safetensors.index.json"}:
        kinds = [kind for kind in kinds if not kind.removesuffix(_INDEX).endswith(_TORCH_WEIGHTS)]
    elif "pytorch_model.bin" not in names:  # under other names, torch.save's files may be any kind of state
        kinds = [kind for kind in kinds if kind not in _TORCH_WEIGHTS] or kinds
    if any(kind.endswith(_INDEX) for kind in kinds):
        kinds = [kind for kind in kinds if kind not in _WEIGHTS]
    if not kinds:
        raise SnapshotError(f"{folder}: no checkpoint here: no {', '.join(_WEIGHTS)}, index or .metadata file")
    require_one(folder, [candidates[kind][0] for kind in kinds])
    return candidates[kinds[0]]


def _read_files(folder: Path, names: list[str]) -> Checkpoint:
    if names[0] in INNER_FOLDERS:
        return _read_folder(folder / names[0])
    if len(names) > 1 and _PADDLE_SAVE.fullmatch(names[0]):
        return _read_entry(folder / names[-1]).with_note(
            f"{folder}: read the latest of {len(names)} saves, {names[-1]}"
        )
    for pattern, read_ranks in ((TORCH_RANK_FILE, read_torch_ranks), (PADDLE_RANK_FILE, read_paddle_ranks)):
        if matches := [match for match in map(pattern.fullmatch, names) if match]:
            require_one(folder, [matches[0][0], *(name for name in names if not pattern.fullmatch(name))])
            return read_ranks(folder, matches, _read_file)
    _require_every_number(folder, names)
    checkpoint = join_files(folder, {name: _read_entry(folder / name) for name in names})
    note = f"{folder}: there is no index, so its {len(names)} files were joined"
    return checkpoint.with_note(note) if len(names) > 1 else checkpoint


def _read_named_file(path: Path) -> Checkpoint:
    if (rank_file := TORCH_RANK_FILE.fullmatch(path.name)) and rank_file["world_size"] != "1":
        raise SnapshotError(f"{path}: the file has only one rank's shards; give its folder")
    if path.suffix == ".distcp" and path.is_file() and file_format(path) == "zip":
        raise SnapshotError(f"{path}: the file has only chunks without names; give its folder")
    checkpoint = _read_entry(path)
    numbered = _NUMBERED_SHARD.fullmatch(path.name)
    if path.suffix == ".distcp" or (numbered and int(numbered["count"]) != 1):
        return checkpoint.with_note(f"{path.name} is one shard of a checkpoint; give its folder to read all of it")
    return checkpoint


def _read_entry(path: Path, *, as_shard: bool = False) -> Checkpoint:
    """A file of full tensors, or one that names such files, which a shard may not."""
    checkpoint = _read_file(path, as_shard=as_shard)
    has_shards = len(checkpoint.files) == 1 and ShardedTensor in map(type, checkpoint.tensors.values())
    return join_shards(path, [checkpoint]) if has_shards else checkpoint


def _read_file(path: Path, *, as_shard: bool = False) -> Checkpoint:
    file = StoredFile.at(path)
    kind = file_format(path)
    if kind == "safetensors":
        checkpoint = read_safetensors(file)
    elif kind == "zip":
        checkpoint = read_torch_file(file)
    elif kind == "pickle":
        checkpoint = _read_pickle(file, as_shard)
    elif file.size < 9:  # too short to show its format
        cause = f"is cut off after {file.size} byte(s)" if file.size else "is empty"
        raise SnapshotError(f"{path}: the file {cause}")
    elif kind == "text":
        raise SnapshotError(f"{path}: not a checkpoint: not safetensors, torch's zip, or a pickle of protocol 2 to 5")
    elif as_shard:
        raise SnapshotError(f"{path}: named as a shard, but it is JSON")
    else:
        checkpoint = _read_index(path)
    return checkpoint._replace(files=(file, *checkpoint.files))


def _read_pickle(file: StoredFile, as_shard: bool) -> Checkpoint:
    """Paddle's state dict, or the metadata of either framework's distributed checkpoint."""
    path, pickled = file.path, walk_pickle(file.extent)
    if type(pickled) is not Record or as_shard:
        return read_pdparams(path, pickled)
    if "storage_data" in pickled.fields:
        return read_torch_distributed(path, pickled)
    return read_distributed(path, pickled, lambda names: _read_shards(path, names))


def list_folder(folder: Path) -> list[str]:
    with accessing(folder):
        return sorted((entry.name for entry in folder.iterdir() if not entry.name.startswith(".")), key=natural_key)


def _require_every_number(folder: Path, names: list[str]) -> None:
    numbers: dict[tuple[str, int], set[int]] = {}
    for match in filter(None, map(_NUMBERED_SHARD.fullmatch, names)):
        numbers.setdefault((match["stem"], int(match["count"])), set()).add(int(match["number"]))
    for (stem, count), present in numbers.items():
        last = max(count - (0 in present), *present)  # some writers count from 0, and some give a count of 0
        if missing := [str(number) for number in range(1, last + 1) if number not in present]:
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
    return {name: _read_entry(path, as_shard=True) for name, path in shard_paths(index, names).items()}
