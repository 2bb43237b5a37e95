"""The plan, which is made from names and shapes alone. The rules, the sender and the verifier all read it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple, TypeVar

from snapshot.core.copies import Box, Copy
from snapshot.core.dtypes import FP8, is_quantized, is_wide_integer, number_name
from snapshot.core.manifest import Manifest, Parameter
from snapshot.core.specs import ParameterSpec
from snapshot.planning.route import Route
from snapshot.planning.steps import Cast, Dequantize, MergeLora, Quantize, Step
from snapshot.trainers.derived import Derivation, labelled
from snapshot.trainers.formats import SourceLayout, TrainerFormat
from snapshot.trainers.trainer import Trainer
from snapshot.trainers.views import stored_copies

# By its last segment. FastDeploy leaves any key with `_scale` in it out of the mapping, a learned `logit_scale` too.
QUANTIZATION_SCALE = re.compile(
    r"(weight_scale(_inv|_2)?|(^|[._])(in|input|act|activation)_scale|(^|\.)cache_[kv]_(out_)?(scale|zp))$"
)
SomeStep = TypeVar("SomeStep", bound=Step)


class Cause(Enum):
    FAULT = auto()  # a rule reports it
    NO_SHAPES = auto()
    UNKNOWN_LAYOUT = auto()
    UNKNOWN_RANK = auto()  # the manifest holds some ranks, and does not say which
    TRAINER_NOT_WHOLE = auto()
    UNKNOWN_ORDER = auto()  # of a fused tensor's sections, which only the user can tell


class Unresolved(NamedTuple):
    """Why the plan cannot say how a tensor is filled."""

    cause: Cause
    message: str


MISSING_SOURCE = Unresolved(Cause.FAULT, "the trainer lacks a training name")
SHAPE_MISMATCH = Unresolved(Cause.FAULT, "the shapes do not fit")
NOT_WHOLE = Unresolved(
    Cause.TRAINER_NOT_WHOLE,
    "the trainer has only one rank's shard of these tensors. Give a merged or distributed checkpoint, or the model "
    "with the group of its ranks",
)


@dataclass(frozen=True)
class Target:
    """The plan for one rollout tensor, on the ranks that hold it alike."""

    key: str
    ranks: tuple[int, ...]
    parameter: Parameter
    spec: ParameterSpec | None = None
    sources: tuple[str, ...] = ()  # the trainer's own names of every tensor that it asks for
    source_layout: SourceLayout | None = None
    source_dtypes: tuple[str | None, ...] = ()
    missing: tuple[str, ...] = ()  # the sources that the trainer lacks
    mismatches: tuple[str, ...] = ()  # what is wrong with either side's shapes
    unwritten: Mapping[int, list[Box]] = field(default_factory=dict)  # by rank, what the engine's loader leaves out
    route: Route | None = None  # there is one when the shapes fit
    steps: tuple[Step, ...] = ()
    unresolved: Unresolved | None = None
    is_alias: bool = False  # it is filled from the sources of a key that shares its tensor
    filled_by_engine: bool = False  # such as an attention scale, which no sync sends

    @property
    def resolved_route(self) -> Route | None:
        """The route, if its copies can be relied on."""
        return None if self.unresolved else self.route

    @property
    def is_scale(self) -> bool:
        """A scale has no route: quantizing its weight gives it."""
        return self.spec is not None and self.spec.kind == "scale"

    @property
    def is_sent(self) -> bool:
        return self.route is not None or self.is_scale

    @property
    def dtype(self) -> str:
        """Of the numbers that it stores. A manifest that came through numpy calls FP8 int8."""
        quantize = self.step(Quantize)
        return FP8 if quantize and quantize.block else number_name(self.parameter.dtype)

    @property
    def is_computed(self) -> bool:
        """True when its values are more than copied and cast, so that a right sync may round them differently."""
        return any(isinstance(step, Dequantize | MergeLora | Quantize) for step in self.steps)

    def step(self, kind: type[SomeStep]) -> SomeStep | None:
        return next((step for step in self.steps if isinstance(step, kind)), None)


class LoaderFacts(NamedTuple):
    """What an engine's own loader was seen to do with the trainer's names. It is empty where a mapping is followed."""

    rejected: Mapping[str, str] = {}  # name -> the loader's error
    untraceable: Mapping[str, str] = {}  # name or key -> the operation that the tracer could not follow
    untraced: frozenset[str] = frozenset()  # names of the trainer that the loader was never fed
    may_use: frozenset[str] = frozenset()  # names that feed no target, but may go where the tracer cannot see
    gets_everything: bool = False  # it is handed every tensor of the trainer, as it is
    casts: bool = False  # it takes any dtype, where FastDeploy's receiver raises
    some_ranks_only: bool = False
    loses_track: bool = False  # of where an untraceable name goes, or of what fills an untraceable key
    untraceable_lacking: frozenset[str] = frozenset()  # such names that the trainer lacks, or holds in another shape


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    trainer: Trainer
    format: TrainerFormat
    targets: Mapping[str, tuple[Target, ...]]
    derived: Mapping[str, Derivation]  # the trainer's tensors whose values are computed from several stored ones
    notices: tuple[str, ...] = ()
    loader: LoaderFacts = field(default_factory=LoaderFacts)
    equal_by_value: Mapping[tuple[str, str], bool] = field(default_factory=dict)  # of the pairs in `ties.py`

    def __iter__(self) -> Iterator[Target]:
        return (target for targets in self.targets.values() for target in targets)

    def target(self, key: str, rank: int) -> Target:
        targets = self.targets[key]
        return targets[0] if len(targets) == 1 else next(target for target in targets if rank in target.ranks)

    def of_rank(self, rank: int) -> list[Target]:
        self.manifest.rank(rank)  # refuses a rank that does not exist
        return [target for target in self if rank in target.ranks]

    def copies(self, rank: int) -> list[Copy]:
        return [copy for target in self.of_rank(rank) if target.route for copy in target.route.copies(rank)]

    def for_sender(self, copies: list[Copy]) -> list[Copy]:
        """The copies with the names and boxes that the trainer itself has."""
        return stored_copies(labelled(copies, self.derived), self.trainer.views)

    @cached_property
    def stored_sources(self) -> list[str]:
        """The names of all stored tensors that the resolved targets read, adapters and scales included."""
        return list(dict.fromkeys(name for one in self if one.resolved_route for name in self.stored_sources_of(one)))

    def stored_sources_of(self, target: Target) -> list[str]:
        derivations = [self.derived[name] for name in target.sources if name in self.derived] if self.derived else []
        return [*target.sources, *(name for derivation in derivations for name in derivation.others)]

    def reads_of(self, copy: Copy) -> list[tuple[str, Box]]:
        """The boxes of stored tensors from which a copy's values follow."""
        derivation = self.derived.get(copy.name)
        return derivation.needs(copy.source) if derivation else [(copy.name, copy.source)]


