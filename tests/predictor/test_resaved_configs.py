"""Configs as transformers 5 and PaddleFormers save them: why FastDeploy would fail, and that our advice mends it."""

import json

import pytest

from snapshot import SnapshotError
from snapshot.core.manifest import Recipe
from snapshot.engines.fastdeploy.predictor.prediction import predict
from snapshot.engines.fastdeploy.predictor.refusals import check_buildable, check_format
from support import example

SIZE = {"tensor_parallel_size": 2}
PADDLEFORMERS = {"paddleformers_version": "0.4.1", "dtype": "bfloat16", "torch_dtype": ...}
TRANSFORMERS = {"transformers_version": "5.27.1"}
QWEN_MOE = {"num_experts": ..., "num_local_experts": 128, "dtype": "bfloat16", "torch_dtype": ...}
ROPE = {"rope_parameters": {"rope_theta": 1000000.0, "rope_type": "default"}}
# An example, and what that library was seen to change in it on saving. `...` is a field that it dropped.
RESAVED = {
    "transformers5-qwen3-moe": ("qwen3-30b-a3b", TRANSFORMERS | QWEN_MOE | ROPE),
    "transformers5-qwen3-vl-moe": (
        "qwen3-vl-30b-a3b",
        TRANSFORMERS | {"text_config": QWEN_MOE | ROPE | {"tie_word_embeddings": True}},
    ),
    "paddleformers-qwen3-fp8": ("qwen3-235b-a22b-fp8", PADDLEFORMERS),
    "paddleformers-ernie-vl": (
        "ernie-4.5-vl-28b-a3b",
        PADDLEFORMERS | {"head_dim": None, "moe_use_aux_free": ...},
    ),
    "paddleformers-ernie-21b-loses-aux-free": (
        "ernie-4.5-21b-a3b",
        PADDLEFORMERS | {"moe_use_aux_free": ..., "tie_word_embeddings": ...},
    ),
}


def changed(config, changes):
    if "text_config" in changes:
        changes = changes | {"text_config": changed(config["text_config"], changes["text_config"])}
    return {field: value for field, value in (config | changes).items() if value is not ...}


def resaved(name):
    model, changes = RESAVED[name]
    return changed(json.loads((example(model) / "config.json").read_text()), changes)


def notes(config):
    return " ".join(predict(Recipe(config, SIZE)).provenance.notes)


@pytest.mark.parametrize(
    ("name", "advice", "edit", "original"),
    [
        (
            "transformers5-qwen3-moe",
            '"num_local_experts" is how .* Add "num_experts": 128 beside it',
            lambda config: config.update(num_experts=128),
            "qwen3-30b-a3b",
        ),
        (
            "transformers5-qwen3-vl-moe",
            '"text_config.num_local_experts" is how .* Add "num_experts": 128 beside it',
            lambda config: config["text_config"].update(num_experts=128),
            "qwen3-vl-30b-a3b",
        ),
        (
            "paddleformers-qwen3-fp8",
            'marks a Paddle checkpoint.* Rename "dtype" to "torch_dtype"',
            lambda config: config.update(torch_dtype=config.pop("dtype")),
            "qwen3-235b-a22b-fp8",
        ),
    ],
)
def test_the_advised_edit_gives_the_layout_of_the_original(models, name, advice, edit, original):
    config = resaved(name)
    for refuse in (predict, check_buildable):
        with pytest.raises(SnapshotError, match=advice):
            refuse(Recipe(config, SIZE))
    edit(config)
    assert predict(Recipe(config, SIZE)) == predict(Recipe(models.example(original), SIZE))


def test_ernie_vl_fails_on_a_null_and_has_lost_its_biases_too(models):
    config = resaved("paddleformers-ernie-vl")
    for refuse in (predict, check_buildable):
        with pytest.raises(SnapshotError, match=r'"head_dim" is null, on which FastDeploy fails\. Delete the field'):
            refuse(Recipe(config, SIZE))
    del config["head_dim"]
    assert 'add "moe_use_aux_free": true' in notes(config)
    config["moe_use_aux_free"] = True
    assert predict(Recipe(config, SIZE)) == predict(Recipe(models.example("ernie-4.5-vl-28b-a3b"), SIZE))


def test_ernie_that_lost_a_field_is_predicted_without_its_biases_and_says_so(models):
    lost = predict(Recipe(resaved("paddleformers-ernie-21b-loses-aux-free"), SIZE))
    whole = predict(Recipe(models.example("ernie-4.5-21b-a3b"), SIZE))
    biases = {f"ernie.layers.{layer}.mlp.experts.gate_correction_bias" for layer in range(1, 28)}
    assert whole.parameters.keys() ^ lost.parameters.keys() == biases
    said = " ".join(lost.provenance.notes)
    assert 'add "moe_use_aux_free": true' in said
    assert 'add "tie_word_embeddings": true' in said


def test_a_dense_model_that_transformers_5_saved_is_predicted_with_a_note_on_its_rope(models):
    config = resaved("transformers5-qwen3-moe") | {"architectures": ["Qwen3ForCausalLM"]}
    assert 'Add "rope_theta": 1000000.0' in notes(config)


def test_a_config_without_a_dtype_is_refused_but_left_to_a_real_fastdeploy(models):
    recipe = models.recipe("qwen3", 2, {"dtype": ..., "paddleformers_version": "0.4.1"})
    check_buildable(recipe)  # early releases build it
    for refuse in (predict, check_format):
        with pytest.raises(SnapshotError, match='Add "torch_dtype": "bfloat16" for weights in Hugging Face'):
            refuse(recipe)
