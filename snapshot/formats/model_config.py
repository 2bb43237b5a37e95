"""A model's config: finding and reading its file, and the form in which a manifest stores it."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.core.files import parse_json, read_text, user_path

_MOST_DEPTH = 64
_NOT_FINITE = [{"__float__": word} for word in ("NaN", "Infinity", "-Infinity")]  # as transformers writes them


def find_config(model_path: str | os.PathLike[str]) -> Path:
    """The config's file: the given one, of any name, or the folder's config.json."""
    path = user_path(model_path, "the model path")
    if os.path.isfile(path):
        return path
    if not os.path.isdir(path):  # given a missing path, the frameworks would try a download
        raise SnapshotError(
            f"model path {os.fspath(model_path)}: no such folder. Give a local folder that contains config.json, or "
            "the config's file; nothing is downloaded"
        )
    if not os.path.isfile(path / "config.json"):
        raise SnapshotError(f"model path {path}: the folder has no config.json")
    return path / "config.json"


def read_config(path: Path) -> dict[str, Any]:
    """`path` is the file, or a folder with config.json."""
    path = path / "config.json" if os.path.isdir(path) else path
    config = parse_json(read_text(path), path)
    if not isinstance(config, dict):
        raise SnapshotError(f"{path}: expected a JSON object, found {type(config).__name__}")
    architectures = config.get("architectures")
    if not (isinstance(architectures, list) and architectures and isinstance(architectures[0], str)):
        raise SnapshotError(f'{path}: "architectures" must be a list that names the model class')
    return from_stored(config, path)


def without_local_paths(value: Any) -> Any:
    """A config or settings as a manifest stores them: strict JSON, and the same wherever the model was kept."""
    if isinstance(value, dict):
        return {key: without_local_paths(item) for key, item in value.items() if key != "_name_or_path"}
    if isinstance(value, list | tuple):
        return [without_local_paths(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": json.dumps(value)}
    if isinstance(value, str):
        for path in (PurePosixPath(value), PureWindowsPath(value)):
            if path.is_absolute():
                return path.name or value
    return value


def from_stored(table: dict[str, Any], path: Path) -> dict[str, Any]:
    """A config or settings from a file, with the numbers that strict JSON lacks, and shallow enough to work on."""

    def restored(value: Any, depth: int) -> Any:
        if depth > _MOST_DEPTH:
            raise SnapshotError(f"{path}: the config is nested too deeply: more than {_MOST_DEPTH} levels")
        if isinstance(value, list):
            return [restored(item, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        if value in _NOT_FINITE:
            return float(value["__float__"])
        return {key: restored(item, depth + 1) for key, item in value.items()}

    return {key: restored(value, 1) for key, value in table.items()}
