"""vLLM: its real model classes on the meta device, with the plan traced from its own loader."""

from __future__ import annotations

import gc
import os
import re
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, Parameter, Recipe
from snapshot.core.trace import CPU_LAYOUT, CUDA_LAYOUT, TRACED_NAMES
from snapshot.core.validation import checked
from snapshot.engines.building import build_in_one_worker
from snapshot.engines.live import capture_model, join_ranks, with_trace
from snapshot.engines.recipes import Count, refuse_unknown_settings
from snapshot.engines.registry import Engine, Request
from snapshot.engines.versions import loaded_versions
from snapshot.engines.vllm.building import engine_config, import_vllm, platform_lacks_layer, rank_model
from snapshot.engines.vllm.quantized import quantization_of
from snapshot.launch.forks import run_forked

OLDEST, NEWEST = (0, 23), (0, 35)  # building leans on vLLM's internals
_INSTALL = "Install rollout-snapshot with its extra `vllm`, in an environment of its own (docs/how-to/vllm.md)"


class _EngineArguments(msgspec.Struct):
    """The engine arguments that shape the model, or that decide whether it can be built. Others would have no effect.

    Only those that a recipe gives are passed on, so the defaults here are never used.
    """

    tensor_parallel_size: Count = 1
    pipeline_parallel_size: Count = 1
    enable_expert_parallel: bool = False
    expert_placement_strategy: Literal["linear", "round_robin"] = "linear"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Literal["fp8"] = "fp8"
    model_impl: Literal["auto", "vllm", "transformers"] = "auto"
    mm_encoder_tp_mode: Literal["weights", "data"] = "weights"
    language_model_only: bool = False
    hf_overrides: dict[str, Any] = {}
    limit_mm_per_prompt: dict[str, int] = {}
    enable_prefix_caching: bool = False
    kv_cache_dtype: str = "auto"
    block_size: Annotated[int, msgspec.Meta(ge=1)] = 16
    max_model_len: Annotated[int, msgspec.Meta(ge=1)] = 1
    attention_backend: str = "auto"
    moe_backend: str = "auto"
    linear_backend: str = "auto"
    platform: Literal["cpu", "cuda"] = "cpu"  # ours, not vLLM's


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
    refuse_unknown_settings(recipe.settings, _EngineArguments.__struct_fields__, "the vllm engine")
    checked(dict(recipe.settings), _EngineArguments, "the vllm engine's settings")
    quantization = quantization_of(recipe.config)
    if "quantization" in recipe.settings and not (quantization and quantization.fields["quant_method"] == "fp8"):
        raise SnapshotError(
            "the vllm engine does not quantize as it loads. It builds block FP8 where config.json has a "
            'quantization_config with "quant_method": "fp8" and a "weight_block_size"'
        )


def build(request: Request) -> Manifest:
    check_recipe(request.recipe)
    return build_in_one_worker(request, _capture_in_worker)


def _capture_in_worker(request: Request) -> Manifest:
    tempfile.tempdir = os.getcwd()  # which is removed even if this process is killed
    gc.set_threshold(100_000)  # what a capture makes, it keeps
    return capture(request)


def capture(request: Request) -> Manifest:
    """All ranks' manifest, from the CPU platform unless the model needs the CUDA platform or the recipe names it."""
    recipe, quantization = request.recipe, quantization_of(request.recipe.config)
    platform = recipe.settings.get("platform", "cpu" if not quantization or quantization.is_block_fp8 else "cuda")
    try:
        return _capture_on(platform, request)
    except NotImplementedError as refusal:
        reason = f"vLLM's {platform.upper()} platform cannot build this model: {refusal}"
    if platform == "cuda" or "platform" in recipe.settings:
        raise SnapshotError(reason)
    on_cuda = replace(recipe, settings={**recipe.settings, "platform": "cuda"})
    try:
        return build(request._replace(recipe=on_cuda))  # in a new process: vLLM's modules read the platform at import
    except SnapshotError as error:
        raise SnapshotError(f"on vLLM's CUDA platform: {error}\nThat platform was tried because {reason}") from error


def _capture_on(platform: str, request: Request) -> Manifest:
    import_vllm(platform)
    from snapshot.engines.vllm.names import checkpoint_tensors

    folder = str(request.folder)
    config = engine_config(request.recipe, folder)
    if request.trainer:
        manifest, names = _traced(request, config, request.trainer), "a trainer's"
    else:
        spellings = checkpoint_tensors(request.recipe, folder, config.model_config.dtype)
        names, fed = next(spellings)
        manifest = _traced(request, config, fed)
        other_names, other_fed = next(spellings, (names, fed)) if _rejected(manifest) else (names, fed)
        if other_fed != fed and _rejected(other := _traced(request, config, other_fed)) < _rejected(manifest):
            manifest, names = other, other_names
    notes = (CUDA_LAYOUT if platform == "cuda" else CPU_LAYOUT, TRACED_NAMES + names)
    return manifest.with_provenance(versions=loaded_versions(), notes=notes)


def _traced(request: Request, config: Any, fed: Mapping[str, Parameter]) -> Manifest:
    """The ranks are forked after the import, which is most of the time and memory."""
    from snapshot.engines.vllm.tracer import trace_loader

    def capture_rank(rank: int, scratch: Path) -> Manifest | str:
        try:
            with rank_model(config, rank, scratch) as model:
                trace = trace_loader(model, fed, "trainer" if request.trainer else "transformers")
                return with_trace(capture_model(model), trace)
        except Exception as error:
            if not platform_lacks_layer(error):
                raise
            return str(error).partition("\n")[0]

    ranks = run_forked(capture_rank, request.recipe.ranks, "vllm", request.timeout, request.deadline)
    if refusals := [rank for rank in ranks if isinstance(rank, str)]:
        raise NotImplementedError(refusals[0])
    return join_ranks([rank for rank in ranks if isinstance(rank, Manifest)])


def _rejected(manifest: Manifest) -> int:
    return len({name for trace in manifest.traces for name in trace.rejected})


ENGINE = Engine(build, why_unavailable, traces=True)
