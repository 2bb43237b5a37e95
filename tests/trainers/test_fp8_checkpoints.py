"""Checkpoints of FP8 codes and their scales."""

from types import SimpleNamespace

import numpy as np
import pytest
from rules.values.reference_sync import FLOAT8
from trainers.published import KV_HEADS, Published, converted, exactly, fused, in_fp8, in_out, make_plan, stacked

import snapshot


def quantization(side):
    return {"quantization_config": {"quant_method": "fp8", "weight_block_size": [side, side]}}


@pytest.mark.parametrize(
    ("block", "suffix", "config"),
    [((128, 128), "_scale_inv", {}), ((10, 10), "_scale_inv", quantization(10)), ((1, 999), "_scale", {})],
)
def test_a_model_that_is_not_quantized_gets_the_values(tmp_path, block, suffix, config):
    model = Published("qwen3_moe", tmp_path)
    stored, values = in_fp8(model.tensors, block, suffix)
    manifest, checkpoint = model.manifest(), model.save(stored, config=config)
    sent = model.sync(manifest, values)
    assert exactly(converted(make_plan(manifest, checkpoint))) == exactly(sent)
    assert snapshot.check(manifest, checkpoint, sent, values=True, trainer_format="auto").ok
    codes_alone = model.sync(manifest, {name: array.astype("float32") for name, array in stored.items()})
    assert snapshot.check(manifest, checkpoint, codes_alone, values=True, trainer_format="auto").exit_code == 1


@pytest.mark.parametrize("shape", [(), (1,)])
def test_one_scale_for_the_whole_matrix(tmp_path, shape):
    model = Published("qwen3", tmp_path)
    stored, values = in_fp8(model.tensors, (999, 999), "_scale")
    stored = {name: array.reshape(shape) if name.endswith("_scale") else array for name, array in stored.items()}
    plan = make_plan(model.manifest(), model.save(stored))
    assert exactly(converted(plan)) == exactly(model.sync(model.manifest(), values))


def test_codes_that_came_through_numpy_as_int8(tmp_path):
    model = Published("qwen3", tmp_path)
    stored, values = in_fp8(model.tensors, (128, 128))
    bits = {name: array.view("int8") if array.dtype == FLOAT8 else array for name, array in stored.items()}
    sent = model.sync(model.manifest(), values)
    assert make_plan(model.manifest(), bits).report.exit_code == 2
    assert snapshot.check(model.manifest(), bits, sent, values=True, allow_partial=True).exit_code == 2
    declared = SimpleNamespace(state_dict=lambda: bits, config=quantization(128))
    assert exactly(converted(make_plan(model.manifest(), declared), declared)) == exactly(sent)
    report = snapshot.check(model.manifest(), declared, sent, values=True, trainer_format="auto")
    assert report.ok
    assert "treated as float8" in " ".join(report.notices)


def test_true_int8_codes_are_not_taken_for_fp8(tmp_path):
    model = Published("qwen3", tmp_path)
    stored, _ = in_fp8(model.tensors, (128, 128))
    codes = {name: np.ones(array.shape, "int8") for name, array in stored.items() if array.dtype == FLOAT8}
    assert make_plan(model.manifest(), model.save(stored | codes)).report.exit_code == 2


def test_load_weights_dequantizes_nothing(tmp_path):
    model = Published("qwen3", tmp_path)
    sent = model.save(in_fp8(model.tensors, (128, 128))[0])
    assert not snapshot.check(
        model.manifest(), sent=sent, strategy="load_weights", trainer=model.tensors, values=True, trainer_format="auto"
    ).ok


def test_stacked_experts_give_what_separate_ones_do(tmp_path):
    model = Published("qwen3_moe", tmp_path)
    stored, values = in_fp8(stacked(model.tensors), (8, 8))
    plan = make_plan(model.manifest(), model.save(stored, config=quantization(8)))
    assert exactly(converted(plan)) == exactly(converted(make_plan(model.manifest(), values)))


def test_where_blocks_line_up_codes_and_scales_are_copied_as_they_are(tmp_path):
    model = Published("qwen3", tmp_path, **quantization(8))
    stored, _ = in_fp8(model.tensors, (8, 8))
    manifest, checkpoint = model.manifest(), model.save(stored)
    sent = converted(make_plan(manifest, checkpoint))
    for rank, tensors in enumerate(sent):
        for end in ("weight", "weight_scale_inv"):
            layer = "model.layers.1.self_attn"
            qkv = np.concatenate([np.split(stored[f"{layer}.{part}_proj.{end}"], 2)[rank] for part in "qkv"])
            assert tensors[f"{layer}.qkv_proj.{end}"].tobytes() == qkv.tobytes()
            assert (
                tensors[f"{layer}.o_proj.{end}"].tobytes()
                == np.hsplit(stored[f"{layer}.o_proj.{end}"], 2)[rank].tobytes()
            )
    assert snapshot.check(manifest, checkpoint, sent, values=True, trainer_format="auto").ok


def test_where_they_do_not_the_values_are_quantized_anew(tmp_path):
    model = Published("qwen3", tmp_path, **quantization(8))
    stored, values = in_fp8(model.tensors, (10, 10))
    plan = make_plan(model.manifest(), model.save(stored, config=quantization(10)))
    assert exactly(converted(plan)) == exactly(converted(make_plan(model.manifest(), values)))


def test_no_copy_names_the_bare_codes(tmp_path):
    model = Published("qwen3", tmp_path)
    stored, _ = in_fp8(model.tensors, (128, 128))
    names = {copy.name for copy in make_plan(model.manifest(), stored).copies(0) if "o_proj" in copy.key}
    assert names == {f"dequantized(model.layers.{index}.self_attn.o_proj.weight)" for index in range(2)}


def test_codes_without_scales_never_pass(tmp_path):
    model = Published("qwen3", tmp_path)
    stored, values = in_fp8(model.tensors, (128, 128))
    del stored["model.layers.0.mlp.down_proj.weight_scale_inv"]
    sent = model.sync(model.manifest(), values)
    report = snapshot.check(model.manifest(), stored, sent, values=True, trainer_format="auto", allow_partial=True)
    assert report.exit_code == 2
    assert "have no scales" in str(report)


@pytest.mark.parametrize("form", [None, "auto"])
@pytest.mark.parametrize("dtype", [FLOAT8, "int8"])
def test_codes_without_scales_are_the_inputs_fault_in_any_format(tmp_path, dtype, form):
    model, name = Published("glm", tmp_path), "model.layers.0.self_attn.o_proj.weight"
    manifest, trainer = model.manifest(), fused(in_out(model.tensors, routers=False), KV_HEADS)
    trainer[name] = trainer[name].astype(dtype)
    options = {"trainer_format": form, "settings": {"trainer": {"rewrites": [{"mapping": "qk_norm", "trainer": ""}]}}}
    report = snapshot.check(manifest, trainer, allow_partial=True, **options)
    assert report.exit_code == 2
    assert f"have no scales, such as {name}" in str(report)
    trainer[f"{name}_scale"] = np.ones((), "float32")
    assert snapshot.check(manifest, trainer, allow_partial=True, **options).ok == (dtype != "int8")


def test_a_block_size_is_never_guessed(tmp_path):
    model = Published("qwen3", tmp_path)
    with pytest.raises(snapshot.SnapshotError, match="weight_block_size"):
        make_plan(model.manifest(), in_fp8(model.tensors, (8, 8))[0])
