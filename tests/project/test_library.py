"""The public surface, and how the library behaves in someone else's process."""

import inspect
import subprocess
import sys

import numpy as np
import pytest

import snapshot
from support import example

# A later release may add to these, and must keep all of them.
PROMISED = {
    "capture": "model trainer_degree digests group",
    "capture_path": "model_path engine tensor_parallel_size timeout trainer families settings",
    "load": "source baselines_dir",
    "diff": "old new fail_on allow_partial baselines_dir settings",
    "check": "manifest trainer sent values fail_on allow_partial baselines_dir settings trainer_format strategy "
    "adapter",
    "plan": "manifest trainer group baselines_dir settings trainer_format adapter",
    "accept": "name manifest reason allow_partial baselines_dir",
    "assert_matches": "model baseline trainer_degree group fail_on allow_partial baselines_dir settings",
    "checksums": "model baseline side rank baselines_dir settings trainer_format trainer_degree",
    "assert_synced": "rollout_model trainer baseline group sample allow_partial baselines_dir settings "
    "trainer_format trainer_degree",
}
TYPES = ["Manifest", "DiffReport", "Change", "CheckReport", "Finding", "SyncPlan", "Copy"]
TYPES += ["MismatchError", "SnapshotError"]


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=120)


def test_the_public_names():
    assert set(snapshot.__all__) == {*PROMISED, *TYPES, "__version__"}
    assert [getattr(snapshot, name).__name__ for name in TYPES] == TYPES
    assert {name: " ".join(inspect.signature(getattr(snapshot, name)).parameters) for name in PROMISED} == PROMISED


def test_importing_loads_nothing_heavy():
    loaded = python("-c", "import snapshot, sys; print(*sys.modules)").stdout.split()
    assert "snapshot" in loaded
    assert {"typer", "deepdiff", "numpy", "paddle", "rich"}.isdisjoint(loaded)


def test_the_library_prints_nothing_and_leaves_logging_and_gc_alone(tmp_path):
    script = """
import gc, logging, sys, snapshot
old, new = (snapshot.capture_path(sys.argv[1], "predict", size) for size in (1, 2))
for manifest in (old, new):
    snapshot.accept("m", manifest, reason="why")
assert not snapshot.diff("m@1", "m").ok and snapshot.check("m").ok
assert (logging.root.handlers, logging.root.level, gc.isenabled()) == ([], logging.WARNING, True)
"""
    result = python("-c", script, example("qwen3-8b"), cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_the_guard_raises_with_the_whole_report_even_under_python_o():
    script = """
import numpy, snapshot
snapshot.assert_matches({"w": numpy.zeros(3)}, snapshot.capture({"w": numpy.zeros(2)}))
"""
    result = python("-O", "-c", script)
    assert result.returncode == 1
    assert "MismatchError" in result.stderr
    assert "w  [2] -> [3]" in result.stderr


def test_the_guard_takes_digests_when_the_baseline_has_them():
    baseline = snapshot.capture({"step.0.loss": np.float32(1.5)}, digests=True)
    snapshot.assert_matches({"step.0.loss": np.float32(1.5)}, baseline)
    with pytest.raises(AssertionError) as raised:
        snapshot.assert_matches({"step.0.loss": np.float32(1.25)}, baseline)
    assert [change.kind for change in raised.value.report.changes] == ["revalued"]


def test_the_guard_cannot_tell_for_a_model_without_the_baselines_mapping():
    baseline = snapshot.capture_path(example("qwen3-8b"), "predict")
    with pytest.raises(snapshot.SnapshotError, match="name mapping"):
        snapshot.assert_matches(dict(baseline.parameters), baseline)