def with_steps(target: Target, derived: Mapping[str, Derivation], quantize: Quantize | None = None) -> Target:
    """The target with the steps of its route, between those that compute its sources and those that store it."""
    if target.route is None:
        return target
    derivations = [derived[name] for name in target.sources if name in derived] if derived else []
    steps: list[Step] = [Dequantize()] if any(one.scales for one in derivations) else []
    steps += [MergeLora()] if any(one.merges for one in derivations) else []
    steps += target.route.steps()
    steps += [quantize] if quantize else casts_of(target)
    return replace(target, steps=tuple(steps))


def casts_of(target: Target) -> list[Cast]:
    dtype = target.parameter.dtype
    is_quantizing = bool(target.spec and target.spec.quantization) and is_quantized(dtype)
    return [
        Cast(source, dtype)
        for source in target.source_dtypes
        if source
        and dtype
        and number_name(source) != number_name(dtype)
        and (is_quantized(source) or not is_quantizing)
    ]


def unknown_cast(target: Target) -> Unresolved | None:
    """Where a cast would take one side's bits for numbers, or drop a part of each number."""
    dtypes = {target.parameter.dtype, *target.source_dtypes}
    if len(set(map(is_wide_integer, dtypes))) > 1:
        return unknown_layout("one side stores a weight as integers, which may be raw bits or packed quantized values")
    if len({(dtype or "").startswith("complex") for dtype in dtypes}) > 1:
        return unknown_layout("only one side has complex numbers")
    if len(dtypes) > 1 and all(map(is_quantized, dtypes)):
        return unknown_layout("the two sides have quantized values of different dtypes, which may be the same bits")
    return None


def unknown_layout(message: str) -> Unresolved:
    return Unresolved(Cause.UNKNOWN_LAYOUT, message)
