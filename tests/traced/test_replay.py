"""The traced copies, made with numpy, against what vLLM really loads."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from traced import tiny_configs as tiny
from traced.real_load import as_numpy, differing, random_weights, really_loaded

import snapshot
from snapshot.core.manifest import Manifest, Parameter
from snapshot.formats.model_config import read_config

EXPERTS = {"enable_expert_parallel": True}
STARTED_WITH = dict(os.environ)  # before importing vLLM turns the hub off


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("QWEN2", {}),
        ("QWEN2", {"pipeline_parallel_size": 2}),
        ("LLAMA", {"pipeline_parallel_size": 2}),
        ("QWEN3_MOE", {"tensor_parallel_size": 4}),
        ("QWEN3_MOE", EXPERTS),
        ("QWEN3_MOE_FP8", {}),
        ("QWEN3_MOE_FP8", EXPERTS),
        ("GLM", {}),
        ("GLM", EXPERTS),
        ("ERNIE", {}),
        ("GEMMA2", {}),
        ("PHI3", {}),
        ("DEEPSEEK", {}),
        ("QWEN2_5_VL", {}),
        ("GPT_OSS", {}),
        ("GPT_OSS", EXPERTS),
        ("GEMMA3", {}),
        ("QWEN3", {"tensor_parallel_size": 1, "dtype": "float32"}),
    ],
    ids=str,
)
def test_the_replay_is_the_real_load_and_the_check_is_clean(trace, real_vllm, tmp_path, config, settings):
    if config in ("DEEPSEEK", "GEMMA2", "GPT_OSS", "GEMMA3") and real_vllm < (0, 35):
        pytest.skip("this release cannot build it on its CPU platform")
    trace(getattr(tiny, config), **settings).save(tmp_path / "manifest.json")
    manifest = snapshot.load(tmp_path / "manifest.json")

    assert differing(manifest, random_weights(manifest.traces[0].fed)) == []
    report = snapshot.check(manifest)
    assert report.ok and not report.findings, str(report)


def test_a_trace_that_lacks_one_copy_is_not_the_real_load(trace):
    manifest = trace(tiny.QWEN3)
    key = "model.layers.1.self_attn.qkv_proj.weight"
    first, second = manifest.views
    lacking = replace(second.trace, writes={**second.trace.writes, key: second.trace.writes[key][:2]})
    views = [first, second._replace(trace=lacking)]
    damaged = Manifest(views, manifest.holds, manifest.provenance, manifest.recipe)

    assert differing(damaged, random_weights(lacking.fed)) == [(1, key)]


@pytest.fixture(scope="module")
def smollm(real_vllm):
    """The hub's own cache holds it. The download has a process of its own, since this one is offline."""
    script = (
        "from huggingface_hub import snapshot_download as get;"
        "print(get('HuggingFaceTB/SmolLM2-135M-Instruct', allow_patterns=['config.json', 'model.safetensors']))"
    )
    online = {name: value for name, value in STARTED_WITH.items() if name != "HF_HUB_OFFLINE"}
    try:
        done = subprocess.run([sys.executable, "-c", script], env=online, capture_output=True, text=True, timeout=180)
    except subprocess.TimeoutExpired:
        pytest.skip("SmolLM2-135M-Instruct could not be downloaded in time")
    if done.returncode:
        pytest.skip(f"SmolLM2-135M-Instruct could not be downloaded: {done.stderr.strip().splitlines()[-1]}")
    return Path(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("size", [1, 3])
def test_the_real_weights_of_smollm2(trace, smollm, size):
    from safetensors.torch import load_file

    weights = {name: as_numpy(tensor) for name, tensor in load_file(smollm / "model.safetensors").items()}
    manifest = trace(read_config(smollm), tensor_parallel_size=size)

    assert manifest.traces[0].fed == {name: Parameter(array.shape, "bfloat16") for name, array in weights.items()}
    assert differing(manifest, weights) == []
    report = snapshot.check(manifest, trainer=smollm)
    assert report.ok and not report.findings, str(report)


@pytest.mark.parametrize("config", ["GLM", "QWEN3_MOE_FP8", "QWEN2_5_VL"])
def test_the_plan_gives_the_real_load_and_the_value_check_accepts_it(trace, config):
    manifest = trace(getattr(tiny, config))
    weights = random_weights(manifest.traces[0].fed)
    plan, real = snapshot.plan(manifest, weights), really_loaded(manifest.recipe, weights)

    for rank, loaded in enumerate(real):
        planned = {key: array.tobytes() for key, array in plan.apply(weights, rank)}
        assert planned == {key: loaded[key].tobytes() for key in loaded.keys() - manifest.traces[rank].never_loaded}
    report = snapshot.check(manifest, weights, real, values=True)
    assert report.ok and {finding.rule for finding in report.findings} <= {"dtype-mismatch"}, str(report)
