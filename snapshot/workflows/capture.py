"""A recipe to a manifest, by any engine. Real engines run in child processes, so no framework is loaded here."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, Recipe
from snapshot.engines.environment import layout_environment, with_layout
from snapshot.engines.recipes import check_settings, replica_count
from snapshot.formats.model_config import read_config
from snapshot.launch.joining import launcher_size

DEFAULT_TIMEOUT = 600.0


def make_recipe(folder: Path, settings: Mapping[str, Any]) -> Recipe:
    given = {name: value for name, value in settings.items() if value is not None}
    check_settings(given)
    given.setdefault("tensor_parallel_size", max(1, launcher_size() // replica_count(given)))
    return Recipe(read_config(folder), given, layout_environment())


def build(recipe: Recipe, engine: str, *, folder: Path | None, timeout: float | None, join: bool = False) -> Manifest:
    """Build with `engine`, which is not "auto". Without a `folder`, the recipe's config stands in for the model's.

    With `join`, this process is one of a launcher's ranks, inside `exit_together`; only rank 0 gets every view.
    """
    if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < math.inf):
        raise SnapshotError(f"timeout must be a number of seconds above 0, found {timeout!r}")
    # A stored recipe has not been through make_recipe.
    check_settings(recipe.settings)
    with_layout({}, recipe.environment)
    recipe = replace(recipe, settings={"tensor_parallel_size": 1, **recipe.settings})
    if engine == "predict":
        from snapshot.engines.fastdeploy.predictor import predict

        return predict(recipe)
    from snapshot.engines.real import build_for_real

    return build_for_real(recipe, engine, folder, timeout or DEFAULT_TIMEOUT, join=join)
