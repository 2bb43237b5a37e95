"""Patterns of names, and accepting every waiting capture."""

import pytest

import snapshot
from snapshot.store.accepting import accept_all
from snapshot.store.baseline import Baseline, matching
from snapshot.store.pending import leave_pending, waiting
from support import manifest_of, view

OLD, NEW, OTHER = (manifest_of(view({"w": [length]})) for length in (1, 2, 3))
NAMES = ["ernie", "glm-air", "glm-mtp"]


@pytest.fixture
def root(tmp_path):
    for name in NAMES:
        snapshot.accept(name, OLD, "first", baselines_dir=tmp_path / "store")
    return tmp_path / "store"


@pytest.mark.parametrize(("pattern", "names"), [("glm-*", NAMES[1:]), ("*", NAMES), ("ernie", ["ernie"])])
def test_a_pattern_gives_the_baselines_that_it_matches(root, pattern, names):
    assert [baseline.name for baseline in matching(root, pattern)] == names


@pytest.mark.parametrize("pattern", ["qwen*", "glm", "GLM-*"])
def test_a_pattern_that_matches_nothing_is_an_error(root, pattern):
    with pytest.raises(snapshot.SnapshotError, match=r"no baseline matches .* ernie, glm-air, glm-mtp"):
        matching(root, pattern)


def test_a_refused_capture_keeps_waiting_and_holds_up_no_other(root):
    for name in NAMES:
        baseline = Baseline(root, name)
        leave_pending(baseline, NEW, baseline.read().entry.sha256)
    snapshot.accept("glm-air", OTHER, "meanwhile", baselines_dir=root)
    outcomes = accept_all(root, "upgrade")
    assert "has changed since" in str(outcomes.pop("glm-air"))
    assert {name: outcome.entry.version for name, outcome in outcomes.items()} == {"ernie": 2, "glm-mtp": 2}
    assert [snapshot.load(name, baselines_dir=root) for name in NAMES] == [NEW, OTHER, NEW]
    assert [baseline.name for baseline in waiting(root)] == ["glm-air"]


def test_accepting_all_of_nothing_is_an_error(root):
    with pytest.raises(snapshot.SnapshotError, match="no capture is waiting"):
        accept_all(root, "upgrade")
