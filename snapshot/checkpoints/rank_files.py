"""FastDeploy's `model_state.tp*.pdparams` files: which of them each rank's receiver would load."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from snapshot.checkpoints.contents import some
from snapshot.checkpoints.folder import list_folder
from snapshot.core.errors import SnapshotError

_NUMBER = "0|[1-9][0-9]{0,3}"
_WITH_RANK = re.compile(
    rf"model_state\.tp(?P<rank>{_NUMBER})\.(?P<gpu>{_NUMBER})(\.part(?P<part>[0-9]{{1,9}}))?\.pdparams"
)
_GPU_ONLY = re.compile(rf"model_state\.tp0(?P<gpu>{_NUMBER})\.pdparams")
_NAMINGS = "model_state.tp<rank>.<gpu>[.part<n>].pdparams or model_state.tp0<gpu>.pdparams"


class RankFiles(NamedTuple):
    by_rank: dict[int, list[Path]]  # in the order of loading
    notices: list[str]


def files_in_folder(folder: Path, ranks: int) -> RankFiles:
    names = [name for name in list_folder(folder) if name.startswith("model_state.tp")]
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
        raise SnapshotError(f"{folder}: no file here has a name that FastDeploy loads: {_NAMINGS}")
    if unused := [name for name in names if not any(name in files for files in chosen.values())]:
        notices.append(f"not read, as the receiver would not load them: {some(unused)}")
    return RankFiles({rank: [folder / name for name in chosen[rank]] for rank in sorted(chosen)}, notices)


def one_file(path: Path, ranks: int) -> RankFiles:
    named, older = _WITH_RANK.fullmatch(path.name), _GPU_ONLY.fullmatch(path.name)
    notices = [f"{path.name} is one part of a rank's files; give the folder for all"] if named and named["part"] else []
    if ranks == 1:
        return RankFiles({0: [path]}, notices)
    if named:
        return RankFiles({int(named["rank"]): [path]}, notices)
    if older:
        placed = _place_by_gpu(path.parent, {int(older["gpu"]): path.name}, list(range(ranks)))
        return RankFiles({rank: [path] for rank in placed}, [_assumption(placed)])
    raise SnapshotError(
        f"{path}: the manifest has {ranks} ranks, and this name does not say which it is for: {_NAMINGS}"
    )


def _named_by_rank(folder: Path, names: list[str]) -> tuple[dict[int, list[str]], set[int]]:
    """Each rank's files, and the GPUs that those are for. A receiver that finds parts loads nothing else."""
    found: dict[int, list[re.Match[str]]] = {}
    for match in filter(None, map(_WITH_RANK.fullmatch, names)):
        found.setdefault(int(match["rank"]), []).append(match)
    chosen = {}
    for rank, matches in found.items():
        if len(on_gpus := {match["gpu"]: match[0] for match in matches}) > 1:
            raise SnapshotError(
                f"{folder}: rank {rank} has files for several GPUs ({some(list(on_gpus.values()))}), "
                "and which it loads depends on where it runs; keep the files of one job in a folder"
            )
        parts = sorted((int(match["part"]), match[0]) for match in matches if match["part"])
        chosen[rank] = [name for _, name in parts] or [matches[0][0]]
    return chosen, {int(matches[0]["gpu"]) for matches in found.values()}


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
    return f"the older file names carry a GPU id and no rank; took {pairs}"
