"""The JSON files that a trainer saves with its tensors."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from snapshot.core.files import parse_json, read_text

# Where the Trainers of PaddleFormers and transformers put a distributed checkpoint, one level below its configs.
INNER_FOLDERS = ("model_state", "pytorch_model_fsdp_0")


def config_beside(checkpoint: Path) -> dict[str, Any]:
    """The model's config.json, or nothing."""
    folder, above = folders_of(checkpoint)
    config = json_in(folder, "config.json") or json_in(above, "config.json")
    config = config or json_in(folder / "huggingface", "config.json")  # where verl keeps it
    return config if isinstance(config, dict) else {}


def folders_of(checkpoint: Path) -> tuple[Path, Path]:
    """The folder of the tensors and that of the configs, which a Trainer's checkpoint-N keeps one level above."""
    folder = checkpoint if os.path.isdir(checkpoint) else checkpoint.parent
    is_below = os.path.basename(os.path.abspath(folder)) in INNER_FOLDERS
    return folder, Path(os.path.normpath(folder / "..")) if is_below else folder


def json_in(folder: Path, name: str) -> Any:
    path = folder / name
    return parse_json(read_text(path), path) if os.path.isfile(path) else None
