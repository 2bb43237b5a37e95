"""A tensor in a checkpoint: what it is, where its bytes lie, and reading them. It holds no data and no open file."""

from __future__ import annotations

import codecs
import os
import stat
import time
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from snapshot.core.copies import Box
from snapshot.core.errors import SnapshotError
from snapshot.core.files import accessing, changed_while_read, file_version
from snapshot.core.manifest import Shape
from snapshot.weights.tensor import Tensor

if TYPE_CHECKING:
    from snapshot.weights.numbers import Array

_CLOCK_TICK_NS = 10_000_000  # the kernel dates a write no more finely than this
_TEXT_BLOCK = 1 << 20


class StoredFile(NamedTuple):
    """One version of a file. A running job rewrites its files at every step, and two versions must never mix.

    Nothing is mapped into memory: reading a map of a file that has shrunk kills the process.
    """

    path: Path
    size: int
    version: tuple[int, ...]

    @classmethod
    def at(cls, path: Path) -> StoredFile:
        with accessing(path):
            status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise SnapshotError(f"{path}: not a regular file")
        return cls(path, status.st_size, file_version(status))

    @property
    def extent(self) -> Extent:
        return Extent(self, 0, self.size)

    @contextmanager
    def opened(self) -> Iterator[FileIO]:
        """The file, unbuffered. What was read from it counts only once the block has ended without an error."""
        try:
            with accessing(self.path), open(self.path, "rb", buffering=0) as stream:
                yield stream
        finally:
            self.require_unchanged()  # also after an error, which the change would explain

    def require_unchanged(self) -> None:
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise changed_while_read(self.path) from error
        if status.st_size < self.size:
            raise SnapshotError(f"{changed_while_read(self.path)} (it is cut off: it has shrunk)")
        if file_version(status) != self.version:
            raise changed_while_read(self.path)


def require_one_version(files: Collection[StoredFile]) -> None:
    """Makes sure that these versions all exist at one moment, and that any later write will show."""
    age = time.time_ns() - max((file.version[-1] for file in files), default=0)
    if 0 <= age < _CLOCK_TICK_NS:
        time.sleep((_CLOCK_TICK_NS - age) / 1e9)
    for file in files:
        file.require_unchanged()


class Extent(NamedTuple):
    """A run of bytes in a file."""

    file: StoredFile
    start: int
    length: int
    as_text: bool = False  # pickle protocol 2 writes each byte as one character, in UTF-8

    @property
    def path(self) -> Path:
        return self.file.path


@dataclass(eq=False, slots=True)
class StoredTensor(Tensor):
    shape: Shape
    dtype: str
    extents: tuple[Extent, ...] = ()
    strides: Shape | None = None  # in elements, where those do not lie in C order. The extents hold all that they span
    big_endian: bool = False
    through_numpy: bool = False
    # Equal for tied keys: Paddle's own name for the tensor, or its place in one of torch's storages.
    saved_as: str | None = None
    in_file = True

    @property
    def identity(self) -> Hashable:
        """Equal for the keys that were one tensor when they were saved, as far as the file tells."""
        return (self.saved_as, self.shape, self.dtype) if self.saved_as else id(self)

    @property
    def has_rows_in_file(self) -> bool:
        return len(self.shape) > 1 and not (self.strides or any(extent.as_text for extent in self.extents))

    @property
    def files(self) -> set[StoredFile]:
        return {extent.file for extent in self.extents}

    def _read_bits(self, box: Box) -> Array:
        from snapshot.weights.file_reading import read_bits  # it needs numpy

        return read_bits(self, box)

    def require_size(self, size: int, needed: int) -> None:
        if size != needed:
            path = self.extents[0].path
            raise SnapshotError(f"{path}: damaged: {size:,} bytes do not fit {self.dtype} {list(self.shape)}")

    def __repr__(self) -> str:
        return f"<StoredTensor {self.dtype} {list(self.shape)}>"


def read_into(stream: FileIO, start: int, target: memoryview) -> None:
    stream.seek(start)
    while target:
        count = stream.readinto(target)
        if not count:
            raise SnapshotError(f"{stream.name}: the file is cut off")
        target = target[count:]


def read_blocks(extent: Extent, block_bytes: int) -> Iterator[memoryview]:
    """The extent's bytes. Each block overwrites the one before, and none counts until all have been taken."""
    file, start, length, as_text = extent
    buffer = memoryview(bytearray(min(block_bytes, length)))
    decoder = codecs.getincrementaldecoder("utf-8")()
    with file.opened() as stream:
        for done in range(0, length, block_bytes):
            block = buffer[: length - done]
            read_into(stream, start + done, block)
            if as_text:
                try:
                    block = memoryview(decoder.decode(block, done + block_bytes >= length).encode("latin-1"))
                except UnicodeError as error:
                    raise SnapshotError(f"{file.path}, byte {start:,}: the tensor's data is damaged") from error
            yield block


def read_extent(extent: Extent) -> bytearray:
    data = bytearray()
    for block in read_blocks(extent, _TEXT_BLOCK):
        data += block
    return data
