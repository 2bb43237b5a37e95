"""Parsed JSON to a manifest. Every field is checked: a manifest that was misread could pass for equal."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from snapshot.errors import SnapshotError
from snapshot.formats.batches import parse_in_batches
from snapshot.formats.entry_reader import EntryReader, typed_field
from snapshot.manifest import Facet, Manifest, Provenance, Recipe

NEWEST_FORMAT = 1
MAX_RANKS = 4096


def from_tidy_text(text: str, path: Path) -> Manifest | None:
    """The fast way, for a sound file in our own layout. For any other, `from_json` reads it or says what is wrong."""
    try:
        document, batches = parse_in_batches(text)
        return from_json(document, path, batches)
    except (SnapshotError, KeyError, ValueError, RecursionError):
        return None


def from_json(document: dict[str, Any], path: Path, batches: Iterable[list[Any]] | None = None) -> Manifest:
    """`batches` stand in for the document's entries."""
    version = document["format_version"]
    if type(version) is not int or version < 1:
        raise SnapshotError(f"{path}: format_version must be a whole number from 1, found {version!r}")
    if version > NEWEST_FORMAT:
        raise SnapshotError(
            f"{path}: format version {version} is newer than this release reads ({NEWEST_FORMAT}); "
            "upgrade rollout-snapshot"
        )
    try:
        entries = typed_field(document, "entries", list)
        size = typed_field(document, "ranks", int)
        if not 1 <= size <= MAX_RANKS:
            raise ValueError(f'"ranks" is {size}; the limits are 1 and {MAX_RANKS}')
        holds = typed_field(document, "holds", list)
        if not all(facet in get_args(Facet) for facet in holds):
            raise ValueError(f'"holds" may name only {", ".join(get_args(Facet))}')
        provenance = _provenance(typed_field(document, "provenance", dict))
        if typed_field(document, "predicted", bool) != (provenance.engine == "predict"):
            raise ValueError(f'"predicted" contradicts the engine, {provenance.engine}')
        manifest = Manifest(EntryReader(size, holds).read(entries, batches), holds, provenance)
    except ValueError as error:
        raise SnapshotError(f"{path}: not a valid manifest: {error}") from error
    if not manifest.parameters:
        raise SnapshotError(f"{path}: the manifest is empty: it holds no tensors")
    return manifest


def _texts(table: dict[str, Any], name: str) -> dict[str, str]:
    values: dict[str, str] = typed_field(table, name, dict, {})
    if not all(isinstance(value, str) for value in values.values()):
        raise ValueError(f'the values of "{name}" must be text')
    return values


def _provenance(table: dict[str, Any]) -> Provenance:
    recipe = None
    if "recipe" in table:
        parts = typed_field(table, "recipe", dict)
        recipe = Recipe(
            typed_field(parts, "config", dict), typed_field(parts, "settings", dict), _texts(parts, "environment")
        )
    notes = tuple(map(str, typed_field(table, "notes", list, [])))
    return Provenance(typed_field(table, "engine", str), _texts(table, "versions"), recipe, notes)
