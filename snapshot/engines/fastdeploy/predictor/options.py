"""The capture's settings and environment, as far as they bear on a layout."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.engines.fastdeploy.predictor.config import shown

MAX_RANKS = 1024

_NONE = type(None)
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "an object"}
# The arguments of RolloutModelConfig that cannot change a layout, by the types that they take.
_INERT: dict[tuple[type, ...], str] = {
    (bool,): "enable_mm disable_any_whitespace do_profile enable_chunked_prefill enable_logprob enable_prefix_caching",
    (int,): "block_size enc_dec_block_num eos_tokens_lens expert_parallel_size first_token_id local_rank "
    "max_model_len max_num_batched_tokens max_num_seqs pad_token_id speculative_max_draft_token_num total_block_num",
    (int, _NONE): "engine_pid ori_vocab_size",
    (float, int): "gpu_memory_utilization kv_cache_ratio",
    (str,): "guided_decoding_backend load_strategy speculative_model_quantization splitwise_role",
    (str, int): "device_ids engine_worker_queue_port",
    (str, _NONE): "speculative_model_name_or_path",
    (dict, str, _NONE): "early_stop_config graph_optimization_config routing_replay_config",
}
_INERT_TYPES = {name: types for types, names in _INERT.items() for name in names.split()}
# Arguments whose other values lead to layouts that are not modelled.
_FIXED: dict[str, tuple[Any, ...]] = {
    "dynamic_load_weight": (True,),
    "eplb_config": (None, {}),
    "moe_gate_fp32": (True,),
    "plas_attention_config": (None,),
}
# With expert and tensor parallelism together, other values of these can turn sequence-parallel MoE on.
_SEQUENCE_PARALLEL_OFF = {"graph_optimization_config": None, "splitwise_role": "mixed"}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": ("bfloat16", "float16", "float32"),
    "load_choices": ("default_v1", "default"),
    "speculative_method": (None, "mtp", "ngram_match"),
}
_RANGES = {
    "tensor_parallel_size": (1, MAX_RANKS),
    "data_parallel_size": (1, MAX_RANKS),
    "trainer_degree": (0, MAX_RANKS),
    "num_nextn_predict_layers": (0, 1),
}


@dataclass(frozen=True)
class Options:
    """The settings that can change a layout, with FastDeploy's defaults."""

    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False
    dtype: str = "bfloat16"
    lm_head_fp32: bool = False
    load_choices: str = "default_v1"
    quantization: Any = None  # judged with the config, which overrides it
    enable_speculative_decoding: bool = False
    speculative_method: str | None = None
    num_nextn_predict_layers: int | None = None
    trainer_degree: int | None = None

    @property
    def expert_parallel_size(self) -> int:
        return self.tensor_parallel_size * self.data_parallel_size if self.enable_expert_parallel else 1

    @property
    def ranks(self) -> int:
        """Without expert parallelism, data-parallel replicas are separate models, and one is described."""
        return max(self.tensor_parallel_size, self.expert_parallel_size)

    @property
    def mtp(self) -> bool:
        return (self.speculative_method or ("mtp" if self.enable_speculative_decoding else None)) == "mtp"


_DEFAULTS = {field.name: field.default for field in fields(Options)}


def read_options(settings: Mapping[str, Any]) -> Options:
    """Settings that are not options are passed over; `refuse_other_settings` judges those."""
    given = {name: value for name, value in settings.items() if name in _DEFAULTS}
    for name, value in given.items():
        if value is None and _DEFAULTS[name] is None:
            continue
        if name in _CHOICES:
            _require_one_of(name, value, _CHOICES[name])
        elif name in _RANGES:
            require_in_range(name, value)
        elif isinstance(_DEFAULTS[name], bool):
            _require_type(name, value, (bool,))
    options = Options(**given)
    if options.ranks > MAX_RANKS:
        raise SnapshotError(f"the settings ask for {options.ranks:,} ranks, and the limit is {MAX_RANKS:,}")
    return options


def refuse_other_settings(settings: Mapping[str, Any]) -> None:
    """Refuse a setting that FastDeploy does not have, or whose effect is not modelled."""
    for name, value in settings.items():
        if name in _INERT_TYPES:
            _require_type(name, value, _INERT_TYPES[name])
        elif name in _FIXED:
            _require_one_of(name, value, _FIXED[name])
        elif name not in _DEFAULTS:
            close = get_close_matches(name, [*_DEFAULTS, *_FIXED, *_INERT_TYPES], n=1)
            hint = f"did you mean {close[0]}?" if close else f"those that change a layout are {', '.join(_DEFAULTS)}"
            raise SnapshotError(f"unknown setting {name!r} for the predict engine; {hint}")
    options = read_options(settings)
    if options.expert_parallel_size > 1 and options.tensor_parallel_size > 1:
        for name, default in _SEQUENCE_PARALLEL_OFF.items():
            _require_one_of(name, settings.get(name, default), (default,))


def require_in_range(name: str, value: Any) -> None:
    least, most = _RANGES[name]
    if type(value) is not int or not least <= value <= most:
        raise SnapshotError(f"setting {name} is {shown(value)}, but must be a whole number from {least} to {most:,}")


def _require_type(name: str, value: Any, types: tuple[type, ...]) -> None:
    if type(value) not in types:
        raise SnapshotError(f"setting {name} is {shown(value)}, but must be {_TYPE_NAMES[types[0]]}")


def _require_one_of(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        known = " or ".join(map(shown, choices))
        raise SnapshotError(f"setting {name} is {shown(value)}, but a layout can be predicted only for {known}")
