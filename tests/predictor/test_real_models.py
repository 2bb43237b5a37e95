"""Predictions against what others recorded: FastDeploy's baselines, and the published sizes of real models."""

import json
import math
import subprocess
import sys

import pytest

import snapshot
from snapshot.core.manifest import Recipe
from snapshot.engines.fastdeploy.predictor import predict
from support import ROOT, reference, run

VL = {"enable_mm": True, "quantization": "wint8"}
BASELINES = {
    "glm-4.5-air": ("GLM-4.5-Air-2-layers", {}),
    "glm-4.5-air-mtp": ("GLM-4.5-Air-2-layers", {"enable_speculative_decoding": True}),
    "ernie-vl-after": ("ERNIE-4.5-VL-28B-A3B", VL),
    "qwen3-vl-4b": ("Qwen3-VL-4B-Instruct", VL),
}
EXAMPLES = {
    "ernie-4.5-21b-a3b": "ERNIE-4.5-21B-A3B",
    "ernie-4.5-vl-28b-a3b": "ERNIE-4.5-VL-28B-A3B",
    "glm-4.5-air": "GLM-4.5-Air",
    "qwen2.5-7b": "Qwen2.5-7B-Instruct",
    "qwen2.5-vl-7b": "Qwen2.5-VL-7B-Instruct",
    "qwen3-235b-a22b-fp8": "Qwen3-235B-A22B-FP8",
    "qwen3-30b-a3b": "Qwen3-30B-A3B",
    "qwen3-8b": "Qwen3-8B",
    "qwen3-vl-4b": "Qwen3-VL-4B-Instruct",
}
# The parameter counts of the checkpoints as published on Hugging Face.
PUBLISHED = {
    "qwen2.5-7b": 7_615_616_512,
    "qwen2.5-vl-7b": 8_292_166_656,
    "qwen3-8b": 8_190_735_360,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-235b-a22b-fp8": 235_093_634_560,
    "qwen3-vl-4b": 4_437_815_808,
    "qwen3-vl-30b-a3b": 31_070_754_032,
}


def real_config(name):
    return json.loads(reference("configs", name, "config.json").read_text())


def checkpoint_size(config, **settings):
    """A checkpoint counts a tied head once, and a published count leaves out quantization scales."""
    parameters = dict(predict(Recipe(config, {"tensor_parallel_size": 1, **settings})).parameters)
    if config["tie_word_embeddings"]:
        del parameters["lm_head.linear.weight"]
    return sum(math.prod(item.shape) for key, item in parameters.items() if "_scale" not in key and not item.same_as)


@pytest.mark.parametrize("name", BASELINES)
def test_upstream_baseline_is_reproduced(name, tmp_path):
    model, settings = BASELINES[name]
    snapshot.capture_path(reference("configs", model), "predict", 2, **settings).save(tmp_path / "baseline.txt")
    recorded = reference("upstream", f"{name}.txt").read_bytes().splitlines(keepends=True)
    assert (tmp_path / "baseline.txt").read_bytes().splitlines(keepends=True) == sorted(recorded)


@pytest.mark.parametrize(("baseline", "exit_code"), [("ernie-vl-after", 0), ("ernie-vl-before", 1)])
def test_the_command_tells_the_modelled_layout_from_an_older_one(baseline, exit_code):
    result = run(
        *("capture", "--model_path", reference("configs", "ERNIE-4.5-VL-28B-A3B"), "--engine", "predict"),
        *("--tensor_parallel_size", 2, "--enable_mm", "--quantization", "wint8"),
        *("--baseline_path", reference("upstream", f"{baseline}.txt")),
    )
    assert result.returncode == exit_code, result.stderr


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameter_count_is_the_published_one(models, name):
    assert checkpoint_size(models.example(name)) == PUBLISHED[name]


def test_parameter_count_of_a_small_tied_model():
    assert checkpoint_size(real_config("Qwen2.5-0.5B")) == 494_032_768


def test_parameter_count_of_glm_with_its_draft(models):
    own_embedding_and_head = 2 * 151_552 * 4096  # the checkpoint has them for the draft, the rollout model does not
    count = checkpoint_size(models.example("glm-4.5-air"), enable_speculative_decoding=True)
    assert count + own_embedding_and_head == 110_468_824_832


def test_parameter_count_of_ernie_is_the_advertised_one(models):
    assert checkpoint_size(models.example("ernie-4.5-21b-a3b")) // 10**9 == 21


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_has_the_layout_of_the_real_config(models, name, size):
    settings = {"tensor_parallel_size": size}
    assert predict(Recipe(models.example(name), settings)) == predict(Recipe(real_config(EXAMPLES[name]), settings))


def test_dense_ernie_is_refused():
    with pytest.raises(snapshot.SnapshotError, match="no RL class for the architecture Ernie4_5ForCausalLM"):
        snapshot.capture_path(reference("configs", "ERNIE-4.5-0.3B-PT"), "predict")


def test_predicting_loads_no_framework():
    code = (
        "import sys, snapshot; snapshot.capture_path(sys.argv[1], 'predict');"
        "print(sorted({'numpy', 'paddle', 'deepdiff', 'typer'} & sys.modules.keys()))"
    )
    command = [sys.executable, "-c", code, ROOT / "examples" / "models" / "qwen3-8b"]
    assert subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout == "[]\n"
