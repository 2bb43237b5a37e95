"""Megatron's other names, which need Transformer Engine or a GPU to build, and its faults, on numpy arrays.

tests/traced/test_megatron.py holds the layout against the real Megatron-Core.
"""

import json
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from trainers.published import HIDDEN, KV_HEADS, WORDS, Published, converted, exactly, fused, make_plan, renamed

import snapshot
from support import keys_by_rule, run

LOCAL = [
    (r"model\.embed_tokens", "embedding.word_embeddings"),
    (r"model\.norm", "decoder.final_layernorm"),
    ("lm_head", "output_layer"),
    (r"model\.layers\.2\.(?=[eh]norm|eh_proj)", "mtp.layers.0."),
    (r"model\.layers\.2\.shared_head\.norm", "mtp.layers.0.final_layernorm"),
    (r"model\.layers\.2\.", "mtp.layers.0.transformer_layer."),
    (r"model\.layers", "decoder.layers"),
    ("self_attn", "self_attention"),
    ("qkv_proj", "linear_qkv"),
    ("o_proj", "linear_proj"),
    (r"([qk])_norm", r"\1_layernorm"),
    ("post_attention_layernorm", "pre_mlp_layernorm"),
    ("up_gate_proj", "linear_fc1"),
    ("down_proj", "linear_fc2"),
    (r"(gate|moe_statics)\.e_score_correction_bias", "router.expert_bias"),
    (r"mlp\.gate\.", "mlp.router."),
    (r"\.experts\.", ".experts.local_experts."),
]
TRANSFORMER_ENGINE = [
    ("^", "module.module."),
    (r"input_layernorm\.", "self_attention.linear_qkv.layer_norm_"),
    (r"local_experts\.([0-9]+)\.(.*)", r"\2\1"),
]


def state_dict(model, padded_to=WORDS):
    """Of a model on one rank, with the local layers."""
    tensors = {name: array for name, array in model.tensors.items() if not re.search(r"2\.(embed|.*\.head)", name)}
    tensors = {name: array.T for name, array in fused({name: one.T for name, one in tensors.items()}, KV_HEADS).items()}
    for name in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        tensors[name] = np.concatenate([tensors[name], np.ones((padded_to - WORDS, HIDDEN), tensors[name].dtype)])
    return {name: array.squeeze() for name, array in renamed(tensors, *LOCAL).items()}


def with_layer_axis(tensors):
    """As a checkpoint has them."""
    first = {name: array for name, array in tensors.items() if ".layers.0." in name}
    stacks = {
        name.replace(".0.", ".", 1): np.stack([first[name], tensors[name.replace(".0.", ".1.", 1)]]) for name in first
    }
    return {name: array for name, array in tensors.items() if ".layers." not in name} | stacks


