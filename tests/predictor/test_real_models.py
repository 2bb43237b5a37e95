"""Predictions against what others recorded: FastDeploy's baselines, and the published sizes of real models."""

import hashlib
import math
import subprocess
import sys

import pytest
from upstream import DIGESTS, upstream_baseline

import snapshot
from snapshot.core.manifest import Recipe
from snapshot.engines.fastdeploy.predictor.prediction import predict
from support import ROOT, edited_example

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


def checkpoint_size(config, **settings):
    """A checkpoint counts a tied head once, and a published count leaves out quantization scales."""
    parameters = dict(predict(Recipe(config, {"tensor_parallel_size": 1, **settings})).parameters)
    if config["tie_word_embeddings"]:
        del parameters["lm_head.linear.weight"]
    return sum(math.prod(item.shape) for key, item in parameters.items() if "_scale" not in key and not item.same_as)


@pytest.mark.parametrize("name", DIGESTS)
def test_upstream_baseline_is_reproduced(name, tmp_path):
    lines = upstream_baseline(name, tmp_path).read_bytes().splitlines(keepends=True)
    assert hashlib.sha256(b"".join(sorted(lines))).hexdigest() == DIGESTS[name]


@pytest.mark.parametrize("name", PUBLISHED)
def test_parameter_count_is_the_published_one(models, name):
    assert checkpoint_size(models.example(name)) == PUBLISHED[name]


def test_parameter_count_of_a_small_tied_model(models):
    half_billion = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151936}
    half_billion |= {"num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": True}
    assert checkpoint_size(models.example("qwen2.5-7b") | half_billion) == 494_032_768


def test_parameter_count_of_glm_with_its_draft(models):
    own_embedding_and_head = 2 * 151_552 * 4096  # the checkpoint has them for the draft, the rollout model does not
    count = checkpoint_size(models.example("glm-4.5-air"), enable_speculative_decoding=True)
    assert count + own_embedding_and_head == 110_468_824_832


def test_parameter_count_of_ernie_is_the_advertised_one(models):
    assert checkpoint_size(models.example("ernie-4.5-21b-a3b")) // 10**9 == 21


def test_dense_ernie_is_refused(tmp_path):
    with pytest.raises(snapshot.SnapshotError, match="no RL class for the architecture Ernie4_5ForCausalLM"):
        snapshot.capture_path(edited_example("qwen3-8b", tmp_path, architectures=["Ernie4_5ForCausalLM"]), "predict")


def test_predicting_loads_no_framework():
    code = (
        "import sys, snapshot; snapshot.capture_path(sys.argv[1], 'predict');"
        "print(sorted({'numpy', 'paddle', 'deepdiff', 'typer'} & sys.modules.keys()))"
    )
    command = [sys.executable, "-c", code, ROOT / "examples" / "models" / "qwen3-8b"]
    assert subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT).stdout == "[]\n"
