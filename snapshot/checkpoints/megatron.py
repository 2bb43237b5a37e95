"""The settings that Megatron records with a distributed checkpoint. Some change what its tensors mean."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from snapshot.checkpoints.torch_file import named_numbers
from snapshot.core.files import read_text
from snapshot.weights.stored import Extent, StoredFile

_TEXT_FILES = ("metadata.json", "run_config.yaml", "../transformer_config.json")  # of Core, Bridge and verl
_SETTING_ON = re.compile(r'(\w+)"?: *(?:[Tt]rue\b|[1-9]|"\w)')


def recorded_settings(folder: Path, chunks: Mapping[object, Extent]) -> frozenset[str]:
    """The names of those that are on. Megatron-LM's `args` are in common.pt, or in a chunk in newer versions."""
    paths = [folder / name for name in _TEXT_FILES if os.path.isfile(folder / name)]
    names = [name for path in paths for name in _SETTING_ON.findall(read_text(path, allow_empty=True))]
    common = chunks.get(("common_state/shard_0_1", None))
    if common is None and os.path.isfile(folder / "common.pt"):
        common = StoredFile.at(folder / "common.pt").extent
    if common:
        names += [name for name, number in named_numbers(common) if number]
    return frozenset(names)
