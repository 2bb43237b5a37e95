"""Every family in every format, with no configuration, against a sender of the tests' own."""

import numpy as np
import pytest
from trainers.published import (
    EXPERTS,
    FAMILIES,
    KV_HEADS,
    Published,
    converted,
    exactly,
    fused,
    in_out,
    make_plan,
    nested,
    renamed,
    stacked,
)

import snapshot
from support import keys_by_rule

MOE = ["qwen3_moe", "glm", "ernie", "qwen3_vl_moe"]


def assert_converts(model, trainer, form, **settings):
    manifest = model.manifest(**settings)
    plan = make_plan(manifest, trainer)
    assert exactly(converted(plan)) == exactly(model.sync(manifest))
    assert f"format was detected as {form} (" in " ".join(plan.report.notices)
    report = snapshot.check(manifest, trainer, model.sync(manifest), values=True, trainer_format="auto")
    assert report.ok, str(report)
    assert exactly(converted(make_plan(manifest, trainer, trainer_format=form))) == exactly(model.sync(manifest))


def as_paddle(model, tensors=None):
    """GLM's router is [experts, hidden] there too, and ERNIE-VL's were never turned."""
    return in_out(tensors or model.tensors, routers=model.family not in ("glm", "ernie_vl"))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_hugging_face(tmp_path, family, tied):
    model = Published(family, tmp_path, tie_word_embeddings=tied)
    assert_converts(model, model.save(model.tensors), "huggingface")


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"])
def test_the_newer_names_of_a_model_with_a_tower(tmp_path, family):
    model = Published(family, tmp_path)
    assert_converts(model, nested(model.tensors), "huggingface")


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("family", MOE)
def test_stacked_experts_either_way_round(tmp_path, family, turned):
    model = Published(family, tmp_path)
    assert_converts(model, model.save(stacked(model.tensors, in_out=turned)), "huggingface")


@pytest.mark.parametrize("family", FAMILIES)
def test_paddleformers_fused_and_unfused(tmp_path, family):
    model = Published(family, tmp_path)
    assert_converts(model, as_paddle(model), "paddleformers")
    assert_converts(model, fused(as_paddle(model), KV_HEADS), "paddleformers")


@pytest.mark.parametrize("family", MOE)
def test_paddleformers_stacks(tmp_path, family):
    model = Published(family, tmp_path)
    assert_converts(model, fused(as_paddle(model, stacked(model.tensors, in_out=True)), KV_HEADS), "paddleformers")


@pytest.mark.parametrize("family", FAMILIES)
def test_the_mixed_layout(tmp_path, family):
    model = Published(family, tmp_path)
    tensors = {name: model.tensors.get(name, array) for name, array in fused(as_paddle(model), KV_HEADS).items()}
    assert_converts(model, model.save(tensors), "paddleformers_mixed")


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["ernie", "ernie_vl"])
def test_ernies_published_paddle_layout(tmp_path, family, tied):
    model = Published(family, tmp_path, tie_word_embeddings=tied)
    tensors = renamed(fused(as_paddle(model), 1), (r"^model\.", "ernie."))
    if not tied:
        tensors["lm_head.weight"] = tensors["lm_head.weight"].T
    assert_converts(model, model.save(tensors, metadata="np"), "ernie")


def test_ernie_vl_as_transformers_holds_it(tmp_path):
    model = Published("ernie_vl", tmp_path)
    tensors = stacked(model.tensors, experts="text_moe.experts")
    tensors = stacked(tensors, experts="vision_moe.experts", ids=range(EXPERTS, 2 * EXPERTS))
    mlp = "model.layers.1.mlp"
    biases = tensors.pop(f"{mlp}.moe_statics.e_score_correction_bias")
    for row, (modality, router) in enumerate((("text", "weight"), ("vision", "weight_1"))):
        tensors[f"{mlp}.{modality}_moe.gate.weight"] = tensors.pop(f"{mlp}.gate.{router}").T
        tensors[f"{mlp}.{modality}_moe.gate.moe_statics.e_score_correction_bias"] = biases[row : row + 1]
    layers = [(rf"_linear\.{index}", f"_linear.{name}") for index, name in ((0, "fc1"), (2, "fc2"), (3, "ln"))]
    assert_converts(model, renamed(nested(tensors), ("^vision_model", "model.vision_tower"), *layers), "huggingface")


