"""A wheel and a git URL install without Paddle, and run outside the checkout."""

import subprocess
import sys
import zipfile

import pytest

from support import ROOT, example


def call(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    call(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder / "bin"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_installs_and_runs(tmp_path, environment, origin):
    if origin == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
        (source,) = tmp_path.glob("*.whl")
        assert {"snapshot/py.typed", "snapshot/report/schema.json"} <= set(zipfile.ZipFile(source).namelist())
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy is not a git repository")
    call(environment / "pip", "uninstall", "--yes", "rollout-snapshot", cwd=tmp_path)
    call(environment / "pip", "install", "--no-compile", source, cwd=tmp_path)
    assert "paddle" not in call(environment / "pip", "list", cwd=tmp_path)
    capture = "capture", "--engine", "predict", "--model_path", example("qwen3-8b"), "-o", "m.json"
    call(environment / "snapshot", *capture, cwd=tmp_path)
    assert "no change in 291 keys" in call(environment / "snapshot", "diff", "m.json", "m.json", cwd=tmp_path)
