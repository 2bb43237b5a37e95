"""A tensor in a checkpoint: what it is, where its bytes lie, and reading them. It holds no data and no open file."""

from __future__ import annotations

import codecs
import contextlib
import mmap
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape

_SMALLEST_MAP = 1 << 16
_TEXT_BLOCK = 1 << 21
# Each map keeps a file descriptor. A caller that holds more arrays than this gets copies for the rest.
_MOST_MAPS = 160
_open_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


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


def read_extent(extent: Extent) -> memoryview:
    if not extent.as_text:
        return _read_raw(extent)
    data = bytearray()
    for block in read_blocks(extent, _TEXT_BLOCK):
        data += block
    return memoryview(data)


def read_blocks(extent: Extent, block_bytes: int) -> Iterator[memoryview]:
    """The same bytes, at most `block_bytes` at a time."""
    path, start, length, as_text = extent
    decoder = codecs.getincrementaldecoder("utf-8")()
    for done in range(0, length, block_bytes):
        block = _read_raw(Extent(path, start + done, min(block_bytes, length - done)))
        if as_text:
            try:
                block = memoryview(decoder.decode(block, done + block_bytes >= length).encode("latin-1"))
            except UnicodeError as error:
                raise SnapshotError(f"{path}, byte {start:,}: the tensor's data is damaged") from error
        yield block


def _read_raw(extent: Extent) -> memoryview:
    path, start, length, _ = extent
    try:
        with path.open("rb") as file:
            if length >= _SMALLEST_MAP and len(_open_maps) < _MOST_MAPS:
                lead = start % mmap.ALLOCATIONGRANULARITY
                # Some file systems cannot map. If the file has shrunk, the read below finds that.
                with contextlib.suppress(OSError, ValueError):
                    mapped = mmap.mmap(file.fileno(), lead + length, offset=start - lead, access=mmap.ACCESS_READ)
                    _open_maps.add(mapped)
                    return memoryview(mapped)[lead:]
            file.seek(start)
            data = file.read(length)
    except OSError as error:
        raise SnapshotError(f"{path}: cannot be read: {error.strerror}") from error
    if len(data) < length:
        raise SnapshotError(f"{path}: the file is cut off: it has shrunk since its header was read")
    return memoryview(data)
