"""Recipes, and the choice of an engine. No model is built."""

import sys
from pathlib import Path

import pytest

import snapshot
from snapshot.core.manifest import Recipe
from snapshot.workflows.capture import build, make_recipe
from support import ROOT, edited_example

QWEN = ROOT / "examples" / "models" / "qwen2.5-7b"


@pytest.fixture
def launcher_of_4(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ID", "0")
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "4")
    monkeypatch.setenv("PADDLE_CURRENT_ENDPOINT", "127.0.0.1:1")


def test_only_the_size_is_recorded_unasked():
    assert make_recipe(QWEN, {"quantization": None}).settings == {"tensor_parallel_size": 1}


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({}, 4),
        ({"tensor_parallel_size": 2}, 2),
        ({"data_parallel_size": 2, "enable_expert_parallel": True}, 2),
    ],
)
def test_under_a_launcher_the_size_defaults_to_its_ranks(launcher_of_4, settings, size):
    assert make_recipe(QWEN, settings).settings["tensor_parallel_size"] == size


def test_a_schedulers_variables_are_not_a_launcher(launcher_of_4, monkeypatch):
    monkeypatch.delenv("PADDLE_CURRENT_ENDPOINT")
    assert make_recipe(QWEN, {}).settings["tensor_parallel_size"] == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tensor_parallel_size": 0}, "Expected `int`"),
        ({"tensor_parallel_size": True}, "Expected `int`"),
        ({"trainer_degree": "8"}, "Expected `int`"),
        ({"enable_expert_parallel": "no"}, "Expected `bool`"),
        ({"dtype": Path("x")}, "must be JSON"),
        ({"tensor_parallel_size": 512, "data_parallel_size": 4, "enable_expert_parallel": True}, "2048 ranks"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(snapshot.SnapshotError, match=cause):
        make_recipe(QWEN, settings)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "5"])
def test_a_bad_time_out_is_refused(timeout):
    with pytest.raises(snapshot.SnapshotError, match="timeout: Expected `float`"):
        snapshot.capture_path(QWEN, "predict", timeout=timeout)


def test_a_stored_recipe_cannot_set_other_variables():
    recipe = Recipe(make_recipe(QWEN, {}).config, {"tensor_parallel_size": 1}, {"LANG": "C"})
    with pytest.raises(snapshot.SnapshotError, match="environment sets LANG"):
        build(recipe, "fastdeploy", timeout=None)


def test_an_unknown_engine_is_refused():
    with pytest.raises(snapshot.SnapshotError, match="unknown engine 'sglang'"):
        snapshot.capture_path(QWEN, "sglang")


@pytest.mark.parametrize(
    ("entries", "shape"), [(["rank0/", "rank1/"], (6144, 4096)), (["rank0/", "ranks"], (4096, 6144))]
)
def test_rank_folders_select_the_old_loader_and_the_recipe_keeps_that(tmp_path, entries, shape):
    edited_example("qwen3-8b", tmp_path)
    for entry in entries:
        (Path.mkdir if entry.endswith("/") else Path.touch)(tmp_path / entry)
    manifest = snapshot.capture_path(tmp_path, "predict")

    # 32 query and twice 8 key heads of 128, from 4096. The old loader leaves a Hugging Face matrix as [out, in].
    assert manifest.parameters["model.layers.0.self_attn.qkv_proj.weight"].shape == shape
    assert build(manifest.with_config_file(None).recipe, "predict", timeout=None) == manifest


def test_predicting_loads_no_framework(site):
    program = "import sys, snapshot; snapshot.capture_path('glm', 'predict', 2); print(*sys.modules)"
    result = site.run(sys.executable, "-c", program)

    assert result.returncode == 0, result.stderr
    # In Python 3.10, the standard library's own uuid imports subprocess.
    launching = "subprocess" if sys.version_info >= (3, 11) else "snapshot.launch.workers"
    assert not {"paddle", "fastdeploy", "numpy", launching} & set(result.stdout.split())
