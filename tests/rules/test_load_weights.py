"""Which names FastDeploy's `load_weights` takes. The expected values are read from each family's loader."""

import json
import re

import numpy as np
import pytest
from rules.planted.models import EXPERTS, Model, Variant, config_of, predict
from trainers.published import Published, in_fp8

import snapshot
from support import keys_by_rule

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TIED = {"vocab_size": 128, "tie_word_embeddings": True}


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


def loaded(folder, variant, sent, settings=None, **fields):
    config = {name: value for name, value in (config_of(variant) | fields).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config))
    manifest = snapshot.capture_path(folder, "predict", variant.size, **settings or {})
    return snapshot.check(manifest, sent=sent, strategy="load_weights")


def with_vocabulary(variant, size):
    sent = Model(variant, 0).export
    return sent | {name: np.resize(sent[name], (size, sent[name].shape[1])) for name in (EMBEDDING, HEAD)}


def test_a_head_of_its_own_where_the_config_ties_it(tmp_path):
    sent = with_vocabulary(variant := Variant("qwen3"), 128)
    assert keys_by_rule(loaded(tmp_path, variant, sent, **TIED)) == {"left-behind": {HEAD}}
    sent[HEAD] = sent[EMBEDDING].copy()
    assert loaded(tmp_path, variant, sent, **TIED).ok


@pytest.mark.parametrize(("family", "copies"), [("qwen2", True), ("qwen3_moe", False), ("glm4_moe", False)])
def test_only_some_loaders_fill_a_tied_head_from_the_embedding(tmp_path, family, copies):
    sent = with_vocabulary(variant := Variant(family), 128)
    del sent[HEAD]
    expected = {} if copies else {"never-sent": {"lm_head.linear.weight"}}
    assert keys_by_rule(loaded(tmp_path, variant, sent, **TIED)) == expected
    assert loaded(tmp_path, variant, sent | {HEAD: sent[EMBEDDING].copy()}, **TIED).ok


@pytest.mark.parametrize(
    ("vocabulary", "tied", "rejected"), [(100, False, None), (101, False, HEAD), (100, True, EMBEDDING)]
)
def test_the_loader_pads_only_the_embedding(tmp_path, vocabulary, tied, rejected):
    sent = with_vocabulary(variant := Variant("qwen3"), vocabulary)
    if tied:
        del sent[HEAD]
    report = loaded(tmp_path, variant, sent, vocab_size=vocabulary, tie_word_embeddings=tied)
    assert keys_by_rule(report) == ({"rejected-by-loader": {rejected}} if rejected else {})


def test_qwen2_takes_the_root_model_only_from_a_hugging_face_checkpoint(tmp_path):
    published = Model(variant := Variant("qwen2"), 0).export
    sent = {name: array if name == EMBEDDING else array.T for name, array in published.items()}
    paddle_format = {"torch_dtype": None, "dtype": "bfloat16"}
    assert keys_by_rule(loaded(tmp_path, variant, sent, **paddle_format)) == {
        "unknown-to-rollout": sent.keys() - {HEAD}
    }
    assert loaded(tmp_path, variant, renamed(r"^model\.", "qwen2.")(sent), **paddle_format).ok


def test_the_loader_cannot_slice_a_tower_for_more_ranks_than_a_replica_has(tmp_path):
    sent = stacked((0, 2, 1))(Model(variant := Variant("qwen3_vl_moe"), 0).export)
    assert loaded(tmp_path, variant, sent, {"enable_expert_parallel": True}).ok
    found = keys_by_rule(loaded(tmp_path, variant, sent, {"enable_expert_parallel": True, "data_parallel_size": 2}))
    assert "visual.blocks.0.attn.qkv.weight" in found["rejected-by-loader"]


def test_sequence_parallel_moe_is_not_vouched_for(tmp_path):
    sent = Model(variant := Variant("qwen3_moe"), 0).export
    assert loaded(tmp_path, variant, sent, {"enable_expert_parallel": True, "splitwise_role": "prefill"}).exit_code == 2
