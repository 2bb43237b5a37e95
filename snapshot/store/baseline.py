"""One stored baseline on disk: its files, its log, and reading any of its versions.

The log has one line of JSON for each version, so that two branches that both add one conflict in git.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from snapshot.core.errors import SnapshotError
from snapshot.core.files import parse_json, read_text, refuse_conflict_markers, write_atomically
from snapshot.core.manifest import Manifest
from snapshot.core.project import path_in_project, project_of_store
from snapshot.core.validation import checked
from snapshot.formats.manifest_reader import from_json

NAME = re.compile(r"\w(?:[\w.+-]{0,98}[\w+-])?")
LOG_FILE = "log.jsonl"
MERGE_REMEDY = "Take the baseline's whole folder from one branch, then accept the other branch's capture again"


class LogEntry(msgspec.Struct, frozen=True):
    version: int
    date: str
    reason: str
    engine: str
    engine_version: str
    summary: str
    sha256: str  # the fingerprint of that version's manifest


class Version(NamedTuple):
    entry: LogEntry
    manifest: Manifest
    file: Path
    is_current: bool


@dataclass(frozen=True)
class Baseline:
    root: Path
    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not NAME.fullmatch(self.name):
            raise SnapshotError(
                f"{self.name!r} cannot name a baseline: use up to 100 letters, digits and . _ + -, "
                "starting with a letter or a digit"
            )

    @property
    def folder(self) -> Path:
        return self.root / self.name

    @property
    def project(self) -> Path:
        return project_of_store(self.root)

    def config_path(self, manifest: Manifest) -> str | None:
        """The path that this baseline would record for the manifest's config: None unless it is in the project."""
        file = manifest.recipe and manifest.recipe.config_file
        return path_in_project(file, self.project) if file else None

    @property
    def log_file(self) -> Path:
        return self.folder / LOG_FILE

    @property
    def current_file(self) -> Path:
        return self.folder / "manifest.json"

    @property
    def staged_file(self) -> Path:
        """Holds the next version during an accept. Renaming it to the current file is what makes it count."""
        return self.folder / "manifest.staged"

    def earlier_file(self, version: int) -> Path:
        return self.folder / "versions" / f"{version}.json"

    def exists(self) -> bool:
        """True for a damaged baseline too, which must be reported, but not for a first accept that was killed."""
        if self.current_file.exists() or (self.folder / "versions").exists():
            return True
        return self.log_file.exists() and not self.staged_file.exists()

    def log(self) -> list[LogEntry]:
        """The versions that count, oldest first."""
        if not self.exists():
            raise SnapshotError(f"there is no baseline named {self.name} in {self.root}")
        entries = read_log(self.log_file)
        if entries and self._staged_fingerprint() == entries[-1].sha256:
            entries.pop()  # an accept that is under way, or was killed
        if not entries:
            raise SnapshotError(f"{self.log_file}: the log is empty; restore it from version control")
        return entries

    def read(self, version: int | None = None) -> Version:
        # Readers take no lock, so that a read-only checkout works. An accept in between shows in the log.
        while True:
            entries = self.log()
            try:
                return self._read(entries, len(entries) if version is None else version)
            except SnapshotError:
                if self.log() == entries:
                    raise

    def _read(self, entries: list[LogEntry], version: int) -> Version:
        if not 1 <= version <= len(entries):
            raise SnapshotError(f"baseline {self.name} has no version {version}; its newest is {len(entries)}")
        is_current = version == len(entries)
        file = self.current_file if is_current else self.earlier_file(version)
        document = read_document(file)
        manifest = from_json(document, file, self.project)
        if fingerprint(document) != entries[version - 1].sha256:
            raise SnapshotError(
                f"{file} is not the version {version} that the log records: it was edited, or git merged two "
                f"branches' changes into it. After an edit, restore it and use `snapshot accept`. After a merge: "
                f"{MERGE_REMEDY}"
            )
        return Version(entries[version - 1], manifest, file, is_current)

    def _staged_fingerprint(self) -> str | None:
        try:
            return fingerprint(read_document(self.staged_file))
        except SnapshotError:
            return None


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
        place = f"{path}, line {number}"
        try:
            entry = checked(json.loads(line), LogEntry, "")
        except (ValueError, RecursionError, SnapshotError) as error:
            raise SnapshotError(f"{place}: not a log entry ({error}); restore the file from version control") from error
        if entry.version != len(entries) + 1:
            raise SnapshotError(
                f"{place}: version {entry.version} was found where version {len(entries) + 1} was "
                f"expected, probably because two branches each added one. {MERGE_REMEDY}"
            )
        entries.append(entry)
    return entries


def write_log(path: Path, entries: Sequence[LogEntry]) -> None:
    # Reasons stay readable in any script; only what UTF-8 cannot hold is escaped.
    lines = "".join(json.dumps(msgspec.structs.asdict(entry), ensure_ascii=False) + "\n" for entry in entries)
    write_atomically(path, lines.encode(errors="backslashreplace").decode())


def read_document(file: Path) -> dict[str, Any]:
    document = parse_json(read_text(file), file, check_duplicates=False)
    if not isinstance(document, dict) or "format_version" not in document:
        raise SnapshotError(f"{file}: not a manifest")
    return document


def stored_baselines(root: Path) -> list[Baseline]:
    candidates = (Baseline(root, path.name) for path in _contents(root) if NAME.fullmatch(path.name))
    return [baseline for baseline in candidates if baseline.exists()]


def is_pattern(word: object) -> bool:
    """True for a word such as `glm-*`, which no baseline's name can be."""
    return isinstance(word, str) and "/" not in word and any(character in word for character in "*?[")


def matching(root: Path, pattern: str | None, declared: Collection[str] = ()) -> list[Baseline]:
    """The stored or declared baselines, sorted by name. A name or a shell-style pattern must match at least one."""
    names = sorted({*(baseline.name for baseline in stored_baselines(root)), *declared})
    baselines = [Baseline(root, name) for name in names if fnmatchcase(name, pattern or "*")]
    if pattern is not None and not baselines:
        where = f"stored in {root}, or declared" if declared else f"stored in {root}"
        raise SnapshotError(f"no baseline matches {pattern!r} ({where}: {', '.join(names) or 'none'})")
    return baselines


def stray_sources(root: Path) -> list[Path]:
    """What lies in the store and could be taken for a baseline, but is none."""
    names = {baseline.name for baseline in stored_baselines(root)}
    return [
        path
        for path in _contents(root)
        if path.name not in names and not path.name.startswith(".")
        if any(file.suffix in (".json", ".txt") for file in (path.rglob("*") if path.is_dir() else [path]))
    ]


def _contents(root: Path) -> list[Path]:
    return sorted(root.iterdir()) if root.is_dir() else []
