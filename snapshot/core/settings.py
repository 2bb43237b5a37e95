"""`[tool.snapshot]`: known differences, the trainer's conventions, and where baselines are kept."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from snapshot.core.changes import KINDS
from snapshot.core.errors import SnapshotError
from snapshot.core.files import read_text

SettingsSource = Mapping[str, Any] | str | os.PathLike[str] | None


@dataclass(frozen=True)
class Known:
    """A declared difference: changes of one kind, or findings of one rule, on keys that match a pattern."""

    kind: str
    keys: str
    reason: str

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        segments = (
            r"(?:\.[^.]*)*" if segment == "**" else r"\." + "[^.]*".join(map(re.escape, segment.split("*")))
            for segment in self.keys.split(".")
        )
        return re.compile("".join(segments) + r"\.")

    def matches(self, key: str) -> bool:
        """True when the pattern matches a run of whole segments anywhere in the key."""
        return self._regex.search(f".{key}.") is not None


@dataclass(frozen=True)
class Conventions:
    """How the trainer lays out and names its tensors. The defaults are PaddleFormers'."""

    qkv_order: str = "grouped"  # or "blocks": all of q, then k, then v
    orientation: str = "in_out"  # of linear weights; or "out_in"
    head_orientation: str = "out_in"  # [vocabulary, hidden]
    router_orientation: str | None = None  # None: as PaddleFormers has it for the family
    rewrites: tuple[tuple[str, str], ...] = ()  # (segments in the mapping's name, what the trainer has instead)

    def trainer_name(self, name: str) -> str:
        """The trainer's own name for a training name of the mapping. Each rewrite applies once, in order."""
        for old, new in self.rewrites:
            replacement = f".{new}." if new else "."
            name = f"{new}.{name}" if not old else f".{name}.".replace(f".{old}.", replacement, 1)[1:-1]
        return name


@dataclass(frozen=True)
class Settings:
    baselines_dir: Path = Path("baselines")
    known: tuple[Known, ...] = ()
    trainer: Conventions = field(default_factory=Conventions)


def read_settings(source: SettingsSource) -> Settings:
    """Settings from a pyproject.toml, or from a mapping shaped like its `[tool.snapshot]` table."""
    if source is None:
        return Settings()
    if isinstance(source, Mapping):
        return _parse(source, "settings", Path())
    path = Path(source)
    return _parse(_read_table(path), f"{path}: [tool.snapshot]", path.parent)


def find_settings() -> Settings:
    """Settings from the nearest pyproject.toml at or above the working directory, within the repository."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        if (folder / "pyproject.toml").is_file():
            return read_settings(os.path.relpath(folder / "pyproject.toml"))
        if (folder / ".git").exists():
            break
    return Settings()


def _read_table(path: Path) -> Any:
    text = read_text(path, allow_empty=True)
    if "snapshot" not in text:
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        tool = tomllib.loads(text).get("tool")
    except tomllib.TOMLDecodeError as error:
        raise SnapshotError(f"{path}: not valid TOML: {error}") from error
    return tool.get("snapshot", {}) if isinstance(tool, dict) else {}


def _parse(table: Any, where: str, folder: Path) -> Settings:
    _check_table(table, ("baselines_dir", "known", "trainer"), where)
    return Settings(
        folder / _text(table, "baselines_dir", where) if "baselines_dir" in table else Settings.baselines_dir,
        tuple(_known(item, f"{where} known #{n}") for n, item in enumerate(_items(table, "known", where), 1)),
        _conventions(table.get("trainer", {}), f"{where} trainer"),
    )


def _known(table: Any, where: str) -> Known:
    from snapshot.core.findings import LEVELS

    _check_table(table, ("kind", "keys", "reason"), where)
    kind = _choice(table, "kind", (*KINDS, *LEVELS), where)
    return Known(kind, _text(table, "keys", where).strip("."), _text(table, "reason", where))


def _conventions(table: Any, where: str) -> Conventions:
    sides = ("in_out", "out_in")
    choices = {
        "qkv_order": ("grouped", "blocks"),
        "orientation": sides,
        "head_orientation": sides,
        "router_orientation": sides,
    }
    _check_table(table, (*choices, "rewrites"), where)
    declared = {name: _choice(table, name, allowed, where) for name, allowed in choices.items() if name in table}
    rewrites = tuple(_rewrite(item, f"{where} rewrites") for item in _items(table, "rewrites", where))
    return Conventions(**declared, rewrites=rewrites)


def _rewrite(table: Any, where: str) -> tuple[str, str]:
    _check_table(table, ("mapping", "trainer"), where)
    old, new = table.get("mapping"), table.get("trainer")
    if not isinstance(old, str) or not isinstance(new, str) or not (old + new).strip("."):
        raise SnapshotError(f'{where}: write each as {{ mapping = "qwen2", trainer = "model" }}')
    return old.strip("."), new.strip(".")


def _check_table(table: Any, names: Collection[str], where: str) -> None:
    if not isinstance(table, Mapping):
        raise SnapshotError(f"{where}: expected a table with {', '.join(names)}")
    for name in table:
        if name not in names:
            raise SnapshotError(f"{where}: unknown setting {name!r}; the settings here are {', '.join(names)}")


def _items(table: Mapping[str, Any], name: str, where: str) -> list[Any]:
    items = table.get(name, [])
    if not isinstance(items, list | tuple):
        raise SnapshotError(f"{where}: {name} must be a list of tables")
    return list(items)


def _text(table: Mapping[str, Any], name: str, where: str) -> str:
    value = table.get(name)
    if not isinstance(value, str) or not value.strip():
        raise SnapshotError(f"{where}: {name} is required, as text that is not empty")
    return value.strip()


def _choice(table: Mapping[str, Any], name: str, allowed: Collection[str], where: str) -> str:
    value = _text(table, name, where)
    if value not in allowed:
        raise SnapshotError(f"{where}: {name} is {value!r}, but must be one of {', '.join(allowed)}")
    return value
