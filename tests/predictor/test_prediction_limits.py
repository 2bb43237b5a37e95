"""What the predictor refuses, and what it says is unconfirmed."""

import re

import pytest

from snapshot import SnapshotError
from snapshot.core.manifest import Recipe
from snapshot.engines.fastdeploy.predictor.refusals import check_buildable
from snapshot.engines.recipes import LAYOUT_VARIABLES

TORCH = {"dtype": ..., "torch_dtype": "bfloat16"}
EXPERT_PARALLEL = {"enable_expert_parallel": True}
MTP = {"enable_speculative_decoding": True}


def quantized(**table):
    return {"quantization_config": table}


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("qwen3", {"architectures": ["LlamaForCausalLM"]}, "no RL class for the architecture LlamaForCausalLM"),
        ("qwen3", {"hidden_size": ...}, '"hidden_size" is missing'),
        ("qwen3", {"num_key_value_heads": ...}, '"num_key_value_heads" is missing'),
        ("qwen3", {"head_dim": None}, '"head_dim" is null'),
        ("qwen3", {"hidden_size": "48"}, '"hidden_size" is "48", but must be an integer'),
        ("qwen3", {"hidden_size": 48.5}, '"hidden_size" is 48.5'),
        ("qwen3", {"num_hidden_layers": True}, '"num_hidden_layers" is true'),
        ("qwen3", {"num_hidden_layers": 0}, '"num_hidden_layers" is 0'),
        ("qwen3", {"num_hidden_layers": 10**9}, "from 1 to 20,000"),
        ("qwen3", {"remove_tail_layer": 3}, "leaves none of the 3 layers"),
        ("qwen3", {"vocab_size": ..., "text_config": {"vocab_size": -1}}, '"text_config.vocab_size" is -1'),
        ("qwen3", {"text_config": "x"}, '"text_config" is "x", but must be an object'),
        ("qwen3", {"dtype": ...}, 'needs "torch_dtype"'),
        ("qwen3", {"torch_dtype": "bfloat16"}, 'both "torch_dtype" and "dtype"'),
        ("qwen3", {"transformers_version": None}, '"transformers_version" is null'),
        ("qwen3", {**TORCH, **quantized(quant_method="awq")}, '"quantization_config.quant_method" is "awq"'),
        ("qwen3", {**TORCH, **quantized(quant_method="fp8")}, '"quantization_config.weight_block_size" is missing'),
        ("qwen3", quantized(), '"quantization_config.quantization" is missing'),
        ("ernie", quantized(quantization="mix_quant", moe_quant_type="w4a8"), 'moe_quant_type" is "w4a8"'),
        ("ernie", quantized(quantization="mix_quant", kv_cache_quant_type="int8"), "kv_cache_quant_type"),
        ("ernie_vl", quantized(quantization="mix_quant", image_moe_quant_type="wint8"), "image_moe_quant_type"),
        ("qwen3_moe", {"num_experts": 10**9}, "from 0 to 65,536"),
        ("qwen3_moe", {"num_experts": 60_000, "num_hidden_layers": 99}, "limit of 1,000,000 experts"),
        ("qwen3_moe", {"mlp_only_layers": None}, '"mlp_only_layers" is null'),
        ("glm", {"use_qk_norm": "false"}, "must be true or false"),
        ("ernie", {"moe_num_experts": [64, 64]}, '"moe_num_experts" is [64, 64]'),
        ("ernie_vl", {"moe_num_experts": 64}, "a list of two integers"),
        ("ernie_vl", {"moe_layer_end_index": [10**9, 3]}, "from 0 to 20,000"),
        ("ernie_vl", {"moe_layer_end_index": 0}, 'at most "moe_layer_end_index"'),
        ("ernie_vl", {"moe_layer_end_index": 2}, '"moe_layer_start_index": [1, 1] and "moe_layer_end_index": [2, 2]'),
        ("qwen2_5_vl", {"vision_config": {"in_channels": 3}}, 'Add "in_chans": 3'),
        ("qwen3_vl", {"vision_config": ...}, '"vision_config" is missing'),
        ("qwen3_vl", {"vision_config": {}}, '"vision_config.hidden_size" is missing'),
    ],
)
def test_bad_config(models, family, config, message):
    with pytest.raises(SnapshotError, match=f"^config.json: .*{re.escape(message)}"):
        models.predict(family, 1, config)