def test_ernie_vls_experts_as_two_ranks_number_them(tmp_path):
    model = Published("ernie_vl", tmp_path)
    ids = {"2": "4", "3": "5", "4": "2", "5": "3"}
    tensors = renamed(as_paddle(model), (r"(?<=experts\.)[2-5]", lambda match: ids[match[0]]))
    assert_converts(model, tensors, "paddleformers")


def test_ernie_vls_experts_of_one_width_do_not_show_their_order(tmp_path):
    model = Published("ernie_vl", tmp_path, moe_intermediate_size=[24, 24])
    assert_converts(model, model.tensors, "huggingface")
    with pytest.raises(snapshot.SnapshotError, match="--trainer_degree"):
        make_plan(model.manifest(), as_paddle(model))
    assert_converts(model, as_paddle(model), "paddleformers", trainer_degree=1)


@pytest.mark.parametrize("layout", [dict, stacked])
def test_glms_draft_is_the_layer_after_the_last(tmp_path, layout):
    model = Published("glm", tmp_path, num_nextn_predict_layers=1)
    assert_converts(model, layout(model.tensors), "huggingface", enable_speculative_decoding=True)
    assert_converts(model, layout(model.tensors), "huggingface")
    del model.tensors["model.layers.2.hnorm.weight"]
    plan = make_plan(model.manifest(enable_speculative_decoding=True), model.tensors)
    assert keys_by_rule(plan.report)["missing-in-trainer"] == {"model.layers.0.hnorm.weight"}


def test_a_trainer_without_a_draft_does_not_lend_it_the_first_layer(tmp_path):
    model = Published("glm", tmp_path, first_k_dense_replace=0)
    manifest = model.manifest(enable_speculative_decoding=True)
    missing = keys_by_rule(make_plan(manifest, model.tensors).report)["missing-in-trainer"]
    assert {key for key in manifest.mapping if "mtp_block" in key} <= missing


@pytest.mark.parametrize("prefix", ["module.", "_layers.", "model.", "_orig_mod.module.", "_fsdp_wrapped_module."])
def test_a_wrapper_around_the_model(tmp_path, prefix):
    model = Published("qwen2", tmp_path)
    assert_converts(model, renamed(model.tensors, ("^", prefix)), "huggingface")


def test_two_tensors_that_could_be_meant_are_neither_taken(tmp_path):
    model = Published("qwen2", tmp_path)
    plan = make_plan(model.manifest(), model.tensors | {"module.model.norm.weight": np.ones(32, "float32")})
    assert keys_by_rule(plan.report)["missing-in-trainer"] == {"qwen2.norm.weight"}


@pytest.mark.parametrize("count", [EXPERTS - 1, EXPERTS + 1])
def test_a_stack_of_another_length_is_an_error(tmp_path, count):
    model = Published("glm", tmp_path)
    tensors, name = stacked(model.tensors), "model.layers.1.mlp.experts.down_proj"
    tensors[name] = np.resize(tensors[name], (count, *tensors[name].shape[1:]))
    assert keys_by_rule(make_plan(model.manifest(), tensors).report)["shape-mismatch"] == {f"{name}_weight"}


def test_a_missing_part_is_named_as_the_trainer_would(tmp_path):
    model = Published("qwen3_vl_moe", tmp_path)
    tensors = nested(model.tensors)
    del tensors["model.language_model.layers.1.mlp.experts.0.gate_proj.weight"]
    (error,) = [one for one in make_plan(model.manifest(), tensors).report.findings if one.level == "error"]
    assert error.keys == ("model.layers.1.mlp.experts.up_gate_proj_weight",)
    assert "lacks 1 of the 8 listed names: `mlp.experts.0.gate_proj.weight`" in error.message
