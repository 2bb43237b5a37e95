"""What an engine is, and which there are. A new one is a module with an `Engine`, and a row here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, Parameter, Recipe

# An engine's module is imported only when it is chosen, and imports its framework only in a worker.
ENGINES = {
    "fastdeploy": "snapshot.engines.fastdeploy:ENGINE",
    "predict": "snapshot.engines.fastdeploy:PREDICTOR",
    "paddleformers": "snapshot.engines.paddleformers:ENGINE",
    "vllm": "snapshot.engines.vllm:ENGINE",
}
AUTO = ("fastdeploy", "predict")  # "auto" is the first of these that is available. They describe the same model


class Request(NamedTuple):
    """One model to build."""

    engine: str
    recipe: Recipe
    folder: Path | None  # the model's own; without one, the recipe's config stands in
    timeout: float
    deadline: float  # on the monotonic clock
    under_launcher: bool  # this process is a rank of the user's launcher, and only rank 0 needs every view
    trainer: Mapping[str, Parameter] | None = None  # the tensors to feed to a loader that is traced
    families: Mapping[str, str] | None = None  # for a prediction: an architecture -> the one that it is laid out as


class Engine(NamedTuple):
    build: Callable[[Request], Manifest]
    why_unavailable: Callable[[], str | None] = lambda: None  # with the remedy. It imports nothing to find out
    traces: bool = False  # it has no mapping to ask for, and records what its loader does


def find_engine(requested: str) -> tuple[str, Engine]:
    """The engine to build with, and its name. One that is present but broken is chosen, so that its error is seen."""
    if requested != "auto" and requested not in ENGINES:
        raise SnapshotError(f"unknown engine {requested!r}; choose from auto, {', '.join(ENGINES)}")
    for name in AUTO if requested == "auto" else [requested]:
        engine: Engine = resolve_name(ENGINES[name])
        if (obstacle := engine.why_unavailable()) is None:
            return name, engine
    raise SnapshotError(obstacle)
