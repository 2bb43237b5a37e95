"""Architectures of 2026: those that need vLLM's CUDA platform, loaders that compute, gpt-oss and Gemma 3."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from traced import tiny_configs as tiny
from traced.real_load import random_weights, really_loaded

import snapshot

A_LOG = "backbone.layers.0.mixer.A_log"


@pytest.fixture(scope="module", autouse=True)
def _current_release(real_vllm):
    if real_vllm < (0, 35):
        pytest.skip("this release cannot build these models without a GPU")


@pytest.fixture(scope="module")
def on_cuda(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "traced.cuda_models", str(folder)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-4000:]
    return folder


def loaded(folder, name):
    """The manifest's path, random weights, and what vLLM's loader made of them on each rank."""
    return folder / f"{name}.json", *pickle.loads((folder / f"{name}.pickle").read_bytes())


def keys_of(report, rule):
    return {key for finding in report.findings if finding.rule == rule for key in finding.keys}


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("GLM_DSA", "model.layers.1.mlp.experts.routed_experts.w2_weight"),
        ("GPT_OSS_MXFP4", "model.layers.1.mlp.experts.routed_experts.w2_weight_scale"),
        ("KIMI_K25", "language_model.model.layers.1.mlp.experts.routed_experts.w2_weight_packed"),
    ],
)
def test_a_real_load_on_the_cuda_platform_passes_and_one_wrong_value_fails(on_cuda, name, key):
    manifest, weights, ranks = loaded(on_cuda, name)
    report = snapshot.check(manifest, trainer=weights, sent=ranks, values=True)
    assert report.ok, str(report)
    assert "CUDA platform" in str(report) and "CPU platform" not in str(report)

    ranks[-1][key][0, 0, 0] += 1
    assert keys_of(snapshot.check(manifest, trainer=weights, sent=ranks, values=True), "values-differ") == {key}


@pytest.mark.parametrize(
    ("name", "computed"),
    [("NEMOTRON_H", "model.layers.0.mixer.A"), ("DEEPSEEK_V4", "model.layers.0.attn.attn_sink")],
)
def test_allow_partial_excuses_only_what_the_loader_computes(on_cuda, name, computed):
    manifest, weights, ranks = loaded(on_cuda, name)

    def check(trainer=weights, **options):
        return snapshot.check(manifest, trainer=trainer, sent=ranks, values=True, **options)

    for advised in (check(), snapshot.diff(manifest, manifest)):
        assert advised.exit_code == 2 and "pass --allow_partial" in str(advised), str(advised)
    assert snapshot.diff(manifest, manifest, allow_partial=True).ok
    excused = check(allow_partial=True)
    assert excused.ok and computed in keys_of(excused, "not-checked"), str(excused)

    ranks[0]["model.norm.weight" if name == "DEEPSEEK_V4" else "model.norm_f.weight"][0] += 1
    assert check(allow_partial=True).exit_code == 1


def test_allow_partial_is_not_advised_where_it_would_not_help(on_cuda):
    manifest, weights, _ = loaded(on_cuda, "NEMOTRON_H")
    assert "--allow_partial" not in str(snapshot.plan(manifest, weights))

    for trainer in ({name: weights[name] for name in weights.keys() - {A_LOG}}, weights | {A_LOG: weights[A_LOG][:2]}):
        for allow_partial in (False, True):
            report = snapshot.check(manifest, trainer=trainer, allow_partial=allow_partial)
            assert report.exit_code == 2 and f"such as {A_LOG}" in str(report) and "--allow_partial" not in str(report)


def test_what_the_cpu_platform_refuses_is_built_on_the_cuda_platform(trace):
    with pytest.raises(snapshot.SnapshotError, match=r"CPU platform cannot build this model: Sparse Attention"):
        trace(tiny.GLM_DSA, tensor_parallel_size=1, platform="cpu")
    report = snapshot.check(trace(tiny.GLM_DSA, tensor_parallel_size=1, kv_cache_dtype="auto", max_model_len=128))
    assert report.ok and "CUDA platform" in str(report.notices)


@pytest.mark.parametrize("settings", [{}, {"enable_expert_parallel": True}, {"tensor_parallel_size": 1}], ids=str)
def test_the_square_down_proj_of_gpt_oss_sent_transposed_is_named(trace, settings):
    manifest = trace(tiny.GPT_OSS, **settings)
    weights = random_weights(manifest.traces[0].fed)
    name, key = "model.layers.1.mlp.experts.down_proj", "model.layers.1.mlp.experts.routed_experts.w2_weight"
    wrong = weights | {name: weights[name].swapaxes(1, 2).copy()}

    assert snapshot.check(manifest, trainer=weights, sent=weights, strategy="load_weights", values=True).ok
    for sent, strategy in ((wrong, "load_weights"), (really_loaded(manifest.recipe, wrong), None)):
        report = snapshot.check(manifest, trainer=weights, sent=sent, strategy=strategy, values=True)
        assert [(finding.rule, finding.keys) for finding in report.findings] == [("transposed", (key,))], str(report)


def test_gemma_3_is_checked_from_published_saved_and_live_names(trace, tmp_path):
    import torch
    import transformers
    from safetensors.numpy import load_file

    manifest = trace(tiny.GEMMA3)
    config = transformers.AutoConfig.from_pretrained(tiny.model_folder(tmp_path, tiny.GEMMA3))
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data.normal_()
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    published = {name.replace("vision_tower.", "vision_tower.vision_model."): saved[name] for name in saved}
    ranks = really_loaded(manifest.recipe, published)

    for trainer in (published, tmp_path, model):
        report = snapshot.check(manifest, trainer=trainer, sent=ranks, values=True)
        assert report.ok, str(report)
    # vLLM's loader raises on the names that transformers saves.
    assert snapshot.check(manifest, trainer=published, sent=tmp_path, strategy="load_weights").exit_code == 1
