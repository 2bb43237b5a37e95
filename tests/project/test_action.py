"""The GitHub Action: its shell steps run as a runner runs them, and actionlint accepts it."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

import snapshot
from support import ROOT, edited_example, example

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def run_step(title, folder, **inputs):
    """The step's result, and its outputs."""
    (step,) = [step for step in ACTION["runs"]["steps"] if step["name"].startswith(title)]
    inputs = {name: entry["default"] for name, entry in ACTION["inputs"].items()} | {"python": sys.executable} | inputs
    variables = {name: inputs[re.search(r"inputs\.(\w+)", value)[1]] for name, value in step["env"].items()}
    variables |= {"GITHUB_OUTPUT": "output", "GITHUB_STEP_SUMMARY": "summary", "GITHUB_ACTION_PATH": str(ROOT)}
    (folder / "output").write_text("")
    result = subprocess.run(
        ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    return result, dict(line.split("=", 1) for line in (folder / "output").read_text().splitlines())


@pytest.fixture
def project(tmp_path):
    """Two baselines, of which `drifted` lacks a key that its recipe gives."""
    snapshot.capture_path(example("qwen3-8b"), "predict").save(file := tmp_path / "m.json")
    snapshot.accept("same", file, reason="first", baselines_dir=tmp_path / "my baselines")
    file.write_text("".join(line for line in file.read_text().splitlines(True) if '"key": "lm_head' not in line))
    snapshot.accept("drifted", file, reason="first", baselines_dir=tmp_path / "my baselines")
    return tmp_path


def test_a_change_fails_with_annotations_a_summary_and_a_capture_to_upload(project):
    result, outputs = run_step("Compare", project, engine="predict", baselines_dir="my baselines/")
    assert (result.returncode, outputs["exit_code"]) == (1, "1")
    assert "::error file=my baselines/drifted/manifest.json,line=" in result.stdout
    assert "snapshot accept drifted --baselines_dir 'my baselines'" in (project / "summary").read_text()
    assert [path.name for path in (project / outputs["pending"]).glob("*.json")] == ["drifted.json"]


@pytest.mark.parametrize(("name", "exit_code"), [("same", 0), ("$(touch ran)", 2), ("--help", 2)])
def test_the_step_ends_with_the_commands_exit_code(project, name, exit_code):
    inputs = {"engine": "predict", "baselines_dir": "my baselines", "allow_partial": "true"}
    assert run_step("Compare", project, name=name, **inputs)[0].returncode == exit_code
    assert not (project / "ran").exists()


def test_the_step_sees_an_edit_of_the_models_config(tmp_path):
    manifest = snapshot.capture_path(edited_example("qwen3-8b", tmp_path / "model"), "predict")
    snapshot.accept("qwen", manifest, reason="first", baselines_dir=tmp_path / "baselines")
    edited_example("qwen3-8b", tmp_path / "model", num_hidden_layers=4)
    assert run_step("Compare", tmp_path, engine="predict")[1]["exit_code"] == "1"


def test_the_step_uses_the_store_that_the_project_names(project):
    (project / "pyproject.toml").write_text('[tool.snapshot]\nbaselines_dir = "my baselines"')
    shutil.copytree(project / "my baselines" / "same", project / "baselines" / "same")  # a former store, which passes
    result, outputs = run_step("Compare", project, engine="predict")
    assert (result.returncode, outputs) == (1, {"exit_code": "1", "pending": "my baselines-pending"})
    (project / "pyproject.toml").write_text("[tool.snapshot")
    result, outputs = run_step("Compare", project, engine="predict")
    assert (result.returncode, outputs) == (2, {"exit_code": "2"})


def test_a_pattern_names_several_baselines(project):
    result, _ = run_step("Compare", project, name="[ds]*", engine="predict", baselines_dir="my baselines")
    assert result.returncode == 1
    assert all(f"{name}@1" in (project / "summary").read_text() for name in ("same", "drifted"))


def test_the_repositorys_own_modules_hide_nothing(project):
    (project / "snapshot.py").write_text("def save(): pass")
    (project / "fastdeploy" / "rl").mkdir(parents=True)
    (project / "fastdeploy" / "__init__.py").write_text("raise ImportError('the source folder was imported')")
    assert run_step("Compare", project, engine="predict", baselines_dir="my baselines")[0].returncode == 1
    assert "the source folder" not in run_step("Compare", project, name="same", baselines_dir="my baselines")[0].stdout


@pytest.mark.parametrize("source", ["", "raise SystemExit(0)"])
def test_another_snapshot_on_pythonpath_is_exit_2(tmp_path, monkeypatch, source):
    (tmp_path / "snapshot.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", ".")
    result, outputs = run_step("Compare", tmp_path)
    assert (result.returncode, outputs["exit_code"], "cannot run rollout-snapshot" in result.stdout) == (2, "2", True)


def test_the_install_step_gives_the_actions_own_checkout_to_the_installed_pip(tmp_path, monkeypatch):
    (tmp_path / "pip.py").write_text("")
    (pip := tmp_path / "installed" / "pip").mkdir(parents=True)
    (pip / "__init__.py").write_text("")
    (pip / "__main__.py").write_text("import sys; print(*sys.argv[1:])")
    monkeypatch.setenv("PYTHONPATH", str(pip.parent))
    assert run_step("Install", tmp_path)[0].stdout == f"install --quiet {ROOT}\n"


@pytest.mark.skipif(shutil.which("actionlint") is None, reason="actionlint is not installed")
def test_actionlint_accepts_the_action_and_its_steps(tmp_path):
    # actionlint reads an action's inputs and outputs, but checks steps only within a workflow.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    (tmp_path / "steps.yml").write_text(
        yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"a": job}})
    )
    files = [tmp_path / "steps.yml", *(ROOT / ".github" / "workflows").iterdir()]
    result = subprocess.run(["actionlint", *files], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "")
