"""A shape is judged by what the parameter is. Most of these have as many elements as a right one."""

import numpy as np
import pytest
from rules.values.tiny_models import BFLOAT16, only_finding, rules_and_keys

import snapshot
from snapshot.core.manifest import Manifest, View

LAYER = "model.layers.1"
QKV = f"{LAYER}.self_attn.qkv_proj.weight"
DOWNS = f"{LAYER}.mlp.experts.down_proj_weight"
UP_GATE = "model.layers.0.mlp.up_gate_proj.weight"


@pytest.mark.parametrize(
    ("name", "shape", "key", "cause"),
    [
        (QKV, (64, 32), QKV, "declare orientation"),
        (QKV, (16, 128), QKV, "different configs"),
        (QKV, (2048,), QKV, "number of axes"),
        (QKV, (32, 32), QKV, "one of 2 ranks' shards"),  # the rollout's own shape
        (QKV, (32, 96), QKV, "numbers of heads"),
        (UP_GATE, (32, 48), UP_GATE, "gate and up are not fused"),
        (f"{LAYER}.mlp.experts.11.down_proj.weight", (32, 16), DOWNS, "transposed"),
        (f"{LAYER}.mlp.gate.weight", (32, 12), f"{LAYER}.mlp.gate.weight", "declare router_orientation"),
        (f"{LAYER}.mlp.gate.weight", (16, 32), f"{LAYER}.mlp.gate.weight", "number of experts"),
        ("lm_head.weight", (32, 100), "lm_head.linear.weight", "declare head_orientation"),
        ("model.embed_tokens.weight", (32, 100), "model.embed_tokens.embeddings.weight", "transposed"),
        # It would be padded to the same 128 rows.
        ("model.embed_tokens.weight", (99, 32), "model.embed_tokens.embeddings.weight", "vocabulary size"),
        ("model.norm.weight", (64,), "model.norm.weight", "axis 0 differs"),  # a norm is never split
        ("model.norm.weight", (4, 8), "model.norm.weight", "number of axes"),
    ],
)
def test_in_the_trainer(glm, name, shape, key, cause):
    trainer = glm.trainer | {name: np.zeros(shape, glm.trainer[name].dtype)}
    finding = only_finding(snapshot.check(glm.predict(2), trainer))
    assert (finding.rule, finding.keys) == ("shape-mismatch", (key,))
    assert f"found {list(shape)}" in finding.message
    assert cause in finding.message


def with_last_view(manifest, parameters=(), mapping=()):
    *others, last = manifest.views
    changed = View({**last.parameters, **dict(parameters)}, {**last.mapping, **dict(mapping)})
    return Manifest([*others, changed], manifest.holds, manifest.provenance, manifest.recipe)


@pytest.mark.parametrize(
    ("key", "shape", "cause"),
    [
        (DOWNS, (12, 32, 8), "transposed"),  # alone among the experts' matrices
        (DOWNS, (6, 16, 32), "different configs"),  # split by expert, without expert parallelism
        (DOWNS, (11, 8, 32), "number of stacked tensors"),
        (UP_GATE, (16, 96), "different configs"),  # split on the other axis
        ("model.norm.weight", (16,), "axis 0 differs"),
    ],
)
def test_on_one_rank_of_the_rollout_model(glm, key, shape, cause):
    manifest = glm.predict(2)
    manifest = with_last_view(manifest, {key: manifest.parameters[key]._replace(shape=shape)})
    finding = only_finding(snapshot.check(manifest, glm.trainer))
    assert (finding.rule, finding.keys, finding.ranks) == ("shape-mismatch", (key,), (1,))
    assert cause in finding.message


def test_a_list_that_is_shorter_than_its_stack(glm):
    manifest = glm.predict()
    report = snapshot.check(with_last_view(manifest, mapping={DOWNS: manifest.mapping[DOWNS][:-1]}), glm.trainer)
    assert rules_and_keys(report)["shape-mismatch"] == {DOWNS}
    assert "12 experts, but the mapping lists 11" in " ".join(finding.message for finding in report.findings)


def test_one_experts_name_for_a_whole_stack(glm):
    manifest = glm.predict()
    report = snapshot.check(with_last_view(manifest, mapping={DOWNS: manifest.mapping[DOWNS][0]}), glm.trainer)
    (finding,) = (finding for finding in report.findings if finding.rule == "shape-mismatch")
    assert finding.keys == (DOWNS,)
    assert "one name for a stack of 12" in finding.message


def test_keys_with_one_cause_are_one_finding_and_ask_for_no_conversion(glm):
    keys = (QKV.replace("layers.1", "layers.0"), QKV)
    report = snapshot.check(glm.predict(2), glm.trainer | {key: glm.trainer[key].T for key in keys})
    finding = only_finding(report)
    assert (finding.keys, finding.ranks) == (keys, ())
    assert not any(QKV in group for group in report.outcomes["trainer shapes"].conversions.values())


def test_shape_and_dtype_are_reported_together(glm):
    router = f"{LAYER}.mlp.gate.weight"
    report = snapshot.check(glm.predict(), glm.trainer | {router: glm.trainer[router].T.astype(BFLOAT16)})
    assert rules_and_keys(report) == {"shape-mismatch": {router}, "dtype-mismatch": {router}}


def test_a_quantized_trainer_is_a_dtype_mismatch_for_an_unquantized_rollout_model(glm):
    trainer = glm.trainer | {UP_GATE: glm.trainer[UP_GATE].astype("float8_e4m3fn")}
    assert rules_and_keys(snapshot.check(glm.predict(), trainer)) == {"dtype-mismatch": {UP_GATE}}
