"""Which files of a folder are the checkpoint."""

from __future__ import annotations

import re
from pathlib import Path

from snapshot.checkpoints.contents import some
from snapshot.core.errors import SnapshotError
from snapshot.core.patterns import natural_key

NUMBERED_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{1,6})-of-(?P<count>[0-9]{1,6})\.[a-z]+")

_WEIGHTS = (".safetensors", ".pdparams")
_TRAINING_STATE = ("optimizer", "master_weight", "scheduler", "rng_state")  # what a trainer saves beside the model


def list_folder(folder: Path) -> list[str]:
    try:
        return sorted((entry.name for entry in folder.iterdir() if not entry.name.startswith(".")), key=natural_key)
    except OSError as error:
        raise SnapshotError(f"{folder}: cannot be read: {error.strerror}") from error


def checkpoint_files(folder: Path) -> tuple[list[str], tuple[str, ...]]:
    """The files to read (one index, one metadata file, or the weights themselves), and what to say of the choice."""
    names = [name for name in list_folder(folder) if not name.startswith(_TRAINING_STATE)]
    weights = [name for name in names if name.endswith(_WEIGHTS)]
    if indexes := [name for name in names if name.endswith(".index.json")]:
        # An index of PyTorch files often lies beside that of the same weights as safetensors.
        indexes = [name for name in indexes if name.removesuffix(".index.json").endswith(_WEIGHTS)] or indexes
        _require_one(folder, indexes)
        others = [name for name in weights if not NUMBERED_SHARD.fullmatch(name)]
        return indexes, (f"{folder}: read through {indexes[0]}; it also holds {some(others)}",) if others else ()
    if saves := [name for name in names if name.endswith(".metadata")]:
        if not all(name.removesuffix(".metadata").isdigit() for name in saves):
            _require_one(folder, saves)
        return saves[-1:], (f"{folder}: read the latest of {len(saves)} saves, {saves[-1]}",) if saves[1:] else ()
    if any(re.fullmatch(r".*\.distcp|[0-9]+_[0-9]+\.safetensors", name) for name in names):
        raise SnapshotError(f"{folder}: the shards of a distributed checkpoint, but its .metadata file is missing")
    if not weights:
        inner = f". Try {folder / 'model_state'}" if "model_state" in names else ""
        raise SnapshotError(f"{folder}: no checkpoint here: no .safetensors, .pdparams, index or .metadata file{inner}")
    _require_one(folder, list({Path(name).suffix: name for name in weights}.values()))
    _require_every_number(folder, weights)
    return weights, (f"{folder}: there is no index, so its {len(weights)} files were joined",) if weights[1:] else ()


def _require_one(folder: Path, candidates: list[str]) -> None:
    if len(candidates) > 1:
        raise SnapshotError(f"{folder}: more than one checkpoint ({some(candidates)}); name the file that you mean")


def _require_every_number(folder: Path, names: list[str]) -> None:
    numbers: dict[tuple[str, int], set[int]] = {}
    for match in filter(None, map(NUMBERED_SHARD.fullmatch, names)):
        numbers.setdefault((match["stem"], int(match["count"])), set()).add(int(match["number"]))
    for (stem, count), found in numbers.items():
        last = max(count - (0 in found), *found)  # some writers count from 0, and some give a count of 0
        if missing := [str(number) for number in range(1, last + 1) if number not in found]:
            raise SnapshotError(f"{folder}: missing shard: number {some(missing)} of the {last} called {stem}")
