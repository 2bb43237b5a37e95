"""FastDeploy's own RolloutModel, across the 2.x signatures."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from snapshot.core.errors import SnapshotError, explain
from snapshot.core.manifest import Manifest, Recipe
from snapshot.engines.building import build_on_paddle_ranks, has_accelerator, start_fleet
from snapshot.engines.fastdeploy.fd_config import configured, loader_of
from snapshot.engines.fastdeploy.predictor.refusals import check_buildable, check_format
from snapshot.engines.live import capture_model
from snapshot.engines.mapping import has_mapping
from snapshot.engines.recipes import refuse_unknown_settings
from snapshot.engines.registry import Request

# A capture depends on these: without dynamic loading, FastDeploy builds another class and reads the weights.
_FIXED = ("model_name_or_path", "local_rank", "dynamic_load_weight")
_ABOUT_HARDWARE = re.compile(r"cuda|gpu|device|platform|nccl", re.IGNORECASE)


def build(request: Request) -> Manifest:
    if fixed := [name for name in _FIXED if name in request.recipe.settings]:
        raise SnapshotError(f"{fixed[0]} cannot be set: the capture decides it")
    check_buildable(request.recipe)
    return build_on_paddle_ranks(request, _capture_rank)


def _capture_rank(request: Request) -> Manifest:
    recipe = request.recipe
    os.environ.pop("FD_ENABLE_V1_UPDATE_WEIGHTS", None)  # without expert parallelism, FastDeploy refuses to start
    os.mkdir("metrics")
    os.environ.update(FD_LOG_DIR=os.path.abspath("log"), PROMETHEUS_MULTIPROC_DIR=os.path.abspath("metrics"))
    config_class, model_class = _import_classes()
    accepted = inspect.signature(config_class).parameters
    arguments = _arguments(recipe, str(request.folder), accepted)
    try:
        rank = start_fleet()
        if "local_rank" in accepted:  # FastDeploy does not ask fleet, and without this every rank is rank 0
            arguments["local_rank"] = rank
        model = model_class(config_class(**arguments))
    except Exception as error:
        _diagnose(error, recipe)
        raise
    fd_config = getattr(model, "fd_config", None)
    asked, built = arguments["tensor_parallel_size"], configured(fd_config, "parallel_config.tensor_parallel_size")
    if built not in (None, asked):
        raise SnapshotError(f"tensor_parallel_size={asked} was not applied: FastDeploy built the model at size {built}")
    if not has_mapping(model):
        raise SnapshotError(
            "this FastDeploy's RolloutModel has no get_name_mappings_to_training(), so its mapping cannot be captured"
        )
    manifest = capture_model(model, trainer_degree=recipe.settings.get("trainer_degree"), refuse_stale=True)
    return manifest.with_provenance(notes=(*manifest.provenance.notes, *_overruled(recipe, manifest, fd_config)))


def _import_classes() -> tuple[Any, Any]:
    try:
        from fastdeploy.rl.rollout_config import RolloutModelConfig
        from fastdeploy.rl.rollout_model import RolloutModel
    except Exception as error:
        raise SnapshotError(
            f"FastDeploy is installed, but importing it failed: {explain(error)}. Repair the installation: its Paddle "
            "and PaddleFormers must be the releases that it was built for, and a GPU build needs its driver. "
            '`python -c "import fastdeploy.rl.rollout_model"` shows the whole error'
        ) from error
    return RolloutModelConfig, RolloutModel


def _arguments(recipe: Recipe, folder: str, accepted: Mapping[str, inspect.Parameter]) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "model_name_or_path": folder,
        "max_model_len": 32768,
        "dynamic_load_weight": True,
        # With any other strategy, expert parallelism makes real DeepEP buffers, and the ranks must fit on one node.
        "load_strategy": "meta" if _has_meta_strategy(accepted) else "ipc_snapshot",
    }
    given = {name: value for name, value in recipe.settings.items() if name != "trainer_degree"}
    if given.pop("enable_speculative_decoding", False):
        if "num_nextn_predict_layers" not in accepted:
            raise SnapshotError("this FastDeploy is too old to build the draft layer of enable_speculative_decoding")
        arguments |= {"speculative_method": "mtp", "num_nextn_predict_layers": 1}
        if getattr(accepted.get("speculative_model_name_or_path"), "default", None) == "":
            arguments["speculative_model_name_or_path"] = folder
    if "max_num_batched_tokens" in accepted:  # off a GPU, FastDeploy refuses its own default before it builds a layer
        arguments["max_num_batched_tokens"] = given.get("max_model_len", arguments["max_model_len"])
    if "enable_mm" not in accepted:  # later releases take it from the architecture
        given.pop("enable_mm", None)
    if "load_choices" not in accepted and given.get("load_choices") == "default":  # earlier ones have no other loader
        del given["load_choices"]
    refuse_unknown_settings(given, accepted, "this FastDeploy's RolloutModelConfig")
    return arguments | given


def _has_meta_strategy(accepted: Mapping[str, inspect.Parameter]) -> bool:
    """FastDeploy takes any value without a word, so its default and its list of strategies must tell."""
    with suppress(KeyError, AttributeError, OSError, TypeError):
        default = accepted["load_strategy"].default
        return default == "meta" or '"meta"' in inspect.getsource(sys.modules["fastdeploy.config"].LoadConfig)
    return False


def _diagnose(error: Exception, recipe: Recipe) -> None:
    """Raise with a remedy where the cause of a failed build is known."""
    if "torch_dtype" in str(error):
        check_format(recipe)
    if "not registered" in str(error):
        raise SnapshotError(
            f"this FastDeploy has no RL class for the architecture {recipe.architecture}, so it cannot be a rollout "
            f"model: {explain(error)}"
        ) from error
    if not has_accelerator() and (isinstance(error, NotImplementedError) or _ABOUT_HARDWARE.search(str(error))):
        raise SnapshotError(
            f"FastDeploy could not build the model ({explain(error).rstrip(': ')}), and Paddle sees no GPU or other "
            "accelerator. Run this on a machine with one, with Paddle's build for it and CUDA_VISIBLE_DEVICES not "
            'empty, or compute the layout from the config with --engine predict (engine="predict" in Python)'
        ) from error


def _overruled(recipe: Recipe, manifest: Manifest, fd_config: Any) -> Iterator[str]:
    """The settings that FastDeploy has set aside without a word."""
    settings = recipe.settings
    if "quantization" in settings and recipe.config.get("quantization_config"):
        yield f"quantization={settings['quantization']} had no effect: the config's quantization_config wins"
    if (loader := loader_of(fd_config)) and loader != settings.get("load_choices", loader):
        yield f"load_choices={settings['load_choices']} had no effect: FastDeploy chose the loader {loader!r}"
    if settings.get("enable_speculative_decoding") and not any("mtp" in key for key in manifest.parameters):
        yield "enable_speculative_decoding had no effect: this model has no draft layer"
