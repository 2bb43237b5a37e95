"""JSON to a manifest. Every field is checked: a manifest that was misread could pass for equal."""

from __future__ import annotations

import re
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

import msgspec

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Facet, Manifest, Parameter, Provenance, Recipe, TrainingNames, View
from snapshot.core.patterns import count_ids, parse_ids, parse_ranks
from snapshot.core.project import find_in_project
from snapshot.core.trace import CPU_LAYOUT, PLATFORM_NOTES
from snapshot.core.validation import checked
from snapshot.formats.model_config import from_stored
from snapshot.formats.stored_trace import StoredTrace, traced_views

NEWEST_FORMAT = 2
MAX_RANKS = 4096
MAX_EXPANDED = 20_000_000  # for the names that ranges stand for, and for the entries of ranks that differ
MAX_EXPANDED_CHARACTERS = 1 << 30
MD5 = re.compile(r"[0-9a-fA-F]{32}")

_PLACEMENT = re.compile(r"replicated|split:[0-9]+")
_Lengths = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
_FoldedNames = tuple[str | tuple[str, str, str], ...]  # an item is a name, or (prefix, ids, suffix)


class _StoredEntry(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    key: Annotated[str, msgspec.Meta(min_length=1)]
    shape: _Lengths | None = None
    dtype: str | None = None
    placement: str | None = None
    global_shape: _Lengths | None = None
    same_as: str | None = None
    digest: str | None = None
    maps_to: str | _FoldedNames | None = None
    ranks: str | None = None
    tensor: bool = True


class _StoredRecipe(msgspec.Struct):
    config: dict[str, Any]
    settings: dict[str, Any]
    environment: dict[str, str] = {}
    config_path: Annotated[str, msgspec.Meta(pattern=r"^[^/\x00][^\x00]*$")] | None = None  # from the project's root


class _StoredProvenance(msgspec.Struct):
    engine: str
    versions: dict[str, str] = {}
    recipe: _StoredRecipe | None = None
    notes: tuple[Any, ...] = ()
    fallback: bool = False
    config: dict[str, Any] = {}


class _StoredManifest(msgspec.Struct):
    format_version: int
    predicted: bool
    ranks: int
    holds: list[Facet]
    provenance: _StoredProvenance
    entries: list[_StoredEntry]
    trace: StoredTrace | None = None  # format 2


def from_sound_text(text: str, path: Path) -> Manifest | None:
    """The fast way, for a manifest in strict JSON. Any other text gives None: parse it, and ask `from_json`."""
    try:
        stored = msgspec.json.decode(text, type=_StoredManifest)
    except (msgspec.DecodeError, RecursionError):
        return None
    if text.count('"entries"') != 1 or text.count('"trace"') > 1:  # of two lists, msgspec would keep the last silently
        return None
    _check_version(stored.format_version, path)
    return _manifest(stored, path)


def from_json(document: dict[str, Any], path: Path, project: Path | None = None) -> Manifest:
    """The config's path is taken to be relative to `project`, by default the current one."""
    _check_version(document["format_version"], path)
    where = f"{path}: not a valid manifest"
    try:
        stored = checked(document, _StoredManifest, where)
    except SnapshotError:
        # People find an entry by its key, not by its number.
        for entry in document["entries"] if isinstance(document.get("entries"), list) else ():
            if isinstance(entry, dict) and "key" in entry:
                checked(entry, _StoredEntry, f"{where}: entry {entry['key']!r}")
        raise
    return _manifest(stored, path, project)


def _check_version(version: Any, path: Path) -> None:
    if type(version) is not int or version < 1:
        raise SnapshotError(f"{path}: format_version must be a positive integer, found {version!r}")
    if version > NEWEST_FORMAT:
        raise SnapshotError(
            f"{path}: format version {version} is newer than this release reads ({NEWEST_FORMAT}); "
            "upgrade rollout-snapshot"
        )


def _manifest(stored: _StoredManifest, path: Path, project: Path | None = None) -> Manifest:
    try:
        if not 1 <= stored.ranks <= MAX_RANKS:
            raise ValueError(f'"ranks" is {stored.ranks}; the limits are 1 and {MAX_RANKS}')
        if stored.predicted != (stored.provenance.engine == "predict"):
            raise ValueError(f'"predicted" contradicts the engine, {stored.provenance.engine}')
        builder = _ViewBuilder(stored.ranks, stored.holds)
        views = builder.build(stored.entries)
        if (stored.format_version == 2) != (stored.trace is not None):
            raise ValueError('it must have a "trace" exactly when its format_version is 2')
        if stored.trace is not None:
            if not {"mapping", "shapes"} <= set(stored.holds) or any(view.mapping for view in views):
                raise ValueError('with a "trace", "holds" lists "mapping" and "shapes", and no entry has "maps_to"')
            views = traced_views(stored.trace, views, builder.count)
    except ValueError as error:
        raise SnapshotError(f"{path}: not a valid manifest: {error}") from error
    if not any(view.parameters for view in views):
        raise SnapshotError(f"{path}: the manifest is empty: it has no tensors")
    source, recipe = stored.provenance, None
    if parts := source.recipe:
        file = find_in_project(parts.config_path, path, project) if parts.config_path else None
        recipe = Recipe(from_stored(parts.config, path), from_stored(parts.settings, path), parts.environment, file)
    notes = tuple(map(str, source.notes))
    # A file without its notes is the CPU platform's.
    if source.engine == "vllm" and not any(note.startswith(PLATFORM_NOTES) for note in notes):
        notes = (CPU_LAYOUT, *notes)
    provenance = Provenance(source.engine, source.versions, notes, source.fallback, from_stored(source.config, path))
    return Manifest(views, stored.holds, provenance, recipe)


class _ViewBuilder:
    """Entries to a view for each rank. Equal parameters, lists and views are made once, and shared."""

    def __init__(self, size: int, holds: list[Facet]) -> None:
        self.size, self.holds = size, holds
        self.expanded = self.expanded_characters = 0
        self.parameter = cache(self._parameter)
        # Lists are expanded last, so that a file past the limit is refused before it fills the memory.
        self.lists: list[tuple[dict[str, TrainingNames], str, _FoldedNames]] = []

    def build(self, entries: list[_StoredEntry]) -> list[View]:
        by_ranks: dict[str | None, list[_StoredEntry]] = {}
        for entry in entries:
            by_ranks.setdefault(entry.ranks, []).append(entry)
        parts = {ranks: self._view(members) for ranks, members in by_ranks.items()}
        groups_by_rank: list[list[str | None]] = [[] for _ in range(self.size)]
        for ranks in parts:
            owners = set(parse_ranks(ranks, self.size))
            self.count(0 if ranks is None else len(owners))
            for rank in owners:
                groups_by_rank[rank].append(ranks)
        first_ranks: dict[tuple[str | None, ...], int] = {}
        for rank, groups in enumerate(groups_by_rank):
            if first_ranks.setdefault(tuple(groups), rank) == rank and len(groups) > 1:
                self.count(sum(len(by_ranks[ranks]) for ranks in groups))
        expand = cache(_expand)
        for mapping, key, items in self.lists:
            mapping[key] = expand(items)
        views = {groups: _join([parts[ranks] for ranks in groups], rank) for groups, rank in first_ranks.items()}
        for view in views.values():
            _check_ties(view)
        return [views[tuple(groups)] for groups in groups_by_rank]

    def _view(self, entries: list[_StoredEntry]) -> View:
        parameters: dict[str, Parameter] = {}
        mapping: dict[str, TrainingNames] = {}
        for entry in entries:
            key, names = entry.key, entry.maps_to
            try:
                if entry.tensor:
                    parameters[key] = self.parameter(
                        entry.shape, entry.dtype, entry.placement, entry.global_shape, entry.same_as, entry.digest
                    )
                elif names is None or any(getattr(entry, field) is not None for field in Parameter._fields):
                    raise ValueError("an entry with no tensor must have a training name and nothing else")
                if isinstance(names, str):
                    mapping[key] = names
                elif names is not None:
                    self._defer(mapping, key, names)
            except ValueError as error:
                raise ValueError(f"entry {key!r}: {error}") from error
        if len(parameters) < len(entries):
            _check_duplicates(entries)
        if mapping and "mapping" not in self.holds:
            raise ValueError('it has training names, but "holds" does not list "mapping"')
        return View(parameters, mapping)

    def _parameter(self, *fields: Any) -> Parameter:
        parameter = Parameter(*fields)
        if parameter.placement is not None and not _PLACEMENT.fullmatch(parameter.placement):
            raise ValueError(f"unknown placement {parameter.placement!r}")
        if parameter.digest is not None and not MD5.fullmatch(parameter.digest):
            raise ValueError(f"{parameter.digest!r} is not an MD5")
        for name, facet in (("shape", "shapes"), ("dtype", "shapes"), ("digest", "digests")):
            if (getattr(parameter, name) is not None) != (facet in self.holds):
                raise ValueError(f'it must have a {name} exactly when "holds" lists "{facet}"')
        return parameter

    def _defer(self, mapping: dict[str, TrainingNames], key: str, items: _FoldedNames) -> None:
        for item in items:
            if not isinstance(item, str):
                self.count(count_ids(item[1]), len(item[0]) + len(item[2]))
        mapping[key] = ()
        self.lists.append((mapping, key, items))

    def count(self, items: int, length: int = 0) -> None:
        self.expanded += items
        self.expanded_characters += items * length
        if self.expanded > MAX_EXPANDED or self.expanded_characters > MAX_EXPANDED_CHARACTERS:
            raise ValueError(f"its ranges expand past the limit of {MAX_EXPANDED:,} names or 1 GiB")


def _expand(items: _FoldedNames) -> tuple[str, ...]:
    names: list[str] = []
    for item in items:
        if isinstance(item, str):
            names.append(item)
        else:
            prefix, ids, suffix = item
            names += [f"{prefix}{number}{suffix}" for number in parse_ids(ids)]
    return tuple(names)


def _join(parts: list[View], rank: int) -> View:
    if len(parts) == 1:
        return parts[0]
    parameters: dict[str, Parameter] = {}
    mapping: dict[str, TrainingNames] = {}
    for part in parts:
        keys = part.parameters.keys() | part.mapping.keys()
        if twice := (parameters.keys() & keys) | (mapping.keys() & keys):
            raise ValueError(f"entry {min(twice)!r}: duplicate key on rank {rank}")
        parameters.update(part.parameters)
        mapping.update(part.mapping)
    return View(parameters, mapping)


def _check_duplicates(entries: list[_StoredEntry]) -> None:
    seen: dict[str, _StoredEntry] = {}
    for entry in entries:
        if seen.setdefault(entry.key, entry) != entry:
            raise ValueError(f"entry {entry.key!r}: duplicate key, with conflicting contents")


def _check_ties(view: View) -> None:
    for first in set(map(attrgetter("same_as"), view.parameters.values())):
        if first is not None and (first not in view.parameters or view.parameters[first].same_as is not None):
            raise ValueError(f'"same_as" names {first!r}, which is not the first key of a tensor')
