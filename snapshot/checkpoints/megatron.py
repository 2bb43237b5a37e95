"""The settings that Megatron records with a distributed checkpoint. Some change what its tensors mean."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from snapshot.checkpoints.torch_file import expecting_torch_layout, zip_members
from snapshot.core.files import read_text
from snapshot.weights.stored import Extent, StoredFile, read_extent

_TEXT_FILES = ("metadata.json", "run_config.yaml", "../transformer_config.json")  # of Core, Bridge and verl
_SETTING_ON = re.compile(r'(\w+)"?: *(?:[Tt]rue\b|[1-9]|"\w)')


def recorded_settings(folder: Path, chunks: Mapping[object, Extent]) -> frozenset[str]:
    """The names of those that are on. Megatron-LM's `args` are in common.pt, or in a chunk in newer versions."""
    paths = [folder / name for name in _TEXT_FILES if os.path.isfile(folder / name)]
    names = [name for path in paths for name in _SETTING_ON.findall(read_text(path, allow_empty=True))]
    common = chunks.get(("common_state/shard_0_1", None))
    if common is None and os.path.isfile(folder / "common.pt"):
        file = StoredFile.at(folder / "common.pt")
        common = Extent(file, 0, file.size)
    return frozenset([*names, *(_pickled_settings(common) if common else ())])


def _pickled_settings(archive: Extent) -> Iterator[str]:
    """`args` may hold objects of any class, so the opcodes are only scanned for a name before True or a number."""
    import pickletools  # slow to import

    memo: dict[object, object] = {}
    previous: object = None
    with expecting_torch_layout(archive.path):
        for opcode, argument, _ in pickletools.genops(bytes(read_extent(zip_members(archive)["data.pkl"]))):
            if opcode.name.endswith(("PUT", "MEMOIZE")):
                memo[len(memo) if argument is None else argument] = previous
            elif opcode.name != "FRAME":
                if isinstance(previous, str) and (opcode.name == "NEWTRUE" or ("BININT" in opcode.name and argument)):
                    yield previous
                previous = memo[argument] if opcode.name.endswith("GET") else argument