@pytest.mark.parametrize(
    ("family", "size", "config", "settings", "message"),
    [
        ("qwen3", 3, {}, {}, 'size 3 does not divide the 8 heads of "num_attention_heads". '),
        ("qwen3", 16, {}, {}, "The heads allow these sizes: 1, 2, 4, 8"),
        ("qwen3", 3, {"num_attention_heads": 6}, {}, "neither divides nor is a multiple of the 2 heads"),
        ("qwen3_vl", 16, {"num_attention_heads": 16}, {}, 'the 8 heads of "vision_config.num_heads"'),
        ("qwen3", 2, {"intermediate_size": 81}, {}, "81, the width of model.layers.0.mlp.up_gate_proj.weight"),
        ("qwen3_moe", 2, {"moe_intermediate_size": 57}, {}, "does not divide 57"),
        ("qwen3", 6, {"num_attention_heads": 6}, {}, "1024, the padded vocabulary"),
        ("qwen3_moe", 8, {}, EXPERT_PARALLEL, "does not divide the 12 experts"),
        ("qwen3", 1, {"hidden_size": 47}, {"quantization": "wint4"}, "wint4 packs outputs in pairs"),
        ("qwen3", 0, {}, {}, "tensor_parallel_size: Expected `int` >= 1 (the value is 0)"),
        ("qwen3", "2", {}, {}, "tensor_parallel_size: Expected `int`, got `str`"),
        ("qwen3", 10**9, {}, {}, "tensor_parallel_size: Expected `int` <= 1024"),
        ("qwen3", 1, {}, {"lm_head_fp23": True}, "did you mean lm_head_fp32?"),
        ("qwen3", 1, {}, {"colour": 1}, "the predict engine has no setting 'colour'"),
        ("qwen3", 1, {}, {"lm_head_fp32": "yes"}, "lm_head_fp32: Expected `bool`"),
        ("qwen3", 1, {}, {"max_model_len": "long"}, "max_model_len: Expected `int`"),
        ("qwen3", 1, {}, {"dtype": "int8"}, "dtype: must be one of 'bfloat16', 'float16', 'float32', not 'int8'"),
        ("qwen3", 1, {}, {"quantization": "w4a8"}, "only for wint8, wint4, block_wise_fp8"),
        ("qwen3", 1, {}, {"quantization": "{oops"}, 'quantization is "{oops"'),
        ("qwen3", 1, {}, {"dynamic_load_weight": False}, "can be predicted only for true"),
        ("glm", 2, {}, {**EXPERT_PARALLEL, "graph_optimization_config": "{oops"}, "is not JSON"),
        ("qwen3", 2, {}, EXPERT_PARALLEL, "enable_expert_parallel for a model without experts"),
        ("qwen3_vl_moe", 4, {}, {**EXPERT_PARALLEL, "data_parallel_size": 3}, "world size 12 does not divide 8"),
        ("glm", 1, {"num_nextn_predict_layers": 0}, MTP, 'config.json: "num_nextn_predict_layers" is 0'),
        ("glm", 1, {}, {"speculative_method": "mtp"}, 'settings: "num_nextn_predict_layers" is 0'),
        ("ernie_vl", 1, {}, {"trainer_degree": 9}, "only 8 text experts"),
    ],
)
def test_bad_settings(models, family, size, config, settings, message):
    with pytest.raises(SnapshotError, match=re.escape(message)):
        models.predict(family, size, config, **settings)


@pytest.mark.parametrize(
    ("environment", "quantization"),
    [
        ({"FD_MOE_BACKEND": "triton"}, "wint8"),
        ({"FD_USE_BLACKWELL_GEMM": "1"}, "block_wise_fp8"),
        ({"FD_FOR_TORCH_MODEL_FORMAT": "yes"}, None),
        ({"FD_NEW_SWITCH": "1"}, None),
    ],
)
def test_an_environment_whose_layout_is_unknown_is_refused(models, environment, quantization):
    with pytest.raises(SnapshotError, match=next(iter(environment))):
        models.predict("qwen3_moe", 1, {}, environment, quantization=quantization)


