"""What every format's reader gives, and the checks that they share."""

from __future__ import annotations

import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeGuard

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.tensors.stored import StoredTensor

_MOST_AXES = 32
_MOST_ELEMENTS = 1 << 56


class Checkpoint(NamedTuple):
    tensors: dict[str, StoredTensor]
    notes: tuple[str, ...] = ()
    nested: bool = False  # some names were joined from the keys of containers within containers


def is_shape(value: Any) -> TypeGuard[Shape]:
    """A tuple or list of lengths that numpy could hold."""
    if not isinstance(value, list | tuple) or len(value) > _MOST_AXES or not {int}.issuperset(map(type, value)):
        return False
    return min(value, default=0) >= 0 and math.prod(filter(None, value)) < _MOST_ELEMENTS


def is_name(value: Any) -> TypeGuard[str]:
    """Text that a manifest can hold: not empty, and without half a surrogate pair."""
    if not isinstance(value, str) or not value:
        return False
    return value.isascii() or not any("\ud800" <= character <= "\udfff" for character in value)


@contextmanager
def opened(path: Path) -> Iterator[tuple[BinaryIO, int]]:
    """The file, unbuffered, and its size."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise SnapshotError(f"{path}: not a regular file")
        with open(path, "rb", buffering=0) as file:
            yield file, status.st_size
    except OSError as error:
        raise SnapshotError(f"{path}: cannot be read: {error.strerror}") from error


def some(names: list[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
