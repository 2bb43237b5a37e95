"""The trainer's tensors as wholes, from a manifest that may hold only each rank's part."""

from __future__ import annotations

from typing import NamedTuple

from snapshot.core.manifest import REPLICATED, Manifest, Parameter, Shape, split_on


class Whole(NamedTuple):
    shape: Shape | None  # None when it cannot be known
    dtype: str | None


def whole_tensors(trainer: Manifest) -> dict[str, Whole]:
    # A source that says of one tensor that it is split, says so of all that are.
    unmarked_is_whole = len(trainer.views) == 1 or any(
        parameter.global_shape or parameter.placement for parameter in trainer.parameters.values()
    )
    wholes = {}
    for name, first in trainer.parameters.items():
        parts = [view.parameters[name] for view in trainer.views if name in view.parameters]
        wholes[name] = Whole(first.global_shape or _joined_shape(parts, unmarked_is_whole), first.dtype)
    return wholes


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
