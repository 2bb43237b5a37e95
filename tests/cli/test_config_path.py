"""`diff` reads the model's own config.json again, wherever the project and the command's working directory are."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

import snapshot
from support import ROOT, edited_example, example, run

PREDICT = ("--engine", "predict")


def write_model(folder, layers=2):
    return edited_example("qwen3-8b", Path(folder), num_hidden_layers=layers)


def accept_model(model_path, **options):
    snapshot.accept("m", snapshot.capture_path(model_path, "predict"), reason="first", **options)


def recorded_path(store="baselines"):
    return json.loads(Path(store, "m/manifest.json").read_text())["provenance"]["recipe"].get("config_path")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    root = tmp_path / "project"
    write_model(root / "model")
    (root / ".git").mkdir()
    monkeypatch.chdir(root)
    return root


def test_an_edit_fails_the_plain_diff_until_it_is_accepted():
    assert run("capture", *PREDICT, "--model_path", "model", "-o", "m.json").returncode == 0
    assert run("accept", "m", "m.json", "--reason", "first").returncode == 0
    write_model("model", layers=4)
    result = run("diff", *PREDICT)
    assert result.returncode == 1
    assert "num_hidden_layers 2 -> 4" in result.stdout
    assert "stored copy" not in result.stdout
    assert run("diff", "m.json", *PREDICT).returncode == 1
    assert run("accept", "--all", "--reason", "deeper").returncode == 0
    assert recorded_path() == "model/config.json"
    assert run("diff", *PREDICT).returncode == 0


def test_a_copy_of_the_project_reads_its_own_config_from_any_folder(project, tmp_path):
    accept_model(project / "model")
    copy = shutil.copytree(project, tmp_path / "copy", ignore=shutil.ignore_patterns(".git"))
    write_model(copy / "model", layers=4)
    assert run("diff", *PREDICT, cwd=copy).returncode == 1
    assert run("diff", *PREDICT, "--baselines_dir", "../baselines", cwd=copy / "model").returncode == 1
    (copy / ".git").mkdir()
    assert run("diff", *PREDICT, "--baselines_dir", copy / "baselines", cwd=project).returncode == 1


def test_a_capture_made_in_a_subfolder_is_accepted_from_the_root(project, tmp_path):
    run("capture", *PREDICT, "--model_path", ".", "-o", tmp_path / "m.json", cwd=project / "model")
    snapshot.accept("m", tmp_path / "m.json", reason="first", baselines_dir="ci/store")
    assert recorded_path("ci/store") == "model/config.json"


def test_a_package_inside_a_repository_sees_a_config_beside_it(project, monkeypatch):
    (project / "rl").mkdir()
    (project / "rl/pyproject.toml").touch()
    monkeypatch.chdir("rl")
    accept_model("../model")
    write_model("../model", layers=4)
    assert run("diff", *PREDICT).returncode == 1


def test_a_copy_without_git_keeps_the_path_of_a_config_beside_the_package(project, monkeypatch):
    (project / "rl").mkdir()
    (project / "rl/pyproject.toml").touch()
    monkeypatch.chdir("rl")
    accept_model("../model")
    (project / ".git").rmdir()
    write_model("../model", layers=4)
    assert run("diff", *PREDICT).returncode == 1
    assert run("accept", "m", "--reason", "deeper").returncode == 0
    assert recorded_path() == "../model/config.json"


@pytest.mark.parametrize("output", ["m.json", "../m.json"])
@pytest.mark.parametrize("subfolder", ["model", "scripts"])
def test_without_git_a_capture_made_in_a_subfolder_is_accepted_from_the_root(project, monkeypatch, subfolder, output):
    (project / ".git").rmdir()
    (project / "scripts").mkdir()
    monkeypatch.chdir(subfolder)
    snapshot.capture_path("../model", "predict").save(output)
    monkeypatch.chdir(project)
    snapshot.accept("m", Path(subfolder, output), reason="first")
    assert recorded_path() == "model/config.json"


def test_a_store_beside_two_clones_reads_the_config_of_the_one_that_runs(project, tmp_path):
    accept_model("model", baselines_dir="../store")
    write_model(shutil.copytree(project, tmp_path / "clone") / "model", layers=4)
    assert run("diff", *PREDICT, "--baselines_dir", "../store", cwd=tmp_path / "clone").returncode == 1


def test_a_link_in_the_project_is_followed_anew_each_time(tmp_path):
    Path("current").symlink_to(write_model(tmp_path / "first"))
    accept_model("current")
    Path("current").unlink()
    Path("current").symlink_to(write_model(tmp_path / "second", layers=4))
    assert run("diff", *PREDICT).returncode == 1


def test_a_project_that_is_reached_through_a_link_is_still_the_project(project, tmp_path):
    (tmp_path / "alias").symlink_to(project)
    accept_model(tmp_path / "alias/model")
    assert recorded_path() == "model/config.json"


@pytest.mark.parametrize(("new_place", "recorded"), [("moved", "moved/config.json"), ("../outside", None)])
def test_a_config_that_is_gone_is_exit_2_and_the_commands_shown_fix_it(new_place, recorded):
    store = ("--baselines_dir", "my store")
    snapshot.capture_path("model", "predict").save(file := Path("m.json"))
    file.write_text(file.read_text().replace('"predicted": true', '"predicted": false').replace('"predict"', '"live"'))
    snapshot.accept("m", file, reason="a real capture", baselines_dir="my store")
    shutil.move("model", new_place)
    result = run("diff", *PREDICT, *store, "--allow_partial")
    assert result.returncode == 2
    assert "model/config.json, is gone" in result.stdout
    for command in re.findall(r"`snapshot (.*?)`", result.stdout):
        assert run(*shlex.split(command.replace("DIR", new_place))).returncode == 0
    assert recorded_path("my store") == recorded
    assert not snapshot.load("m", baselines_dir="my store").predicted
    assert run("diff", *PREDICT, *store).returncode == 0


@pytest.mark.parametrize("output_format", ["text", "json", "markdown", "github", "junit"])
def test_every_format_says_when_the_stored_copy_serves(output_format):
    accept_model(write_model("../outside"))
    shutil.rmtree("../outside")
    result = run("diff", *PREDICT, "--format", output_format)
    assert result.returncode == 0
    assert "stored copy of the config" in result.stdout


def test_a_manifest_from_another_project_records_no_path(tmp_path):
    write_model(tmp_path / "other/theirs")
    run("capture", *PREDICT, "--model_path", "theirs", "-o", "m.json", cwd=tmp_path / "other")
    snapshot.accept("m", tmp_path / "other/m.json", reason="from the GPU machine")
    assert recorded_path() is None


def test_a_baseline_of_the_first_release_says_so_and_can_gain_a_path():
    shutil.copytree(ROOT / "tests/project/format_1/baselines", "baselines")
    assert "stored copy of the config" in run("diff", *PREDICT).stdout
    Path("model/config.json").write_text(json.dumps(snapshot.load("tiny").recipe.config))
    result = run("capture", *PREDICT, "--model_path", "model", "--tensor_parallel_size", 2, "--baseline_path", "tiny")
    assert run(*shlex.split(result.stdout.splitlines()[-1])[1:]).returncode == 0
    assert "stored copy" not in run("diff", *PREDICT).stdout


def test_trying_an_equal_config_from_outside_leaves_nothing_to_accept():
    accept_model("model")
    assert run("diff", *PREDICT, "--model_path", write_model("../outside")).returncode == 0
    assert not Path("baselines-pending/m.json").exists()


def test_an_absolute_path_in_a_manifest_is_refused():
    snapshot.capture_path("model", "predict").save(file := Path("m.json"))
    file.write_text(file.read_text().replace("model/config.json", str(example("qwen3-8b") / "config.json")))
    with pytest.raises(snapshot.SnapshotError, match="config_path"):
        snapshot.load(file)
