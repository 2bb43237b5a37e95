"""scripts/demo.sh tells its whole story, in a copy of the files that it needs."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT

pytestmark = pytest.mark.slow


def test_the_demo_fails_on_an_edited_model_and_ends_with_a_passing_check(tmp_path):
    for name in ("examples", "scripts"):
        shutil.copytree(ROOT / name, tmp_path / name)
    (tmp_path / "scripts/setup.sh").write_text("#!/bin/sh\n")  # the tests' own environment serves
    (tmp_path / ".venv").symlink_to(Path(sys.executable).parent.parent)
    result = subprocess.run([tmp_path / "scripts/demo.sh"], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "layers 2..3 are new (num_hidden_layers 2 -> 4)" in result.stdout
    assert re.findall(r"^(PASS|FAIL)", result.stdout, re.MULTILINE)[:3] == ["PASS", "FAIL", "PASS"]
    last_step = result.stdout.rpartition("\n$ ")[2]
    assert "--values" in last_step
    assert "\nPASS" in last_step
    assert "warning" not in last_step
