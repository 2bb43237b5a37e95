"""Predictions and converted weights, against a run of FastDeploy's code.

A language model transcribed FastDeploy's constructors and loaders from its source of 2025 and 2026, and ran them on CPU
Paddle. That is no FastDeploy release. transcribed_fastdeploy.json keeps the inputs of each run, and a digest of its
result: `layout_digest` of the captured model, and `weights_digest` of its ranks after `load_weights`.
"""

import hashlib
import json
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import snapshot
from support import example

RUNS = json.loads(Path(__file__).with_name("transcribed_fastdeploy.json").read_text())


def sha256(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def layout_digest(manifest):
    ranks = [manifest.rank(rank) for rank in range(len(manifest.views))]
    tensors = [{key: [item.shape, item.dtype, item.same_as] for key, item in rank.parameters.items()} for rank in ranks]
    return sha256([tensors, [dict(rank.mapping) for rank in ranks]])


def weights_digest(ranks):
    return sha256([{key: hashlib.md5(array.tobytes()).hexdigest() for key, array in rank} for rank in ranks])


def config_of(run):
    name = run["model"]
    if name in RUNS["tiny_models"]:
        config = RUNS["tiny_dimensions"] | RUNS["tiny_models"][name]
    else:
        config = json.loads((example(name) / "config.json").read_text())
    for field, value in run.get("config", {}).items():
        config[field] = config[field] | value if isinstance(value, dict) else value
    return config


def predict(run, folder):
    (folder / "config.json").write_text(json.dumps(config_of(run)))
    return snapshot.capture_path(folder, "predict", **run["settings"])


def checkpoint(config):
    """The tiny model's weights under Hugging Face's names. Each tensor's values follow from its name and shape."""
    hidden, family = config["hidden_size"], config["architectures"][0]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    q, kv = (head_dim * config[field] for field in ("num_attention_heads", "num_key_value_heads"))
    experts = config.get("num_experts") or config.get("n_routed_experts", 0)
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        layer["self_attn.o_proj.weight"] = (hidden, q)
        for part, width in (("q", q), ("k", kv), ("v", kv)):
            layer[f"self_attn.{part}_proj.weight"] = (width, hidden)
            if not family.startswith("Qwen3"):
                layer[f"self_attn.{part}_proj.bias"] = (width,)
            if not family.startswith("Qwen2") and part != "v":
                layer[f"self_attn.{part}_norm.weight"] = (head_dim,)
        mlps, width = ["mlp"], config["intermediate_size"]
        if experts and index >= config.get("first_k_dense_replace", 0):
            mlps, width = [f"mlp.experts.{expert}" for expert in range(experts)], config["moe_intermediate_size"]
            layer["mlp.gate.weight"] = (experts, hidden)
            if family.startswith("Glm"):
                mlps.append("mlp.shared_experts")
                layer["mlp.gate.e_score_correction_bias"] = (experts,)
        for mlp in mlps:
            layer[f"{mlp}.gate_proj.weight"] = layer[f"{mlp}.up_proj.weight"] = (width, hidden)
            layer[f"{mlp}.down_proj.weight"] = (hidden, width)
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    tensors = {}
    for name, shape in shapes.items():
        values = (0.02 * np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).astype(np.float32)
        tensors[name] = values if "correction_bias" in name else values.astype(ml_dtypes.bfloat16)
    return tensors


def runs_with(field):
    runs = [run for run in RUNS["runs"] if field in run]
    return pytest.mark.parametrize("run", runs, ids=[run["name"] for run in runs])


@runs_with("layout")
def test_the_prediction_is_the_model_that_was_built(run, tmp_path):
    assert layout_digest(predict(run, tmp_path)) == run["layout"]


@runs_with("weights")
def test_the_plan_gives_the_bytes_that_load_weights_gave(run, tmp_path):
    manifest, trainer = predict(run, tmp_path), checkpoint(config_of(run))
    plan = snapshot.plan(manifest, trainer)
    assert weights_digest(plan.apply(trainer, rank) for rank in range(len(manifest.views))) == run["weights"]
    assert snapshot.check(manifest, sent=trainer, strategy="load_weights", allow_partial=True).ok


@runs_with("load_weights_fails")
def test_a_checkpoint_on_which_load_weights_failed_does_not_pass(run, tmp_path):
    report = snapshot.check(predict(run, tmp_path), sent=checkpoint(config_of(run)), strategy="load_weights")
    assert not report.ok
