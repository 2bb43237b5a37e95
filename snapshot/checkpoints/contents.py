"""What every format's reader gives, and the checks that they share."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeGuard

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.weights.stored import StoredFile
from snapshot.weights.tensor import RankParts, Tensor

_MOST_AXES = 32
_MOST_ELEMENTS = 1 << 56


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]
    notes: tuple[str, ...] = ()
    nested: bool = False  # some names were joined from the keys of containers within containers
    files: tuple[StoredFile, ...] = ()  # all that were read, an index or a metadata file among them
    containers: frozenset[str] = frozenset()  # what the tensors' files are: "safetensors", "pickle" or "torch"
    format: str | None = None  # what every file's safetensors metadata says: "pt", "np", ...
    settings_on: frozenset[str] = frozenset()  # of those that the trainer recorded with it

    def with_note(self, note: str) -> Checkpoint:
        return self._replace(notes=(note, *self.notes))

    @property
    def by_rank(self) -> list[dict[str, Tensor]]:
        """The tensors of each tensor-parallel rank, where each has files of its own. Else they are one rank's."""
        split = {key: tensor.parts for key, tensor in self.tensors.items() if isinstance(tensor, RankParts)}
        ranks = zip(*split.values(), strict=True)
        return [self.tensors | dict(zip(split, rank, strict=True)) for rank in ranks] or [self.tensors]


def joined(tensors: dict[str, Tensor], sources: Collection[Checkpoint], *notes: str) -> Checkpoint:
    """A checkpoint of `tensors`, with what is known of the files that they come from."""
    formats = {source.format for source in sources}
    return Checkpoint(
        tensors,
        (*(note for source in sources for note in source.notes), *notes),
        any(source.nested for source in sources),
        tuple(file for source in sources for file in source.files),
        frozenset(container for source in sources for container in source.containers),
        formats.pop() if len(formats) == 1 else None,
        frozenset(name for source in sources for name in source.settings_on),
    )


def join_files(folder: Path, files: dict[str, Checkpoint]) -> Checkpoint:
    tensors: dict[str, Tensor] = {}
    for name, file in files.items():
        if shared := tensors.keys() & file.tensors.keys():
            key = min(shared)
            other = next(other for other in files if key in files[other].tensors)
            raise SnapshotError(
                f"{folder}: {other} and {name} both contain {key!r}, so they are not parts of one checkpoint. Name "
                "one file; a folder with a file for each rollout rank goes to --sent"
            )
        tensors |= file.tensors
    return joined(tensors, files.values())


def shard_paths(index: Path, names: Iterable[Any]) -> dict[str, Path]:
    """The files that an index or a metadata file names. Raises unless each is in its folder."""
    names = list(names)
    if not {str}.issuperset(map(type, names)) or not all(map(is_name, set(names))):
        raise SnapshotError(f"{index}: damaged: a shard's file name is not text")
    distinct = sorted(set(names))
    for name in distinct:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise SnapshotError(f"{index}: the shard {name!r} is outside the checkpoint's folder")
    if missing := [name for name in distinct if not os.path.exists(index.parent / name)]:
        raise SnapshotError(f"{index}: missing shard: {some(missing)} ({len(missing)} of {len(distinct)} files)")
    return {name: index.parent / name for name in distinct}


def require_one(folder: Path, candidates: list[str]) -> None:
    if len(candidates) > 1:
        raise SnapshotError(f"{folder}: more than one checkpoint ({some(candidates)}); name the file that you mean")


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


def some(names: list[str]) -> str:
    """The first few names, for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
