"""A manifest to a file, in the format that its name asks for."""

from __future__ import annotations

import os
from pathlib import Path

from snapshot.core.errors import SnapshotError
from snapshot.core.files import user_path, write_atomically
from snapshot.core.manifest import Manifest
from snapshot.core.project import project_root
from snapshot.formats.loading import is_checkpoint
from snapshot.formats.manifest_writer import to_json
from snapshot.formats.upstream_text import to_text


def save_manifest(manifest: Manifest, path: str | os.PathLike[str], *, allow_prediction: bool = False) -> None:
    target = user_path(path, "the path to save to")
    refuse_target(target)
    if target.suffix.lower() != ".txt":
        write_atomically(target, to_json(manifest, project_root(target)))
    elif manifest.predicted and not allow_prediction:
        raise SnapshotError(
            f"{target}: the text format cannot mark this manifest as predicted, so it would look like a real capture. "
            "Write JSON, or pass --engine predict to write it anyway"
        )
    else:
        write_atomically(target, to_text(manifest))


def refuse_target(target: Path) -> None:
    """Raise if a manifest at `target` would replace what cannot be captured again."""
    folder = target.resolve().parent
    if any(
        (owner / "log.jsonl").is_file() and (owner / "manifest.json").is_file() for owner in (folder, folder.parent)
    ):
        raise SnapshotError(f"{target}: this path is inside a stored baseline, which only `snapshot accept` writes")
    if target.is_file() and is_checkpoint(target):
        raise SnapshotError(f"{target}: a manifest would overwrite this file of a checkpoint; name another file")
