"""The tensors in what `paddle.save` or `torch.save` pickled: a state dict, or containers of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from snapshot.checkpoints.contents import Checkpoint, is_name, is_shape, some
from snapshot.checkpoints.pickles import UNFINISHED
from snapshot.core.errors import SnapshotError
from snapshot.weights.stored import StoredTensor
from snapshot.weights.tensor import Tensor

_NAME_TABLE = "StructuredToParameterName@@"
_SPLIT_TABLE = "UnpackBigParamInfor@@"
_MOST_DEPTH = 32
_LONGEST_NAME = 4096
_MOST_REPEATS = 100_000  # a small pickle can refer to one container an astronomical number of times


def read_pdparams(path: Path, pickled: Any) -> Checkpoint:
    """`pickled` is what the walker gave."""
    collector = Collector(path, pickled)
    return Checkpoint(collector.tensors, collector.notes, collector.nested, containers=frozenset(["pickle"]))


class Collector:
    """Names in nested containers are joined with dots. `rebuild` is given each name and value, and may replace it."""

    def __init__(self, path: Path, pickled: Any, rebuild: Callable[[str, Any], Any] = lambda _, value: value) -> None:
        if type(pickled) is not dict:
            raise SnapshotError(f"{path}: the pickle is not a dict of names and tensors; save a state dict")
        self.path, self.rebuild = path, rebuild
        self.tensors: dict[str, Tensor] = {}
        self.prefixes: dict[str, str] = {}  # the part of each name that comes from the containers around it
        self.others: list[str] = []
        self.seen: set[int] = set()
        self.repeats = 0
        self.add_container(pickled, "", 0)
        self.nested = any(self.prefixes.values())
        self.notes = (f"{path.name}: left out what is not a tensor: {some(self.others)}",) if self.others else ()

    def add_container(self, container: Any, prefix: str, depth: int) -> None:
        self.repeats += len(container) * (id(container) in self.seen)
        self.seen.add(id(container))
        if depth > _MOST_DEPTH or self.repeats > _MOST_REPEATS:
            raise SnapshotError(f"{self.path}: its containers are nested too deeply, or contain themselves")
        entries = dict(container if type(container) is dict else enumerate(container))
        names = entries.pop(_NAME_TABLE, None)
        if _SPLIT_TABLE in entries:
            self._join_slices(entries)
        for key, value in entries.items():
            name = f"{prefix}{key}"
            if len(name) > _LONGEST_NAME or not is_name(name):
                raise SnapshotError(f"{self.path}: a key is empty, or longer than {_LONGEST_NAME} characters")
            saved_as = names.get(key) if type(names) is dict else None
            if type(value) is tuple and tuple(map(type, value[:3])) == (str, StoredTensor):
                saved_as, value = value  # how a tensor is saved outside a flat state dict
            if isinstance(value := self.rebuild(name, value), Tensor):
                self._add_tensor(name, value, saved_as)
                self.prefixes[name] = prefix
            elif type(value) in (dict, list, tuple):
                self.add_container(value, f"{name}.", depth + 1)
            elif len(self.others) < 1000:
                self.others.append(name)

    def _add_tensor(self, name: str, tensor: Tensor, saved_as: Any) -> None:
        if tensor.dtype == UNFINISHED:
            raise SnapshotError(f"{self.path}: damaged: the array {name!r} has no contents")
        if self.tensors.setdefault(name, tensor) is not tensor:
            raise SnapshotError(f"{self.path}: two tensors are both called {name!r} once nested keys are joined")
        if isinstance(saved_as, str) and isinstance(tensor, StoredTensor):
            tensor.saved_as = saved_as

    def _join_slices(self, entries: dict[Any, Any]) -> None:
        """Protocols 2 and 3 cannot hold a very large array, so Paddle saves it as flat slices."""
        table = entries.pop(_SPLIT_TABLE)
        if type(table) is not dict:
            raise SnapshotError(f"{self.path}: damaged: {_SPLIT_TABLE} is not a dict")
        for key, info in table.items():
            shape, names = (info.get("OriginShape"), info.get("slices")) if type(info) is dict else (None, None)
            names = names if type(names) is list else []
            parts: list[Any] = [entries.pop(name, None) if type(name) is str else None for name in names]
            if not (
                is_shape(shape)
                and all(type(part) is StoredTensor and len(part.shape) == 1 for part in parts)
                and len({(part.dtype, part.big_endian) for part in parts}) == 1
                and sum(part.shape[0] for part in parts) == math.prod(shape)
            ):
                raise SnapshotError(f"{self.path}: damaged: the slices of the large tensor {key!r} do not add up to it")
            extents = tuple(part.extents[0] for part in parts)
            entries[key] = replace(parts[0], shape=tuple(shape), extents=extents, strides=None)
