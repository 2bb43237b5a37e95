"""The guards and `plan.load` on vLLM as it runs on an H100. What is right is what vLLM's own loading gives."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from traced import tiny_configs as tiny

import snapshot

_ONE_LAYER = {"num_hidden_layers": 1, "head_dim": 64}
_FP8 = {"quantization_config": tiny.QWEN3_MOE_FP8["quantization_config"]}
_MLA = tiny.DEEPSEEK | {"q_lora_rank": 128, "qk_nope_head_dim": 128, "v_head_dim": 128, "intermediate_size": 128}
CONFIGS = {
    "moe": tiny.QWEN3_MOE | _ONE_LAYER | {"moe_intermediate_size": 96},
    "narrow": tiny.QWEN3_MOE | _ONE_LAYER,  # 48 wide, which CuTe-DSL pads to 64
    "fp8": tiny.QWEN3_MOE_FP8 | {"num_hidden_layers": 1},
    "mla": _MLA | {"moe_intermediate_size": 64},
    "mla-fp8": _MLA | _FP8 | {"num_hidden_layers": 1},
}
_TRITON = {"arguments": {"moe_backend": "triton"}}
CASES = {
    "triton": {"folder": "moe", **_TRITON, "then": ["unknown_experts"], "last": "float32_sinks"},
    "cute-dsl": {"folder": "moe", "last": "gpt_oss_order"},
    "cute-dsl padded": {"folder": "narrow", "then": ["dirty_padding"]},
    "cutlass": {"folder": "moe", **_TRITON, "kernels": "with_cutlass"},
    "cutlass fp8": {
        "folder": "fp8",
        **_TRITON,
        "kernels": "with_cutlass",
        "then": ["unknown_linear"],
        "last": "dead_expert",
    },
    "deep gemm": {"folder": "fp8", **_TRITON, "kernels": "with_deep_gemm"},
    "mla": {"folder": "mla", **_TRITON, "then": ["unknown_parameter", "unknown_attribute"]},
    "mla fp8": {"folder": "mla-fp8", "then": ["stale_attribute"]},
    "lora": {"folder": "moe", "arguments": {"enable_lora": True}},
}
EXPERTS, MLA = "model.layers.0.mlp.experts.routed_experts.", "model.layers.0.self_attn.mla_attn.mla_attn."


@pytest.fixture(scope="module")
def results(trace, real_vllm, tmp_path_factory):
    if real_vllm < (0, 35):
        pytest.skip("the stand-in for an H100 is written for vLLM 0.35")
    root = tmp_path_factory.mktemp("hopper")
    for name, config in CONFIGS.items():
        trace(config, tensor_parallel_size=1).save(tiny.model_folder(root / name, config) / "baseline.json")
    cases = {name: case | {"config": CONFIGS[case["folder"]]} for name, case in CASES.items()}
    (root / "cases.json").write_text(json.dumps(cases))
    subprocess.run([sys.executable, Path(__file__).with_name("hopper.py"), root], check=True, timeout=900)
    found = json.loads((root / "results.json").read_text())
    assert not (errors := [f"{name}: {one}" for name, one in found.items() if isinstance(one, str)]), "\n".join(errors)
    return found


def assert_exit(verdict, code, *words):
    assert verdict["exit"] == code and all(word in verdict["text"] for word in words), verdict["text"]


@pytest.mark.parametrize("case", CASES)
def test_a_healthy_engine_passes_and_a_stale_one_fails(results, case):
    found = results[case]
    assert_exit(found["matches"], 0)
    assert_exit(found["fresh"], 0)
    assert_exit(found["as sent"], 2 if case == "deep gemm" else 0)
    assert_exit(found["fresh, by checksums"], 2 if case == "deep gemm" else 0)
    assert found["changed by the guards"] == []
    assert_exit(found["stale"], 1)
    assert {"model.layers.0.self_attn.o_proj.weight", "lm_head.weight"} <= set(found["stale"]["keys"])


@pytest.mark.parametrize("case", CASES)
def test_load_leaves_the_bytes_that_vllm_would(results, case):
    found = results[case]
    assert (found["unlike the first load"], found["unlike a new engine"], found["moved"]) == ([], [], False)
    assert_exit(found["loaded"], 0)


@pytest.mark.parametrize("case", ["triton", "mla"])
def test_a_bare_load_weights_passes_where_the_kernel_keeps_the_loaders_layout(results, case):
    assert_exit(results[case]["in place"], 0)


@pytest.mark.parametrize(
    ("case", "keys", "cause"),
    [
        ("cute-dsl", [EXPERTS + "w13_weight"], "FLASHINFER_CUTEDSL"),
        ("cute-dsl padded", [EXPERTS + "w13_weight"], "FLASHINFER_CUTEDSL"),
        ("cutlass", [EXPERTS + "w13_weight"], "halves-swapped"),
        ("cutlass fp8", [EXPERTS + "w13_weight", EXPERTS + "w13_weight_scale_inv"], "FLASHINFER_CUTLASS"),
        (
            "deep gemm",
            [EXPERTS + "w13_weight_scale_inv", EXPERTS + "w2_weight_scale_inv"]
            + [f"model.layers.0.self_attn.{name}_proj.weight_scale_inv" for name in ("o", "qkv")],
            "powers of two",
        ),
        ("mla fp8", [MLA + "W_UK_T", MLA + "W_UV"], "derives it from kv_b_proj"),
    ],
)
def test_a_bare_load_weights_fails_with_the_cause_and_the_cure(results, case, keys, cause):
    assert_exit(results[case]["in place"], 1, cause, "finalize_layerwise_reload")
    assert results[case]["in place"]["keys"] == results[case]["in place, by checksums"]["keys"] == keys
    assert_exit(results[case]["in place, by checksums"], 1, "finalize_layerwise_reload")


def test_with_lora_the_loader_takes_experts_only_under_other_names(results):
    assert_exit(results["lora"]["in place"], 1, "up_proj.base_layer.weight")
    assert results["lora"]["in place"]["keys"] == [EXPERTS + "w13_weight", EXPERTS + "w2_weight"]
    assert_exit(results["lora"]["in place, renamed"], 0)


@pytest.mark.parametrize(
    ("case", "fault", "key"),
    [("mla fp8", "stale_attribute", MLA + "W_UV"), ("cute-dsl padded", "dirty_padding", EXPERTS + "w2_weight")],
)
def test_one_wrong_element_outside_the_baseline_fails_until_the_next_load(results, case, fault, key):
    found = results[case][fault]
    assert (found["synced"]["exit"], found["synced"]["keys"]) == (1, [key])
    assert_exit(found["synced with the load"], 0)


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("triton", "unknown_experts", "FLASHINFER_TRTLLM"),
        ("cutlass fp8", "unknown_linear", "SimpleNamespace"),
        ("mla", "unknown_parameter", "W_K"),
        ("mla", "unknown_attribute", "impl.packed"),
    ],
)
def test_what_is_unknown_gets_no_verdict_and_no_load(results, case, change, named):
    found = results[case][change]
    for call in ("matches", "synced", "load"):
        assert_exit(found[call], 2, named)
    assert found["written"] == []


@pytest.mark.parametrize("case", ["mla", "mla fp8"])
def test_a_state_dict_cannot_vouch_for_derived_tensors(results, case):
    assert_exit(results[case]["as a dict"], 2, "not its state dict")


def test_the_state_dict_of_an_engine_with_lora_passes(results):
    assert_exit(results["lora"]["as a dict"], 0, "LoRA")


def test_cute_dsl_takes_gpt_oss_rows_by_turns(results):
    assert results["cute-dsl"]["gpt_oss_order"] is True


def test_a_scale_that_cutlass_has_clamped_is_loaded_as_vllm_would_and_gets_no_verdict(results):
    unlike, verdict = results["cutlass fp8"]["dead_expert"]
    assert unlike == []
    assert_exit(verdict, 2, "1e-10")


def test_flashinfers_copy_of_the_sinks(results):
    fresh, in_place, loaded = results["triton"]["float32_sinks"]
    assert (fresh["exit"], in_place["keys"], loaded["exit"]) == (0, ["model.layers.0.self_attn.attn.impl.sinks"], 0)


def test_bare_experts_on_a_device_are_not_loaded(trace):
    import torch

    baseline = trace(CONFIGS["moe"], tensor_parallel_size=1)

    def tensors(parameters):
        return {key: torch.ones(one.shape, dtype=getattr(torch, one.dtype)) for key, one in parameters.items()}

    trainer, engine = tensors(baseline.traces[0].fed), tensors(baseline.parameters)
    engine[EXPERTS + "w13_weight"] = engine[EXPERTS + "w13_weight"].to("meta")
    with pytest.raises(snapshot.SnapshotError, match="depends on the kernel"):
        snapshot.plan(baseline, trainer).load(engine, trainer, 0)
