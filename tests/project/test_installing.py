"""A wheel and a git URL install without Paddle, run the tutorial outside the checkout, and are typed."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from project.sessions import run_session

from support import ROOT

pytestmark = pytest.mark.slow


def call(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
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
    run_session(ROOT / "docs/tutorial.md", tmp_path, environment)
    script = shutil.copy(ROOT / "tests/project/typed_user.py", tmp_path)
    mypy = sys.executable, "-m", "mypy", "--strict", "--python-executable", environment / "python"
    assert "no issues found in 1 source file" in call(*mypy, script, cwd=tmp_path)
