"""The trainer's conventions are taken as declared, and never from the data."""

import numpy as np
import pytest
from rules.values.reference_sync import sync
from rules.values.tiny_models import check_values, rules_and_keys

QKV_KEYS = {f"model.layers.{layer}.self_attn.qkv_proj.{kind}" for layer in (0, 1) for kind in ("weight", "bias")}


@pytest.fixture
def trainer_in_blocks(glm):
    blocks = {key: np.concatenate([glm.export[key.replace("qkv", name)] for name in "qkv"]).T for key in QKV_KEYS}
    return glm.trainer | blocks


@pytest.mark.parametrize("size", [1, 2, 8])
def test_three_blocks_pass_only_when_declared(glm, trainer_in_blocks, size):
    manifest, sent = glm.predict(size), sync(glm, size)
    assert check_values(manifest, trainer_in_blocks, sent, qkv_order="blocks").ok
    assert rules_and_keys(check_values(manifest, trainer_in_blocks, sent)) == {"qkv-order": QKV_KEYS}


def test_a_wrong_declaration_does_not_pass(glm):
    report = check_values(glm.predict(2), glm.trainer, sync(glm, 2), qkv_order="blocks")
    assert rules_and_keys(report) == {"qkv-order": QKV_KEYS}


def test_a_trainer_that_holds_its_linears_as_out_in(glm):
    trainer = {key: array.T.copy() if key.endswith("proj.weight") else array for key, array in glm.trainer.items()}
    manifest, sent = glm.predict(2), sync(glm, 2)
    assert check_values(manifest, trainer, sent, orientation="out_in").ok
    undeclared = rules_and_keys(check_values(manifest, trainer, sent, format="paddleformers"))
    assert "model.layers.0.self_attn.o_proj.weight" in undeclared["transposed"]  # square, so only values show it
    assert "model.layers.0.mlp.down_proj.weight" in undeclared["shape-mismatch"]


@pytest.mark.parametrize(
    ("name", "setting"),
    [("lm_head.weight", "head_orientation"), ("model.layers.1.mlp.gate.weight", "router_orientation")],
)
def test_the_head_and_the_routers_have_orientations_of_their_own(glm, name, setting):
    trainer = glm.trainer | {name: glm.trainer[name].T.copy()}
    assert check_values(glm.predict(2), trainer, sync(glm, 2), **{setting: "in_out"}).ok
    assert not check_values(glm.predict(2), trainer, sync(glm, 2)).ok
