"""What FastDeploy's `fd_config` says about how a live model was built. Some releases lack parts of it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Parameter, Recipe
from snapshot.engines.fastdeploy.predictor.options import Options
from snapshot.engines.recipes import layout_environment
from snapshot.formats.model_config import read_config


def configured(fd_config: Any, path: str) -> Any:
    """The value at a dotted path, or None."""
    value = fd_config
    for name in path.split("."):
        value = getattr(value, name, None)
    return value


def configured_size(fd_config: Any) -> int | None:
    """How many ranks hold the model between them."""
    tensor, expert = (configured(fd_config, f"parallel_config.{kind}_parallel_size") for kind in ("tensor", "expert"))
    if type(tensor) is not int:
        return None
    return max(tensor, expert) if type(expert) is int else tensor


def recipe_of(fd_config: Any, parameters: Mapping[str, Parameter], trainer_degree: int | None) -> Recipe | None:
    config = _model_config(fd_config)
    size = configured(fd_config, "parallel_config.tensor_parallel_size")
    if config is None or type(size) is not int:
        return None
    expert_parallel = configured(fd_config, "parallel_config.enable_expert_parallel") is True
    # Not model_config.dtype: config.json overwrites that, but has no say in the parameters' dtype.
    dtype = next((item.dtype for key, item in parameters.items() if key.endswith(".embeddings.weight")), None)
    method = configured(fd_config, "speculative_config.method")
    values = {
        "quantization": None if config.get("quantization_config") else _quantization(fd_config),
        "dtype": dtype,
        "enable_mm": configured(fd_config, "model_config.enable_mm") or None,
        "enable_speculative_decoding": getattr(method, "value", method) == "mtp",
        "enable_expert_parallel": expert_parallel,
        "data_parallel_size": configured(fd_config, "parallel_config.data_parallel_size") if expert_parallel else 1,
        "lm_head_fp32": configured(fd_config, "model_config.lm_head_fp32"),
        "moe_gate_fp32": _moe_gate_fp32(fd_config, parameters),
        "load_choices": loader_of(fd_config),
        "trainer_degree": trainer_degree,
    }
    # These two settings turn sequence-parallel MoE on. Otherwise they change no layout.
    if configured(fd_config, "parallel_config.use_sequence_parallel_moe") is True:
        values["splitwise_role"] = configured(fd_config, "scheduler_config.splitwise_role")
        if configured(fd_config, "graph_opt_config.use_cudagraph") is False:
            values["graph_optimization_config"] = {"use_cudagraph": False}
    defaults = Options()
    settings = {name: value for name, value in values.items() if value not in (None, getattr(defaults, name, None))}
    return Recipe(config, {"tensor_parallel_size": size, **settings}, layout_environment())


def loader_of(fd_config: Any) -> str | None:
    loader = configured(fd_config, "load_config.load_choices")
    return None if loader is None else str(getattr(loader, "value", loader))


def _moe_gate_fp32(fd_config: Any, parameters: Mapping[str, Parameter]) -> Any:
    """Some releases and families keep routers in float32 whatever the setting says, so a router has the last word."""
    if any(key.endswith(".gate.weight") and item.dtype == "float32" for key, item in parameters.items()):
        return True
    return configured(fd_config, "model_config.moe_gate_fp32")


def _model_config(fd_config: Any) -> dict[str, Any] | None:
    folder = configured(fd_config, "model_config.model") or configured(fd_config, "model_config.model_name_or_path")
    if isinstance(folder, str | Path):
        with suppress(SnapshotError):
            return read_config(Path(folder))
    # The folder has gone. Newer releases keep the file's content, with `text_config` merged into the top level.
    kept = configured(fd_config, "model_config.model_config")
    with suppress(TypeError, ValueError):
        if isinstance(kept, dict) and "architectures" in kept:
            return dict(json.loads(json.dumps(kept)))
    return None


def _quantization(fd_config: Any) -> Any:
    """As it was asked for, where that is kept: on ERNIE, "wint4" becomes a method of another name."""
    asked = configured(fd_config, "model_config.quantization")
    if isinstance(asked, dict) and asked.keys() == {"quantization"}:
        asked = asked["quantization"]
    if isinstance(asked, str | dict) and asked != "None":
        return asked
    name = configured(fd_config, "quant_config.name")
    return name() if callable(name) else None
