"""A trainer's dtype may differ from the rollout model's. The expected casts are Paddle's own."""

import numpy as np
import pytest
from rules.values.reference_sync import sync
from rules.values.tiny_models import BFLOAT16, check_values

NORM = "model.norm.weight"
ROUTER = "model.layers.1.mlp.gate.weight"


@pytest.fixture
def master_weights(glm):
    """32 float32 values: ties in both directions, the neighbours of ties, a subnormal, and some at random."""
    bits = np.array([0x3F808000, 0x3F818000, 0x3F808001, 0x3F807FFF, 0xBF818000, 0x00018000], np.uint32)
    others = np.random.default_rng(1).normal(size=26).astype(np.float32)
    glm.trainer[NORM] = np.concatenate([bits.view(np.float32), others])
    return glm.trainer[NORM]


def value_findings(report):
    return [finding for finding in report.findings if finding.rule != "dtype-mismatch"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_paddles_cast_is_the_expected_one(glm, master_weights, dtype):
    import paddle

    sent = sync(glm, 1)[0]
    for key, array in sent.items():
        if array.dtype == BFLOAT16:
            wide = master_weights if key == NORM else array.astype(np.float32)
            sent[key] = paddle.to_tensor(wide).astype(dtype)
    report = check_values(glm.predict(dtype=dtype), glm.trainer, [sent])
    assert report.ok, str(report)
    assert not value_findings(report)


def test_a_cast_that_truncates(glm, master_weights):
    sent = sync(glm, 1)
    sent[0][NORM] = master_weights.view(np.uint16)[1::2]
    (finding,) = value_findings(check_values(glm.predict(), glm.trainer, sent))
    assert (finding.rule, finding.keys) == ("values-differ", (NORM,))
    assert "instead of rounding" in finding.message


def test_a_float32_router_that_went_through_bfloat16(glm):
    glm.trainer[ROUTER] = glm.trainer[ROUTER] * np.float32(1.001)
    sent = sync(glm, 1)
    sent[0][ROUTER] = glm.trainer[ROUTER].T.astype(BFLOAT16).astype(np.float32)
    (finding,) = check_values(glm.predict(), glm.trainer, sent).findings
    assert (finding.rule, finding.keys) == ("values-differ", (ROUTER,))
    assert "rounded to bfloat16" in finding.message


def test_a_float32_head_is_the_trainers_widened(glm):
    sent = sync(glm, 2)
    for tensors in sent:
        tensors["lm_head.linear.weight"] = tensors["lm_head.linear.weight"].astype(np.float32)
    report = check_values(glm.predict(2, lm_head_fp32=True), glm.trainer, sent)
    assert report.ok, str(report)
    assert not report.findings


@pytest.mark.parametrize("key", [NORM, ROUTER], ids=["bfloat16", "float32"])
def test_a_float64_value_that_overflows(glm, key):
    sent = sync(glm, 1)
    sent[0][key] = sent[0][key].copy()
    glm.trainer[key] = glm.trainer[key].astype(np.float64)
    glm.trainer[key].flat[0], sent[0][key].flat[0] = 1e300, np.inf
    (finding,) = value_findings(check_values(glm.predict(), glm.trainer, sent))
    assert (finding.rule, finding.keys) == ("values-differ", (key,))


def test_a_value_that_overflows_float16(glm, master_weights):
    sent = {
        key: array.astype(np.float16) if array.dtype == BFLOAT16 else array for key, array in sync(glm, 1)[0].items()
    }
    master_weights[0], sent[NORM] = 1e5, master_weights.astype(np.float16)
    sent[NORM][0] = np.inf
    (finding,) = value_findings(check_values(glm.predict(dtype="float16"), glm.trainer, [sent]))
    assert (finding.rule, finding.keys) == ("values-differ", (NORM,))
