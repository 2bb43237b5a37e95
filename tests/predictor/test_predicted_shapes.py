"""Shapes, dtypes and placements, worked out by hand from the small configs of conftest.py."""

import pytest

from snapshot.core.manifest import Parameter

BF16, F32, FP8 = "bfloat16", "float32", "float8_e4m3fn"
WHOLE, ROWS, COLUMNS, LAST_OF_THREE = "replicated", "split:0", "split:1", "split:2"
TORCH = {"dtype": ..., "torch_dtype": "bfloat16"}


def under(manifest, prefix):
    found = {key: item for key, item in manifest.parameters.items() if key.startswith(prefix)}
    return {key.removeprefix(prefix): (item.shape, item.dtype, item.placement) for key, item in found.items()}


def shapes(manifest, prefix):
    return {key: shape for key, (shape, _, _) in under(manifest, prefix).items()}


def test_a_whole_glm_moe_layer(models):
    assert under(models.predict("glm", 2, {"use_qk_norm": True}), "model.layers.1.") == {
        "input_layernorm.weight": ((48,), BF16, WHOLE),
        "post_attention_layernorm.weight": ((48,), BF16, WHOLE),
        "self_attn.qkv_proj.weight": ((48, 60), BF16, COLUMNS),  # 4 q heads, 1 k, 1 v, of 10 each
        "self_attn.qkv_proj.bias": ((60,), BF16, ROWS),
        "self_attn.o_proj.weight": ((40, 48), BF16, ROWS),
        "self_attn.qk_norm.q_norm.weight": ((10,), BF16, WHOLE),
        "self_attn.qk_norm.k_norm.weight": ((10,), BF16, WHOLE),
        "mlp.gate.weight": ((48, 12), F32, WHOLE),
        "mlp.gate.e_score_correction_bias": ((1, 12), F32, WHOLE),
        "mlp.experts.gate_correction_bias": ((1, 12), F32, WHOLE),
        "mlp.experts.up_gate_proj_weight": ((12, 48, 56), BF16, LAST_OF_THREE),
        "mlp.experts.down_proj_weight": ((12, 28, 48), BF16, COLUMNS),
        "mlp.shared_experts.up_gate_proj.weight": ((48, 56), BF16, COLUMNS),
        "mlp.shared_experts.down_proj.weight": ((28, 48), BF16, ROWS),
    }


@pytest.mark.parametrize(("size", "width"), [(1, 120), (2, 60), (4, 40), (8, 30)])
def test_kv_heads_are_replicated_when_ranks_outnumber_them(models, size, width):
    assert shapes(models.predict("qwen3", size), "model.layers.0.self_attn.qkv_proj.") == {"weight": (48, width)}


def test_head_dim_defaults_to_an_even_share_of_the_hidden_size(models):
    found = shapes(models.predict("qwen3", 1, {"head_dim": ...}), "model.layers.0.self_attn.")
    assert (found["qkv_proj.weight"], found["qk_norm.q_norm.weight"]) == ((48, 72), (6,))


def test_qwen2_sizes_its_output_projection_by_the_hidden_size(models):
    assert shapes(models.predict("qwen2", 2, {"head_dim": 10}), "qwen2.layers.0.self_attn.") == {
        "qkv_proj.weight": (48, 60),
        "qkv_proj.bias": (60,),
        "o_proj.weight": (24, 48),
    }


@pytest.mark.parametrize(
    ("vocabulary", "size", "embedding_rows", "head_columns"),
    [(1024, 2, 512, 512), (1000, 1, 1024, 1000), (1000, 2, 512, 500), (1001, 2, 512, 512), (1025, 4, 272, 272)],
)
def test_the_embedding_is_always_padded_and_the_head_only_if_it_must(
    models, vocabulary, size, embedding_rows, head_columns
):
    found = shapes(models.predict("qwen3", size, {"vocab_size": vocabulary}), "")
    assert found["model.embed_tokens.embeddings.weight"] == (embedding_rows, 48)
    assert found["lm_head.linear.weight"] == (48, head_columns)


def test_a_tied_head_is_a_tensor_of_its_own(models):
    manifest = models.predict("qwen3", 1, {"tie_word_embeddings": True})
    assert manifest.parameters["lm_head.linear.weight"] == Parameter((48, 1000), BF16, WHOLE)


