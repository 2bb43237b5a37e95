"""The data model: what each rank of a model holds, and where that knowledge came from."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from operator import attrgetter
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.model_fields import config_field

if TYPE_CHECKING:
    from snapshot.core.trace import Trace

Shape = tuple[int, ...]
TrainingNames = str | tuple[str, ...]

# What a source can know beside its keys. "shapes" covers dtypes too.
Facet = Literal["shapes", "mapping", "ties", "digests"]

REPLICATED = "replicated"
MAX_RANKS = 1024  # that a recipe may ask for
UNCONFIRMED = "follow FastDeploy's source for CUDA, and are unconfirmed by a real capture."  # ends a prediction's note


def split_on(axis: int) -> str:
    """The placement of a tensor of which each rank holds a slice along `axis`."""
    return f"split:{axis}"


def swap_last_axes(shape: Shape) -> Shape:
    return (*shape[:-2], *shape[-2:][::-1])


def names_in(training_names: TrainingNames | None) -> tuple[str, ...]:
    """A mapping's value as a tuple, whether it has no name, one, or a list."""
    if training_names is None:
        return ()
    return (training_names,) if isinstance(training_names, str) else training_names


def particular(notes: Iterable[str]) -> list[str]:
    """Without the note that every prediction has, for an output that says in its own words that it is of one."""
    return [note for note in notes if not note.endswith(UNCONFIRMED)]


class Parameter(NamedTuple):
    """One state-dict tensor as one rank sees it. A field that the source cannot know is None."""

    shape: Shape | None = None
    dtype: str | None = None
    placement: str | None = None  # REPLICATED or split_on(axis)
    global_shape: Shape | None = None  # only where the framework itself states it
    same_as: str | None = None  # of the keys that share one tensor, all but the first in sort order name the first
    digest: str | None = None

    @property
    def is_split(self) -> bool:
        return self.placement not in (None, REPLICATED)


class Variant(NamedTuple):
    """One key, as some ranks hold it."""

    parameter: Parameter
    names: TrainingNames | None
    ranks: tuple[int, ...]


class View(NamedTuple):
    """What one rank holds. Ranks that hold the same may share one View, so never change one."""

    parameters: Mapping[str, Parameter]
    mapping: Mapping[str, TrainingNames]
    trace: Trace | None = None  # for an engine whose loader was traced; the mapping then follows from it

    def ties(self) -> dict[str, frozenset[str]]:
        """For each key that shares its tensor, all the keys of that tensor."""
        groups: dict[str, set[str]] = {}
        for key in compress(self.parameters, map(attrgetter("same_as"), self.parameters.values())):
            first = self.parameters[key].same_as or key
            groups.setdefault(first, {first}).add(key)
        return {key: group for group in map(frozenset, groups.values()) for key in group}


@dataclass(frozen=True)
class Recipe:
    """All that it takes to build a model again without its folder."""

    config: Mapping[str, Any]  # config.json
    settings: Mapping[str, Any]  # always tensor_parallel_size; the rest only where the user gave them
    environment: Mapping[str, str] = field(default_factory=dict)  # the allow-listed variables that change layout
    config_file: Path | None = field(default=None, compare=False)  # absolute here; stored relative to the project

    @property
    def architecture(self) -> str | None:
        architectures = self.config.get("architectures")
        return str(architectures[0]) if isinstance(architectures, list) and architectures else None

    @property
    def data_parallel_size(self) -> int:
        return self._count("data_parallel_size")

    @property
    def replicas(self) -> int:
        """Data-parallel replicas hold the same tensors, and count as one, unless experts are spread over them."""
        return self.data_parallel_size if self.settings.get("enable_expert_parallel") else 1

    @property
    def ranks(self) -> int:
        """How many ranks the model is built on. A manifest may hold fewer."""
        return self._count("tensor_parallel_size") * self._count("pipeline_parallel_size") * self.replicas

    def _count(self, name: str) -> int:
        count = self.settings.get(name, 1)
        if type(count) is not int or count < 1:
            raise SnapshotError(f"the recipe's {name} must be a positive integer, found {count!r}")
        return count


