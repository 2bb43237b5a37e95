"""The one way from a recipe to a manifest, by any engine. Real engines run in child processes."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import REPLICATED, Manifest, Parameter, Recipe, RequestedPrediction
from snapshot.core.validation import checked
from snapshot.engines.recipes import check_recipe, layout_environment
from snapshot.engines.registry import Request, find_engine
from snapshot.formats.model_config import find_config, read_config
from snapshot.launch.places import launcher_size

DEFAULT_TIMEOUT = 600.0
_TRAINER = "--trainer (trainer= in Python)"
_Seconds = Annotated[float, Meta(gt=0, le=sys.float_info.max)]


def make_recipe(model_path: str | os.PathLike[str], settings: Mapping[str, Any]) -> Recipe:
    config = find_config(model_path)
    given = {name: value for name, value in settings.items() if value is not None}
    recipe = Recipe(read_config(config), given, layout_environment(), config.absolute())
    check_recipe(recipe)
    given.setdefault("tensor_parallel_size", max(1, launcher_size() // recipe.replicas))
    return recipe


def build(
    recipe: Recipe,
    engine: str,
    *,
    timeout: float | None,
    for_gate: bool = False,
    under_launcher: bool = False,
    trainer: Manifest | Mapping[str, Parameter] | None = None,
    families: Mapping[str, str] | None = None,
) -> Manifest:
    """Build the recipe's model. A gate predicts only when asked to by name.

    With `under_launcher`, this process is one of a launcher's ranks, inside `exit_together`.
    `trainer` holds the tensors to feed to a loader that is traced.
    """
    seconds = DEFAULT_TIMEOUT if timeout is None else checked(timeout, _Seconds, "timeout")
    check_recipe(recipe)  # a stored one has not been through make_recipe
    recipe = replace(recipe, settings={"tensor_parallel_size": 1, **recipe.settings})
    name, chosen = find_engine(engine)
    fallback = name == "predict" and engine != "predict"
    if fallback and for_gate:
        raise SnapshotError(
            "FastDeploy is not installed, and a prediction cannot catch a change in FastDeploy. "
            "Run this where FastDeploy is installed, or pass --engine predict to compare with a prediction"
        )
    if trainer is not None and not chosen.traces:
        raise SnapshotError(f"{_TRAINER} applies only to the vllm engine; the {name} engine has its own name mapping")
    fed = _whole_tensors(trainer) if isinstance(trainer, Manifest) else trainer
    # A config of another name stands alone: the files beside it may be another model's.
    folder = recipe.config_file.parent if recipe.config_file and recipe.config_file.name == "config.json" else None
    deadline = time.monotonic() + seconds
    manifest = chosen.build(Request(name, recipe, folder, seconds, deadline, under_launcher, fed, families))
    if engine == "predict":
        return RequestedPrediction(manifest.views, manifest.holds, manifest.provenance, manifest.recipe)
    return manifest.with_provenance(fallback=True) if fallback else manifest


def _whole_tensors(trainer: Manifest) -> dict[str, Parameter]:
    if "shapes" not in trainer.holds:
        raise SnapshotError(
            f"{_TRAINER} records no shapes, and a loader cannot be traced without them; give a checkpoint"
        )
    fed = {}
    for name, part in trainer.parameters.items():
        if not part.global_shape and (len(trainer.views) > 1 or part.placement not in (None, REPLICATED)):
            raise SnapshotError(f"{_TRAINER} has only one rank's shard of {name}, but the loader needs full tensors")
        fed[name] = Parameter(part.global_shape or part.shape, part.dtype)
    return fed