@pytest.mark.parametrize("rules", [[], TRANSFORMER_ENGINE], ids=["local", "Transformer Engine"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3_moe", "glm", "ernie"])
def test_a_plain_state_dict(tmp_path, family, rules):
    model = Published(family, tmp_path)
    trainer = renamed(state_dict(model, 256) | {"decoder.final_layernorm._extra_state": None}, *rules)
    plan = make_plan(manifest := model.manifest(), trainer)
    assert exactly(converted(plan)) == exactly(model.sync(manifest))
    assert {copy.name for copy in plan.copies(0)} == {name for name in trainer if trainer[name] is not None}
    assert snapshot.check(manifest, trainer, model.sync(manifest), values=True, trainer_format="megatron").ok


def test_a_draft_layer(tmp_path):
    model = Published("glm", tmp_path, num_nextn_predict_layers=1)
    manifest = model.manifest(enable_speculative_decoding=True)
    assert exactly(converted(make_plan(manifest, state_dict(model)))) == exactly(model.sync(manifest))
    report = snapshot.check(model.manifest(), state_dict(model), trainer_format="auto")
    assert report.ok and all(key.startswith("mtp.") for key in keys_by_rule(report)["unused-by-rollout"])


@pytest.fixture
def model(tmp_path):
    return Published("qwen3", tmp_path)


def test_a_converter_that_ignores_the_grouping_is_named(model):
    trainer, wrong = state_dict(model), dict(model.tensors)
    parts = np.split(trainer["decoder.layers.1.self_attention.linear_qkv.weight"], [HIDDEN, HIDDEN * 3 // 2])
    wrong |= {f"model.layers.1.self_attn.{name}_proj.weight": part for name, part in zip("qkv", parts, strict=True)}
    report = snapshot.check(model.manifest(), trainer, model.sync(model.manifest(), wrong), values=True)
    assert keys_by_rule(report) == {"qkv-order": {"model.layers.1.self_attn.qkv_proj.weight"}}


def test_gate_and_up_that_were_gathered_rank_by_rank_can_be_declared(model, tmp_path, monkeypatch):
    trainer = state_dict(model)
    for name in [name for name in trainer if "linear_fc1" in name]:
        trainer[name] = np.concatenate([np.split(trainer[name], 4)[quarter] for quarter in (0, 2, 1, 3)])
    assert "declare their number as fused_shards" in " ".join(make_plan(model.manifest(), trainer).report.notices)
    state = SimpleNamespace(model_parallel_is_initialized=lambda: True, get_tensor_model_parallel_world_size=lambda: 2)
    monkeypatch.setitem(sys.modules, "megatron.core.parallel_state", state)
    with pytest.raises(snapshot.SnapshotError, match="plain tensor of a tensor-parallel job"):
        snapshot.plan(model.manifest(), trainer)
    (tmp_path / "pyproject.toml").write_text("[tool.snapshot.trainer]\nfused_shards = 2\n")
    monkeypatch.chdir(tmp_path)
    snapshot.accept("tiny", model.manifest(), reason="test")
    assert exactly(converted(make_plan("tiny", trainer))) == exactly(model.sync(model.manifest()))


@pytest.mark.parametrize(
    "name",
    ["embedding.position_embeddings.weight", "decoder.final_layernorm.bias", "output_layer.bias"],
)
def test_a_tensor_that_reaches_no_rank_is_left_behind_under_its_own_name(model, name):
    trainer = state_dict(model) | {name: np.ones(WORDS, "float32")}
    assert keys_by_rule(snapshot.check(model.manifest(), trainer, trainer_format="auto")) == {"left-behind": {name}}


def test_a_layer_too_many_in_a_stack_is_left_behind(model):
    trainer, name = with_layer_axis(state_dict(model)), "decoder.layers.input_layernorm.weight"
    trainer[name] = trainer[name][[0, 1, 1]]
    report = snapshot.check(model.manifest(), trainer, trainer_format="auto")
    assert keys_by_rule(report) == {"left-behind": {f"{name}[2]"}}


def test_a_head_of_its_own_fails_a_rollout_model_that_ties_it(model, tmp_path):
    trainer, tied = state_dict(model, 256), Published("qwen3", tmp_path, tie_word_embeddings=True)
    sent = tied.sync(tied.manifest(), model.tensors | {"lm_head.weight": model.tensors["model.embed_tokens.weight"]})
    report = snapshot.check(tied.manifest(), trainer, sent, values=True)
    assert keys_by_rule(report) == {"values-differ": {"lm_head.linear.weight"}}


def test_more_words_than_padding_explains_are_a_mismatch(model):
    report = snapshot.check(model.manifest(), state_dict(model, WORDS + 8), trainer_format="auto")
    assert keys_by_rule(report) == {"shape-mismatch": {"lm_head.linear.weight", "model.embed_tokens.embeddings.weight"}}


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("decoder.layers.0.self_attention.linear_qkv.layer_norm_weight", (HIDDEN,), "twice"),
        ("model.layers.0.input_layernorm.weight", (HIDDEN,), "twice"),
        ("decoder.layers.0.mlp.experts.weight1", (HIDDEN, 8), "flattened"),
        ("decoder.layers.0.mlp.linear_fc1.weight", (95, HIDDEN), r"\[95, 32\]"),
        ("decoder.layers.mlp.experts.experts.linear_fc2.weight", (2, 4), "too few axes"),
    ],
)
def test_what_cannot_be_read_is_refused(model, name, shape, words):
    with pytest.raises(snapshot.SnapshotError, match=words):
        snapshot.plan(model.manifest(), state_dict(model) | {name: np.ones(shape, "float32")})


def test_zero_centered_norms_are_refused(model):
    trainer = SimpleNamespace(state_dict=lambda: state_dict(model), config={"layernorm_zero_centered_gamma": True})
    with pytest.raises(snapshot.SnapshotError, match="layernorm_zero_centered_gamma"):
        snapshot.plan(model.manifest(), trainer)


def test_the_plan_names_the_stacks_as_text_and_as_json(model, tmp_path):
    trainer = with_layer_axis(state_dict(model, 256))
    model.manifest().save(tmp_path / "manifest.json")
    line = "model.layers.0.mlp.up_proj.weight = decoder.layers.mlp.linear_fc1.weight[0, 48:96]"
    assert line in str(snapshot.plan(model.manifest(), trainer))
    done = run("plan", tmp_path / "manifest.json", "--trainer", model.save(trainer), "--format", "json")
    key = "model.layers.1.mlp.up_gate_proj.weight"
    assert [
        (copy["name"], copy["source"])
        for copy in json.loads(done.stdout)["copies"]
        if (copy["rank"], copy["key"]) == (1, key)
    ] == [("decoder.layers.mlp.linear_fc1.weight", [[1, 2], rows, [0, 32]]) for rows in ([24, 48], [72, 96])]


def test_nan_in_a_stack_stops_a_load(model):
    trainer, manifest = with_layer_axis(state_dict(model)), model.manifest()
    plan, rollout = snapshot.plan(manifest, trainer), model.sync(manifest)[0]
    trainer["decoder.layers.mlp.linear_fc1.weight"][1, -1, -1] = np.nan
    with pytest.raises(snapshot.SnapshotError, match="NaN"):
        plan.load(rollout, trainer, 0)
