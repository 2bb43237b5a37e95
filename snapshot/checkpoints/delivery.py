"""What a sync delivers to each rank, from FastDeploy's files or from live tensors."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from snapshot.checkpoints.rank_files import files_in_folder, one_file
from snapshot.checkpoints.reading import read_checkpoint
from snapshot.core.errors import SnapshotError

Tensors = Mapping[str, Any]


class Delivery(Mapping[int, Tensors]):
    """For each rank that was given, the tensors that it ends up with, by rollout key."""

    def __init__(self) -> None:
        self._tensors: dict[int, dict[str, Any]] = {}
        self.overwritten: list[tuple[int, str, Any]] = []  # by a later part; the receiver validates these too
        self.complete = False  # it claims to be the whole sync, so a rank that is not here gets nothing
        self.notices: list[str] = []
        self.ranks = 0  # how many there are at least, with those left out

    def add(self, rank: int, tensors: Tensors) -> None:
        self.ranks = max(self.ranks, rank + 1)
        held = self._tensors.setdefault(rank, {})
        self.overwritten += [(rank, key, held[key]) for key in tensors if key in held]
        held.update(tensors)

    def __getitem__(self, rank: int) -> Tensors:
        return self._tensors[rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def open_sent(sent: Any, ranks: int) -> Delivery:
    """`sent` is a folder or file, tensors by rollout key, or a model; or a list or dict of those by rank.

    `ranks` is how many the manifest has. In a list, None leaves a rank out.
    """
    delivery = Delivery()
    if isinstance(sent, str | os.PathLike):
        path = _existing(sent)
        delivery.complete = os.path.isdir(path)
        by_rank, delivery.notices = files_in_folder(path, ranks) if delivery.complete else one_file(path, ranks)
        for rank, files in by_rank.items():
            for file in files:
                delivery.add(rank, _read(file, delivery.notices))
        return delivery
    for rank, given in _by_rank(sent, ranks).items():
        delivery.ranks = max(delivery.ranks, rank + 1)
        if isinstance(given, str | os.PathLike):
            delivery.add(rank, _read(_existing(given), delivery.notices))
        elif given is not None:
            delivery.add(rank, _live(given, rank))
    if not delivery:
        raise SnapshotError("`sent` holds nothing for any rank")
    return delivery


def _by_rank(sent: Any, ranks: int) -> Mapping[int, Any]:
    if isinstance(sent, list | tuple):
        return dict(enumerate(sent))
    if isinstance(sent, Mapping) and sent and all(type(rank) is int and rank >= 0 for rank in sent):
        return sent
    if ranks > 1:
        raise SnapshotError(
            f"the manifest has {ranks} ranks, and `sent` does not say which it is for: give a list with an entry "
            "for each rank, or a dict by rank"
        )
    return {0: sent}


def _existing(word: str | os.PathLike[str]) -> Path:
    if not os.fspath(word):
        raise SnapshotError("the path of what was sent is an empty word; is a variable unset?")
    path = Path(os.path.expanduser(word))
    if not os.path.exists(path):
        raise SnapshotError(f"{path}: no such file or folder")
    return path


def _read(path: Path, notices: list[str]) -> Tensors:
    checkpoint = read_checkpoint(path)
    if checkpoint.nested:  # its joined names could match by chance, and pass
        raise SnapshotError(
            f"{path}: its tensors lie in nested containers, which the receiver would skip; "
            "save one flat dict of rollout key to tensor"
        )
    notices += [f"{path.name}: {note}" for note in checkpoint.notes]
    return checkpoint.tensors


def _live(given: Any, rank: int) -> Tensors:
    try:
        tensors = given.state_dict() if callable(getattr(given, "state_dict", None)) else given
    except Exception as error:  # the model is the caller's code
        raise SnapshotError(f"the state_dict() of what was sent to rank {rank} failed: {error!r}") from error
    if not isinstance(tensors, Mapping) or not all(isinstance(key, str) for key in tensors):
        raise SnapshotError(
            f"what was sent to rank {rank} must be a path, a model, or a mapping of rollout key (text) to tensor; "
            f"found {type(tensors).__name__}"
        )
    return tensors
