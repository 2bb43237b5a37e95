"""What a sync delivers to each rank: live tensors, or the `model_state.tp*.pdparams` files that its receiver loads."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from snapshot.checkpoints.contents import Checkpoint, some
from snapshot.checkpoints.reading import list_folder, read_checkpoint
from snapshot.core.errors import SnapshotError
from snapshot.core.files import user_path
from snapshot.weights.live import local_weights
from snapshot.weights.stored import require_one_version
from snapshot.weights.tensor import Tensor, Weights

_NUMBER = "0|[1-9][0-9]{0,3}"
_WITH_RANK = re.compile(
    rf"model_state\.tp(?P<rank>{_NUMBER})\.(?P<gpu>{_NUMBER})(\.part(?P<part>[0-9]{{1,9}}))?\.pdparams"
)
_GPU_ONLY = re.compile(rf"model_state\.tp0(?P<gpu>{_NUMBER})\.pdparams")
_PLAIN = re.compile(rf"rank(?P<rank>{_NUMBER})\.safetensors")  # what `convert` writes for vLLM
_NAMINGS = "model_state.tp<rank>.<gpu>[.part<n>].pdparams or model_state.tp0<gpu>.pdparams"
_RankFiles = tuple[dict[int, list[Path]], list[str]]  # each rank's files in the order of loading, and notices


class Delivery(dict[int, dict[str, Tensor]]):
    """For each rank that was given, the tensors that it ends up with, by rollout key."""

    def __init__(self) -> None:
        self.overwritten: list[tuple[int, str, Tensor]] = []  # by a later part; the receiver validates these too
        self.complete = False  # it claims to be the whole sync, so a rank that is not here gets nothing
        self.notices: list[str] = []
        self.checkpoints: list[tuple[int, Checkpoint]] = []  # each file that was read, with its rank
        self.ranks = 0  # how many there are at least, with those left out

    def add(self, rank: int, tensors: Weights) -> None:
        self.ranks = max(self.ranks, rank + 1)
        received = self.setdefault(rank, {})
        self.overwritten += [(rank, key, received[key]) for key in tensors if key in received]
        received.update(tensors)


def sent_weights(rank: int, given: Any) -> Weights:
    return local_weights(given, f"rank {rank}'s sent model")


def open_sent(sent: Any, ranks: int, read_live: Callable[[int, Any], Weights] = sent_weights) -> Delivery:
    """`sent` is a folder or file, tensors by rollout key, or a model; or a list or dict of those by rank.

    `ranks` is how many the manifest has. In a list, None leaves a rank out. `read_live` opens a rank's model.
    """
    delivery = Delivery()
    if isinstance(sent, str | os.PathLike):
        path = _existing(sent)
        delivery.complete = os.path.isdir(path)
        by_rank, delivery.notices = _files_in_folder(path, ranks) if delivery.complete else _one_file(path, ranks)
        for rank, files in by_rank.items():
            for file in files:
                _add_file(delivery, rank, file)
    else:
        _add_by_rank(delivery, _by_rank(sent, ranks), read_live)
    require_one_version([file for _, checkpoint in delivery.checkpoints for file in checkpoint.files])
    return delivery


def file_name_kind(name: str) -> Literal["whole", "part"] | None:
    """What a file of this name is to the receiver. None for a name that it does not look for."""
    match = _WITH_RANK.fullmatch(name)
    return "part" if match and match["part"] else "whole" if match or _GPU_ONLY.fullmatch(name) else None


def _add_by_rank(delivery: Delivery, sent: Mapping[int, Any], read_live: Callable[[int, Any], Weights]) -> None:
    for rank, given in sent.items():
        delivery.ranks = max(delivery.ranks, rank + 1)
        if isinstance(given, str | os.PathLike):
            _add_file(delivery, rank, _existing(given))
        elif given is not None:
            delivery.add(rank, {} if isinstance(given, Mapping) and not given else read_live(rank, given))
    if not delivery:
        raise SnapshotError("`sent` has nothing for any rank")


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
    path = user_path(word, "the path of what was sent")
    if not os.path.exists(path):
        raise SnapshotError(f"{path}: no such file or folder")
    return path


def _add_file(delivery: Delivery, rank: int, path: Path) -> None:
    checkpoint = read_checkpoint(path)
    if checkpoint.nested:  # its joined names could match by chance, and pass
        raise SnapshotError(
            f"{path}: its tensors are in nested containers, which the receiver would skip; save one flat dict of "
            "rollout key to tensor"
        )
    if "torch" in checkpoint.containers and path.suffix == ".pdparams":
        raise SnapshotError(f"{path}: torch.save wrote it, and FastDeploy cannot open that; save it as safetensors")
    if len(checkpoint.by_rank) > 1:
        raise SnapshotError(f"{path}: this has the files of several ranks, but is given as what rank {rank} was sent")
    delivery.notices += [f"{path.name}: {note}" for note in checkpoint.notes]
    delivery.checkpoints.append((rank, checkpoint))
    delivery.add(rank, checkpoint.tensors)


def _files_in_folder(folder: Path, ranks: int) -> _RankFiles:
    names = [name for name in list_folder(folder) if name.startswith("model_state.tp")]
    if not names and (plain := list(filter(None, map(_PLAIN.fullmatch, list_folder(folder))))):
        return {int(match["rank"]): [folder / match[0]] for match in plain}, []
    chosen, gpus = _named_by_rank(folder, names)
    older = {int(match["gpu"]): match[0] for match in map(_GPU_ONLY.fullmatch, names) if match}
    older = {gpu: older[gpu] for gpu in sorted(older) if gpu not in gpus}
    free = [rank for rank in range(ranks) if rank not in chosen]
    notices = []
    if older and free:
        if not chosen and len(older) > ranks:
            free = list(range(len(older)))  # whether the manifest can have that many is for the check to say
        placed = _place_by_gpu(folder, older, free)
        chosen |= {rank: [name] for rank, name in placed.items()}
        notices.append(_assumption(placed))
    if not chosen:
        raise SnapshotError(
            f"{folder}: no file here has a name that FastDeploy loads: {_NAMINGS}. For vLLM, they are "
            "rank<N>.safetensors. A full checkpoint for the engine's own loader takes --strategy load_weights"
        )
    if unused := [name for name in names if not any(name in files for files in chosen.values())]:
        notices.append(f"not read, as the receiver would not load them: {some(unused)}")
    return {rank: [folder / name for name in chosen[rank]] for rank in sorted(chosen)}, notices


def _one_file(path: Path, ranks: int) -> _RankFiles:
    named, older = _WITH_RANK.fullmatch(path.name), _GPU_ONLY.fullmatch(path.name)
    notices = [f"{path.name} is one part of a rank's files; give the folder for all"] if named and named["part"] else []
    if ranks == 1:
        return {0: [path]}, notices
    if with_rank := named or _PLAIN.fullmatch(path.name):
        return {int(with_rank["rank"]): [path]}, notices
    if older:
        placed = _place_by_gpu(path.parent, {int(older["gpu"]): path.name}, list(range(ranks)))
        return {rank: [path] for rank in placed}, [_assumption(placed)]
    raise SnapshotError(
        f"{path}: the manifest has {ranks} ranks, and this name does not say which it is for: {_NAMINGS}, "
        "or for vLLM rank<N>.safetensors"
    )


def _named_by_rank(folder: Path, names: list[str]) -> tuple[dict[int, list[str]], set[int]]:
    """Each rank's files, and the GPUs that those are for. A receiver that finds parts loads nothing else."""
    by_rank: dict[int, list[re.Match[str]]] = {}
    for match in filter(None, map(_WITH_RANK.fullmatch, names)):
        by_rank.setdefault(int(match["rank"]), []).append(match)
    chosen = {}
    for rank, matches in by_rank.items():
        if len(on_gpus := {match["gpu"]: match[0] for match in matches}) > 1:
            raise SnapshotError(
                f"{folder}: rank {rank} has files for several GPUs ({some(list(on_gpus.values()))}), "
                "and which it loads depends on where it runs; keep the files of one job in a folder"
            )
        parts = sorted((int(match["part"]), match[0]) for match in matches if match["part"])
        chosen[rank] = [name for _, name in parts] or [matches[0][0]]
    return chosen, {int(matches[0]["gpu"]) for matches in by_rank.values()}


def _place_by_gpu(folder: Path, older: dict[int, str], free: list[int]) -> dict[int, str]:
    if len(older) == len(free):
        return dict(zip(free, older.values(), strict=True))
    if older.keys() <= set(free):
        return older
    raise SnapshotError(
        f"{folder}: cannot tell which of {len(free)} rank(s) would load {some(list(older.values()))}: such names "
        "carry a GPU id. Give one file for each rank, or name them model_state.tp<rank>.<gpu>.pdparams"
    )


def _assumption(placed: dict[int, str]) -> str:
    pairs = ", ".join(f"{name} as rank {rank}" for rank, name in placed.items())
    return f"the older file names carry a GPU id and no rank; assumed {pairs}"
