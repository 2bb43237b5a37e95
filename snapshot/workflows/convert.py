"""Carrying a plan out into the files that FastDeploy's receiver loads, one for each rank."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from snapshot.checkpoints.contents import some
from snapshot.checkpoints.safetensors_writer import writing_safetensors
from snapshot.core import progress
from snapshot.core.errors import SnapshotError
from snapshot.sync.applying import SourceReader, parts_of, stored_forms
from snapshot.tensors.stored import StoredTensor
from snapshot.workflows.plan import SyncPlan
from snapshot.workflows.trainers import tensors_of_trainer

_GPU_ID = re.compile(r"[0-9]{1,4}")


def convert(checked: SyncPlan, folder: Path, ranks: Sequence[int] = (), gpus: str | None = None) -> list[Path]:
    """Writes the files of these ranks, or of all, and returns their paths. After an error nothing has changed."""
    checked.require_ok()
    plan = checked.plan
    tensors = tensors_of_trainer(plan, "convert")
    count = len(plan.manifest.views)
    for rank in ranks:
        if not 0 <= rank < count:
            raise SnapshotError(f"--rank is {rank}, but the manifest has {count} rank(s), counted from 0")
    gpu_of = _gpu_ids(gpus, list(dict.fromkeys(ranks or range(count))), count)
    if plan.manifest.traces and gpus is not None:
        raise SnapshotError("--gpus names FastDeploy's files, and has no effect on those of this engine")
    name = "rank{rank}.safetensors" if plan.manifest.traces else "model_state.tp{rank}.{gpu}.pdparams"
    paths = {rank: folder / name.format(rank=rank, gpu=gpu) for rank, gpu in gpu_of.items()}
    checkpoint = set(_files_of([*tensors.values(), *plan.trainer.beside.values()]))
    _refuse_inputs(paths.values(), {checked.report.source_file, *checkpoint})
    _refuse_older_parts(paths.values())
    reader = SourceReader(plan, tensors)
    with writing_safetensors({path: stored_forms(plan, rank) for rank, path in paths.items()}) as writers:
        writer_of = dict(zip(paths, writers, strict=True))
        for supply in progress.track(list(plan), "converting"):
            for rank, key, place, array in parts_of(plan, supply, [r for r in supply.ranks if r in paths], reader):
                writer_of[rank].write(key, array if place is None else array[None])
    _warn_of_older_files(folder.glob(name.format(rank="*", gpu="*")), paths.values())
    if any(folder.samefile(file.parent) for file in checkpoint):
        progress.notice("warning: the trainer's folder now holds two checkpoints, so --trainer must name the file")
    return list(paths.values())


def _gpu_ids(text: str | None, ranks: list[int], count: int) -> dict[int, int]:
    if text is None:
        return {rank: rank for rank in ranks}
    words = [word.strip() for word in text.split(",")]
    if not all(map(_GPU_ID.fullmatch, words)):
        raise SnapshotError(f"--gpus is {text!r}, but must be GPU ids with commas between them, such as 4,5")
    if len(words) == count == len(ranks) and ranks != sorted(ranks):
        raise SnapshotError("--gpus could follow the ranks' numbers or the order of --rank; give --rank in order")
    if len(words) == count:
        return {rank: int(words[rank]) for rank in ranks}
    if len(words) == len(ranks):
        return dict(zip(ranks, map(int, words), strict=True))
    either = ", or one for each --rank" * (len(ranks) < count)
    raise SnapshotError(f"--gpus has {len(words)} id(s); give one for each of the {count} rank(s){either}")


def _files_of(tensors: Iterable[Any]) -> Iterator[Path]:
    for tensor in tensors:
        if isinstance(tensor, StoredTensor):
            yield from (extent.path for extent in tensor.extents)
            yield from _files_of(shard.tensor for shard in tensor.shards)


def _refuse_inputs(paths: Iterable[Path], inputs: Collection[Path | None]) -> None:
    for path in filter(os.path.exists, paths):
        if any(given and os.path.exists(given) and path.samefile(given) for given in inputs):
            raise SnapshotError(f"{path} is an input, and would be overwritten; choose another folder with -o")


def _refuse_older_parts(paths: Iterable[Path]) -> None:
    if parts := sorted(part.name for path in paths for part in path.parent.glob(f"{path.stem}.part*.pdparams")):
        raise SnapshotError(f"the receiver would load these older parts, not the new files; remove {some(parts)}")


def _warn_of_older_files(found: Iterable[Path], written: Collection[Path]) -> None:
    if older := sorted({path.name for path in found} - {path.name for path in written}):
        progress.notice(f"warning: the folder also holds {some(older)}, which this run did not write")
