"""A SOURCE, which is a file, a checkpoint folder or a stored baseline, to its manifest."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.files import file_version, user_path
from snapshot.core.manifest import Manifest
from snapshot.core.project import project_root
from snapshot.core.settings import Settings, SettingsSource, find_settings, read_settings
from snapshot.formats.digest_table import from_table, is_digest_table
from snapshot.formats.loading import is_checkpoint, load_file
from snapshot.store.baseline import LOG_FILE, NAME, Baseline, is_pattern, stored_baselines

_STORED = re.compile(rf"(?P<name>{NAME.pattern})(?:@(?P<version>[0-9]{{1,9}}))?")


class Source(NamedTuple):
    name: str  # what reports call it
    manifest: Manifest
    file: Path | None = None
    baseline: Baseline | None = None  # set when this is the current version of a stored baseline
    fingerprint: str = ""  # of that version

    @property
    def baseline_name(self) -> str | None:
        """For any version of a stored baseline, its name."""
        return self.name.rpartition("@")[0] if self.fingerprint else None


def as_source(value: Any, baselines_dir: Path, name: str) -> Source:
    """What the library takes: a manifest, a SOURCE, a dict of MD5s, or a live model. `name` is for the nameless."""
    if isinstance(value, Manifest):
        return Source(name, value)
    if isinstance(value, str | os.PathLike):
        return open_source(value, baselines_dir)
    if is_digest_table(value):
        return Source(name, from_table(value, name))
    from snapshot.engines.live import capture_model

    return Source(name, capture_model(value))


def baseline_of_job(value: Any, baselines_dir: Path) -> Source | None:
    """For the calls that a job makes at every step. A baseline's files are parsed again only when they have changed."""
    if isinstance(value, str | os.PathLike):
        found = _locate(value, baselines_dir)
        files = [found] if isinstance(found, Path) else [found[0].log_file, found[0].current_file]
        if all(map(os.path.isfile, files)):
            source = value if isinstance(value, str) else Path(value)
            return _open_once(source, baselines_dir, *(file_version(file.stat()) for file in files))
    return None if value is None else as_source(value, baselines_dir, "baseline")


@lru_cache(maxsize=2)  # a job may sync a second model, such as a draft
def _open_once(source: str | Path, baselines_dir: Path, *file_versions: object) -> Source:
    return open_source(source, baselines_dir)


def library_settings(settings: SettingsSource, baselines_dir: Any, *sources: Any) -> Settings:
    """The settings of a library call. A stored baseline brings its project's, as in the commands."""
    given = read_settings(settings)
    store = None if baselines_dir is None else user_path(baselines_dir, "baselines_dir")
    if store is None and isinstance(settings, Mapping) and settings.get("baselines_dir"):
        store = given.baselines_dir
    words = [word for word in sources if isinstance(word, str) and _STORED.fullmatch(word) and not os.path.isfile(word)]
    if settings is None or isinstance(settings, Mapping):
        for word in words:
            project = find_settings(store)
            if not os.path.exists(word) or Baseline(project.baselines_dir, word.partition("@")[0]).exists():
                return project.extended(given)
        if folder := next(filter(_baseline_in_folder, sources), None):
            return settings_for(folder, store).extended(given)
    return given if store is None else replace(given, baselines_dir=store)


def settings_for(source: Any, baselines_dir: Path | None) -> Settings:
    """A baseline that is given as its folder has the settings that it would have by name."""
    settings, baseline = find_settings(baselines_dir), _baseline_in_folder(source)
    return replace(find_settings(baseline.root), baselines_dir=settings.baselines_dir) if baseline else settings


def _baseline_in_folder(source: Any) -> Baseline | None:
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        if NAME.fullmatch(path.name) and all(os.path.isfile(path / name) for name in (LOG_FILE, "manifest.json")):
            return Baseline(path.parent, path.name)
    return None


def open_source(source: str | os.PathLike[str], baselines_dir: Path) -> Source:
    """Text may be a path or a baseline's name. A path object is always a path."""
    found = _locate(source, baselines_dir)
    if isinstance(found, Path):
        return Source(os.fspath(source), load_file(found), found if found.is_file() else None)
    return open_baseline(*found)


def stands_for_several(word: str) -> bool:
    """True for a pattern of baselines' names. A file may have such a name too, and then it is meant."""
    return is_pattern(word) and not os.path.lexists(word)


def other_baselines(root: Path, names: Collection[str | None]) -> list[str]:
    """The stored baselines beside these. None is a source that is not stored, and which has no others."""
    return [stored.name for stored in stored_baselines(root) if stored.name not in names] if any(names) else []


def checkpoint_path(source: str | os.PathLike[str], baselines_dir: Path) -> Path | None:
    """The source's path, if it is a checkpoint."""
    found = _locate(source, baselines_dir)
    return found if isinstance(found, Path) and is_checkpoint(found) else None


def _locate(source: str | os.PathLike[str], baselines_dir: Path) -> Path | tuple[Baseline, int | None]:
    path, word = user_path(source, "the source"), os.fspath(source)
    stored = _STORED.fullmatch(word) if isinstance(source, str) else None
    try:
        if stored and (baseline := Baseline(baselines_dir, stored["name"])).exists():
            if path.exists() and not path.samefile(baseline.folder):
                raise SnapshotError(
                    f"{word} is both a path and a baseline in {baselines_dir}. "
                    f"Write ./{word} for the path, or {baseline.folder} for the baseline"
                )
            return baseline, int(stored["version"]) if stored["version"] else None
        if in_folder := _baseline_in_folder(path):
            return in_folder, None
        if not path.exists() and is_pattern(source):
            raise SnapshotError(
                f"{word}: no such file or folder, and a pattern is not allowed here: name one baseline. Only the "
                "commands `check`, `baselines`, and `diff` without NEW take a pattern"
            )
        if not path.exists():
            raise SnapshotError(_not_found(word, baselines_dir if stored else None))
        return path
    except OSError as error:
        raise SnapshotError(f"{word}: cannot be read: {error.strerror}") from error


def open_baseline(baseline: Baseline, version: int | None = None) -> Source:
    found = baseline.read(version)
    name = f"{baseline.name}@{found.entry.version}"
    return Source(name, found.manifest, found.file, baseline if found.is_current else None, found.entry.sha256)


def _not_found(word: str, baselines_dir: Path | None) -> str:
    if baselines_dir is None:
        return f"{word}: no such file or folder"
    names = ", ".join(baseline.name for baseline in stored_baselines(baselines_dir)) or "none"
    stored = f"(stored in {baselines_dir}: {names}){store_hint(baselines_dir)}"
    return f"{word}: no such file or folder, and no baseline of that name {stored}"


def store_hint(baselines_dir: Path) -> str:
    """The default store is in the working directory, so a command that runs in a subfolder misses the project's."""
    store = os.path.relpath(project_root() / Settings.baselines_dir)
    if stored_baselines(baselines_dir) or not stored_baselines(Path(store)):
        return ""
    return f". The project has baselines in {store}: give that as --baselines_dir (baselines_dir= in Python)"
