"""Building a real model: in one child process, on ranks that we launch, or on those of the user's launcher."""

from __future__ import annotations

import json
import os
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from snapshot.core import progress
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, Recipe
from snapshot.engines.recipes import rank_count
from snapshot.launch.job import Job
from snapshot.launch.launcher import launch
from snapshot.launch.meeting import LOOPBACK, Meeting, launcher_meeting
from snapshot.launch.processes import cleanup_on_sigterm
from snapshot.launch.ranks import build_together


def build_for_real(recipe: Recipe, engine: str, folder: Path | None, timeout: float, *, join: bool) -> Manifest:
    _check_before_building(recipe, engine)
    size = rank_count(recipe.settings)
    meeting = launcher_meeting() if join else Meeting(0, 1, LOOPBACK, 0)
    if join and meeting.size != size:
        raise SnapshotError(
            f"the launcher started {meeting.size} rank(s), but the settings ask for {size}. "
            "Leave out --tensor_parallel_size, or leave out the launcher"
        )
    progress.notice(f"building {recipe.architecture} with {engine} on {size} rank(s)")
    with cleanup_on_sigterm(), tempfile.TemporaryDirectory(prefix="snapshot-", ignore_cleanup_errors=True) as scratch:
        # The ranks work in the scratch folder, where the frameworks may leave what they like.
        portable = replace(recipe, settings={name: _anchored(name, value) for name, value in recipe.settings.items()})
        model_folder = _model_folder(recipe, folder, Path(scratch))
        job = Job(engine, portable, str(model_folder), scratch, timeout, time.monotonic() + timeout)
        manifest = build_together(job, meeting) if meeting.size == size else launch(job, size)
    return Manifest(manifest.views, manifest.holds, replace(manifest.provenance, engine=engine, recipe=recipe))


def _check_before_building(recipe: Recipe, engine: str) -> None:
    if engine == "fastdeploy":
        from snapshot.engines.fastdeploy.engine import check_recipe
    elif engine == "paddleformers":
        from snapshot.engines.paddleformers import check_recipe
    else:
        raise SnapshotError(f"unknown engine {engine!r}")
    check_recipe(recipe)


def _anchored(name: str, value: Any) -> Any:
    if not (name.endswith("_path") and isinstance(value, str) and value):
        return value
    if not os.path.exists(value):
        raise SnapshotError(f"{name}={value}: no such path; nothing is downloaded")
    return os.path.abspath(value)


def _model_folder(recipe: Recipe, folder: Path | None, scratch: Path) -> Path:
    """The model's own folder, unless there is none or the frameworks could not read its config (a BOM, UTF-16)."""
    with suppress(OSError, ValueError):
        if folder and json.loads((folder / "config.json").read_text(encoding="utf-8")) == recipe.config:
            return folder.absolute()
    staged = scratch / "model"
    staged.mkdir()
    (staged / "config.json").write_text(json.dumps(dict(recipe.config)), encoding="utf-8")
    for path in folder.absolute().iterdir() if folder else ():
        if path.name != "config.json":
            (staged / path.name).symlink_to(path)
    return staged
