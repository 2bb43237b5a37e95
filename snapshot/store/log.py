"""A baseline's log: one line of JSON for each version, so that two branches that both add one conflict in git."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.files import read_text, refuse_conflict_markers, write_atomically

MERGE_REMEDY = "Take the baseline's whole folder from one branch, then accept the other branch's capture again"


class LogEntry(NamedTuple):
    version: int
    date: str
    reason: str
    engine: str
    engine_version: str
    summary: str
    sha256: str  # the fingerprint of that version's manifest


def fingerprint(document: Any) -> str:
    """A hash of parsed JSON, which line ends and re-indenting leave as it is."""
    return hashlib.sha256(json.dumps(document, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def read_log(path: Path) -> list[LogEntry]:
    text = read_text(path, allow_empty=True)
    try:
        refuse_conflict_markers(text, path)
    except SnapshotError as error:
        raise SnapshotError(f"{error}. {MERGE_REMEDY}") from error
    entries: list[LogEntry] = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        entry = _parse(line, f"{path}, line {number}")
        if entry.version != len(entries) + 1:
            raise SnapshotError(
                f"{path}, line {number}: version {entry.version} stands where version {len(entries) + 1} belongs, "
                f"as when two branches each added one. {MERGE_REMEDY}"
            )
        entries.append(entry)
    return entries


def _parse(line: str, place: str) -> LogEntry:
    try:
        fields = json.loads(line)
        entry = LogEntry(*(fields[name] for name in LogEntry._fields))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise SnapshotError(f"{place}: not a log entry; restore the file from version control") from error
    if type(entry.version) is not int or not all(isinstance(value, str) for value in entry[1:]):
        raise SnapshotError(f"{place}: a field has the wrong type; restore the file from version control")
    return entry


def write_log(path: Path, entries: Sequence[LogEntry]) -> None:
    # Reasons stay readable in any script; only what UTF-8 cannot hold is escaped.
    lines = "".join(json.dumps(entry._asdict(), ensure_ascii=False) + "\n" for entry in entries)
    write_atomically(path, lines.encode(errors="backslashreplace").decode())
