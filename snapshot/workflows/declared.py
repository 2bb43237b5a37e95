"""`[[tool.snapshot.baseline]]`: which baselines a project should have, and how each is captured."""

from __future__ import annotations

from pathlib import Path

from snapshot.core import progress
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, Recipe
from snapshot.core.settings import DeclaredBaseline, Settings
from snapshot.engines.recipes import layout_environment
from snapshot.engines.registry import AUTO, ENGINES
from snapshot.formats.model_config import find_config, read_config
from snapshot.store.baseline import Baseline


def declarations(settings: Settings) -> dict[str, DeclaredBaseline]:
    """By name. A misspelt one is refused even if this run would not capture it."""
    for declared in settings.declared:
        try:
            Baseline(settings.baselines_dir, declared.name)
            if declared.engine not in ("auto", *ENGINES):
                raise SnapshotError(f"unknown engine {declared.engine!r}; choose from auto, {', '.join(ENGINES)}")
        except SnapshotError as error:
            raise SnapshotError(f"[[tool.snapshot.baseline]] {declared.name}: {error}") from error
    return {declared.name: declared for declared in settings.declared}


def declared_recipe(declared: DeclaredBaseline, stored: Manifest | None, model_path: Path | None) -> Recipe:
    """A declaration has no environment variables, so those of the stored version are kept."""
    config = find_config(model_path or declared.model_path)
    environment = stored.recipe.environment if stored and stored.recipe else layout_environment()
    return Recipe(read_config(config), declared.settings, environment, config.absolute())


def declared_engine(declared: DeclaredBaseline, requested: str) -> str:
    """`requested` is --engine, which can only choose between FastDeploy and its prediction."""
    if requested in AUTO and declared.engine in ("auto", *AUTO):
        return requested
    if declared.engine == "predict":
        raise SnapshotError(
            f'{declared.name} is declared with engine = "predict", and a prediction cannot catch a change in '
            "FastDeploy. Pass --engine predict to compare with a prediction anyway"
        )
    if requested not in ("auto", declared.engine):
        progress.notice(f"--engine {requested} does not apply to {declared.name}, whose engine is {declared.engine}")
    return declared.engine
