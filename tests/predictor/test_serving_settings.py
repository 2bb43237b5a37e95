"""Settings of a serving job that change the layout: as predicted, as read from a live model, and as synced."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from rules.planted.models import Model, Variant, config_of

import snapshot
from support import keys_by_rule

EXPERT_PARALLEL = {"enable_expert_parallel": True}
NO_GRAPHS = {"graph_optimization_config": {"use_cudagraph": False}}
PREFILL = {"splitwise_role": "prefill"}
O_PROJ = "model.layers.0.self_attn.o_proj.weight"


def predict(folder, family, **settings):
    (folder / "config.json").write_text(json.dumps(config_of(Variant(family))))
    return snapshot.capture_path(folder, "predict", 2, **settings)


def live_model(folder, predicted, *, sequence_parallel=False, role="mixed", graphs=True, moe_gate_fp32=True):
    """One rank of a serving worker, with the attributes that FastDeploy's `fd_config` has."""
    parallel = {"tensor_parallel_size": 2, **EXPERT_PARALLEL, "use_sequence_parallel_moe": sequence_parallel}
    fd_config = SimpleNamespace(
        model_config=SimpleNamespace(model=str(folder), moe_gate_fp32=moe_gate_fp32),
        parallel_config=SimpleNamespace(**parallel),
        scheduler_config=SimpleNamespace(splitwise_role=role),
        graph_opt_config=SimpleNamespace(use_cudagraph=graphs),
    )
    return SimpleNamespace(fd_config=fd_config, state_dict=lambda: dict(predicted.parameters))


@pytest.mark.parametrize(
    ("settings", "whole"),
    [
        (EXPERT_PARALLEL, False),
        (PREFILL | NO_GRAPHS, False),
        (EXPERT_PARALLEL | {"splitwise_role": "decode"}, False),
        (EXPERT_PARALLEL | PREFILL, True),
        (EXPERT_PARALLEL | NO_GRAPHS, True),
        (EXPERT_PARALLEL | {"graph_optimization_config": '{"use_cudagraph": false}'}, True),
    ],
)
def test_sequence_parallel_moe_starts_at_the_first_moe_layer(models, settings, whole):
    parameters = models.predict("glm", 2, **settings).parameters
    assert parameters[O_PROJ].shape == (40, 48)
    assert parameters["model.layers.1.self_attn.o_proj.weight"].shape == (80 if whole else 40, 48)
    assert parameters["model.layers.1.mlp.shared_experts.up_gate_proj.weight"].shape == (48, 112 if whole else 56)


@pytest.mark.parametrize(
    ("family", "environment", "dtype"),
    [
        ("glm", {}, "bfloat16"),
        ("qwen3_moe", {}, "bfloat16"),
        ("glm", {"FD_ENABLE_RL": "1"}, "float32"),
        ("ernie", {}, "float32"),
    ],
)
def test_routers_without_moe_gate_fp32(models, family, environment, dtype):
    parameters = models.predict(family, 2, environment=environment, moe_gate_fp32=False).parameters
    assert {item.dtype for key, item in parameters.items() if key.endswith(".gate.weight")} == {dtype}


@pytest.mark.parametrize(
    ("state", "settings"),
    [
        ({}, {}),
        ({"graphs": False}, {}),  # the server was told to disable sequence-parallel MoE
        ({"sequence_parallel": True, "graphs": False}, NO_GRAPHS),
        ({"sequence_parallel": True, "role": "prefill"}, PREFILL),
        ({"moe_gate_fp32": False}, {"moe_gate_fp32": False}),
    ],
)
def test_a_live_models_recipe_has_the_settings_that_build_it_again(tmp_path, state, settings):
    predicted = predict(tmp_path, "qwen3_moe", **EXPERT_PARALLEL, **settings)
    assert snapshot.capture(live_model(tmp_path, predicted, **state)).recipe.settings == predicted.recipe.settings


def test_float32_routers_outweigh_moe_gate_fp32(tmp_path):
    model = live_model(tmp_path, predict(tmp_path, "qwen3_moe", **EXPERT_PARALLEL), moe_gate_fp32=False)
    assert "moe_gate_fp32" not in snapshot.capture(model).recipe.settings


def test_a_capture_with_a_whole_o_proj_is_synced_so_though_its_recipe_does_not_say_why(tmp_path):
    predict(tmp_path, "qwen3_moe", **EXPERT_PARALLEL, **PREFILL).save(path := tmp_path / "manifest.json")
    document = json.loads(path.read_text())
    del document["provenance"]["recipe"]["settings"]["splitwise_role"]
    path.write_text(json.dumps(document))
    trainer = Model(Variant("qwen3_moe"), 0).export
    plan = snapshot.plan(path, trainer)
    for rank in (0, 1):
        np.testing.assert_array_equal(dict(plan.apply(trainer, rank))[O_PROJ], trainer[O_PROJ].T)


def test_with_data_parallelism_each_of_all_ranks_gets_its_own_heads_of_a_tower(tmp_path):
    manifest = predict(tmp_path, "qwen3_vl_moe", **EXPERT_PARALLEL, data_parallel_size=2)
    trainer, key = Model(Variant("qwen3_vl_moe"), 0).export, "visual.blocks.0.attn.qkv.weight"
    plan = snapshot.plan(manifest, trainer)
    sent = [dict(plan.apply(trainer, rank)) for rank in range(4)]
    for rank in range(4):
        heads = [np.split(block, 4)[rank] for block in np.split(trainer[key], 3)]
        np.testing.assert_array_equal(sent[rank][key], np.concatenate(heads).T)
    assert snapshot.check(manifest, trainer, sent, True).ok
    sent[2][key] = sent[0][key]  # as if the second replica had the first one's shards
    assert keys_by_rule(snapshot.check(manifest, trainer, sent, True))["wrong-shard"] == {key}
