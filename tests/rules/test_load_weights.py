"""Which names FastDeploy's `load_weights` takes. The expected values are read from each family's loader."""

import json
import re

import numpy as np
import pytest
from rules.planted.models import EXPERTS, Model, Variant, config_of, predict
from trainers.published import Published, in_fp8

import snapshot
from support import keys_by_rule


def renamed(pattern, replacement):
    return lambda tensors: {re.sub(pattern, replacement, name): array for name, array in tensors.items()}


def fused(module, where):
    def fuse(tensors):
        tensors = dict(tensors)
        for gate in [name for name in tensors if re.search(rf"{where}\.gate_proj\.weight", name)]:
            halves = tensors.pop(gate), tensors.pop(gate.replace("gate_proj", "up_proj"))
            tensors[gate.replace("gate_proj", module)] = np.concatenate(halves)
        return tensors

    return fuse


def stacked(axes):
    def stack(tensors):
        tensors = fused("gate_up_proj", r"experts\.\d+")(tensors)
        for first in [name for name in tensors if ".experts.0." in name]:
            experts = [tensors.pop(first.replace("experts.0", f"experts.{expert}")) for expert in range(EXPERTS)]
            tensors[first.replace("experts.0", "experts").removesuffix(".weight")] = np.stack(experts).transpose(axes)
        return tensors

    return stack


def as_transformers_holds_it(tensors):
    return renamed("^visual", "model.visual")(renamed(r"^model\.", "model.language_model.")(tensors))


def check(folder, variant, change=dict, **options):
    sent = change(Model(variant, 0).export)
    return snapshot.check(predict(variant, folder), sent=sent, strategy="load_weights", **options)


@pytest.mark.parametrize(
    ("family", "change", "rule"),
    [
        ("qwen3", renamed(r"^model\.", ""), "unknown-to-rollout"),
        ("qwen3", renamed(r"^model\.", "model.language_model."), "unknown-to-rollout"),
        ("qwen3", renamed("^lm_head", "model.lm_head"), "unknown-to-rollout"),
        ("glm4_moe", renamed(r"^model\.", "ernie."), "unknown-to-rollout"),
        ("ernie4_5_moe", renamed(r"^model\.", "ernie."), None),
        ("qwen2", fused("gate_up_proj", "mlp"), "unknown-to-rollout"),
        ("qwen2", fused("up_gate_proj", "mlp"), None),
        ("glm4_moe", fused("up_gate_proj", r"experts\.\d+"), "unknown-to-rollout"),
        ("ernie4_5_moe", fused("up_gate_proj", r"experts\.\d+"), None),
        ("qwen3_moe", stacked((0, 1, 2)), "unknown-to-rollout"),
        ("qwen3_vl_moe", stacked((0, 1, 2)), "sent-mismatch"),
        ("qwen3_vl_moe", stacked((0, 2, 1)), None),
        ("qwen2_5_vl", as_transformers_holds_it, "unknown-to-rollout"),
        ("qwen3_vl", as_transformers_holds_it, None),
        ("ernie4_5_moe_vl", renamed("^vision_model", "model.vision_tower"), "unknown-to-rollout"),
        ("ernie4_5_moe_vl", renamed("^resampler_model", "model.resampler_model"), None),
    ],
)
def test_only_the_loaders_own_names_pass(tmp_path, family, change, rule):
    report = check(tmp_path, Variant(family), change)
    assert (report.exit_code, list(keys_by_rule(report))) == ((1, [rule]) if rule else (0, [])), str(report)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "int8", "int16", "int32", "bool"])
def test_codes_and_integers_for_a_model_that_is_not_quantized(tmp_path, dtype):
    name = "model.layers.0.mlp.down_proj.weight"

    def as_codes(tensors):
        return tensors | {name: tensors[name].astype(dtype), f"{name}_scale_inv": np.ones((1, 1), "float32")}

    report = check(tmp_path, Variant("qwen3"), as_codes, allow_partial=True)
    assert (report.exit_code, keys_by_rule(report)["sent-mismatch"]) == (1, {name})


def test_unquantized_weights_for_a_quantized_checkpoints_model(tmp_path):
    report = check(tmp_path, Variant("qwen3", "fp8"), allow_partial=True)
    assert report.exit_code == 1
    assert "model.layers.0.self_attn.o_proj.weight" in keys_by_rule(report)["sent-mismatch"]


@pytest.mark.parametrize("part", ["q", "k", "v"])
def test_one_unquantized_part_among_fp8_weights(tmp_path, part):
    name = f"model.layers.0.self_attn.{part}_proj.weight"

    def but_one(tensors):
        stored = in_fp8(tensors, (128, 128))[0] | {name: tensors[name]}
        del stored[f"{name}_scale_inv"]
        return stored

    report = check(tmp_path, Variant("qwen3", "fp8"), but_one)
    assert keys_by_rule(report)["sent-mismatch"] == {"model.layers.0.self_attn.qkv_proj.weight"}


@pytest.mark.parametrize(("dtype", "code"), [("float8_e4m3fn", 0), ("int8", 2), ("float8_e5m2", 2)])
def test_fp8_bits_in_a_file_under_another_dtype(tmp_path, dtype, code):
    def in_a_file(tensors):
        stored = in_fp8(tensors, (128, 128))[0]
        bits = {name: array.view(dtype) if array.itemsize == 1 else array for name, array in stored.items()}
        (tmp_path / "sent").mkdir()
        return Published("qwen3", tmp_path / "sent").save(bits)

    assert check(tmp_path, Variant("qwen3", "fp8"), in_a_file).exit_code == code


def test_unquantized_weights_for_a_model_that_a_setting_quantizes(tmp_path):
    assert check(tmp_path, Variant("qwen3", "wint8")).exit_code == 2
    assert check(tmp_path, Variant("qwen3", "wint8"), allow_partial=True).ok


def test_a_head_of_its_own_where_the_config_ties_it(tmp_path):
    sent = Model(variant := Variant("qwen3"), 0).export
    (tmp_path / "config.json").write_text(json.dumps(config_of(variant) | {"tie_word_embeddings": True}))
    manifest = snapshot.capture_path(tmp_path, "predict", 2)
    report = snapshot.check(manifest, sent=sent, strategy="load_weights")
    assert keys_by_rule(report) == {"left-behind": {"lm_head.weight"}}
    sent["lm_head.weight"] = sent["model.embed_tokens.weight"].copy()
    assert snapshot.check(manifest, sent=sent, strategy="load_weights").ok
