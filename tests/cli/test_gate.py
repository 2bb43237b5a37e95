"""The loop that users live in: CI fails, they read why, and they accept."""

import json
import shlex
import shutil
import subprocess
from importlib.util import find_spec

import pytest

import snapshot
from support import edited_example, example, run

PREDICT = ("--engine", "predict")
without_fastdeploy = pytest.mark.skipif(find_spec("fastdeploy") is not None, reason="FastDeploy is installed")


@pytest.fixture(autouse=True)
def _project(tmp_path, tmp_path_factory, monkeypatch):
    """A store with one baseline, whose model folder was outside the project and is gone."""
    monkeypatch.chdir(tmp_path)
    folder = edited_example("qwen3-8b", tmp_path_factory.mktemp("model"))
    snapshot.accept("qwen", snapshot.capture_path(folder, "predict", 2, quantization="wint8"), reason="first")
    shutil.rmtree(folder)


def statuses(result):
    return {one["old"]: one["status"] for one in json.loads(result.stdout)["comparisons"]}


def drift(tmp_path, layers=2, *options):
    folder = edited_example("qwen3-8b", tmp_path / "live", num_hidden_layers=layers)
    return run("diff", "qwen", "--model_path", folder, *PREDICT, *options)


def test_a_bare_diff_captures_again_from_the_recipe_alone():
    result = run("diff", *PREDICT)
    assert result.returncode == 0
    assert "qwen@1 (predicted) -> capture (predicted): no change" in result.stdout
    assert "[1/1] qwen" in result.stderr


@without_fastdeploy
@pytest.mark.parametrize("name", [[], ["qwen"]])
def test_a_predicted_baseline_is_not_green_against_itself(name):
    result = run("diff", *name)
    assert result.returncode == 2
    assert "--engine predict" in result.stdout + result.stderr


def test_the_report_ends_with_a_command_that_accepts_the_capture(tmp_path):
    subprocess.run(["git", "init", "-q"], check=True)
    result = drift(tmp_path)
    assert result.returncode == 1
    assert (tmp_path / "baselines-pending" / "qwen.json").is_file()
    assert "pending" not in subprocess.run(["git", "status", "-s"], capture_output=True, text=True).stdout
    assert len(snapshot.load("qwen").parameters) > 400
    command = shlex.split(result.stdout.splitlines()[-1])
    assert command == ["snapshot", "accept", "qwen", "--reason", "..."]
    assert run(*command[1:]).returncode == 0
    assert len(snapshot.load("qwen@2").parameters) < 40
    assert run("diff", *PREDICT).returncode == 0


def test_a_capture_is_refused_once_the_baseline_has_moved(tmp_path):
    drift(tmp_path)
    snapshot.accept("qwen", snapshot.capture_path(example("qwen3-8b"), "predict"), reason="meanwhile")
    result = run("accept", "qwen", "--reason", "late")
    assert result.returncode == 2
    assert "has changed since" in result.stderr


def test_a_capture_that_no_longer_differs_leaves_nothing_to_accept(tmp_path):
    drift(tmp_path)
    run("diff", *PREDICT)
    assert "no capture of qwen is waiting" in run("accept", "qwen", "--reason", "stale").stderr


def test_one_capture_that_fails_does_not_hide_the_others(tmp_path):
    snapshot.load("qwen").save("broken.json")
    (tmp_path / "broken.json").write_text((tmp_path / "broken.json").read_text().replace("Qwen3For", "UnknownFor"))
    snapshot.accept("broken", "broken.json", reason="an architecture that is gone")
    result = run("diff", *PREDICT, "--format", "json")
    assert result.returncode == 2
    assert statuses(result) == {"broken": "could not tell", "qwen@1": "passed"}


