"""Which layers have experts, what maps to what, and FastDeploy's quirks in both."""

import pytest

from snapshot.core.specs import ParameterSpec, fused_gate_up, fused_qkv
from snapshot.engines.fastdeploy.predictor.prediction import lay_out


def layers_with(keys, suffix):
    return [int(key.split(".")[2]) for key in keys if key.endswith(suffix)]


def dangling(manifest):
    return manifest.mapping.keys() - manifest.parameters.keys()


def expert_ids(manifest, key):
    return [int(name.split(".")[5]) for name in manifest.mapping[key]]


@pytest.mark.parametrize(
    ("family", "config", "moe_layers"),
    [
        ("qwen3_moe", {"decoder_sparse_step": 2}, [1, 3, 5]),
        ("qwen3_vl_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [3]}, [1, 5]),
        ("qwen3_moe", {"num_experts": 0}, []),
        ("glm", {"first_k_dense_replace": 4}, [4, 5]),
        ("glm", {"first_k_dense_replace": 9}, []),
        ("glm", {"remove_tail_layer": True}, [1, 2, 3, 4]),
        ("glm", {"remove_tail_layer": 3}, [1, 2]),
        ("ernie", {"moe_layer_start_index": ...}, [0, 1, 2, 3, 4, 5]),
        ("ernie", {"moe_layer_start_index": 3, "moe_layer_end_index": 4, "moe_layer_interval": 2}, [3, 4, 5]),
    ],
)
def test_which_layers_have_experts(models, family, config, moe_layers):
    manifest = models.predict(family, 1, {"num_hidden_layers": 6, **config})
    assert layers_with(manifest.parameters, "mlp.experts.down_proj_weight") == moe_layers
    dense = layers_with(manifest.parameters, "mlp.down_proj.weight")
    assert sorted(dense + moe_layers) == layers_with(manifest.parameters, "input_layernorm.weight")


@pytest.mark.parametrize(("family", "root"), [("qwen2", "qwen2"), ("qwen3", "model"), ("qwen2_5_vl", "model")])
def test_dense_qwen_renames_three_kinds_of_key(models, family, root):
    mapping = models.predict(family, 1, {"num_hidden_layers": 1}).mapping
    assert {key: name for key, name in mapping.items() if key != name} == {
        "lm_head.linear.weight": "lm_head.weight",
        f"{root}.embed_tokens.embeddings.weight": f"{root}.embed_tokens.weight",
        f"{root}.layers.0.mlp.up_gate_proj.weight": f"{root}.layers.0.mlp.gate_up_fused_proj.weight",
    }


def test_qwen3_moe_maps_experts_in_dense_layers_and_a_bias_that_it_lacks(models):
    config = {"num_hidden_layers": 2, "mlp_only_layers": [0], "moe_use_aux_free": True}
    manifest = models.predict("qwen3_moe", 1, config)
    assert dangling(manifest) == {
        "model.layers.0.mlp.gate.weight",
        "model.layers.0.mlp.experts.up_gate_proj_weight",
        "model.layers.0.mlp.experts.down_proj_weight",
        "model.layers.0.mlp.experts.gate_correction_bias",
        "model.layers.1.mlp.experts.gate_correction_bias",
    }
    assert manifest.mapping["model.layers.0.mlp.up_gate_proj.weight"] == "model.layers.0.mlp.up_gate_proj.weight"


def test_ernie_has_a_correction_bias_only_with_aux_free(models):
    key = "ernie.layers.1.mlp.experts.gate_correction_bias"
    assert models.predict("ernie").mapping[key] == "ernie.layers.1.mlp.moe_statics.e_score_correction_bias"
    without = models.predict("ernie", 1, {"moe_use_aux_free": ...})
    assert key not in without.parameters.keys() | without.mapping.keys()


def test_ernie_takes_other_spellings_as_fastdeploy_does(models):
    assert models.predict("ernie", 1, {"moe_num_experts": ..., "n_routed_experts": 12}) == models.predict("ernie")
    null = models.predict("ernie", 1, {"moe_num_shared_experts": None, "n_shared_experts": 2})
    assert null == models.predict("ernie")
    absent = models.predict("ernie", 1, {"moe_num_shared_experts": ..., "n_shared_experts": 2})
    assert not any("shared_experts" in key for key in absent.parameters)


def test_glms_bias_is_one_tensor_with_two_names_of_which_one_is_mapped(models):
    manifest = models.predict("glm", 1, {"num_hidden_layers": 2})
    alias, bias = "model.layers.1.mlp.experts.gate_correction_bias", "model.layers.1.mlp.gate.e_score_correction_bias"
    assert {key: item.same_as for key, item in manifest.parameters.items() if item.same_as} == {bias: alias}
    assert manifest.parameters.keys() - manifest.mapping.keys() == {alias}


def test_the_drafts_rules_name_layer_1_at_any_depth(models):
    config = {"num_hidden_layers": 5, "first_k_dense_replace": 3}
    manifest = models.predict("glm", 1, config, enable_speculative_decoding=True)
    assert {key.removeprefix("model.layers.1.") for key in dangling(manifest)} == {
        *("eh_proj.weight", "enorm.weight", "hnorm.weight", "shared_head.head.weight", "shared_head.norm.weight"),
        *("mlp.gate.weight", "mlp.gate.e_score_correction_bias"),
        *("mlp.experts.up_gate_proj_weight", "mlp.experts.down_proj_weight"),
    }
    assert models.predict("glm", 1, config, speculative_method="mtp", num_nextn_predict_layers=1) == manifest


@pytest.mark.parametrize(
    ("size", "degree", "text"),
    [
        (1, None, [0, 1, 2, 3, 4, 5, 6, 7]),
        (2, None, [0, 1, 2, 3, 8, 9, 10, 11]),
        (2, 4, [0, 1, 4, 5, 8, 9, 12, 13]),
        (1, 8, [0, 2, 4, 6, 8, 10, 12, 14]),
        (1, 3, [0, 1, 4, 5, 8, 9, 12, 13]),
    ],
)
def test_trainer_degree_interleaves_text_and_image_experts(models, size, degree, text):
    manifest = models.predict("ernie_vl", size, trainer_degree=degree)
    assert expert_ids(manifest, "ernie.layers.2.mlp.text_fused_moe.experts.down_proj_weight") == text
    image = expert_ids(manifest, "ernie.layers.2.mlp.image_fused_moe.experts.up_gate_proj_weight")
    assert image == [expert for expert in range(16) if expert not in text]


def test_ernie_vl_builds_its_end_layer_but_does_not_map_it(models):
    config = {"num_hidden_layers": 5, "moe_layer_start_index": [1, 2], "moe_layer_end_index": [3, 3]}
    manifest = models.predict("ernie_vl", 1, config)
    assert layers_with(manifest.parameters, "text_fused_moe.gate.weight") == [1, 2, 3]
    assert layers_with(manifest.parameters, "image_fused_moe.gate.weight") == [2, 3]
    assert layers_with(manifest.parameters, "image_fused_moe.down_proj.weight") == [1]
    assert layers_with(manifest.parameters, "mlp.down_proj.weight") == [0, 4]
    last = "ernie.layers.3.mlp.text_fused_moe.experts.down_proj_weight"
    assert manifest.mapping[last] == last


def test_text_config_fills_in_for_the_top_level(models, family):
    nested = {name: value for name, value in models.config(family).items() if name != "architectures"}
    top = {**dict.fromkeys(nested, ...), "text_config": {**nested, "num_hidden_layers": 9}, "num_hidden_layers": 3}
    assert models.predict(family, 2, top) == models.predict(family, 2)


def test_roles_say_how_a_tensor_is_made(models):
    roles = lay_out(models.recipe("qwen3_moe", 2, quantization="block_wise_fp8")).described()
    stack = "model.layers.0.mlp.experts.up_gate_proj_weight"
    assert roles[stack] == ParameterSpec(
        "linear",
        (48, 112),
        split_axis=1,
        fused=fused_gate_up(56),
        transposed=True,
        experts=12,
        quantization="block_wise_fp8",
        block=(128, 128),
        scale_key=f"{stack}_scale_inv",
        dtype="float8_e4m3fn",
    )
    assert (roles[f"{stack}_scale_inv"].kind, roles[f"{stack}_scale_inv"].weight_key) == ("scale", stack)
    assert roles["model.layers.0.self_attn.qkv_proj.weight"].fused == fused_qkv(heads=8, kv_heads=2, head_dim=10)


def test_describe_knows_older_names_and_passes_over_settings_of_a_newer_fastdeploy(models):
    recipe = models.recipe("qwen3", environment={"FD_NEW_SWITCH": "1"}, a_new_setting=1)
    assert lay_out(recipe).described()["model.layers.0.self_attn.k_norm.weight"].full_shape == (10,)
    assert "model.layers.0.self_attn.k_norm.weight" not in models.predict("qwen3").parameters


def test_only_the_row_bias_of_fastdeploys_own_linear_is_divided(models, family):
    divided = {key for key, role in lay_out(models.recipe(family, 2)).described().items() if role.divided}
    expected = {"visual.blocks.0.mlp.down_proj.bias", "visual.blocks.1.mlp.down_proj.bias"}
    assert divided == (expected if family == "qwen2_5_vl" else set())


def test_roles_mark_towers_and_the_routers_that_paddleformers_turns(models, family):
    for key, role in lay_out(models.recipe(family, 2, quantization="wint8")).described().items():
        assert role.tower == key.startswith(("visual.", "vision_model.", "resampler_model.")), key
        assert role.trainer_out_in == (family == "glm" and key.endswith(".gate.weight")), key


def test_an_unfused_vision_mlp_is_described_where_the_capture_has_one(models):
    recipe, mlp = models.recipe("qwen2_5_vl", 2, quantization="wint8"), "visual.blocks.0.mlp"
    keys = [f"{mlp}.{name}_proj.{part}" for name in ("gate", "up", "down") for part in ("weight", "bias")]
    roles = lay_out(recipe, keys=keys).described()
    assert [key for key in roles if key.startswith(mlp)] == keys
    assert roles[f"{mlp}.down_proj.weight"] == ParameterSpec(
        "linear", (72, 32), split_axis=0, dtype="bfloat16", tower=True
    )
    assert not roles[f"{mlp}.down_proj.bias"].divided
    assert [lay_out(recipe, keys=keys).mapping()[key] for key in keys] == keys
