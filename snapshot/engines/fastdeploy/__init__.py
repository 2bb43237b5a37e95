"""FastDeploy's rollout model: built for real, or predicted from the config. A prediction loads no supervisor."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

from snapshot.core.manifest import Manifest
from snapshot.engines.registry import Engine, Request

_INSTALL = "Install fastdeploy-gpu 2.x from Paddle's own index (docs/engines.md has the command)"
_OR_PREDICT = "or compute the layout from the config with --engine predict"


def _build(request: Request) -> Manifest:
    from snapshot.engines.fastdeploy.engine import build

    return build(request)


def _predict(request: Request) -> Manifest:
    from snapshot.engines.fastdeploy.predictor import predict

    return predict(request.recipe)


def _why_unavailable() -> str | None:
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


ENGINE = Engine(_build, _why_unavailable)
PREDICTOR = Engine(_predict)