def test_the_dtype_comes_from_the_setting_and_not_the_config(models):
    assert {item.dtype for item in models.predict("qwen3", 1, {"dtype": "float16"}).parameters.values()} == {BF16}
    found = models.predict("qwen3_moe", dtype="float16").parameters
    assert {(key.endswith(".gate.weight"), item.dtype) for key, item in found.items()} == {
        (True, F32),
        (False, "float16"),
    }


@pytest.mark.parametrize(
    ("config", "setting", "dtype"),
    [
        ({}, True, F32),
        ({"lm_head_fp32": True}, False, F32),
        ({"lm_head_fp32": False}, True, BF16),
        ({"text_config": {"lm_head_fp32": True}}, False, BF16),
    ],
)
def test_lm_head_fp32(models, config, setting, dtype):
    assert models.predict("qwen3", 1, config, lm_head_fp32=setting).parameters["lm_head.linear.weight"].dtype == dtype


@pytest.mark.parametrize(
    ("config", "environment", "loader", "flipped"),
    [
        (TORCH, {}, "default_v1", False),
        (TORCH, {}, "default", True),
        (TORCH, {"FD_MOE_BACKEND": "Marlin"}, "default_v1", True),
        ({}, {}, "default", False),
        ({}, {"FD_FOR_TORCH_MODEL_FORMAT": "1"}, "default", True),
        ({}, {"FD_FOR_TORCH_MODEL_FORMAT": "0"}, "default", False),
        ({"transformers_version": "4.56.0"}, {}, "default", False),
        ({"transformers_version": "4.57.0.dev0"}, {}, "default", True),
    ],
)
def test_only_the_old_loader_leaves_torch_matrices_out_in(models, config, environment, loader, flipped):
    found = under(models.predict("qwen3_vl_moe", 2, config, environment, load_choices=loader), "")
    names = ("self_attn.o_proj.weight", "mlp.gate.weight", "mlp.experts.down_proj_weight")
    assert [found[f"model.layers.0.{name}"] for name in names] == (
        [((48, 40), BF16, COLUMNS), ((12, 48), F32, WHOLE), ((12, 48, 28), BF16, LAST_OF_THREE)]
        if flipped
        else [((40, 48), BF16, ROWS), ((48, 12), F32, WHOLE), ((12, 28, 48), BF16, COLUMNS)]
    )
    assert found["lm_head.linear.weight"][0] == (48, 500)
    assert found["visual.blocks.0.attn.proj.weight"][0] == (16, 32)