def test_a_baseline_without_a_recipe_is_skipped_unless_named_or_alone(tmp_path):
    (tmp_path / "old.txt").write_text("a\na:a\n")
    snapshot.accept("imported", "old.txt", reason="from upstream")
    result = run("diff", *PREDICT, "--format", "json")
    assert (result.returncode, statuses(result)) == (0, {"imported@1": "skipped", "qwen@1": "passed"})
    assert run("diff", "imported", *PREDICT).returncode == 2
    shutil.rmtree(tmp_path / "baselines" / "qwen")
    result = run("diff", *PREDICT)
    assert (result.returncode, "nothing was compared" in result.stdout) == (2, True)


def test_a_pattern_takes_the_baselines_that_it_matches():
    for name in ("qwen-copy", "other"):
        snapshot.accept(name, "qwen", reason="a copy")
    result = run("diff", "qwen*", *PREDICT, "--format", "json")
    assert (result.returncode, statuses(result)) == (0, {"qwen@1": "passed", "qwen-copy@1": "passed"})
    result = run("diff", "glm-*", *PREDICT)
    assert (result.returncode, "no baseline matches 'glm-*'" in result.stderr) == (2, True)


@without_fastdeploy
def test_a_capture_that_fell_back_to_a_prediction_passes_by_no_route():
    fallback = snapshot.capture_path(example("qwen3-8b"), "auto", 2, quantization="wint8")
    fallback.save("fallback.json")
    snapshot.accept("accepted", fallback, reason="no FastDeploy here")
    snapshot.capture_path(example("qwen3-8b"), "predict", 2, quantization="wint8").save("asked.json")

    assert [snapshot.diff("qwen", new).exit_code for new in (fallback, "fallback.json", "accepted")] == [2, 2, 2]
    with pytest.raises(snapshot.SnapshotError, match="--engine predict"):
        snapshot.assert_matches(fallback.rank(0), snapshot.load("qwen").rank(0))
    assert run("diff", "qwen", "fallback.json").returncode == 2
    assert run("diff", "qwen", "fallback.json", *PREDICT).returncode == 0
    assert snapshot.diff("qwen", "asked.json").ok
    assert snapshot.diff("accepted", "asked.json").ok


def test_an_empty_store_is_exit_2():
    result = run("diff", *PREDICT, "--baselines-dir", "elsewhere")
    assert (result.returncode, "nothing to compare" in result.stderr) == (2, True)


def test_the_commands_and_the_library_read_pyproject_for_a_named_baseline(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[[tool.snapshot.known]]\nkind = "removed"\nkeys = "layers.35"\nreason = "the tail layer is dropped"\n'
    )
    result = drift(tmp_path, 35)
    assert result.returncode == 0
    assert "hides 12: the tail layer is dropped" in result.stdout
    shorter = snapshot.capture_path(tmp_path / "live", "predict", 2, quantization="wint8")
    assert snapshot.diff("qwen", shorter).ok
    assert not snapshot.diff(snapshot.load("qwen"), shorter).ok
    assert snapshot.diff("qwen", shorter, settings="pyproject.toml").ok


def as_real(file):
    file.write_text(file.read_text().replace('"predicted": true', '"predicted": false').replace('"predict"', '"live"'))


def test_a_prediction_leaves_a_real_capture_waiting(tmp_path):
    drift(tmp_path)
    as_real(tmp_path / "baselines-pending" / "qwen.json")
    assert "a real capture is waiting" in run("diff", *PREDICT).stdout
    drift(tmp_path, 3)
    assert run("accept", "qwen", "--reason", "from CI").returncode == 0
    assert not snapshot.load("qwen").predicted


def test_the_command_works_when_a_prediction_would_replace_a_real_capture(tmp_path):
    snapshot.load("qwen").save(file := tmp_path / "real.json")
    as_real(file)
    snapshot.accept("qwen", file, reason="real")
    command = shlex.split(drift(tmp_path).stdout.splitlines()[-1])
    assert "--allow_partial" in command
    assert run(*command[1:]).returncode == 0


def test_a_baseline_in_a_subfolder_is_listed_as_skipped(tmp_path):
    shutil.copytree(tmp_path / "baselines" / "qwen", tmp_path / "baselines" / "team" / "qwen")
    assert statuses(run("diff", *PREDICT, "--format", "json"))["baselines/team"] == "skipped"
