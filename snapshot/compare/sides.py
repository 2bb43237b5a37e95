"""One side of a comparison: a manifest, narrowed to what the other side holds too."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import chain, compress, repeat
from operator import attrgetter, is_not, ne
from typing import Any, NamedTuple

from snapshot.core.manifest import Facet, Manifest, Parameter, Shape, TrainingNames, View
from snapshot.core.patterns import Template, by_template, split_names

Candidates = dict[str, tuple[str, ...]]  # for an ambiguous key, the keys of the other side that it may be

_FIELDS = {"reshaped": "shape", "retyped": "dtype", "resharded": "placement", "revalued": "digest"}
_FIELDS_OF_FACET = {
    "shapes": ["shape", "dtype", "placement", "global_shape"],
    "ties": ["same_as"],
    "digests": ["digest"],
}


class Entry(NamedTuple):
    """A key's tensor and mapping on one rank."""

    parameter: Parameter | None
    names: TrainingNames | None

    @classmethod
    def of(cls, view: View, key: str) -> Entry:
        return cls(view.parameters.get(key), view.mapping.get(key))

    def value(self, kind: str) -> Any:
        """The field that a kind of change is about."""
        return getattr(self.parameter, _FIELDS[kind], None) if kind in _FIELDS else self.names


NOTHING = Entry(None, None)


class Side:
    def __init__(self, manifest: Manifest, shared: frozenset[Facet]) -> None:
        self.manifest, self.shared = manifest, shared
        self.ranks = len(manifest.views)
        self.uniform = manifest.uniform
        self.union = self._narrow(manifest.union)
        self.parameters: Mapping[str, Parameter] = self.union.parameters
        self.mapping: Mapping[str, TrainingNames] = self.union.mapping
        self.views = [self.union] * self.ranks
        # Each view once, with the ranks that share it.
        self.alike_ranks: list[tuple[View, list[int]]] = [(self.union, list(range(self.ranks)))]
        if not self.uniform:
            self.alike_ranks = [(self._narrow(view), ranks) for view, ranks in manifest.ranks_by_view()]
            for view, ranks in self.alike_ranks:
                for rank in ranks:
                    self.views[rank] = view

    def _narrow(self, view: View) -> View:
        parameters = view.parameters
        extra = self.manifest.holds - self.shared
        if blank := {name: None for facet in extra for name in _FIELDS_OF_FACET.get(facet, ())}:
            narrowed = {parameter: parameter._replace(**blank) for parameter in set(parameters.values())}
            parameters = {key: narrowed[parameter] for key, parameter in parameters.items()}
        return View(parameters, view.mapping if "mapping" in self.shared else {})

    @cached_property
    def dangling(self) -> set[str]:
        """The keys that are mapped, but have no tensor on any rank."""
        mapped = sum(map(is_not, self.names, repeat(None)))
        return set() if mapped == len(self.mapping) else self.mapping.keys() - self.parameters.keys()

    @cached_property
    def names(self) -> list[TrainingNames | None]:
        """Each tensor's training names, in the order of `parameters`."""
        if list(self.mapping) == list(self.parameters):
            return list(self.mapping.values())
        return list(map(self.mapping.get, self.parameters))

    @cached_property
    def templates(self) -> set[Template]:
        return {parts[::2] for parts in split_names(self.parameters)}

    @cached_property
    def ties(self) -> dict[str, frozenset[str]]:
        """Also where the other side records none."""
        return self.manifest.union.ties()

    @cached_property
    def shape_counts(self) -> Counter[Shape | None]:
        return Counter(parameter.shape for parameter in self.parameters.values())

    @cached_property
    def varying(self) -> dict[str, list[tuple[list[int], Entry]]]:
        """For each key that is not the same on every rank, its entries, each with the ranks that have it."""
        if self.uniform:
            return {}
        keys: set[str] = set()
        for part in map(attrgetter, ("parameters", "mapping")):
            whole, tables = part(self.union), [part(view) for view, _ in self.alike_ranks]
            keys |= whole.keys() - set(whole).intersection(*tables)
            for table in tables:
                keys.update(compress(table, map(ne, table.values(), map(whole.__getitem__, table))))
        entries: dict[str, list[tuple[list[int], Entry]]] = {key: [] for key in keys}
        for view, ranks in self.alike_ranks:
            for key in keys.intersection(chain(view.parameters, view.mapping)):
                entries[key].append((ranks, Entry.of(view, key)))
        return entries

    @cached_property
    def missing_on_some_ranks(self) -> set[str]:
        """The tensors that some ranks lack, apart from those of which every rank has a shard, as of experts."""
        owners = {
            key: {rank for ranks, entry in entries if entry.parameter for rank in ranks}
            for key, entries in self.varying.items()
        }
        partial = {key for key, ranks in owners.items() if 0 < len(ranks) < self.ranks}
        missing: set[str] = set()
        for group in by_template(self.parameters).values() if partial else ():
            keys = set(group.values())
            if not keys <= partial or len(set().union(*map(owners.__getitem__, keys))) < self.ranks:
                missing |= keys & partial
        return missing

    def shape(self, key: str) -> Shape | None:
        parameter = self.parameters.get(key)
        return parameter.shape if parameter else None

    def entries(self, key: str) -> list[Entry]:
        """The key's entry on each rank."""
        if key not in self.varying:
            return [Entry.of(self.union, key)] * self.ranks
        entries = [NOTHING] * self.ranks
        for ranks, entry in self.varying[key]:
            for rank in ranks:
                entries[rank] = entry
        return entries


def distinct_pairs(views: Iterable[tuple[View, View]]) -> list[tuple[View, View]]:
    """Ranks share their views, so most pairs repeat."""
    return list({(id(first), id(second)): (first, second) for first, second in views}.values())


class Pairing(NamedTuple):
    """Keys that became other keys."""

    old_keys: tuple[str, ...]
    new_keys: tuple[str, ...]
    evidence: str
