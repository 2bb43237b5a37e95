import json

import pytest

from snapshot.core.manifest import Recipe
from snapshot.engines.fastdeploy.predictor.prediction import predict
from support import ROOT

# Every dimension differs from the others, so that a mix-up of two shows in a shape.
TEXT = {
    "dtype": "bfloat16",
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "vocab_size": 1000,
    "hidden_act": "silu",
}
QWEN_MOE = {"num_experts": 12, "moe_intermediate_size": 56, "decoder_sparse_step": 1, "num_experts_per_tok": 2}
TOWER = {"depth": 2, "hidden_size": 32, "num_heads": 8, "patch_size": 7}
QWEN_TOWER = {**TOWER, "intermediate_size": 72, "out_hidden_size": 48, "temporal_patch_size": 2}
QWEN3_TOWER = {
    **QWEN_TOWER,
    "in_channels": 3,
    "spatial_merge_size": 3,
    "num_position_embeddings": 25,
    "deepstack_visual_indexes": [0, 1],
}
SMALL = {
    "qwen2": ("Qwen2ForCausalLM", {"head_dim": 6}),
    "qwen3": ("Qwen3ForCausalLM", {}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", QWEN_MOE),
    "qwen2_5_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {"head_dim": 6, "vision_config": {**QWEN_TOWER, "in_chans": 3}},
    ),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", {"vision_config": QWEN3_TOWER}),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", {**QWEN_MOE, "vision_config": QWEN3_TOWER}),
    "glm": (
        "Glm4MoeForCausalLM",
        {
            "attention_bias": True,
            "use_qk_norm": False,
            "first_k_dense_replace": 1,
            "n_routed_experts": 12,
            "n_shared_experts": 1,
            "num_experts_per_tok": 2,
            "n_group": 1,
            "topk_group": 1,
            "routed_scaling_factor": 1.0,
            "moe_intermediate_size": 56,
        },
    ),
    "ernie": (
        "Ernie4_5_MoeForCausalLM",
        {
            "moe_num_experts": 12,
            "moe_num_shared_experts": 2,
            "moe_intermediate_size": 56,
            "moe_layer_start_index": 1,
            "moe_use_aux_free": True,
            "moe_k": 2,
        },
    ),
    "ernie_vl": (
        "Ernie4_5_VLMoeForConditionalGeneration",
        {
            "moe_num_experts": [8, 8],
            "moe_num_shared_experts": 2,
            "moe_intermediate_size": [56, 24],
            "moe_layer_start_index": [1, 1],
            "moe_use_aux_free": True,
            "moe_k": 2,
            "spatial_conv_size": 2,
            "temporal_conv_size": 3,
            "vision_config": {**TOWER, "embed_dim": 32, "mlp_ratio": 2.5, "in_channels": 3},
        },
    ),
}


class Models:
    """Small configs of every family. In a change to one, `...` removes the field."""

    def config(self, family, **changes):
        architecture, fields = SMALL[family]
        config = {"architectures": [architecture], **TEXT, **fields, **changes}
        return {name: value for name, value in config.items() if value is not ...}

    def recipe(self, family, size=1, config=None, environment=None, **settings):
        settings = {"tensor_parallel_size": size, **settings}
        return Recipe(self.config(family, **config or {}), settings, environment or {})

    def predict(self, *arguments, **keywords):
        return predict(self.recipe(*arguments, **keywords))

    def example(self, name):
        return json.loads((ROOT / "examples" / "models" / name / "config.json").read_text())


@pytest.fixture(scope="session")
def models():
    return Models()


@pytest.fixture(scope="session", params=SMALL)
def family(request):
    return request.param
