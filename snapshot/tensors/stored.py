"""A tensor in a checkpoint: what it is and where its bytes lie. It holds no data and no open file."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from snapshot.manifest import Shape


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
    """Keys that share one tensor share one StoredTensor. The values are in `extents`, or else in `shards`."""

    shape: Shape
    dtype: str
    extents: tuple[Extent, ...] = ()
    shards: tuple[Shard, ...] = ()
    column_major: bool = False
    big_endian: bool = False
    # It was saved as a numpy array, which has no bfloat16 or float8. So "int8" may stand for float8.
    through_numpy: bool = False
    # Paddle writes a shared tensor once for each of its keys. These are the further copies.
    copies: tuple[StoredTensor, ...] = ()

    def __repr__(self) -> str:
        return f"<StoredTensor {self.dtype} {list(self.shape)}>"
