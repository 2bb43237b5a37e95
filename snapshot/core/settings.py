"""`[tool.snapshot]`: known differences, how the trainer and the rollout model hold their tensors, and the store."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from snapshot.core.changes import KINDS
from snapshot.core.errors import SnapshotError
from snapshot.core.files import read_text, user_path
from snapshot.core.findings import LEVELS
from snapshot.core.project import marked_root, path_in_project, project_root
from snapshot.core.validation import Text, checked

SettingsSource = Mapping[str, Any] | str | os.PathLike[str] | None
Orientation = Literal["in_out", "out_in"]


class _Scoped(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    baselines: Annotated[str, Meta(min_length=1)] | None = None  # a pattern of names; without one, it holds for all

    def holds_for(self, baseline: str | None) -> bool:
        """`baseline` is a stored baseline's name, or None for any other source."""
        return self.baselines is None or (baseline is not None and fnmatchcase(baseline, self.baselines))


class Known(_Scoped, frozen=True):
    """A declared difference: changes of one kind, or findings of one rule, on keys that match a pattern."""

    kind: str
    keys: Text
    reason: Text

    def __post_init__(self) -> None:
        if self.kind not in (*KINDS, *LEVELS):
            raise ValueError(f"kind is {self.kind!r}, but must be one of {', '.join((*KINDS, *LEVELS))}")

    def matches(self, key: str) -> bool:
        return _matches(self.keys, key)


class DeclaredPart(Struct, frozen=True, forbid_unknown_fields=True):
    """One section of a fused axis."""

    size: Annotated[int, Meta(ge=1)]  # in the full tensor
    heads: Annotated[int, Meta(ge=1)] | None = None
    name: Text | None = None  # the trainer's module, where it holds the part separately

    def __post_init__(self) -> None:
        if self.size % (self.heads or 1):
            raise ValueError(f"a size of {self.size} does not divide into {self.heads} heads")


class KeyLayout(_Scoped, frozen=True):
    """How the rollout model holds the tensors whose keys match. What is left out stays as the family has it."""

    keys: Text
    kind: Literal["plain", "linear", "router", "embedding", "head"] | None = None
    split: Literal["none", "inputs", "outputs"] | None = None
    fused: Literal["none", "qkv", "gate_up"] | None = None
    orientation: Orientation | None = None
    quantization: Literal["wint8", "wint4", "block_wise_fp8"] | None = None
    axis: int | None = None  # of a plain tensor: the one that is sharded, and that has the parts
    parts: Annotated[tuple[DeclaredPart, ...], Meta(min_length=1)] | None = None

    def __post_init__(self) -> None:
        if self.parts and self.fused:
            raise ValueError("`parts` and `fused` both describe the fused axis, so give only one of them")
        if self.parts and self.kind not in ("plain", "linear", "router"):
            raise ValueError('`parts` needs a `kind` of "plain", "linear" or "router"')
        if self.axis is not None and self.kind != "plain":
            raise ValueError('`axis` needs kind = "plain". A matrix is split by its "inputs" or its "outputs"')
        if self.axis is not None and self.split not in (None, "none"):
            raise ValueError("`axis` and `split` both name the sharded axis, so give only one of them")

    def matches(self, key: str) -> bool:
        return _matches(self.keys, key)


class Rewrite(Struct, frozen=True, forbid_unknown_fields=True):
    """Segments of the mapping's training names, and what the trainer has instead."""

    mapping: str
    trainer: str

    def __post_init__(self) -> None:
        if not (self.mapping + self.trainer).strip("."):
            raise ValueError('write each as { mapping = "qwen2", trainer = "model" }')

    def apply(self, name: str) -> str:
        old, new = self.mapping.strip("."), self.trainer.strip(".")
        if not old:
            return f"{new}.{name}"
        return f".{name}.".replace(f".{old}.", f".{new}." if new else ".", 1)[1:-1]


class Conventions(_Scoped, frozen=True):
    """What the user declares about the trainer. What is left out is as the trainer's format has it."""

    format: Annotated[str, Meta(min_length=1)] | None = None
    qkv_order: Literal["grouped", "blocks"] | None = None  # by KV head; or all of q, then k, then v
    orientation: Orientation | None = None  # of linear weights
    head_orientation: Orientation | None = None
    router_orientation: Orientation | None = None
    fused_shards: Annotated[int, Meta(ge=1)] | None = None  # runs of a fused tensor with their own gate and up
    lora_scaling: Annotated[float, Meta(gt=0)] | None = None
    lora_merged: bool | None = None  # whether the base weights of a state dict already contain its adapters
    rewrites: tuple[Rewrite, ...] = ()

    def trainer_name(self, name: str) -> str:
        """The trainer's own name for a training name of the mapping. Each rewrite applies once, in order."""
        for rewrite in self.rewrites:
            name = rewrite.apply(name)
        return name


class DeclaredBaseline(Struct, frozen=True, forbid_unknown_fields=True):
    """A baseline that the project should have, and how `diff` captures it."""

    name: Text
    model_path: Text  # written from the folder of pyproject.toml; in `Settings`, from the working directory
    engine: str = "auto"
    settings: dict[str, Any] = {}


