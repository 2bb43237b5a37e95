"""Parsed JSON to a manifest. Every field is checked: a manifest that was misread could pass for equal."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import repeat
from operator import attrgetter
from pathlib import Path
from typing import Any, get_args

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Facet, Manifest, Parameter, Provenance, Recipe, Shape, TrainingNames, View
from snapshot.core.patterns import count_ids, parse_ids

_ENTRIES = 256
_CHARACTERS = 40_000
_START, _END, _SEPARATOR = '\n  "entries": [\n', "\n  ]\n}\n", ",\n"


def in_batches(entries: list[Any]) -> Iterator[list[Any]]:
    return (entries[start : start + _ENTRIES] for start in range(0, len(entries), _ENTRIES))


def parse_in_batches(text: str) -> tuple[dict[str, Any], Iterator[list[Any]]]:
    """The document without its entries, and those. Either raises ValueError unless the text is laid out as we write.

    No JSON string holds a raw line break, so when every piece parses, the whole would have parsed to the same.
    """
    start = text.index(_START) + len(_START)
    if not text.endswith(_END):
        raise ValueError("the entries are not last")
    return json.loads(text[:start] + _END), _parsed(text, start, len(text) - len(_END))


def _parsed(text: str, start: int, end: int) -> Iterator[list[Any]]:
    while (cut := text.find(_SEPARATOR, start + _CHARACTERS, end)) >= 0:
        yield _parse(text[start:cut])
        start = cut + len(_SEPARATOR)
    yield _parse(text[start:end])


def _parse(piece: str) -> list[Any]:
    entries: list[Any] = json.loads(f"[{piece}]")
    if not entries:
        raise ValueError("a comma with no entry beside it")
    return entries


class _Checked(dict[tuple[Any, ...], Parameter | None]):
    """The Parameter for each rest that has been seen, or None where entries with that rest are not plain."""

    def __init__(self, parse: Callable[[dict[str, Any]], Parameter | None]) -> None:
        self.parse = parse

    def __missing__(self, rest: tuple[Any, ...]) -> Parameter | None:
        field_count, key_type, names_type, shape_type, dtype, placement, shape = rest
        mapped = names_type is str
        plain = key_type is str and shape_type is list and (mapped or names_type is type(None))
        fields = {"shape": list(shape), "dtype": dtype} | ({} if placement is None else {"placement": placement})
        self[rest] = self.parse(fields) if plain and field_count == len(fields) + 1 + mapped else None
        return self[rest]


def read_plain_entries(
    batches: Iterable[list[Any]],
    parse: Callable[[dict[str, Any]], Parameter | None],
    parameters: dict[str, Parameter],
    mapping: dict[str, TrainingNames],
) -> list[Any] | None:
    """Fill the empty tables from the entries with a shape, a dtype, and at most a placement and one training name.

    Returns the other entries. At any fault or repeated key it reads none and returns None: the slow path explains.
    """
    checked = _Checked(parse)
    others: list[Any] = []
    count = 0
    with suppress(KeyError, TypeError, ValueError):
        for batch in batches:
            others += _read_batch(batch, checked, parameters, mapping)
            count += len(batch)
        unique = len(parameters) + len(others) == count
        if unique and "" not in parameters and not any(entry["key"] in parameters for entry in others):
            return others
    parameters.clear()
    mapping.clear()
    return None


def _read_batch(
    entries: list[Any], checked: _Checked, parameters: dict[str, Parameter], mapping: dict[str, TrainingNames]
) -> list[Any]:
    def column(field: str, default: Any = None) -> list[Any]:
        return list(map(dict.get, entries, repeat(field), repeat(default)))

    keys, names, shapes = column("key"), column("maps_to"), column("shape", ())
    kinds = map(len, entries), map(type, keys), map(type, names), map(type, shapes)
    rests = zip(*kinds, column("dtype"), column("placement"), map(tuple, shapes), strict=True)
    found: list[Any] = list(map(checked.__getitem__, rests))
    if all(found) and all(names):
        names = keys if names == keys else names  # most keys map to themselves, and one string will do for both
        parameters.update(zip(keys, found, strict=True))
        mapping.update(zip(keys, names, strict=True))
        return []
    for key, parameter, name in zip(keys, found, names, strict=True):
        if parameter is not None:
            parameters[key] = parameter
            if name is not None:
                mapping[key] = name
    return [entry for entry, parameter in zip(entries, found, strict=True) if parameter is None]


MAX_EXPANDED = 20_000_000  # for the names that ranges stand for, and for the entries of ranks that differ
MAX_EXPANDED_CHARACTERS = 1 << 30

_ENTRY_FIELDS = frozenset({"key", "ranks", "tensor", "maps_to", *Parameter._fields})
_KIND_WORDS: dict[type, str] = {
    int: "a whole number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_PLACEMENT = re.compile(r"replicated|split:[0-9]+")
MD5 = re.compile(r"[0-9a-fA-F]{32}")


def typed_field(table: dict[str, Any], name: str, kind: type, default: Any = None) -> Any:
    value = table.get(name, default)
    if type(value) is not kind:
        raise ValueError(f'"{name}" is missing, or is not {_KIND_WORDS[kind]}')
    return value


def _shape(value: Any) -> Shape | None:
    if value is None:
        return None
    if type(value) is not list or not all(type(length) is int and length >= 0 for length in value):
        raise ValueError(f"{value!r} is not a shape")
    return tuple(value)


class EntryReader:
    def __init__(self, size: int, holds: list[Facet]) -> None:
        self.size = size
        self.holds = holds
        self.expanded = 0
        self.expanded_characters = 0
        # Lists are expanded last, so that a file past the limit is refused before it fills the memory.
        self.lists: list[tuple[dict[str, TrainingNames], str, list[Any]]] = []

    def read(self, entries: list[Any], batches: Iterable[list[Any]] | None) -> list[View]:
        parameters: dict[str, Parameter] = {}
        mapping: dict[str, TrainingNames] = {}
        by_ranks: dict[str, list[dict[str, Any]]] = {}
        others = read_plain_entries(batches or in_batches(entries), self._parameter, parameters, mapping)
        if others is None and batches:
            raise ValueError("the entries cannot be read in batches")
        self._read_into(parameters, mapping, entries if others is None else others, by_ranks)
        groups = []
        for ranks, members in by_ranks.items():
            group: tuple[dict[str, Parameter], dict[str, TrainingNames]] = ({}, {})
            self._read_into(*group, members, None)
            groups.append((self._ranks(ranks), View(*group)))
        if groups:
            self._count(self.size * len(parameters) + sum(len(ranks) * len(view[0]) for ranks, view in groups), 0)
        for target, key, items in self.lists:
            target[key] = _expand(items)
        common = View(parameters, mapping)
        views = self._combine(common, groups) if groups else [common]
        for view in views:
            _check_ties(view)
        return views if groups else views * self.size

    def _read_into(
        self,
        parameters: dict[str, Parameter],
        mapping: dict[str, TrainingNames],
        entries: list[Any],
        by_ranks: dict[str, list[dict[str, Any]]] | None,
    ) -> None:
        seen: dict[str, dict[str, Any]] = {}
        entry = None
        try:
            for entry in entries:
                key = entry["key"]
                if type(key) is not str or not key:
                    raise ValueError("the key must be text")
                if by_ranks is not None and "ranks" in entry:
                    by_ranks.setdefault(typed_field(entry, "ranks", str), []).append(entry)
                    continue
                if seen.setdefault(key, entry) is not entry and seen[key] != entry:
                    raise ValueError("duplicate key, with conflicting contents")
                if (parameter := self._parameter(entry)) is not None:
                    parameters[key] = parameter
                names = entry.get("maps_to")
                if type(names) is str:
                    mapping[key] = names
                elif names is not None:
                    self._defer_list(mapping, key, names)
        except (KeyError, TypeError, ValueError) as error:
            position = next(number for number, other in enumerate(entries, 1) if other is entry)
            place = repr(entry["key"]) if isinstance(entry, dict) and "key" in entry else position
            cause = error if isinstance(error, ValueError) else "a field is missing or has the wrong type"
            raise ValueError(f"entry {place}: {cause}") from error
        if mapping and "mapping" not in self.holds:
            raise ValueError('it has training names, but "holds" does not list "mapping"')

    def _parameter(self, entry: dict[str, Any]) -> Parameter | None:
        if not entry.keys() <= _ENTRY_FIELDS:
            raise ValueError(f"unknown field {min(entry.keys() - _ENTRY_FIELDS)!r}")
        if not typed_field(entry, "tensor", bool, True):
            if entry.get("maps_to") is None or not entry.keys().isdisjoint(Parameter._fields):
                raise ValueError("an entry with no tensor must have a training name and nothing else")
            return None
        for name in ("dtype", "placement", "same_as", "digest"):
            typed_field(entry, name, str, "")
        parameter = Parameter(
            _shape(entry.get("shape")),
            entry.get("dtype"),
            entry.get("placement"),
            _shape(entry.get("global_shape")),
            entry.get("same_as"),
            entry.get("digest"),
        )
        if parameter.placement is not None and not _PLACEMENT.fullmatch(parameter.placement):
            raise ValueError(f"unknown placement {parameter.placement!r}")
        if parameter.digest is not None and not MD5.fullmatch(parameter.digest):
            raise ValueError(f"{parameter.digest!r} is not an MD5")
        for name, facet in (("shape", "shapes"), ("dtype", "shapes"), ("digest", "digests")):
            if (getattr(parameter, name) is not None) != (facet in self.holds):
                raise ValueError(f'it must have a {name} exactly when "holds" lists "{facet}"')
        return parameter

    def _defer_list(self, mapping: dict[str, TrainingNames], key: str, items: Any) -> None:
        if type(items) is not list:
            raise ValueError('"maps_to" must be a name or a list')
        for item in items:
            if type(item) is list and len(item) == 3 and all(type(part) is str for part in item):
                self._count(count_ids(item[1]), len(item[0]) + len(item[2]))
            elif type(item) is not str:
                raise ValueError('each item of "maps_to" must be a name or [prefix, ids, suffix]')
        mapping[key] = ()
        self.lists.append((mapping, key, items))

    def _count(self, items: int, length: int) -> None:
        self.expanded += items
        self.expanded_characters += items * length
        if self.expanded > MAX_EXPANDED or self.expanded_characters > MAX_EXPANDED_CHARACTERS:
            raise ValueError(f"its ranges expand past the limit of {MAX_EXPANDED:,} names or 1 GiB")

    def _ranks(self, text: str) -> set[int]:
        if count_ids(text) > self.size or max(ranks := parse_ids(text)) >= self.size:
            raise ValueError(f"an entry is on ranks {text}, but there are {self.size}")
        return set(ranks)

    def _combine(self, common: View, groups: list[tuple[set[int], View]]) -> list[View]:
        views = []
        for rank in range(self.size):
            parameters, mapping = dict(common.parameters), dict(common.mapping)
            for ranks, group in groups:
                if rank in ranks:
                    for key in (*group.parameters, *group.mapping):
                        if key in parameters or key in mapping:
                            raise ValueError(f"entry {key!r}: duplicate key on rank {rank}")
                    parameters.update(group.parameters)
                    mapping.update(group.mapping)
            views.append(View(parameters, mapping))
        return views


def _expand(items: list[Any]) -> tuple[str, ...]:
    names: list[str] = []
    for item in items:
        if isinstance(item, str):
            names.append(item)
        else:
            prefix, ids, suffix = item
            names += [f"{prefix}{number}{suffix}" for number in parse_ids(ids)]
    return tuple(names)


def _check_ties(view: View) -> None:
    for first in set(map(attrgetter("same_as"), view.parameters.values())):
        if first is not None and (first not in view.parameters or view.parameters[first].same_as is not None):
            raise ValueError(f'"same_as" names {first!r}, which is not the first key of a tensor')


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
