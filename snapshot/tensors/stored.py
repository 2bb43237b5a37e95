"""A tensor in a checkpoint: what it is and where its bytes lie. It holds no data and no open file."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from snapshot.core.manifest import Shape


class Extent(NamedTuple):
    """A run of bytes in a file."""

    path: Path
    start: int
    length: int
    as_text: bool = False  # pickle protocol 2 writes each byte as one character, in UTF-8


class Shard(NamedTuple):
    """A block of a tensor, stored as a tensor of its own."""

    offset: Shape
    shape: Shape
    tensor: StoredTensor
    flat_start: int = 0  # a flattened shard holds the block's elements from here on, in C order


@dataclass(eq=False, slots=True)
class StoredTensor:
    """The values are in `extents`, or else in `shards`."""

    shape: Shape
    dtype: str
    extents: tuple[Extent, ...] = ()
    shards: tuple[Shard, ...] = ()
    column_major: bool = False
    big_endian: bool = False
    # It was saved as a numpy array, which has no bfloat16 or float8. So "int8" may stand for float8.
    through_numpy: bool = False
    # Paddle's own name for it. A shared tensor is written once for each of its keys, under one such name.
    saved_as: str | None = None

    @property
    def identity(self) -> Hashable:
        """Equal for the keys that were one tensor when they were saved, as far as the file tells."""
        return (self.saved_as, self.shape, self.dtype) if self.saved_as else id(self)

    def __repr__(self) -> str:
        return f"<StoredTensor {self.dtype} {list(self.shape)}>"
