"""Carrying a plan out into one file for each rollout rank."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from snapshot.checkpoints.contents import some
from snapshot.checkpoints.rank_folder import files_matching, publishing
from snapshot.checkpoints.safetensors_writer import writing_safetensors
from snapshot.core import progress
from snapshot.core.errors import SnapshotError
from snapshot.core.settings import Settings
from snapshot.distributed.group import Group
from snapshot.formats.manifest_writer import portable_json
from snapshot.launch.processes import cleanup_on_sigterm
from snapshot.planning.plan import Plan
from snapshot.sending.converting import convert_tiles, stored_forms
from snapshot.sending.reader import TrainerReader
from snapshot.weights.stored import StoredFile
from snapshot.workflows.plan import SyncPlan

_GPU_ID = re.compile(r"[0-9]{1,4}")
_FOREIGN_FILE = re.compile(r"model_state\.tp(0[0-9]+|[0-9]+\.[0-9]+\.part[0-9]+)\.pdparams")


def convert(checked: SyncPlan, folder: Path, ranks: Sequence[int] = (), gpus: str | None = None) -> list[Path]:
    """Writes the files of these ranks, or of all, and returns their paths. After an error nothing has changed."""
    _, reader = checked.reader(checked.checkpoint, 0, Group(), "convert")
    plan = reader.plan
    count = len(plan.manifest.views)
    for rank in ranks:
        if not 0 <= rank < count:
            raise SnapshotError(f"--rank is {rank}, but the manifest has {count} rank(s), counted from 0")
    gpu_of = _gpu_ids(gpus, list(dict.fromkeys(ranks or range(count))), count)
    if plan.manifest.traces and gpus is not None:
        raise SnapshotError("--gpus names FastDeploy's files, and does not apply to this engine")
    name = "rank{rank}.safetensors" if plan.manifest.traces else "model_state.tp{rank}.{gpu}.pdparams"
    names = {rank: name.format(rank=rank, gpu=gpu) for rank, gpu in gpu_of.items()}
    pattern = re.compile(name.replace(".", r"\.").format(rank="[0-9]+", gpu="[0-9]+"))
    checkpoint = {file for tensor in reader.weights.values() for file in tensor.files}
    _refuse_inputs(files_matching(folder, pattern), {checked.report.source_file, *(file.path for file in checkpoint)})
    _refuse_other_senders_files(folder)
    step = _step_id(plan, checked.settings, checkpoint)
    with cleanup_on_sigterm(), publishing(folder, names.values(), pattern, step) as staging:
        _write(reader, {rank: staging / name for rank, name in names.items()})
    if any(folder.samefile(file.path.parent) for file in checkpoint):
        progress.notice("warning: the trainer's folder now contains two checkpoints, so --trainer must name the file")
    return [folder / name for name in names.values()]


def _write(reader: TrainerReader, paths: dict[int, Path]) -> None:
    with writing_safetensors({path: stored_forms(reader.plan, rank) for rank, path in paths.items()}) as writers:
        writer_of = dict(zip(paths, writers, strict=True))
        targets = progress.track(list(reader.plan), "converting")
        for rank, key, _, array in convert_tiles(reader, targets, list(paths)):
            writer_of[rank].write(key, array)


def _step_id(plan: Plan, settings: Settings, checkpoint: Iterable[StoredFile]) -> str:
    """Equal for two runs that convert the same, unchanged files in the same way, whichever ranks they write."""
    versions = sorted(file.version[1:] for file in checkpoint)  # without the device, which each node numbers itself
    layouts = (plan.format.name, settings.trainer, settings.layout, settings.families)
    inputs = (versions, portable_json(plan.manifest), layouts, plan.derived)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def _gpu_ids(text: str | None, ranks: list[int], count: int) -> dict[int, int]:
    if text is None:
        return {rank: rank for rank in ranks}
    words = [word.strip() for word in text.split(",")]
    if not all(map(_GPU_ID.fullmatch, words)):
        raise SnapshotError(f"--gpus is {text!r}, but must be GPU ids with commas between them, such as 4,5")
    if len(words) == count == len(ranks) and ranks != sorted(ranks):
        raise SnapshotError("--gpus is ambiguous when --rank is out of order; give --rank in ascending order")
    if len(words) == count:
        return {rank: int(words[rank]) for rank in ranks}
    if len(words) == len(ranks):
        return dict(zip(ranks, map(int, words), strict=True))
    either = ", or one for each --rank" if len(ranks) < count else ""
    raise SnapshotError(f"--gpus has {len(words)} id(s); give one for each of the {count} rank(s){either}")


def _refuse_inputs(paths: Iterable[Path], inputs: Collection[Path | None]) -> None:
    for path in filter(os.path.exists, paths):
        if any(given and os.path.exists(given) and path.samefile(given) for given in inputs):
            raise SnapshotError(f"{path} is an input, and would be replaced; choose another folder with -o")


def _refuse_other_senders_files(folder: Path) -> None:
    """The receiver prefers parts to a rank's file, and falls back on the name without a rank if that is missing."""
    if foreign := [path.name for path in files_matching(folder, _FOREIGN_FILE)]:
        raise SnapshotError(f"the receiver could load these older files, not the new files; remove {some(foreign)}")
