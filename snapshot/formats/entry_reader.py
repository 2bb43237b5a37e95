"""A manifest's entries to its views. Each fault is a ValueError that names the entry."""

from __future__ import annotations

import re
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from snapshot.formats.batches import in_batches
from snapshot.formats.plain_entries import read_plain_entries
from snapshot.formats.ranges import count_ids, parse_ids
from snapshot.manifest import Facet, Parameter, Shape, TrainingNames, View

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
