"""Where a trainer holds the tensors of a Hugging Face checkpoint, if not as they are saved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from snapshot.core.manifest import Shape


class Location(NamedTuple):
    """A checkpoint's tensor is the trainer's tensor `name`, or lies in `name[expert]` from `first_row` on."""

    name: str
    expert: int | None = None
    first_row: int = 0


@dataclass(frozen=True)
class Locations:
    by_name: Mapping[str, Location] = field(default_factory=dict)
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # that the trainer's tensors must then have
