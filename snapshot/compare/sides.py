"""One side of a comparison: a manifest, narrowed to what the other side holds too."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from itertools import repeat
from operator import is_not
from typing import NamedTuple

from snapshot.core.manifest import Facet, Manifest, Parameter, Shape, TrainingNames, View
from snapshot.core.patterns import Template, by_template, split_names

Candidates = dict[str, tuple[str, ...]]  # for a key in doubt, the keys of the other side that it may be


class Entry(NamedTuple):
    """A key's tensor and mapping on one rank."""

    parameter: Parameter | None
    names: TrainingNames | None


class Side:
    def __init__(self, manifest: Manifest, shared: frozenset[Facet]) -> None:
        self.shared = shared
        self.ranks = len(manifest.views)
        self.uniform = manifest.uniform
        union = self._narrow(manifest.union, manifest)
        self.parameters: Mapping[str, Parameter] = union.parameters
        self.mapping: Mapping[str, TrainingNames] = union.mapping
        self.views = [union] * self.ranks if self.uniform else [self._narrow(view, manifest) for view in manifest.views]

    def _narrow(self, view: View, manifest: Manifest) -> View:
        parameters = view.parameters
        extra = manifest.holds - self.shared
        if extra - {"mapping"}:
            fields = {"shapes": ("shape", "dtype", "placement", "global_shape"), "ties": ("same_as",)}
            blank = dict.fromkeys(name for facet in extra - {"mapping"} for name in fields.get(facet, ("digest",)))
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
    def missing_on_some_ranks(self) -> set[str]:
        """The tensors that some ranks lack, apart from those dealt out as experts are: each rank has a part."""
        if self.uniform:
            return set()
        missing: set[str] = set()
        for group in by_template(self.parameters).values():
            held = [[key in view.parameters for view in self.views] for key in group.values()]
            if any(map(all, held)) or not all(map(any, zip(*held, strict=True))):
                missing.update(key for key, ranks in zip(group.values(), held, strict=True) if not all(ranks))
        return missing

    def shape(self, key: str) -> Shape | None:
        parameter = self.parameters.get(key)
        return parameter.shape if parameter else None

    def entries(self, key: str) -> list[Entry]:
        """The key's entry on each rank."""
        return [Entry(view.parameters.get(key), view.mapping.get(key)) for view in self.views]


class Pairing(NamedTuple):
    """Keys that became other keys."""

    old_keys: tuple[str, ...]
    new_keys: tuple[str, ...]
    evidence: str
