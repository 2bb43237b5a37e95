"""Where a trainer holds the tensors of a Hugging Face checkpoint, if not as they are saved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from snapshot.core.copies import Box
from snapshot.core.manifest import Shape


class Location(NamedTuple):
    """A box of a checkpoint's tensor lies in the trainer's tensor `name`, from `corner` on."""

    box: Box
    name: str
    corner: tuple[int, ...]  # with one more axis than the box where `name` is a stack of such tensors


@dataclass(frozen=True)
class Locations:
    by_name: Mapping[str, tuple[Location, ...]] = field(default_factory=dict)  # the boxes of a name cover its tensor
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # that the trainer's tensors must then have
