"""A model folder's config.json."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.core.files import parse_json, read_text


def find_model_folder(model_path: str | os.PathLike[str]) -> Path:
    """The local folder that holds config.json. Given a missing path, the frameworks would try a download."""
    path = Path(model_path).expanduser()
    if path.is_file() and path.name == "config.json":
        return path.parent
    if not path.is_dir():
        raise SnapshotError(
            f"model path {os.fspath(model_path)}: no such folder. "
            "Give a local folder that holds config.json; nothing is downloaded"
        )
    if not (path / "config.json").is_file():
        raise SnapshotError(f"model path {path}: the folder has no config.json")
    return path


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    config = parse_json(read_text(path), path)
    if not isinstance(config, dict):
        raise SnapshotError(f"{path}: expected a JSON object, found {type(config).__name__}")
    architectures = config.get("architectures")
    if not (isinstance(architectures, list) and architectures and isinstance(architectures[0], str)):
        raise SnapshotError(f'{path}: "architectures" must be a list that names the model class')
    return config


def without_local_paths(value: Any) -> Any:
    """A config or settings as a manifest stores them: the same bytes, wherever the model was kept."""
    if isinstance(value, dict):
        return {key: without_local_paths(item) for key, item in value.items() if key != "_name_or_path"}
    if isinstance(value, list | tuple):
        return [without_local_paths(item) for item in value]
    if isinstance(value, str):
        for path in (PurePosixPath(value), PureWindowsPath(value)):
            if path.is_absolute():
                return path.name or value
    return value
