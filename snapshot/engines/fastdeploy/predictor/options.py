"""The capture's settings and environment variables, as far as they bear on a layout."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import MAX_RANKS, Recipe
from snapshot.core.specs import ParameterSpec
from snapshot.core.validation import checked
from snapshot.engines.fastdeploy.predictor.config import shown
from snapshot.engines.recipes import Count, refuse_unknown_settings

# The arguments of RolloutModelConfig that cannot change a layout, by the types that they take.
_INERT: dict[Any, str] = {
    bool: "enable_mm disable_any_whitespace do_profile enable_chunked_prefill enable_logprob enable_prefix_caching",
    int: "block_size enc_dec_block_num eos_tokens_lens expert_parallel_size first_token_id local_rank "
    "max_model_len max_num_batched_tokens max_num_seqs pad_token_id speculative_max_draft_token_num total_block_num",
    int | None: "engine_pid ori_vocab_size",
    float: "gpu_memory_utilization kv_cache_ratio",
    str: "guided_decoding_backend load_strategy speculative_model_quantization",
    str | int: "device_ids engine_worker_queue_port",
    str | None: "speculative_model_name_or_path",
    dict | str | None: "early_stop_config routing_replay_config",
}
_INERT_TYPES = {name: kind for kind, names in _INERT.items() for name in names.split()}
# Arguments whose other values lead to layouts that are not modelled.
_FIXED: dict[str, tuple[Any, ...]] = {
    "dynamic_load_weight": (True,),
    "eplb_config": (None, {}),
    "plas_attention_config": (None,),
}
# These choose kernels, pack values, or act only without dynamic loading or on methods that are refused anyway.
_INERT_VARIABLES = (
    *("FD_ATTENTION_BACKEND", "FD_MOE_MXFP4_BACKEND", "FD_NVFP4_LOAD_BLOCKSCALE_LEAVE"),
    *("FD_USE_DEEP_GEMM", "FD_USE_MACHETE", "FLAGS_weight_only_linear_arch"),
)
_MODELLED_VARIABLES = ("FD_ENABLE_RL", "FD_FOR_TORCH_MODEL_FORMAT", "FD_MOE_BACKEND", "FD_USE_BLACKWELL_GEMM")


class Options(Struct, frozen=True):
    """The settings that can change a layout, with FastDeploy's defaults. Reading passes over any other."""

    tensor_parallel_size: Count = 1
    data_parallel_size: Count = 1
    enable_expert_parallel: bool = False
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    lm_head_fp32: bool = False
    moe_gate_fp32: bool = True
    splitwise_role: Literal["mixed", "prefill", "decode"] = "mixed"
    graph_optimization_config: dict[str, Any] | str | None = None
    load_choices: Literal["default_v1", "default"] = "default_v1"
    quantization: Any = None  # judged with the config, which overrides it
    enable_speculative_decoding: bool = False
    speculative_method: Literal["mtp", "ngram_match"] | None = None
    num_nextn_predict_layers: Literal[0, 1] | None = None
    trainer_degree: Annotated[int, Meta(ge=0, le=MAX_RANKS)] | None = None

    @property
    def mtp(self) -> bool:
        return (self.speculative_method or ("mtp" if self.enable_speculative_decoding else None)) == "mtp"

    @property
    def sequence_parallel_moe(self) -> bool:
        """Whether expert and tensor parallelism together would use it. CUDA graphs turn it off, except in prefill."""
        graphs = self.graph_optimization_config or {}
        try:
            graphs = json.loads(graphs) if isinstance(graphs, str) else graphs
        except ValueError as error:
            raise SnapshotError(f"settings: graph_optimization_config is not JSON: {error}") from error
        table = checked(graphs, dict[str, Any], "settings: graph_optimization_config")
        return self.splitwise_role == "prefill" or not table.get("use_cudagraph", True)


def refuse_unmodelled(recipe: Recipe) -> None:
    """Refuse a setting that FastDeploy does not have, and a setting or variable whose effect is not modelled."""
    checked(dict(recipe.settings), Options, "settings")
    refuse_unknown_settings(recipe.settings, [*Options.__struct_fields__, *_FIXED, *_INERT_TYPES], "the predict engine")
    for name, value in recipe.settings.items():
        if name in _FIXED:
            if not any(type(value) is type(choice) and value == choice for choice in _FIXED[name]):
                only = " or ".join(map(shown, _FIXED[name]))
                raise SnapshotError(f"setting {name} is {shown(value)}, but a layout can be predicted only for {only}")
        elif name in _INERT_TYPES:
            checked(value, _INERT_TYPES[name], f"settings: {name}")
    if unknown := sorted(recipe.environment.keys() - {*_INERT_VARIABLES, *_MODELLED_VARIABLES}):
        raise SnapshotError(
            f"the baseline's environment sets {', '.join(unknown)}, whose effect on a layout cannot be predicted"
        )


def refuse_other_layouts(environment: Mapping[str, str], specs: Collection[ParameterSpec]) -> None:
    """Refuse a variable that would give this model a layout that is not modelled."""
    if moe_backend(environment) != "cutlass" and any(spec.experts and spec.quantization for spec in specs):
        raise _refusal(environment, "FD_MOE_BACKEND", "quantized experts")
    if is_on(environment, "FD_USE_BLACKWELL_GEMM") and any(spec.block for spec in specs):
        raise _refusal(environment, "FD_USE_BLACKWELL_GEMM", "FP8 scales")


def moe_backend(environment: Mapping[str, str]) -> str:
    return environment.get("FD_MOE_BACKEND", "cutlass").lower()


def is_on(environment: Mapping[str, str], name: str) -> bool:
    try:
        return int(environment.get(name, "0")) != 0
    except ValueError:
        raise SnapshotError(f"environment variable {name} is {environment[name]!r}, but must be 0 or 1") from None


def _refusal(environment: Mapping[str, str], name: str, what: str) -> SnapshotError:
    return SnapshotError(
        f"environment variable {name}={environment[name]} changes how {what} are stored, in a way that is not "
        'predicted. Unset it, or capture with --engine fastdeploy (engine="fastdeploy" in Python)'
    )
