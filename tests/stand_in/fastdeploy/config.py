"""`fd_config`, from the arguments of RolloutModelConfig."""

import json
from pathlib import Path
from types import SimpleNamespace

import paddle
from paddle import distributed

from fastdeploy import ERA


def initialize(given):
    if ERA != "old" and given["quantization"] == "None":
        raise ValueError("unknown quantization method None")
    if given["speculative_method"] and given["speculative_model_name_or_path"] == "":
        raise FileNotFoundError("the draft model's folder cannot be listed")
    if ERA != "old" and given["max_num_batched_tokens"] < given["max_model_len"]:  # FastDeploy asks this off a GPU
        raise AssertionError("max_num_batched_tokens should be larger than or equal to max_model_len")
    folder, size = given["model_name_or_path"], given["tensor_parallel_size"]
    rank = given.get("local_rank", 0)  # fleet is not asked
    replicas = given.get("data_parallel_size", 1)
    expert_size = size * replicas if given["enable_expert_parallel"] else 1
    first = rank // size * size
    distributed.new_group(range(first, first + size))  # a collective, so every rank must get here
    paddle.set_default_dtype(given["dtype"])
    return SimpleNamespace(
        model_config=SimpleNamespace(
            **json.loads(Path(folder, "config.json").read_text(encoding="utf-8")),
            **{"model_name_or_path" if ERA == "old" else "model": folder},
            quantization=None if given["quantization"] == "None" else given["quantization"],
        ),
        parallel_config=SimpleNamespace(
            tensor_parallel_size=size,
            tensor_parallel_rank=rank % size,
            data_parallel_size=replicas,
            data_parallel_rank=rank // size,
            enable_expert_parallel=given["enable_expert_parallel"],
            expert_parallel_size=expert_size,
            expert_parallel_rank=rank % expert_size,
        ),
        speculative_config=SimpleNamespace(method=given["speculative_method"]),
        load_config=SimpleNamespace(load_choices=given.get("load_choices", "default")),
    )