@dataclass(frozen=True)
class Provenance:
    """Where a manifest came from. It is shown as context and is no part of equality."""

    engine: str  # fastdeploy, predict, paddleformers, vllm, live, checkpoint, text or digests
    versions: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what a reader must know, such as the unconfirmed parts of a prediction
    fallback: bool = False  # a prediction that nobody asked for: a real engine was wanted, and none was installed
    config: Mapping[str, Any] = field(default_factory=dict)  # the config.json that lay beside a checkpoint


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Manifest:
    """A model's keys, shapes, dtypes and training names, on every rank. It is immutable.

    Attributes:
        parameters (Mapping[str, Parameter]): Every key of any rank, with its `shape`, `dtype` and `digest` on the
            lowest rank that has it. A field that the source does not record is None.
        mapping (Mapping[str, str | tuple[str, ...]]): Each key's training name, or for stacked experts their names in
            order.
        predicted (bool): Whether the layout was computed from the config, and no model was built.
    """

    views: tuple[View, ...]  # one for each rank, in rank order
    holds: frozenset[Facet]
    provenance: Provenance
    recipe: Recipe | None  # how the model was built, where that is known. Checks read its config and settings

    def __init__(
        self, views: Iterable[View], holds: Iterable[Facet], provenance: Provenance, recipe: Recipe | None = None
    ) -> None:
        vars(self).update(views=tuple(views), holds=frozenset(holds), provenance=provenance, recipe=recipe)

    def config_field(self, name: str) -> Any:
        """A field of the model's config, or None."""
        return config_field(self.recipe.config, name) if self.recipe else None

    @property
    def ties_head(self) -> bool:
        """True when the config ties the head to the embedding."""
        return self.config_field("tie_word_embeddings") is True

    @property
    def predicted(self) -> bool:
        """True when no model was built: the layout was computed from the config."""
        return self.provenance.engine == "predict"

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """Every key of any rank, as the lowest rank that holds it sees it."""
        return MappingProxyType(self.union.parameters)

    @property
    def mapping(self) -> Mapping[str, TrainingNames]:
        """Rollout key to training name, or to the ordered names of a stack."""
        return MappingProxyType(self.union.mapping)

    @property
    def traces(self) -> tuple[Trace, ...]:
        """What the engine's own loader does on each rank. Empty unless it was traced."""
        return tuple(view.trace for view in self.views if view.trace is not None)

    @cached_property
    def uniform(self) -> bool:
        """True when every rank holds the same."""
        first = self.views[0]
        return all(view is first or view == first for view in self.views)

    @cached_property
    def distinct_views(self) -> list[View]:
        return [view for view, _ in self.ranks_by_view()]

    def ranks_by_view(self) -> Iterable[tuple[View, list[int]]]:
        """Each view with the ranks that share it, so that it need be looked at only once."""
        groups: dict[int, tuple[View, list[int]]] = {}
        for rank, view in enumerate(self.views):
            groups.setdefault(0 if self.uniform else id(view), (view, []))[1].append(rank)
        return groups.values()

    @cached_property
    def union(self) -> View:
        if self.uniform:
            return self.views[0]
        parameters: dict[str, Parameter] = {}
        mapping: dict[str, TrainingNames] = {}
        for view in reversed(self.views):
            parameters.update(view.parameters)
            mapping.update(view.mapping)
        return View(parameters, mapping)

    @cached_property
    def variants(self) -> dict[str, list[Variant]]:
        """For each key that has a tensor, the ways in which ranks hold it. Digests are left out."""
        # A list of experts is long, and ranks share it, so it is told by its identity before it is hashed.
        shared: dict[tuple[str, Parameter, int], tuple[TrainingNames | None, list[int]]] = {}
        for view, ranks in self.ranks_by_view():
            for key, parameter in view.parameters.items():
                names = view.mapping.get(key)
                shared.setdefault((key, parameter, id(names)), (names, []))[1].extend(ranks)
        equal: dict[tuple[str, Parameter, TrainingNames | None], list[int]] = {}
        for (key, parameter, _), (names, ranks) in shared.items():
            bare = parameter._replace(digest=None) if parameter.digest else parameter
            equal.setdefault((key, bare, names), []).extend(ranks)
        variants: dict[str, list[Variant]] = {}
        for (key, parameter, names), ranks in equal.items():
            variants.setdefault(key, []).append(Variant(parameter, names, tuple(sorted(ranks))))
        return variants

    def rank(self, rank: int) -> Manifest:
        """Take one rank's tensors.

        Args:
            rank: The rank, counted from 0.

        Returns:
            A manifest of that rank alone.

        Raises:
            SnapshotError: There is no such rank.

        Examples:
            >>> "model.norm.weight" in snapshot.load("tiny").rank(0).parameters
            True
        """
        if not 0 <= rank < len(self.views):
            raise SnapshotError(f"there is no rank {rank}: the manifest has {len(self.views)} rank(s)")
        return replace(self, views=(self.views[rank],))

    def with_provenance(self, **fields: Any) -> Manifest:
        return replace(self, provenance=replace(self.provenance, **fields))

    def with_recipe(self, recipe: Recipe) -> Manifest:
        return replace(self, recipe=recipe)

    def with_config_file(self, file: Path | None) -> Manifest:
        return self.with_recipe(replace(self.recipe, config_file=file)) if self.recipe else self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the manifest to a file, atomically.

        Args:
            path: The file. It gets JSON, or FastDeploy's text format if its name ends in .txt.

        Raises:
            SnapshotError: The file cannot be written, or it is text, which cannot mark a prediction.

        Examples:
            >>> snapshot.load("tiny").save("rollout.json")
        """
        from snapshot.formats.saving import save_manifest  # formats import this module

        save_manifest(self, path, allow_prediction=isinstance(self, RequestedPrediction))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Manifest):
            return NotImplemented
        return self.holds == other.holds and self.views == other.views

    def __repr__(self) -> str:
        engine = "predicted" if self.predicted else self.provenance.engine
        return f"<Manifest: {len(self.parameters)} keys, {len(self.views)} rank(s), {engine}>"


class RequestedPrediction(Manifest):
    """What the library returns for engine="predict". Its caller has consented to a prediction, so the library passes
    `allow_prediction` wherever it is handed one. No file loads as one: a file cannot consent for its reader."""
