"""Configs of a few thousand weights, with the features that change how a loader cuts them."""

import json

_COMMON = {
    "torch_dtype": "bfloat16",
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 200,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROUTED = {"moe_intermediate_size": 48, "num_experts_per_tok": 2}
_DEEPSEEK_MOE = {
    **_ROUTED,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
}


def _config(architecture, model_type, **fields):
    return {"architectures": [architecture], "model_type": model_type, **_COMMON, **fields}


QWEN2 = _config("Qwen2ForCausalLM", "qwen2", num_key_value_heads=1, tie_word_embeddings=True)
QWEN3 = _config("Qwen3ForCausalLM", "qwen3")
GEMMA2 = _config(
    "Gemma2ForCausalLM", "gemma2", tie_word_embeddings=True, hidden_act="gelu_pytorch_tanh", query_pre_attn_scalar=32
)
PHI3 = _config("Phi3ForCausalLM", "phi3", original_max_position_embeddings=256)
LLAMA = _config("LlamaForCausalLM", "llama")
QWEN3_MOE = _config(
    "Qwen3MoeForCausalLM", "qwen3_moe", num_experts=4, decoder_sparse_step=1, mlp_only_layers=[], **_ROUTED
)
QWEN3_MOE_FP8 = QWEN3_MOE | {
    "hidden_size": 256,
    "head_dim": 128,
    "moe_intermediate_size": 256,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"],
    },
}
GLM = _config(
    "Glm4MoeForCausalLM",
    "glm4_moe",
    attention_bias=True,
    use_qk_norm=False,
    num_nextn_predict_layers=1,
    **_DEEPSEEK_MOE,
)
ERNIE = _config(
    "Ernie4_5_MoeForCausalLM",
    "ernie4_5_moe",
    moe_intermediate_size=48,
    moe_num_experts=4,
    moe_num_shared_experts=2,
    moe_k=2,
    moe_layer_start_index=1,
    moe_layer_end_index=1,
    moe_layer_interval=1,
    moe_use_aux_free=True,
    tie_word_embeddings=True,
)
DEEPSEEK = _config(
    "DeepseekV3ForCausalLM",
    "deepseek_v3",
    q_lora_rank=32,
    kv_lora_rank=512,
    qk_nope_head_dim=16,
    qk_rope_head_dim=64,
    v_head_dim=16,
    num_key_value_heads=4,
    head_dim=64,
    topk_method="noaux_tc",
    scoring_func="sigmoid",
    moe_layer_freq=1,
    **_DEEPSEEK_MOE,
)
QWEN2_5_VL = _config(
    "Qwen2_5_VLForConditionalGeneration",
    "qwen2_5_vl",
    rope_scaling={"type": "mrope", "mrope_section": [4, 6, 6]},
    vision_config={
        "depth": 2,
        "hidden_size": 64,
        "intermediate_size": 48,
        "out_hidden_size": 128,
        "num_heads": 2,
        "in_chans": 3,
        "patch_size": 2,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
        "window_size": 8,
        "hidden_act": "silu",
        "fullatt_block_indexes": [1],
    },
)
GPT_OSS = _config(
    "GptOssForCausalLM",
    "gpt_oss",
    intermediate_size=128,  # as in the published models, `down_proj` is square
    head_dim=64,
    num_local_experts=4,
    num_experts_per_tok=2,
    max_position_embeddings=131072,
)
GEMMA3 = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "mm_tokens_per_image": 4,
    "text_config": _COMMON | {"tie_word_embeddings": True, "hidden_act": "gelu_pytorch_tanh"},
    "vision_config": {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 56,
        "patch_size": 14,
        "vision_use_head": False,
    },
}

# vLLM builds the rest only on its CUDA platform, whose attention kernels take only the published sizes of a head.
GPT_OSS_MXFP4 = GPT_OSS | {
    "intermediate_size": 224,
    "num_key_value_heads": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}
NEMOTRON_H = _config(
    "NemotronHForCausalLM",
    "nemotron_h",
    num_hidden_layers=3,
    hybrid_override_pattern="ME*",
    mamba_num_heads=4,
    mamba_head_dim=64,
    n_groups=2,
    ssm_state_size=16,
    mlp_hidden_act="relu2",
    moe_shared_expert_intermediate_size=64,
    **_DEEPSEEK_MOE,
)
_MLA = {"qk_nope_head_dim": 128, "v_head_dim": 128, "moe_intermediate_size": 256, "hidden_size": 256}
GLM_DSA = DEEPSEEK | _MLA | {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa"}
_INT4 = {"num_bits": 4, "group_size": 32, "strategy": "group", "symmetric": True, "type": "int"}
KIMI_K25 = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "model_type": "kimi_k25",
    "torch_dtype": "bfloat16",
    "tie_word_embeddings": False,
    "projection_hidden_size": 64,
    "vision_config": {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2},
    "text_config": {
        **DEEPSEEK,
        **_MLA,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
            "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
        },
    },
}
DEEPSEEK_V4 = _config(
    "DeepseekV4ForCausalLM",
    "deepseek_v4",
    hidden_size=256,
    head_dim=512,
    qk_rope_head_dim=64,
    num_key_value_heads=1,
    q_lora_rank=128,
    o_lora_rank=128,
    o_groups=2,
    n_routed_experts=4,
    intermediate_size=256,
    num_experts_per_tok=2,
    moe_intermediate_size=256,
    n_shared_experts=1,
    num_hash_layers=1,
    index_n_heads=64,
    index_head_dim=128,
    index_topk=512,
    compress_ratios=[4, 128],
    topk_method="noaux_tc",
    expert_dtype="fp4",
    quantization_config={
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
)


def model_folder(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
