"""PaddleFleet's models, as PaddleFormers 1.2.0 loads them from Hugging Face's weights. PaddleFleet needs a GPU."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from trainers.published import (
    HIDDEN,
    KV_HEADS,
    Published,
    converted,
    exactly,
    fused,
    in_out,
    make_plan,
    renamed,
    stacked,
)

import snapshot
from support import keys_by_rule

BLOCK = r"visual\.blocks\.([0-9]+)\."
TOWER = [
    (BLOCK + old, r"model.vision_model.decoder.layers.\1." + new)
    for old, new in {
        "norm1": "input_layernorm",
        "norm2": "post_attention_layernorm",
        "attn.qkv": "self_attn.qkv_proj",
        "attn.proj": "self_attn.o_proj",
        "mlp.linear_fc1": "mlp.up_gate_proj",
        "mlp.linear_fc2": "mlp.down_proj",
    }.items()
] + [(r"visual\.(?=merger|deepstack)", "model.vision_model.decoder."), (r"visual\.", "model.vision_model.")]


def fleet(model, experts="separate", empty_layers=0):
    tensors = {name: array for name, array in model.tensors.items() if not re.search(r"2\.(embed|.*\.head)", name)}
    if experts != "separate":
        tensors = stacked(tensors, in_out=experts != "sonic")
    tensors = fused(in_out(tensors, routers=False), KV_HEADS)
    for name, array in tensors.items():
        if ".attn.qkv." in name:  # the tower's four heads, each with its q, k and v
            tensors[name] = array.reshape(*array.shape[:-1], 3, 4, -1).swapaxes(-2, -3).reshape(array.shape)
        elif experts == "flattened" and array.ndim == 3:
            tensors[name] = array.reshape(-1, array.shape[-1])
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    return renamed(
        tensors,
        ("embed_tokens", "embedding.embed_tokens"),
        ("lm_head", "model.lm_head"),
        (r"experts\.gate_up_proj$", "grouped_gemm_experts.weight1"),
        (r"experts\.down_proj$", "grouped_gemm_experts.weight2"),
        (r"layers\.2\.(?=self_attn|mlp|input|post)", "layers.2.transformer_layer."),
        (r"shared_head\.", ""),
        (r"(?<=layers\.)[0-9]+", lambda number: str(int(number[0]) + empty_layers)),
        *[(r"([qk])_norm", r"\1_layernorm")] * (model.family in ("qwen3", "qwen3_moe")),
        *[(r"^model\.", "model.language_model."), *TOWER] * ("vl" in model.family),
    )


def assert_converts(model, trainer, **settings):
    plan = make_plan(manifest := model.manifest(**settings), trainer)
    assert exactly(converted(plan)) == exactly(model.sync(manifest))
    assert "format was detected as paddlefleet" in " ".join(plan.report.notices)
    assert snapshot.check(manifest, trainer, model.sync(manifest), values=True, trainer_format="paddlefleet").ok
    return plan


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3_moe", "glm", "qwen3_vl", "qwen3_vl_moe"])
def test_each_family(tmp_path, family, tied):
    model = Published(family, tmp_path, tie_word_embeddings=tied)
    plan = assert_converts(model, trainer := fleet(model))
    assert {copy.name for copy in plan.copies(0)} <= trainer.keys()


@pytest.mark.parametrize("experts", ["stacked", "flattened"])
@pytest.mark.parametrize("family", ["qwen3_moe", "glm", "qwen3_vl_moe"])
def test_grouped_gemm_experts_as_the_model_and_as_its_sharded_state_dict_hold_them(tmp_path, family, experts):
    model = Published(family, tmp_path)
    plan = assert_converts(model, trainer := fleet(model, experts))
    assert all(len(copy.source) == trainer[copy.name].ndim for copy in plan.copies(1))


def test_a_float32_router_is_transposed_even_where_it_is_square(tmp_path):
    model = Published("qwen3_moe", tmp_path, num_experts=HIDDEN)
    for name in [name for name in model.tensors if ".experts.0." in name]:
        model.tensors |= {name.replace(".experts.0.", f".experts.{n}."): model.tensors[name] for n in range(HIDDEN)}
    router = np.arange(HIDDEN * HIDDEN, dtype="float32").reshape(HIDDEN, HIDDEN)
    model.tensors |= {f"model.layers.{n}.mlp.gate.weight": router for n in range(2)}
    [rollout, _] = converted(make_plan(model.manifest(), fleet(model)))
    assert np.array_equal(rollout["model.layers.1.mlp.gate.weight"], router.T)


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("draft", [0, 1])
def test_empty_layers_at_the_head_shift_the_others(tmp_path, draft, has_config):
    model = Published("glm", tmp_path, num_nextn_predict_layers=draft)
    tensors = fleet(model, "flattened", empty_layers=1)
    trainer = model.save(tensors, metadata="np", config={"num_empty_layers_add_in_head": 1}) if has_config else tensors
    assert_converts(model, trainer, enable_speculative_decoding=bool(draft))


def test_a_sync_that_ignores_the_shift_fails(tmp_path):
    model = Published("qwen3", tmp_path)
    one_late = model.tensors | renamed({n: a for n, a in model.tensors.items() if ".0." in n}, (r"\.0\.", ".1."))
    sent = model.sync(model.manifest(), one_late)
    report = snapshot.check(model.manifest(), fleet(model, empty_layers=1), sent, values=True)
    assert report.exit_code == 1 and all(".1." in key for finding in report.findings for key in finding.keys)


def test_a_missing_first_layer_is_not_taken_for_a_shift(tmp_path):
    model = Published("qwen3", tmp_path)
    without = {name: array for name, array in fleet(model).items() if ".0." not in name}
    missing = keys_by_rule(snapshot.check(model.manifest(), without, trainer_format="auto"))["missing-in-trainer"]
    assert all(".0." in key for key in missing)


def test_an_adapter_stays_on_its_shifted_layer(tmp_path):
    model = Published("qwen3", tmp_path)
    module, a, b = "model.layers.1.self_attn.o_proj", np.ones((HIDDEN, 1), "float32"), np.ones((1, HIDDEN), "float32")
    adapter = model.save(
        {f"{module}.lora_A": a, f"{module}.lora_B": b}, "adapter", "np", lora_config={"r": 1, "lora_alpha": 1}
    )
    plan = snapshot.plan(model.manifest(), fleet(model, empty_layers=1), adapter=adapter)
    assert [copy.key for copy in plan.copies(0) if "merged" in copy.name] == ["model.layers.0.self_attn.o_proj.weight"]


def test_what_the_source_leaves_open_is_refused(tmp_path):
    model = Published("qwen3_moe", tmp_path)
    with pytest.raises(snapshot.SnapshotError, match="using_sonic_moe"):
        snapshot.plan(model.manifest(), fleet(model, "sonic"))
    trainer, name = fleet(model, "stacked"), "model.layers.0.mlp.grouped_gemm_experts.weight1"
    with pytest.raises(snapshot.SnapshotError, match="allgather"):
        snapshot.plan(model.manifest(), trainer | {name: trainer[name].reshape(4, HIDDEN, 2, -1)})


def test_paddleformers_own_model_ignores_the_setting(tmp_path):
    model = Published("qwen3_moe", tmp_path)
    tensors = fused(in_out(model.tensors), KV_HEADS)
    trainer = SimpleNamespace(state_dict=lambda: tensors, config={"num_empty_layers_add_in_head": 1})
    assert exactly(converted(make_plan(model.manifest(), trainer))) == exactly(model.sync(model.manifest()))


def test_an_adapter_on_grouped_experts_is_merged(tmp_path):
    model = Published("qwen3_moe", tmp_path)
    stack = "model.layers.1.mlp.grouped_gemm_experts.weight1"
    factors = {f"{stack}_lora_A": np.ones((4, HIDDEN, 1), "float32"), f"{stack}_lora_B": np.ones((4, 1, 48), "float32")}
    adapter = model.save(factors, "adapter", "np", lora_config={"r": 1, "lora_alpha": 1})
    manifest, frozen = model.manifest(), model.sync(model.manifest())
    report = snapshot.check(manifest, fleet(model, "stacked"), frozen, values=True, adapter=adapter)
    assert set().union(*keys_by_rule(report).values()) == {"model.layers.1.mlp.experts.up_gate_proj_weight"}
    merged = {
        name: array + 1 if re.search(r"1\.mlp\.experts.*(gate|up)_proj", name) else array
        for name, array in model.tensors.items()
    }
    for experts in ("stacked", "flattened"):
        assert snapshot.check(
            manifest, fleet(model, experts), model.sync(manifest, merged), values=True, adapter=adapter
        ).ok


def test_each_pipeline_stage_takes_its_checksums_alone(tmp_path):
    model = Published("glm", tmp_path)
    manifest, tensors = model.manifest(), fleet(model, "flattened", empty_layers=2)
    first = {name: array for name, array in tensors.items() if re.search(r"embed|layers\.2\.", name)}
    stages = [first, {name: array for name, array in tensors.items() if name not in first}]
    config = {"num_empty_layers_add_in_head": 2}
    sums = [
        snapshot.checksums(SimpleNamespace(state_dict=stage.copy, config=config), manifest, side="trainer", rank=rank)
        for rank, stage in enumerate(stages)
    ]
    assert snapshot.assert_synced(model.sync(manifest), sums, manifest).ok
