"""Writing files so that a kill or a full disk leaves the old content or the new, whole."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from snapshot.errors import SnapshotError
from snapshot.formats.json_writer import to_json
from snapshot.formats.upstream_text import to_text
from snapshot.manifest import Manifest


def save_manifest(manifest: Manifest, path: str | os.PathLike[str]) -> None:
    target = Path(path)
    folder = target.resolve().parent
    if any(
        (owner / "log.jsonl").is_file() and (owner / "manifest.json").is_file() for owner in (folder, folder.parent)
    ):
        raise SnapshotError(f"{target}: inside a stored baseline, which only `snapshot accept` writes")
    if target.suffix.lower() != ".txt":
        write_atomically(target, to_json(manifest))
    elif manifest.predicted and not manifest.provenance.prediction_requested:
        raise SnapshotError(
            f"{target}: the text format cannot say that this manifest is predicted, so it would pass for a real "
            "capture. Write JSON, or ask for the prediction by name with --engine predict"
        )
    else:
        write_atomically(target, to_text(manifest))


def write_atomically(path: Path, text: str) -> None:
    data = text.encode()
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # a pipe or a device must not be replaced by a file
        else:
            _replace(path.resolve(), data)
    except OSError as error:
        raise SnapshotError(f"{path}: cannot be written: {error.strerror}") from error


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
