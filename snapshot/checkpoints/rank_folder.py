"""The folder from which a receiver's ranks load their files. It never holds files of two steps at once.

No file system renames several files in one operation. So the files of the older step leave before the first new one
arrives: a kill in between leaves some rank without a file, which stops the receiver, where a mixture would load.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from snapshot.checkpoints.contents import some
from snapshot.core import progress
from snapshot.core.errors import SnapshotError
from snapshot.core.files import accessing, write_atomically

_LOCK = ".convert.lock"
_RECORD = ".convert.json"  # for each file, the step that it holds and what tells that file from a later one
_STAGING_PREFIX = ".convert-staging-"
_LOCK_SECONDS = 600


@contextmanager
def publishing(folder: Path, names: Collection[str], pattern: re.Pattern[str], step: str) -> Iterator[Path]:
    """Yields a staging folder, in which the caller writes the files `names`. They then move into `folder`.

    Other files that match `pattern` stay only if an earlier call published them for the same `step`. Calls may
    overlap, and take turns only to move their files. After an exception, `folder` has the files that it had before.
    """
    with ExitStack() as cleanup:
        with _locked(folder):
            _remove_abandoned_staging(folder)
            staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=folder))
            cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
            cleanup.enter_context(FileLock(staging / _LOCK))  # the system releases it when this process dies
        yield staging
        with _locked(folder):
            _publish(folder, staging, names, pattern, step)


def files_matching(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    return sorted(path for path in folder.glob("*") if pattern.fullmatch(path.name))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with accessing(folder, "written"):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(folder / _LOCK, timeout=_LOCK_SECONDS):
                yield
        except Timeout as error:
            raise SnapshotError(f"{folder}: another convert has held the lock for {_LOCK_SECONDS} s") from error


def _remove_abandoned_staging(folder: Path) -> None:
    for staging in folder.glob(f"{_STAGING_PREFIX}*"):
        with suppress(Timeout, OSError):  # a running convert holds the lock, or is removing the folder itself
            with FileLock(staging / _LOCK, timeout=0):
                pass
            shutil.rmtree(staging)


def _publish(folder: Path, staging: Path, names: Collection[str], pattern: re.Pattern[str], step: str) -> None:
    present = files_matching(folder, pattern)
    for path in present:
        if not path.is_file():
            raise SnapshotError(f"{path}: cannot be replaced: it is not a regular file")
        if path.name in names:
            shutil.copymode(path, staging / path.name)
    record = _read_record(folder)
    kept = [path for path in present if path.name not in names and record.get(path.name) == _entry(path, step)]
    old = [path for path in present if path not in kept]
    new = [staging / name for name in names]
    write_atomically(staging / _RECORD, json.dumps({path.name: _entry(path, step) for path in kept + new}))
    _swap(folder, staging / "old", old, [*new, staging / _RECORD])
    if removed := [path.name for path in old if path.name not in names]:
        progress.notice(f"warning: removed {some(removed)}, which came from another checkpoint or layout")


def _swap(folder: Path, retired: Path, old: list[Path], new: list[Path]) -> None:
    retired.mkdir()
    try:
        for path in old:
            os.replace(path, retired / path.name)
        for path in new:
            os.replace(path, folder / path.name)
    except BaseException:
        # In this order, so that a second failure leaves no mixture either.
        for path in new:
            if not path.exists():
                (folder / path.name).unlink()
        for path in retired.iterdir():
            os.replace(path, folder / path.name)
        raise


def _entry(path: Path, step: str) -> str:
    status = path.stat()
    return f"{step} {status.st_size} {status.st_mtime_ns}"


def _read_record(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / _RECORD).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
