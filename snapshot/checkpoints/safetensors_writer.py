"""Safetensors files written one tensor at a time."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from snapshot.checkpoints.safetensors_file import DTYPES
from snapshot.core.copies import full_box, lies_in
from snapshot.core.errors import SnapshotError
from snapshot.core.files import accessing
from snapshot.core.manifest import Shape
from snapshot.weights.numbers import Array

Table = Mapping[str, tuple[Shape, str]]  # each key's shape and dtype

_CODES = {name: (code, size) for code, (name, size) in DTYPES.items() if code != "U16"}


class SafetensorsWriter:
    """The header fixes each tensor's place, so they may come in any order."""

    def __init__(self, path: Path, table: Table) -> None:
        self.path = path
        self._table = table
        self._unwritten = {key: math.prod(shape) for key, (shape, _) in table.items()}  # elements
        self._header, self._starts = _header(path, table)
        with accessing(path, "written"):
            self._file = path.open("wb")

    def write(self, key: str, array: Array) -> None:
        """The tensor, or its next slice in row-major order, in a true number dtype such as `ml_dtypes.bfloat16`."""
        if key not in self._table:
            raise SnapshotError(f"{self.path}: {key} was produced, but the header has no place for it")
        shape, dtype = self._table[key]
        if array.dtype.name != dtype or not lies_in(full_box(array.shape), shape):
            raise SnapshotError(
                f"{self.path}: {key} was produced as {array.dtype} {array.shape}, and not as {dtype} {shape}"
            )
        self._unwritten[key] -= array.size
        if self._unwritten[key] < 0:
            raise SnapshotError(f"{self.path}: more of {key} was produced than the header has a place for")
        with accessing(self.path, "written"):
            self._file.seek(self._starts[key])
            self._starts[key] += self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _finish(self) -> None:
        if unwritten := [key for key, count in self._unwritten.items() if count]:
            raise SnapshotError(f"{self.path}: {unwritten[0]} is in the header, but was not written")
        with accessing(self.path, "written"), self._file as file:
            file.seek(0)
            file.write(self._header)  # last, so that what a kill leaves behind does not open
            file.flush()
            os.fsync(file.fileno())

    def _close(self) -> None:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self._file.close()


@contextmanager
def writing_safetensors(tables: Mapping[Path, Table]) -> Iterator[list[SafetensorsWriter]]:
    """A writer for each path. The files are whole, and on the disk, once the block has ended without an error."""
    with ExitStack() as cleanup:
        writers = []
        for path, table in tables.items():
            writers.append(SafetensorsWriter(path, table))
            cleanup.callback(writers[-1]._close)
        yield writers
        for writer in writers:
            writer._finish()


def _header(path: Path, table: Table) -> tuple[bytes, dict[str, int]]:
    """The header, and where in the file each tensor starts."""
    for key, (_, dtype) in table.items():
        if dtype not in _CODES:
            raise SnapshotError(f"{path}: {key} is {dtype}, which safetensors cannot store")
    entries, offsets, end = {}, {}, 0
    for key in sorted(table, key=lambda key: -_CODES[table[key][1]][1]):  # widest first, so that each is aligned
        shape, dtype = table[key]
        code, size = _CODES[dtype]
        offsets[key], end = end, end + math.prod(shape) * size
        entries[key] = {"dtype": code, "shape": shape, "data_offsets": (offsets[key], end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {key: len(header) + offset for key, offset in offsets.items()}
