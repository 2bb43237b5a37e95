"""RolloutModelConfig, with the arguments and defaults of each era that bear on a capture. None takes **kwargs."""

import inspect
import os

from fastdeploy import ERA, faults

_OLD = {
    "max_model_len": 32768,
    "tensor_parallel_size": 4,
    "dynamic_load_weight": True,
    "load_strategy": "ipc_snapshot",
    "enable_mm": False,
    "dtype": "bfloat16",
    "speculative_method": None,
    "speculative_model_name_or_path": "",
    "enable_expert_parallel": False,
    "quantization": "None",
}
_MID = _OLD | {
    "load_strategy": "meta",
    "quantization": None,
    "local_rank": 0,
    "max_num_batched_tokens": 2048,
    "data_parallel_size": 1,
    "num_nextn_predict_layers": 0,
}
_NEW = _MID | {"speculative_model_name_or_path": None, "load_choices": "default_v1", "lm_head_fp32": False}
_DEFAULTS = {"old": _OLD, "mid": _MID, "new": _NEW}[ERA]


class RolloutModelConfig:
    __signature__ = inspect.Signature(
        [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)
            for name, default in ({"model_name_or_path": inspect.Parameter.empty} | _DEFAULTS).items()
        ]
    )

    def __init__(self, *arguments, **keywords):
        passed = self.__signature__.bind(*arguments, **keywords).arguments
        self.given = _DEFAULTS | passed
        watched = ("FD_MOE_BACKEND", "FD_ENABLE_V1_UPDATE_WEIGHTS", "PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS")
        faults.record("config", arguments=passed, environment={name: os.environ.get(name) for name in watched})

    def initialize(self):
        from fastdeploy.config import initialize

        return initialize(self.given)
