"""Quantized weights are compared through their scales. The senders use their own FP8, and Paddle's integers."""

import numpy as np
import pytest
from rules.values.reference_sync import FLOAT8, QUANTIZED, as_bits, in_fp8, in_integers, sync
from rules.values.tiny_models import check_values, compared, only_finding, rules_and_keys
from sync.tiny_moe import TinyMoe

import snapshot

BLOCK = (8, 12)  # not square, and it leaves partial blocks at the edges
DOWN = "model.layers.0.mlp.down_proj.weight"
UP_GATES = "model.layers.1.mlp.experts.up_gate_proj_weight"

integers = pytest.mark.parametrize("method", ["wint8", "wint4"])


@pytest.fixture
def fp8(glm, tmp_path):
    return glm.with_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": list(BLOCK)})


def quantized(sent, **options):
    return [in_fp8(tensors, BLOCK, **options) for tensors in sent]


@pytest.mark.parametrize("powers_of_two", [False, True])
@pytest.mark.parametrize("size", [1, 2, 8])
def test_a_correct_fp8_sync(fp8, size, powers_of_two):
    sent = sync(fp8, size)
    report = check_values(fp8.predict(size), fp8.trainer, quantized(sent, powers_of_two=powers_of_two))
    assert report.ok, str(report)
    assert not report.findings
    assert compared(report) == len(sent[0])
    assert "FP8's rounding" in str(report)


def test_the_default_block_and_codes_stored_as_int8(glm):
    sent = [as_bits(in_fp8(tensors, (128, 128))) for tensors in sync(glm, 2)]
    assert check_values(glm.predict(2, quantization="block_wise_fp8"), glm.trainer, sent).ok


def test_blocks_of_zeros_and_of_very_different_magnitudes(fp8):
    factors = np.logspace(-9, 3, 48)[:, None] * (np.arange(32) >= 8)
    fp8.trainer[DOWN] = (fp8.trainer[DOWN].astype(np.float32) * factors).astype(fp8.trainer[DOWN].dtype)
    fp8.export[DOWN] = fp8.trainer[DOWN].T
    assert check_values(fp8.predict(), fp8.trainer, quantized(sync(fp8, 1))).ok


@pytest.mark.parametrize(
    ("rule", "spoil"),
    [
        ("halves-swapped", lambda stack: np.roll(stack, 8, axis=-1)),
        ("experts-permuted", lambda stack: stack[::-1]),
        ("values-differ", np.zeros_like),
    ],
)
def test_mistakes_are_named_through_the_quantization(fp8, rule, spoil):
    sent = sync(fp8, 2)
    sent[1][UP_GATES] = spoil(sent[1][UP_GATES])
    finding = only_finding(check_values(fp8.predict(2), fp8.trainer, quantized(sent)))
    assert (finding.rule, finding.keys, finding.ranks) == (rule, (UP_GATES,), (1,))


@pytest.mark.parametrize("factor", [0, 1.1, -1, np.inf, np.nan])
def test_one_wrong_scale(fp8, factor):
    sent = quantized(sync(fp8, 2))
    sent[0][f"{UP_GATES}_scale_inv"][7, -1, -1] *= factor
    finding = only_finding(check_values(fp8.predict(2), fp8.trainer, sent))
    assert (finding.rule, finding.keys) == ("values-differ", (UP_GATES,))
    assert "expert 7 on rank 0" in finding.message


def test_a_scale_so_large_that_its_block_rounds_to_zero(fp8):
    sent = quantized(sync(fp8, 1))
    sent[0][f"{DOWN}_scale_inv"][0, 0] = 1e6
    sent[0][DOWN][:8, :12] = 0
    assert rules_and_keys(check_values(fp8.predict(), fp8.trainer, sent)) == {"values-differ": {DOWN}}


def test_one_code_two_steps_off(fp8):
    sent = quantized(sync(fp8, 1))
    sent[0][DOWN].view(np.uint8)[-1, -1] -= 2
    assert "1 of 1536 values differ" in only_finding(check_values(fp8.predict(), fp8.trainer, sent)).message


def test_a_weight_without_its_scale_is_not_compared(fp8):
    sent = quantized(sync(fp8, 1))
    del sent[0][f"{DOWN}_scale_inv"]
    assert rules_and_keys(check_values(fp8.predict(), fp8.trainer, sent)) == {
        "never-sent": {f"{DOWN}_scale_inv"},
        "not-checked": {DOWN, f"{DOWN}_scale_inv"},
    }


def test_a_quantized_trainer_is_not_compared(fp8):
    trainer = fp8.trainer | {DOWN: fp8.trainer[DOWN].astype(FLOAT8)}
    report = check_values(fp8.predict(), trainer, quantized(sync(fp8, 1)))
    assert rules_and_keys(report) == {"not-checked": {DOWN, f"{DOWN}_scale_inv"}}
    assert report.exit_code == 2


