"""Megatron's other names, which need Transformer Engine or a GPU to build, and its faults, on numpy arrays.

tests/traced/test_megatron.py holds the layout against the real Megatron-Core.
"""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from trainers.published import HIDDEN, KV_HEADS, WORDS, Published, converted, exactly, fused, make_plan, renamed
from trainers.test_lora import PEFT, check, peft_adapter
from trainers.test_lora_experts import as_pefts, paddles_adapter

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
GATE_FIRST = {"trainer": {"fused_shards": 1}}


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
    plan = make_plan(manifest := model.manifest(), trainer, settings=GATE_FIRST)
    assert exactly(converted(plan)) == exactly(model.sync(manifest))
    assert {copy.name for copy in plan.copies(0)} == {name for name in trainer if trainer[name] is not None}
    assert snapshot.check(manifest, trainer, model.sync(manifest), values=True, settings=GATE_FIRST).ok


def test_a_draft_layer(tmp_path):
    model = Published("glm", tmp_path, num_nextn_predict_layers=1)
    manifest = model.manifest(enable_speculative_decoding=True)
    assert exactly(converted(make_plan(manifest, state_dict(model), settings=GATE_FIRST))) == exactly(
        model.sync(manifest)
    )
    report = snapshot.check(model.manifest(), state_dict(model), trainer_format="auto", settings=GATE_FIRST)
    assert report.ok and all(key.startswith("mtp.") for key in keys_by_rule(report)["unused-by-rollout"])


@pytest.fixture
def model(tmp_path):
    return Published("qwen3", tmp_path)


def test_a_converter_that_ignores_the_grouping_is_named(model):
    trainer, wrong = state_dict(model), dict(model.tensors)
    parts = np.split(trainer["decoder.layers.1.self_attention.linear_qkv.weight"], [HIDDEN, HIDDEN * 3 // 2])
    wrong |= {f"model.layers.1.self_attn.{name}_proj.weight": part for name, part in zip("qkv", parts, strict=True)}
    report = snapshot.check(
        model.manifest(), trainer, model.sync(model.manifest(), wrong), values=True, settings=GATE_FIRST
    )
    assert keys_by_rule(report) == {"qkv-order": {"model.layers.1.self_attn.qkv_proj.weight"}}


def gathered(trainer):
    """As concatenating the tensors of two tensor-parallel ranks leaves them."""
    return trainer | {
        name: np.concatenate([np.split(array, 4)[quarter] for quarter in (0, 2, 1, 3)])
        for name, array in trainer.items()
        if "linear_fc1" in name
    }


@pytest.mark.parametrize("in_file", [False, True])
def test_gate_and_up_that_were_gathered_rank_by_rank_must_be_declared(model, tmp_path, monkeypatch, in_file):
    trainer, manifest = gathered(state_dict(model)), model.manifest()
    wrong = converted(make_plan(manifest, trainer, settings=GATE_FIRST))
    given = model.save(trainer) if in_file else trainer
    for call in (snapshot.plan, lambda *both: snapshot.check(*both, wrong, values=True)):
        with pytest.raises(snapshot.SnapshotError, match="fused_shards"):
            call(manifest, given)
    (tmp_path / "pyproject.toml").write_text("[tool.snapshot.trainer]\nfused_shards = 2\n")
    monkeypatch.chdir(tmp_path)
    snapshot.accept("tiny", manifest, reason="test")
    assert exactly(converted(make_plan("tiny", given))) == exactly(model.sync(manifest))
    assert snapshot.check("tiny", given, wrong, values=True).exit_code == 1


def test_the_shards_declared_for_the_base_do_not_reorder_pefts_adapter(tmp_path):
    model = Published("qwen3_moe", tmp_path)
    adapter, merged = paddles_adapter(model.tensors)
    config = {"r": 2, "lora_alpha": 3, "target_parameters": ["gate_up_proj", "down_proj"]}
    options = {"adapter": model.save(as_pefts(adapter), "adapter", adapter_config=config)}
    base, declared = gathered(state_dict(model)), {"trainer": {"fused_shards": 2}}
    report = check(model, base, merged, settings=declared, **options)
    assert report.ok, str(report)


def test_pefts_adapter_over_megatrons_base_must_have_every_layer(model):
    (adapter, merged), config = peft_adapter(model), PEFT | {"target_modules": "all-linear"}
    options = {"adapter": model.save(adapter, "adapter", adapter_config=config), "settings": GATE_FIRST}
    assert check(model, state_dict(model), merged, **options).ok
    model.save({name: array for name, array in adapter.items() if ".layers.0." in name}, "adapter")
    half_frozen = merged | {name: array for name, array in model.tensors.items() if ".layers.1." in name}
    with pytest.raises(snapshot.SnapshotError, match=r"model\.layers\.1\."):
        check(model, state_dict(model), half_frozen, **options)


@pytest.mark.parametrize(
    "name",
    ["embedding.position_embeddings.weight", "decoder.final_layernorm.bias", "output_layer.bias"],
)
def test_a_tensor_that_reaches_no_rank_is_left_behind_under_its_own_name(model, name):
    trainer = state_dict(model) | {name: np.ones(WORDS, "float32")}
    assert keys_by_rule(snapshot.check(model.manifest(), trainer, trainer_format="auto", settings=GATE_FIRST)) == {
        "left-behind": {name}
    }


def test_a_literal_check_names_the_format(model):
    assert "--trainer_format auto" in str(snapshot.check(model.manifest(), state_dict(model)))


def test_a_layer_too_many_in_a_stack_is_left_behind(model):
    trainer, name = with_layer_axis(state_dict(model)), "decoder.layers.input_layernorm.weight"
    trainer[name] = trainer[name][[0, 1, 1]]
    report = snapshot.check(model.manifest(), trainer, trainer_format="auto", settings=GATE_FIRST)
    assert keys_by_rule(report) == {"left-behind": {f"{name}[2]"}}


def test_a_head_of_its_own_fails_a_rollout_model_that_ties_it(model, tmp_path):
    trainer, tied = state_dict(model, 256), Published("qwen3", tmp_path, tie_word_embeddings=True)
    sent = tied.sync(tied.manifest(), model.tensors | {"lm_head.weight": model.tensors["model.embed_tokens.weight"]})
    report = snapshot.check(tied.manifest(), trainer, sent, values=True, settings=GATE_FIRST)
    assert keys_by_rule(report) == {"values-differ": {"lm_head.linear.weight"}}


def test_more_words_than_padding_explains_are_a_mismatch(model):
    report = snapshot.check(model.manifest(), state_dict(model, WORDS + 8), trainer_format="auto", settings=GATE_FIRST)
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
        snapshot.plan(model.manifest(), state_dict(model) | {name: np.ones(shape, "float32")}, settings=GATE_FIRST)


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
