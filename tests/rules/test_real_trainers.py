"""Predicted mappings against PaddleFormers' real models, at full size."""

import pytest

import snapshot
from support import example, keys_by_rule


@pytest.fixture(scope="module")
def glm_trainer():
    return snapshot.capture_path(example("glm-4.5-air"), "paddleformers", timeout=600)


@pytest.fixture(scope="module")
def qwen_trainer():
    return snapshot.capture_path(example("qwen2.5-7b"), "paddleformers", timeout=600)


@pytest.mark.parametrize("size", [1, 2, 8])
def test_glm_passes(glm_trainer, size):
    report = snapshot.check(snapshot.capture_path(example("glm-4.5-air"), "predict", size), glm_trainer)
    assert (report.ok, report.findings) == (True, [])
    assert "transpose" in str(report)
    assert "not checked: a sync (--sent), values" in str(report)


def test_qwen2_fails_on_one_screen_with_its_two_causes(qwen_trainer):
    report = snapshot.check(snapshot.capture_path(example("qwen2.5-7b"), "predict", 2), qwen_trainer)
    first, second = (finding.message for finding in report.findings if finding.level == "error")
    assert "the trainer has `model.` where the mapping says `qwen2.`" in first
    assert "the trainer has `up_gate_proj` where the mapping says `gate_up_fused_proj`" in second
    assert len(str(report).splitlines()) < 50


def test_qwen2_passes_once_the_two_rewrites_are_declared(qwen_trainer):
    rewrites = [{"mapping": "qwen2", "trainer": "model"}, {"mapping": "gate_up_fused_proj", "trainer": "up_gate_proj"}]
    rollout = snapshot.capture_path(example("qwen2.5-7b"), "predict", 2)
    assert keys_by_rule(snapshot.check(rollout, qwen_trainer, settings={"trainer": {"rewrites": rewrites}})) == {}