def test_every_recorded_variable_is_known_and_harmless_to_a_plain_model(models):
    assert models.predict("qwen3_moe", 1, {}, dict.fromkeys(LAYOUT_VARIABLES, "1")) == models.predict("qwen3_moe")


def test_settings_that_cannot_change_a_layout_are_accepted_and_recorded(models):
    settings = {"max_model_len": 8192, "kv_cache_ratio": 0.5, "splitwise_role": "prefill", "enable_mm": True}
    manifest = models.predict("glm", 2, **settings)
    assert manifest == models.predict("glm", 2)
    assert manifest.recipe.settings == {"tensor_parallel_size": 2, **settings}


def test_the_manifest_says_that_it_is_predicted_and_of_what(models):
    manifest = models.predict("qwen3")
    assert manifest.predicted
    assert manifest.holds == {"shapes", "mapping", "ties"}
    assert re.fullmatch("[0-9a-f]{40}", manifest.provenance.versions["fastdeploy_modelled"])
    assert manifest.provenance.notes[0].startswith("Names, shapes and dtypes")
    assert models.predict("glm").provenance.notes[0].startswith("Shapes and dtypes")


@pytest.mark.parametrize(
    ("family", "config", "settings", "words"),
    [
        ("qwen3", {}, {"quantization": "block_wise_fp8"}, "From SM100 (Blackwell) on"),
        ("qwen3", quantized(quantization="wint8"), {"quantization": "wint4"}, "quantization setting has no effect"),
        ("ernie", {"moe_use_aux_free": ...}, {}, 'add "moe_use_aux_free": true'),
        ("qwen3", {"paddleformers_version": "0.4.1"}, {}, 'add "tie_word_embeddings": true'),
        ("qwen3", {"rope_parameters": {"rope_theta": 500}}, {}, 'Add "rope_theta": 500'),
        ("qwen3", {}, MTP, "adds no parameters"),
        ("glm", {}, MTP, "MTP draft"),
        ("glm", {}, EXPERT_PARALLEL, "Sequence-parallel"),
        ("glm", {}, {"expert_parallel_size": 2}, "expert_parallel_size has no effect"),
        ("ernie_vl", {}, {"dtype": "float16"}, "vision dtype"),
        ("ernie_vl", {}, {"trainer_degree": 3}, "may not fit the stacks"),
    ],
)
def test_a_note_appears_only_where_it_applies(models, family, config, settings, words):
    _, note = models.predict(family, 2, config, **settings).provenance.notes
    assert words in note
    assert len(models.predict(family, 2).provenance.notes) == 1


@pytest.mark.parametrize(
    ("family", "field"),
    [("qwen2", "hidden_act"), ("glm", "n_group"), ("ernie", "moe_k"), ("qwen3_moe", "num_experts_per_tok")],
)
def test_a_field_that_fastdeploy_needs_though_it_changes_no_shape(models, family, field):
    with pytest.raises(SnapshotError, match=f'lacks "{field}", without which FastDeploy cannot build'):
        models.predict(family, 2, {field: ..., "transformers_version": "4.55.0"})
    only_dimensions = models.predict(family, 2, {field: ...})
    assert f'lacks "{field}"' in only_dimensions.provenance.notes[-1]


def test_the_cheap_check_leaves_what_is_in_doubt_to_fastdeploy(models):
    newer = {"architectures": ["NewerForCausalLM"], "num_attention_heads": 12, "num_key_value_heads": 8}
    check_buildable(Recipe(newer, {"tensor_parallel_size": 3, "a_new_setting": 1}))
    check_buildable(models.recipe("qwen3_moe", 2, {"moe_intermediate_size": 57}, quantization="w4a8"))
    with pytest.raises(SnapshotError, match="does not divide the 12 heads"):
        check_buildable(Recipe(newer, {"tensor_parallel_size": 5}))
    with pytest.raises(SnapshotError, match="no RL class"):
        check_buildable(Recipe({"architectures": ["Ernie4_5_ForCausalLM"]}, {"tensor_parallel_size": 1}))
