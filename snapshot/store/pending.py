"""Captures that differ from their baseline, kept beside the store and out of git until someone accepts them."""

from __future__ import annotations

import json
from fnmatch import fnmatchcase
from pathlib import Path

from snapshot.compare.causes import recipes_differ
from snapshot.core.errors import SnapshotError
from snapshot.core.files import write_atomically
from snapshot.core.manifest import Manifest
from snapshot.formats.manifest_reader import from_json
from snapshot.formats.manifest_writer import to_json
from snapshot.store.baseline import NAME, Baseline, read_document

NO_VERSION = ""  # in place of a fingerprint, for the first capture of a declared baseline


def pending_folder(root: Path) -> Path:
    root = root if root.name not in ("", "..") else root.resolve()
    return root.parent / f"{root.name}-pending"


def pending_file(baseline: Baseline) -> Path:
    return pending_folder(baseline.root) / f"{baseline.name}.json"


def waiting(root: Path) -> list[Baseline]:
    """The baselines for which a capture waits, by name."""
    names = sorted(file.stem for file in pending_folder(root).glob("*.json"))
    return [Baseline(root, name) for name in names if NAME.fullmatch(name)]


def require_waiting(root: Path, pattern: str | None = None) -> list[Baseline]:
    """Those that match, of which there must be at least one."""
    if baselines := [baseline for baseline in waiting(root) if fnmatchcase(baseline.name, pattern or "*")]:
        return baselines
    which = f"capture of {pattern!r}" if pattern else "capture"
    raise SnapshotError(
        f"no {which} is waiting in {pending_folder(root)}. Run `snapshot diff`, or put CI's artifact there"
    )


def leave_pending(baseline: Baseline, capture: Manifest, base: str) -> Path:
    """Store the capture as a manifest with one more field: the fingerprint of the version it was compared with."""
    file = pending_file(baseline)
    write_atomically(file.parent / ".gitignore", "*\n")
    text = to_json(capture, baseline.project)
    write_atomically(file, text.replace("{\n", f'{{\n  "compared_with": {json.dumps(base)},\n', 1))
    return file


def read_pending(baseline: Baseline) -> tuple[Manifest, str]:
    """The waiting capture, and the fingerprint of the version that it was compared with."""
    file = pending_file(baseline)
    if not file.is_file():
        raise SnapshotError(
            f"no capture of {baseline.name} is waiting at {file}. Run `snapshot diff {baseline.name}`, put the file "
            "from CI's artifact there, or name a SOURCE"
        )
    document = read_document(file)
    if not isinstance(document.get("compared_with"), str):
        raise SnapshotError(f"{file} was not saved by `snapshot diff`; to accept it anyway, name it as the SOURCE")
    return from_json(document, file, baseline.project), document["compared_with"]


def require_same_base(baseline: Baseline, base: str, current: str) -> None:
    """Both are fingerprints: of the version that a capture was compared with, and of the current one."""
    if base != current:
        raise SnapshotError(
            f"baseline {baseline.name} has changed since that capture was compared with it. Run `snapshot diff "
            f"{baseline.name}` again, and then accept. If the baseline was removed, delete {pending_file(baseline)}"
        )


def real_capture_waits(baseline: Baseline, current: Manifest | None, base: str) -> bool:
    """True when a capture that took real hardware, such as CI's artifact, can still be accepted."""
    try:
        capture, compared_with = read_pending(baseline)
    except SnapshotError:
        return False
    only_moves_config = current is not None and capture == current and not recipes_differ(current, capture)
    return compared_with == base and not capture.predicted and not only_moves_config


def discard_pending(baseline: Baseline) -> None:
    file = pending_file(baseline)
    try:
        if file.exists():
            file.unlink(missing_ok=True)
    except OSError as error:
        raise SnapshotError(f"{file}: the file is outdated, but cannot be removed: {error.strerror}") from error