@pytest.mark.parametrize(("size", "replicas", "experts"), [(2, 1, 6), (1, 4, 3), (2, 3, 2)])
def test_expert_parallelism_gives_each_rank_whole_experts(models, size, replicas, experts):
    manifest = models.predict("qwen3_moe", size, enable_expert_parallel=True, data_parallel_size=replicas)
    assert len(manifest.views) == size * replicas
    assert under(manifest, "model.layers.0.mlp.") == {
        "gate.weight": ((48, 12), F32, WHOLE),
        "experts.up_gate_proj_weight": ((experts, 48, 112), BF16, ROWS),
        "experts.down_proj_weight": ((experts, 56, 48), BF16, ROWS),
    }
    assert manifest.parameters["model.layers.0.self_attn.o_proj.weight"].shape == (80 // size, 48)
    assert len(manifest.rank(1).mapping["model.layers.0.mlp.experts.down_proj_weight"]) == 12


def test_data_parallelism_alone_changes_nothing(models):
    assert models.predict("qwen3_moe", 2, data_parallel_size=4) == models.predict("qwen3_moe", 2)


@pytest.mark.parametrize(("method", "packing"), [("wint8", 1), ("wint4", 2)])
def test_weight_only_quantization(models, method, packing):
    manifest = models.predict("qwen3_moe", 2, quantization=method)
    found = under(manifest, "model.layers.0.")
    assert {key: value for key, value in found.items() if "norm" not in key} == {
        "self_attn.qkv_proj.weight": ((60 // packing, 48), "int8", ROWS),
        "self_attn.qkv_proj.weight_scale": ((60,), BF16, ROWS),
        "self_attn.o_proj.weight": ((48 // packing, 40), "int8", COLUMNS),
        "self_attn.o_proj.weight_scale": ((48,), BF16, WHOLE),
        "mlp.gate.weight": ((48, 12), F32, WHOLE),
        "mlp.experts.up_gate_proj_weight": ((12, 56 // packing, 48), "int8", COLUMNS),
        "mlp.experts.up_gate_proj_weight_scale": ((12, 56), BF16, COLUMNS),
        "mlp.experts.down_proj_weight": ((12, 48 // packing, 28), "int8", LAST_OF_THREE),
        "mlp.experts.down_proj_weight_scale": ((12, 48), BF16, WHOLE),
    }
    assert manifest.parameters["lm_head.linear.weight"] == Parameter((48, 500), BF16, COLUMNS)


def test_fp8_has_a_scale_for_every_block_that_is_begun(models):
    config = {**TORCH, "quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 32]}}
    found = under(models.predict("qwen3_moe", 2, config), "model.layers.0.")
    assert {key: value for key, value in found.items() if "o_proj" in key or "up_gate" in key} == {
        "self_attn.o_proj.weight": ((48, 40), FP8, COLUMNS),
        "self_attn.o_proj.weight_scale_inv": ((3, 2), F32, COLUMNS),
        "mlp.experts.up_gate_proj_weight": ((12, 56, 48), FP8, COLUMNS),
        "mlp.experts.up_gate_proj_weight_scale_inv": ((12, 4, 2), F32, COLUMNS),
    }


def test_fp8_blocks_are_128_by_default(models):
    manifest = models.predict("qwen3", 1, {"intermediate_size": 129}, quantization="block_wise_fp8")
    assert manifest.parameters["model.layers.0.mlp.up_gate_proj.weight_scale_inv"].shape == (3, 1)


def test_wint4_on_ernie_packs_only_the_routed_experts(models):
    manifest = models.predict("ernie", quantization="wint4")
    found = shapes(manifest, "ernie.layers.1.mlp.")
    assert (found["shared_experts.down_proj.weight"], found["experts.down_proj_weight"]) == ((48, 112), (12, 24, 56))
    mixed = {"quantization": "mix_quant", "dense_quant_type": "wint8", "moe_quant_type": "wint4"}
    assert models.predict("ernie", 1, {"quantization_config": mixed}) == manifest
    assert models.predict("ernie", quantization='{"quantization": "wint4"}') == manifest
    from_config = models.predict("ernie", 1, {"quantization_config": {"quantization": "wint4"}})
    assert shapes(from_config, "ernie.layers.1.mlp.")["shared_experts.down_proj.weight"] == (24, 112)


@pytest.mark.parametrize(
    ("pattern", "spared"),
    [
        ("model.layers.1.self_attn.o_proj", {"1.self_attn.o_proj"}),
        ("model.layers.1.self_attn", {"1.self_attn.o_proj", "1.self_attn.qkv_proj"}),
        ("*.[02].self_attn.qkv_proj", {"0.self_attn.qkv_proj", "2.self_attn.qkv_proj"}),
        ("model.layers.1.self", set()),
        ("model.layers.*.mlp", set()),  # routed experts do not consult the list
    ],
)
def test_modules_to_not_convert(models, pattern, spared):
    config = {"quantization_config": {"quantization": "wint8", "modules_to_not_convert": [pattern]}}
    found = under(models.predict("qwen3_moe", 1, config), "model.layers.")
    unquantized = {key for key, (_, dtype, _) in found.items() if dtype == BF16 and key.endswith("weight")}
    assert {key.removesuffix(".weight") for key in unquantized if "proj" in key} == spared


def test_qwen2_5_vision_tower(models):
    found = shapes(models.predict("qwen2_5_vl", 2, quantization="wint8"), "visual.")
    assert {key: shape for key, shape in found.items() if not key.startswith("blocks.1.")} == {
        "patch_embed.proj.weight": (32, 3, 2, 7, 7),
        "blocks.0.norm1.weight": (32,),
        "blocks.0.norm2.weight": (32,),
        "blocks.0.attn.qkv.weight": (32, 48),
        "blocks.0.attn.qkv.bias": (48,),
        "blocks.0.attn.proj.weight": (16, 32),
        "blocks.0.attn.proj.bias": (32,),
        "blocks.0.mlp.up_gate_proj.weight": (72, 32),
        "blocks.0.mlp.up_gate_proj.weight_scale": (72,),
        "blocks.0.mlp.up_gate_proj.bias": (72,),
        "blocks.0.mlp.down_proj.weight": (32, 36),
        "blocks.0.mlp.down_proj.weight_scale": (32,),
        "blocks.0.mlp.down_proj.bias": (32,),
        "merger.ln_q.weight": (32,),
        "merger.mlp.0.weight": (128, 128),
        "merger.mlp.0.bias": (128,),
        "merger.mlp.2.weight": (128, 48),
        "merger.mlp.2.bias": (48,),
    }


@pytest.mark.parametrize(
    ("loader", "up_gate", "down"), [("default_v1", (32, 72), (36, 32)), ("default", (72, 32), (32, 36))]
)
def test_of_qwen2_5s_tower_only_the_mlp_follows_the_torch_format(models, loader, up_gate, down):
    found = shapes(models.predict("qwen2_5_vl", 2, TORCH, load_choices=loader), "visual.blocks.0.")
    assert (found["mlp.up_gate_proj.weight"], found["mlp.down_proj.weight"]) == (up_gate, down)
    assert found["attn.proj.weight"] == (16, 32)


@pytest.mark.parametrize(
    ("family", "pattern", "key", "dtype"),
    [
        ("qwen2_5_vl", "visual", "visual.blocks.1.mlp.down_proj.weight", BF16),
        ("qwen2_5_vl", "visual.block.1.mlp", "visual.blocks.1.mlp.down_proj.weight", BF16),
        ("qwen2_5_vl", "visual.blocks.1.mlp", "visual.blocks.1.mlp.down_proj.weight", "int8"),
        ("glm", "model.layers.0.self_attn", "model.layers.0.mtp_block.self_attn.o_proj.weight", BF16),
        ("ernie_vl", "ernie.layers.1.mlp.down_proj", "ernie.layers.1.mlp.image_fused_moe.down_proj.weight", BF16),
    ],
)
def test_modules_to_not_convert_goes_by_fastdeploys_name_for_a_layer(models, family, pattern, key, dtype):
    table = {"quantization": "wint8", "modules_to_not_convert": [pattern]}
    config = {"quantization_config": table, "moe_layer_start_index": [1, 2]}
    assert models.predict(family, 1, config, enable_speculative_decoding=True).parameters[key].dtype == dtype


def test_qwen3_mergers(models):
    manifest = models.predict("qwen3_vl", 2)
    linears = {
        "linear_fc1.weight": (288, 144),
        "linear_fc1.bias": (144,),
        "linear_fc2.weight": (144, 48),
        "linear_fc2.bias": (48,),
    }
    assert shapes(manifest, "visual.merger.") == {"norm.weight": (32,), "norm.bias": (32,), **linears}
    deepstack = shapes(manifest, "visual.deepstack_merger_list.1.")
    assert deepstack == {"norm.weight": (288,), "norm.bias": (288,), **linears}


def test_ernie_vl_parts(models):
    expected = {
        "vision_model.patch_embed.proj.weight": (147, 32),
        "vision_model.blocks.0.mlp.fc1.weight": (32, 40),
        "resampler_model.spatial_linear.0.weight": (64, 128),
        "resampler_model.spatial_linear.2.weight": (128, 128),
        "resampler_model.temporal_linear.0.weight": (384, 128),
        "resampler_model.mlp.weight": (128, 48),
        "resampler_model.after_norm.weight": (48,),
        "ernie.layers.1.mlp.gate_correction_bias": (2, 8),
        "ernie.layers.1.mlp.text_fused_moe.experts.down_proj_weight": (8, 28, 48),
        "ernie.layers.1.mlp.image_fused_moe.experts.down_proj_weight": (8, 12, 48),
        "ernie.layers.1.mlp.shared_experts.down_proj.weight": (56, 48),
    }
    found = shapes(models.predict("ernie_vl", 2), "")
    assert {key: found[key] for key in expected} == expected


def test_the_drafts_projection_is_split_and_never_quantized(models):
    manifest = models.predict("glm", 2, enable_speculative_decoding=True, quantization="wint8")
    assert under(manifest, "model.layers.0.eh_proj.") == {"linear.weight": ((96, 24), BF16, COLUMNS)}
    assert manifest.parameters["model.layers.0.mtp_block.self_attn.o_proj.weight"].dtype == "int8"
