"""The trainer's side of a plan: the name, shape and dtype of each whole tensor, and the tensors if they are at hand."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from snapshot.core.manifest import REPLICATED, Manifest, Parameter, Shape, split_on
from snapshot.sync.derived import Derivation
from snapshot.tensors.stored import StoredTensor


class Header(NamedTuple):
    shape: Shape | None  # of the whole tensor; None when only a rank's part of it is known, or the source has no shapes
    dtype: str | None
    shards: Shape = ()  # for each axis, into how many runs the trainer's own ranks divide it; empty for none


@dataclass
class Trainer:
    headers: Mapping[str, Header]
    ties: Mapping[str, frozenset[str]] = field(default_factory=dict)  # for a name that shares its tensor, all its names
    tensors: Mapping[str, Any] | None = None  # a manifest has none
    holds_shapes: bool = True
    notices: list[str] = field(default_factory=list)
    predicted: bool = False
    # The names whose values are computed, and the headers of what they are computed from, as that is stored.
    derived: Mapping[str, Derivation] = field(default_factory=dict)
    ingredients: Mapping[str, Header] = field(default_factory=dict)
    beside: Mapping[str, Any] = field(default_factory=dict)  # the tensors of an adapter that was given apart

    def stored(self, name: str) -> Header:
        return self.ingredients.get(name) or self.headers[name]


def trainer_of(manifest: Manifest, tensors: Mapping[str, Any] | None = None) -> Trainer:
    """`manifest` describes `tensors`, and may hold each rank's part of a tensor and not the whole."""
    # A source that says of one tensor that it is split, says so of all that are.
    unmarked_is_whole = len(manifest.views) == 1 or any(
        parameter.global_shape or parameter.placement for parameter in manifest.parameters.values()
    )
    headers = {}
    for name, first in manifest.parameters.items():
        parts = [view.parameters[name] for view in manifest.views if name in view.parameters]
        shape = first.global_shape or _joined_shape(parts, unmarked_is_whole)
        shards = _stored_shards(tensors[name]) if tensors else _rank_shards(first, shape)
        headers[name] = Header(shape, first.dtype, shards)
    notices = [f"the trainer: {note}" for note in manifest.provenance.notes]
    if manifest.predicted:
        notices.insert(0, "the trainer given is itself a predicted rollout layout, not a training model")
    return Trainer(headers, manifest.union.ties(), tensors, "shapes" in manifest.holds, notices, manifest.predicted)


def is_split(parameter: Parameter) -> bool:
    return parameter.placement not in (None, REPLICATED)


def _joined_shape(parts: list[Parameter], unmarked_is_whole: bool) -> Shape | None:
    first = parts[0]
    if first.shape is None or any((part.shape, part.placement) != (first.shape, first.placement) for part in parts):
        return None
    if not is_split(first):
        return first.shape if unmarked_is_whole or first.placement == REPLICATED else None
    if len(parts) == 1:  # one rank of an unknown number
        return None
    return tuple(
        length * len(parts) if first.placement == split_on(axis) else length for axis, length in enumerate(first.shape)
    )


def _rank_shards(part: Parameter, whole: Shape | None) -> Shape:
    if part.shape is None or whole is None or part.shape == whole or len(part.shape) != len(whole):
        return ()
    return tuple(-(-length // max(share, 1)) for length, share in zip(whole, part.shape, strict=True))


def _stored_shards(tensor: Any) -> Shape:
    if not isinstance(tensor, StoredTensor) or len(tensor.shards) < 2:
        return ()
    return tuple(len(set(starts)) for starts in zip(*(shard.offset for shard in tensor.shards), strict=True))
