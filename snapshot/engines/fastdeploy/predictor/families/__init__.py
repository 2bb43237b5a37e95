"""The model families, by the first name in config.json's `architectures`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from snapshot.engines.fastdeploy.predictor.families import ernie, ernie_vl, glm, qwen, qwen_vl
from snapshot.engines.fastdeploy.predictor.layout import Layout
from snapshot.engines.fastdeploy.predictor.names import Names


class Family(NamedTuple):
    tensors: Callable[[Layout], None]  # adds every tensor to the layout
    mapping: Callable[[Layout], Names]  # the training names of a layout that has its tensors
    has_baseline: bool = False  # the tests hold its names against a baseline that FastDeploy recorded


FAMILIES = {
    "Ernie4_5_MoeForCausalLM": Family(ernie.tensors, ernie.mapping),
    "Ernie4_5_VLMoeForConditionalGeneration": Family(ernie_vl.tensors, ernie_vl.mapping, has_baseline=True),
    "Glm4MoeForCausalLM": Family(glm.tensors, glm.mapping, has_baseline=True),
    "Qwen2ForCausalLM": Family(qwen.qwen2, qwen.qwen2_mapping),
    "Qwen2_5_VLForConditionalGeneration": Family(qwen_vl.qwen2_5_vl, qwen.dense_mapping),
    "Qwen3ForCausalLM": Family(qwen.qwen3, qwen.dense_mapping),
    "Qwen3MoeForCausalLM": Family(qwen.qwen3_moe, qwen.moe_mapping),
    "Qwen3VLForConditionalGeneration": Family(qwen_vl.qwen3_vl, qwen.dense_mapping, has_baseline=True),
    "Qwen3VLMoeForConditionalGeneration": Family(qwen_vl.qwen3_vl_moe, qwen.moe_mapping),
}

# FastDeploy serves these, but has no RL class for them.
WITHOUT_RL_CLASS = ("Ernie4_5_ForCausalLM", "Ernie4_5ForCausalLM")
