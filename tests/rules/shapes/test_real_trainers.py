"""Predicted rollout models against the checkpoints of real PaddleFormers models."""

import pytest
from rules.values.tiny_models import compared, rules_and_keys, settings_with, tiny_model

import snapshot

LAYER = "model.layers.1"
STACKS = {f"{LAYER}.mlp.experts.up_gate_proj_weight", f"{LAYER}.mlp.experts.down_proj_weight"}
QKVS = {f"model.layers.{layer}.self_attn.qkv_proj.{kind}" for layer in (0, 1) for kind in ("weight", "bias")}
EMBEDDING, HEAD = "model.embed_tokens.embeddings.weight", "lm_head.linear.weight"


def check(model, size, **settings):
    return snapshot.check(model.predict(size, **settings), model.folder / "trainer.pdparams", settings=settings_with())


def conversions(report):
    return {step: set(keys) for step, keys in report.outcomes["trainer shapes"].conversions.items()}


@pytest.mark.parametrize("size", [1, 2, 8])
@pytest.mark.parametrize("name", ["glm", "qwen2", "qwen3", "qwen3_moe"])
def test_every_mapped_tensor_fits(tmp_path_factory, name, size):
    model = tiny_model(tmp_path_factory, name)
    report = check(model, size)
    assert report.ok, str(report)
    assert not report.findings
    assert compared(report, "trainer shapes") == len(model.predict(size).mapping)


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": "wint8"},
        {"quantization": "wint4"},
        {"quantization": "block_wise_fp8"},
        {"load_choices": "default"},
        {"enable_expert_parallel": True, "data_parallel_size": 2},
    ],
    ids=str,
)
def test_other_rollout_layouts_fit_the_same_trainer(glm, settings):
    report = check(glm, 2, **settings)
    assert not report.findings, str(report)
    assert compared(report, "trainer shapes") == len(glm.predict().mapping)


def test_ernie_fits_apart_from_the_fusion_that_this_paddleformers_lacks(tmp_path_factory):
    model = tiny_model(tmp_path_factory, "ernie")
    report = check(model, 2)
    found = rules_and_keys(report)
    fused = {key for key in model.predict().mapping if "qkv" in key or "up_gate" in key}
    assert found.keys() == {"missing-in-trainer"}
    assert found["missing-in-trainer"] == fused
    assert compared(report, "trainer shapes") == len(model.predict().mapping) - len(fused)


def test_the_conversions_on_one_rank(glm):
    assert conversions(check(glm, 1)) == {
        "stack experts": STACKS,
        "regroup qkv into three blocks": QKVS,
        "pad the vocabulary": {EMBEDDING},
        "transpose": {HEAD, f"{LAYER}.mlp.gate.weight"},
        "add a unit axis": {f"{LAYER}.mlp.gate.e_score_correction_bias"},
    }


def test_the_conversions_with_more_ranks_than_kv_heads(glm):
    report = check(glm, 8)
    steps = conversions(report)
    assert steps["replicate KV heads"] == steps["split q, k and v each over 8 ranks"] == QKVS
    assert "regroup qkv into three blocks" not in steps
    assert steps["pad the vocabulary"] == {EMBEDDING, HEAD}
    assert steps["split gate and up each over 8 ranks"] == {key for key in glm.predict().mapping if "up_gate" in key}
    assert all(step in str(report) for step in steps)


def test_the_conversions_for_expert_parallelism_and_quantization(glm):
    steps = conversions(check(glm, 2, enable_expert_parallel=True, quantization="wint8"))
    matrices = {key for key in glm.predict().mapping if key.endswith(("proj.weight", "proj_weight"))}
    assert steps["give each rank its own experts"] == STACKS
    assert steps["quantize to wint8"] == matrices
    assert steps["transpose"] > matrices
    assert not any(keys & STACKS for step, keys in steps.items() if step.startswith("split"))


def test_another_dtype_is_a_warning_and_a_conversion(glm):
    report = check(glm, 2, lm_head_fp32=True)
    (finding,) = report.findings
    assert (finding.rule, finding.level, finding.keys) == ("dtype-mismatch", "warning", (HEAD,))
    assert "the trainer has bfloat16, the rollout model float32" in finding.message
    assert conversions(report)["cast bfloat16 to float32"] == {HEAD}
    assert report.ok