class _ToolTable(Struct, forbid_unknown_fields=True):
    baselines_dir: Text | None = None
    known: tuple[Known, ...] = ()
    trainer: Conventions | tuple[Conventions, ...] = ()
    layout: tuple[KeyLayout, ...] = ()
    families: dict[str, str] = {}
    baseline: tuple[DeclaredBaseline, ...] = ()

    def __post_init__(self) -> None:
        for name, count in Counter(declared.name for declared in self.baseline).items():
            if count > 1:
                raise ValueError(f"the baseline {name} is declared {count} times")


@dataclass(frozen=True)
class Settings:
    baselines_dir: Path = Path("baselines")
    known: tuple[Known, ...] = ()
    trainers: tuple[Conventions, ...] = ()
    layout: tuple[KeyLayout, ...] = ()
    families: Mapping[str, str] = field(default_factory=dict)  # an architecture -> the known one that it is laid out as
    declared: tuple[DeclaredBaseline, ...] = ()

    def for_baseline(self, name: str | None) -> Settings:
        """Without what is scoped to other baselines. `name` is None for a source that is not a stored baseline."""
        return replace(
            self,
            known=tuple(one for one in self.known if one.holds_for(name)),
            trainers=tuple(one for one in self.trainers if one.holds_for(name)),
            layout=tuple(one for one in self.layout if one.holds_for(name)),
        )

    def extended(self, more: Settings) -> Settings:
        """With `more` after these, so that its values win. An entry that both have counts once."""
        return replace(
            self,
            known=tuple(one for one in self.known if one not in more.known) + more.known,
            trainers=tuple(one for one in self.trainers if one not in more.trainers) + more.trainers,
            layout=tuple(one for one in self.layout if one not in more.layout) + more.layout,
            families={**self.families, **more.families},
        )

    @property
    def trainer(self) -> Conventions:
        """The trainer tables as one: a later value replaces an earlier one, and rewrites follow each other."""
        given = {
            name: value for one in self.trainers for name, value in structs.asdict(one).items() if value is not None
        }
        given["rewrites"] = tuple(rewrite for one in self.trainers for rewrite in one.rewrites)
        return Conventions(**given)


def read_settings(source: SettingsSource) -> Settings:
    """Settings from a pyproject.toml, or from a mapping shaped like its `[tool.snapshot]` table."""
    if source is None:
        return Settings()
    if isinstance(source, Mapping):
        return _parse(source, "settings", Path())
    path = user_path(source, "the path of the settings")
    return _parse(_read_table(path), f"{path}: [tool.snapshot]", path.parent)


def find_settings(baselines_dir: Path | None = None) -> Settings:
    """The working directory's settings. If it has none, those of the project that holds `baselines_dir`."""
    settings = _nearest_settings(Path.cwd())
    if settings.declared and not _is_declared_store(settings, baselines_dir):
        settings = replace(settings, declared=())
    if baselines_dir is None:
        return settings
    if settings == Settings():
        settings = _nearest_settings(Path(os.path.abspath(baselines_dir)))
    return replace(settings, baselines_dir=baselines_dir)


def _is_declared_store(settings: Settings, given: Path | None) -> bool:
    """False for an unrelated store: `baselines` in a subfolder that the user works in, or one outside the project."""
    root, store = project_root(), given or settings.baselines_dir
    own = root / settings.baselines_dir if settings.baselines_dir == Settings.baselines_dir else settings.baselines_dir
    return (
        store.resolve() == own.resolve()
        or (given is not None and path_in_project(Path(os.path.abspath(given)), root) is not None)
        or any(os.path.exists(store / declared.name) for declared in settings.declared)
    )


def _nearest_settings(here: Path) -> Settings:
    """From the nearest pyproject.toml at or above the folder, within the repository."""
    root = marked_root(here)
    if root is None or not (root / "pyproject.toml").is_file():
        return Settings()
    return read_settings(os.path.relpath(root / "pyproject.toml"))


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
    if isinstance(tool, dict) and tool.keys() & {"rollout-snapshot", "rollout_snapshot"}:
        raise SnapshotError(f"{path}: the settings belong under [tool.snapshot], not under the distribution's name")
    return tool.get("snapshot", {}) if isinstance(tool, dict) else {}


def _parse(values: Any, where: str, folder: Path) -> Settings:
    table = checked(values, _ToolTable, where)
    store = Settings.baselines_dir
    if table.baselines_dir is not None:
        store = folder / os.path.expanduser(table.baselines_dir.strip())
    trainers = (table.trainer,) if isinstance(table.trainer, Conventions) else table.trainer
    declared = tuple(
        structs.replace(one, model_path=str(folder / os.path.expanduser(one.model_path))) for one in table.baseline
    )
    return Settings(store, table.known, trainers, table.layout, table.families, declared)


def _matches(pattern: str, key: str) -> bool:
    """True when the pattern matches a run of whole segments anywhere in the key."""
    return _regex(pattern).search(f".{key}.") is not None


@cache
def _regex(pattern: str) -> re.Pattern[str]:
    segments = (
        r"(?:\.[^.]*)*" if segment == "**" else r"\." + "[^.]*".join(map(re.escape, segment.split("*")))
        for segment in pattern.strip().strip(".").split(".")
    )
    return re.compile("".join(segments) + r"\.")
