"""The GLM whose values the benchmarks compare. With six layers it takes 2 GB."""

CONFIG = {
    "architectures": ["Glm4MoeForCausalLM"],
    "torch_dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 32000,
    "attention_bias": False,
    "use_qk_norm": False,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 768,
    "n_routed_experts": 32,
    "n_shared_experts": 1,
}
