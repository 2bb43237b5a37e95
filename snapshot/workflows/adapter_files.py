"""Which adapters a folder holds. Where it has several, the user must choose, or an untrained one might pass."""

from __future__ import annotations

import os
import re
from pathlib import Path

from snapshot.core.errors import SnapshotError

_ADAPTER_FILES = ("lora_model_state*.pdparams", "peft_model*.safetensors", "adapter_model*")
_EARLIER_STEP = re.compile(r"checkpoint-[0-9]+")  # what a Trainer leaves in its output folder


def adapter_at(path: Path) -> Path:
    """peft saves the adapter `default` in the folder that it is given, and every other in a subfolder."""
    own, others = _own_files(path), _subfolders(path)
    if len(choices := [*own[:1], *others]) > 1:
        raise SnapshotError(
            f"{path} contains {len(choices)} adapters, and does not say which was trained. Give --adapter the one "
            f"that you mean, or repeat it for all that are active: {', '.join(map(str, choices))}"
        )
    return others[0] if others else path


def require_no_adapter_in(path: Path, *, reads_own: bool) -> None:
    """The frozen base must not pass for the trained model. `reads_own` when the folder's own adapter was read."""
    if found := [*([] if reads_own else _own_files(path)), *_subfolders(path)]:
        raise SnapshotError(
            f"{path} also contains the adapter {found[0].name}. Name the base's own file or index as --trainer, and "
            "give the trained adapter, if any, with --adapter"
        )


def _own_files(path: Path) -> list[Path]:
    found = (file for pattern in _ADAPTER_FILES for file in path.glob(pattern)) if os.path.isdir(path) else ()
    return sorted(found, key=lambda file: (file.suffix != ".safetensors", file))


def _subfolders(path: Path) -> list[Path]:
    configs = path.glob("*/adapter_config.json") if os.path.isdir(path) else ()
    return sorted(config.parent for config in configs if not _EARLIER_STEP.fullmatch(config.parent.name))
