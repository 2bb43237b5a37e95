"""Safetensors files written one tensor at a time. They take their names together, once all of them are whole."""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from snapshot.checkpoints.safetensors_file import DTYPES
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.tensors.data import Array

Table = Mapping[str, tuple[Shape, str]]  # each key's shape and dtype

_CODES = {name: (code, size) for code, (name, size) in DTYPES.items() if code != "U16"}


class SafetensorsWriter:
    """The header fixes each tensor's place, so they may come in any order."""

    def __init__(self, path: Path, table: Table) -> None:
        self.path = path
        self._unwritten = dict(table)
        self._header, self._starts = _header(path, table)
        self._temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
        with _writing(path):
            if path.exists() and not path.is_file():
                raise SnapshotError(f"{path}: cannot be written: it is not a regular file")
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._temporary.open("xb")

    def write(self, key: str, array: Array) -> None:
        """The tensor, or its next run along the first axis, in a true number dtype such as `ml_dtypes.bfloat16`."""
        if key not in self._unwritten:
            raise SnapshotError(f"{self.path}: {key} came, but the header has no place for it")
        shape, dtype = self._unwritten.pop(key)
        is_run = array.shape[1:] == shape[1:] and () < array.shape[:1] < shape[:1]
        if array.dtype.name != dtype or not (is_run or array.shape == shape):
            raise SnapshotError(f"{self.path}: {key} came as {array.dtype} {array.shape}, and not as {dtype} {shape}")
        if is_run:
            self._unwritten[key] = (shape[0] - len(array), *shape[1:]), dtype
        with _writing(self.path):
            self._file.seek(self._starts[key])
            self._starts[key] += self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _finish(self) -> None:
        if self._unwritten:
            raise SnapshotError(f"{self.path}: {next(iter(self._unwritten))} is in the header, but was not written")
        with _writing(self.path), self._file as file:
            file.seek(0)
            file.write(self._header)  # last, so that what a kill leaves behind does not open
            file.flush()
            os.fsync(file.fileno())
            if self.path.exists():
                shutil.copymode(self.path, self._temporary)

    def _discard(self) -> None:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self._file.close()
        self._temporary.unlink(missing_ok=True)


@contextmanager
def writing_safetensors(tables: Mapping[Path, Table]) -> Iterator[list[SafetensorsWriter]]:
    """A writer for each path. After a failure, the files that were there before are as they were."""
    with ExitStack() as cleanup:
        writers = []
        for path, table in tables.items():
            writers.append(SafetensorsWriter(path, table))
            cleanup.callback(writers[-1]._discard)
        yield writers
        for writer in writers:
            writer._finish()
        _rename_together(writers)


def _rename_together(writers: list[SafetensorsWriter]) -> None:
    """Each old file keeps a second name until the last rename, so that it can be put back."""
    with ExitStack() as second_names, ExitStack() as undo:
        for writer in writers:
            path, old = writer.path, writer._temporary.with_suffix(".old")
            existed = os.path.lexists(path)
            second_names.callback(old.unlink, missing_ok=True)
            with suppress(OSError):  # some file systems have no hard links
                os.link(path, old, follow_symlinks=False)
            with _writing(path):
                os.replace(writer._temporary, path)
            undo.callback(_put_back, path, old if existed else None)
        undo.pop_all()


def _put_back(path: Path, old: Path | None) -> None:
    with suppress(OSError):
        if old is not None and os.path.lexists(old):
            os.replace(old, path)
        else:
            path.unlink()  # a missing file stops a receiver; a mixture of old and new would not


def _header(path: Path, table: Table) -> tuple[bytes, dict[str, int]]:
    """The header, and where in the file each tensor starts."""
    for key, (_, dtype) in table.items():
        if dtype not in _CODES:
            raise SnapshotError(f"{path}: {key} is {dtype}, which safetensors cannot hold")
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


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SnapshotError(f"{path}: cannot be written: {error.strerror}") from error
