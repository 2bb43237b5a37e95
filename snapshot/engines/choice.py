"""Which engine builds the model. Nothing is imported to find out."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from snapshot.core.errors import SnapshotError

ENGINES = ("auto", "fastdeploy", "predict", "paddleformers")

_INSTALL = "Install fastdeploy-gpu 2.x from Paddle's own index (docs/engines.md has the command)"
_OR_PREDICT = "or compute the layout from the config with --engine predict"


def choose_engine(engine: str) -> str:
    """The engine to build with. A FastDeploy that is present but broken is chosen, so that its error is seen."""
    if engine not in ENGINES:
        raise SnapshotError(f"unknown engine {engine!r}; choose from {', '.join(ENGINES)}")
    if engine == "paddleformers" and find_spec("paddleformers") is None:
        raise SnapshotError(
            "PaddleFormers is not installed. Install it beside Paddle: pip install paddleformers==0.4.1 pip setuptools"
        )
    if engine in ("predict", "paddleformers"):
        return engine
    obstacle = _why_not_fastdeploy()
    if obstacle is None:
        return "fastdeploy"
    if engine == "auto":
        return "predict"
    raise SnapshotError(obstacle)


def _why_not_fastdeploy() -> str | None:
    try:
        spec = find_spec("fastdeploy")
    except ValueError:  # already imported, with no spec: let the build judge it
        return None
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()] if spec else []
    # A build that has lost its rl package is a broken FastDeploy, not another product.
    if any((folder / part).is_dir() for folder in folders for part in ("rl", "model_executor")):
        return None
    if spec is None or spec.origin is None:  # a mere folder of that name is no package
        return f"FastDeploy is not installed. {_INSTALL}, {_OR_PREDICT}"
    return (
        f"the `fastdeploy` at {spec.origin} is a different package with the same import name: it has no fastdeploy.rl. "
        f"Uninstall it (it is `fastdeploy` from PyPI, or FastDeploy 1.x). {_INSTALL}, {_OR_PREDICT}"
    )