@pytest.fixture
def wide(tmp_path):
    return TinyMoe(tmp_path)


def check_quantized(model, method, sent, size=2):
    manifest = model.predict(size, quantization=method)
    return snapshot.check(manifest, model.export, sent, values=True, trainer_format="huggingface")


def errors(report):
    return [finding for finding in report.findings if finding.rule != "dtype-mismatch"]  # of the float32 router


def packed(sent, method):
    return [in_integers(rank, method) if "wint" in method else in_fp8(rank, (128, 128)) for rank in sent]


@integers
@pytest.mark.parametrize("size", [1, 2])
def test_a_correct_sync_of_integers(wide, method, size):
    sent = sync(wide, size)
    report = check_quantized(wide, method, packed(sent, method), size)
    assert report.ok, str(report)
    assert not errors(report)
    assert compared(report) == len(sent[0])


def halves_swapped(array, _):
    return np.roll(array, array.shape[-1] // 2, axis=-1)


def grouped_by_kv_head(array, _):
    heads = np.split(array, 8, axis=-1)
    return np.concatenate([heads[head] for head in (0, 1, 4, 6, 2, 3, 5, 7)], axis=-1)


@pytest.mark.parametrize("method", ["wint8", "wint4", "block_wise_fp8"])
@pytest.mark.parametrize(
    ("rule", "key", "spoil"),
    [
        ("halves-swapped", "model.layers.0.mlp.up_gate_proj.weight", halves_swapped),
        ("halves-swapped", UP_GATES, halves_swapped),
        ("qkv-order", "model.layers.0.self_attn.qkv_proj.weight", grouped_by_kv_head),
        ("experts-permuted", UP_GATES, lambda stack, _: stack[::-1]),
        ("transposed", "model.layers.0.self_attn.o_proj.weight", lambda array, _: array.T),
        ("transposed", "model.layers.1.mlp.experts.down_proj_weight", lambda stack, _: stack.swapaxes(1, 2)),
        ("wrong-shard", DOWN, lambda _, other_ranks: other_ranks),
        ("wrong-shard", UP_GATES, lambda _, other_ranks: other_ranks),
        ("values-differ", DOWN, lambda array, _: np.zeros_like(array)),
        ("values-differ", UP_GATES, lambda stack, _: stack[:, ::-1]),
    ],
)
def test_each_method_names_the_same_mistakes(wide, method, rule, key, spoil):
    sent = sync(wide, 2)
    sent[1][key] = spoil(sent[1][key], sent[0][key])
    report = check_quantized(wide, method, packed(sent, method))
    assert [(finding.rule, finding.keys, finding.ranks) for finding in errors(report)] == [(rule, (key,), (1,))]
    assert report.exit_code == 1


@integers
@pytest.mark.parametrize("factor", [0, 1.1, -1, np.inf, np.nan])
def test_one_wrong_scale_of_integers(wide, method, factor):
    sent = packed(sync(wide, 2), method)
    sent[0][f"{UP_GATES}_scale"][3, -1] *= factor
    (finding,) = errors(check_quantized(wide, method, sent))
    assert (finding.rule, finding.keys) == ("values-differ", (UP_GATES,))
    assert "expert 3 on rank 0" in finding.message


def test_codes_that_were_not_packed(wide):
    sent = sync(wide, 2)
    matrix = sent[0][DOWN].T.astype(np.float32)
    sent = packed(sent, "wint8")
    sent[0][DOWN] = np.round(matrix / np.abs(matrix).max(axis=1, keepdims=True) * 127).astype(np.int8)
    assert [(one.rule, one.keys) for one in errors(check_quantized(wide, "wint8", sent))] == [
        ("values-differ", (DOWN,))
    ]


@pytest.mark.parametrize(("quantization", "per_byte"), [("wint8", 1), ("wint4", 2)])
def test_integers_of_a_shape_that_has_no_packing_are_not_checked(glm, quantization, per_byte):
    sent = sync(glm, 2)
    weights = [key for key in sent[0] if key.endswith(QUANTIZED)]
    for tensors in sent:
        for key in weights:
            *stack, inputs, outputs = tensors[key].shape
            tensors[f"{key}_scale"] = np.ones((*stack, outputs), tensors[key].dtype)
            tensors[key] = np.ones((*stack, outputs // per_byte, inputs), np.int8)
    manifest = glm.predict(2, quantization=quantization)
    report = check_values(manifest, glm.trainer, sent)
    assert rules_and_keys(report) == {"not-checked": {*weights, *(f"{key}_scale" for key in weights)}}
    assert compared(report) == len(sent[0]) - 2 * len(weights)
    assert report.exit_code == 2
    assert snapshot.check(manifest, glm.trainer, sent, values=True, allow_partial=True).ok
