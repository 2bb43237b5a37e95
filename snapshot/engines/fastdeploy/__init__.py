"""FastDeploy's rollout model: built for real, or predicted from the config."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from snapshot.core.manifest import Manifest
from snapshot.engines.registry import Engine, Request

_INSTALL = "Install fastdeploy-gpu 2.x from Paddle's own index (docs/reference/engines.md has the command)"
_OR_PREDICT = 'or compute the layout from the config with --engine predict (engine="predict" in Python)'


def _build(request: Request) -> Manifest:
    from snapshot.engines.fastdeploy.engine import build  # it brings the launcher, which a prediction does not need

    return _with_folders_loader(request, build)


def _predict(request: Request) -> Manifest:
    from snapshot.engines.fastdeploy.predictor.prediction import predict

    return _with_folders_loader(request, lambda request: predict(request.recipe, request.families))


def _with_folders_loader(request: Request, build: Callable[[Request], Manifest]) -> Manifest:
    """Two or more rank* folders select the old loader. The recipe must say so, as it is built again without them."""
    if request.folder is None or sum(path.is_dir() for path in request.folder.glob("rank*")) < 2:
        return build(request)
    recipe = replace(request.recipe, settings={**request.recipe.settings, "load_choices": "default"})
    manifest = build(request._replace(recipe=recipe))
    note = "load_choices=default is recorded: the rank* folders beside config.json make FastDeploy use its old loader"
    return manifest.with_provenance(notes=(*manifest.provenance.notes, note))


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
