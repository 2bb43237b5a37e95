"""vLLM: its real model classes on the meta device, with the plan traced from its own loader."""

from __future__ import annotations

import gc
import os
import re
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import msgspec

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, Recipe
from snapshot.core.trace import CPU_LAYOUT
from snapshot.core.validation import checked
from snapshot.engines.building import build_in_one_worker
from snapshot.engines.live import join_ranks, rank_manifest, with_trace
from snapshot.engines.recipes import Count
from snapshot.engines.registry import Engine, Request
from snapshot.engines.versions import loaded_versions
from snapshot.engines.vllm.building import engine_config, import_vllm, rank_model
from snapshot.launch.forks import run_forked

OLDEST, NEWEST = (0, 23), (0, 35)  # building leans on vLLM's internals
_INSTALL = "Install rollout-snapshot with its extra `vllm`, in an environment of its own (docs/how-to/vllm.md)"


class _EngineArguments(msgspec.Struct):
    """The engine arguments that shape the model as it is built here. Others would be recorded and have no effect."""

    tensor_parallel_size: Count = 1
    pipeline_parallel_size: Count = 1
    enable_expert_parallel: bool = False
    expert_placement_strategy: Literal["linear", "round_robin"] = "linear"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Literal["fp8"] = "fp8"
    model_impl: Literal["auto", "vllm", "transformers"] = "auto"
    mm_encoder_tp_mode: Literal["weights", "data"] = "weights"
    language_model_only: bool = False


def why_unavailable() -> str | None:
    from importlib import metadata

    try:
        version = metadata.version("vllm") if find_spec("vllm") else None
    except metadata.PackageNotFoundError:
        version = None
    if version is None:
        return f"vLLM is not installed. {_INSTALL}"
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= NEWEST:
        return "vLLM {} is installed, and this release works with {}.{} to {}.{}. {}".format(
            version, *OLDEST, *NEWEST, _INSTALL
        )
    return None


def check_recipe(recipe: Recipe) -> None:
    known = _EngineArguments.__struct_fields__
    if foreign := sorted(recipe.settings.keys() - known):
        raise SnapshotError(f"the vllm engine has no setting {foreign[0]!r}; it takes {', '.join(known)}")
    checked(dict(recipe.settings), _EngineArguments, "the vllm engine's settings")
    quantization: Any = recipe.config.get("quantization_config")
    if quantization or "quantization" in recipe.settings:
        is_fp8 = isinstance(quantization, dict) and quantization.get("quant_method") == "fp8"
        if not (is_fp8 and quantization.get("weight_block_size")):
            raise SnapshotError(
                "the vllm engine builds unquantized models, and block FP8 where config.json has a quantization_config "
                'with "quant_method": "fp8" and a "weight_block_size"'
            )


def build(request: Request) -> Manifest:
    check_recipe(request.recipe)
    return build_in_one_worker(request, _capture_in_worker)


def _capture_in_worker(request: Request) -> Manifest:
    tempfile.tempdir = os.getcwd()  # which is removed even if this process is killed
    gc.set_threshold(100_000)  # what a capture makes, it keeps
    return capture(request)


def capture(request: Request) -> Manifest:
    """All ranks' manifest. They are forked after the import, which is most of the time and memory."""
    import_vllm()
    from snapshot.engines.vllm.names import saved_tensors
    from snapshot.engines.vllm.tracer import trace_loader

    recipe, folder = request.recipe, str(request.folder)
    config = engine_config(recipe, folder)
    fed = request.trainer or saved_tensors(recipe, folder, config.model_config.dtype)

    def capture_rank(rank: int, scratch: Path) -> Manifest:
        with rank_model(config, rank, scratch) as model:
            trace = trace_loader(model, fed, "trainer" if request.trainer else "transformers")
            return with_trace(rank_manifest(model, None), trace)

    ranks = run_forked(capture_rank, recipe.ranks, "vllm", request.timeout, request.deadline)
    names = "a trainer's" if request.trainer else "those that transformers saves for the config"
    notes = (CPU_LAYOUT, f"the names that were traced are {names}")
    return join_ranks(ranks).with_provenance(versions=loaded_versions(), notes=notes)


ENGINE = Engine(build, why_unavailable, traces=True)
