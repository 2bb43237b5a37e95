"""Traces of tiny models as vLLM 0.35.0 gave them. Every later release must open them whole: never write them again."""

import json
from pathlib import Path

import pytest

import snapshot
from snapshot.core.copies import Copy
from support import example

FILES = Path(__file__).parent / "format_2"
W13 = "model.layers.1.mlp.experts.routed_experts.w13_weight"


def test_a_trace_opens_whole():
    manifest = snapshot.load(FILES / "glm.json")
    trace = manifest.traces[1]
    up = "model.layers.1.mlp.experts.3.up_proj.weight"

    assert (len(trace.fed), trace.fed[up].shape, trace.origin) == (41, (48, 128), "transformers")
    assert trace.copies(1, W13)[-1] == Copy(1, W13, ((3, 4), (24, 48), (0, 128)), up, ((24, 48), (0, 128)))
    assert manifest.mapping[W13][-1] == up and manifest.parameters[W13].shape == (4, 48, 128)
    assert trace.zeroed["lm_head.weight"] == (((72, 128), (0, 128)),)  # 200 words, padded to 256
    assert "model.layers.1.self_attn.attn._k_scale" in trace.never_loaded
    assert manifest.provenance.versions["vllm"] == "0.35.0"


def test_a_trainers_trace_keeps_its_errors():
    trace = snapshot.load(FILES / "faulty.json").traces[0]

    assert trace.origin == "trainer" and trace.rejected["v_head.weight"].startswith("ValueError: There is no module")


@pytest.mark.parametrize("name", ["glm.json", "qwen2.json", "faulty.json", "headless.json"])
def test_saving_again_loses_nothing(tmp_path, name):
    manifest = snapshot.load(FILES / name)
    manifest.save(tmp_path / "whole.json")
    manifest.rank(1).save(tmp_path / "rank.json")

    assert snapshot.load(tmp_path / "whole.json") == manifest
    assert snapshot.load(tmp_path / "rank.json").traces == manifest.traces[1:]


def test_format_1_is_written_whenever_it_is_enough(tmp_path):
    snapshot.capture_path(example("qwen3-8b"), "predict").save(tmp_path / "manifest.json")

    assert json.loads((tmp_path / "manifest.json").read_text())["format_version"] == 1
