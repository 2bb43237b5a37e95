"""A kill or a full disk at each step of an accept, and accepts at the same time."""

import itertools
import os
import subprocess
import sys

import pytest

import snapshot
from support import manifest_of, view

# Dies, with no clean-up, just before its n-th call that makes a write last.
KILLED_ACCEPT = """
import itertools, os, sys
import snapshot

calls = itertools.count()
def deadly(function):
    return lambda *arguments: os._exit(9) if next(calls) == int(sys.argv[1]) else function(*arguments)
os.fsync, os.replace = deadly(os.fsync), deadly(os.replace)
snapshot.accept("m", sys.argv[2], reason="killed", baselines_dir=sys.argv[3])
"""


def model(width):
    return manifest_of(view({"w": [width]}))


def widths(store):
    found = []
    for version in itertools.count(1):
        try:
            found.append(snapshot.load(f"m@{version}", baselines_dir=store).parameters["w"].shape[0])
        except snapshot.SnapshotError as error:
            assert "has no version" in str(error) or "no baseline of that name" in str(error)
            return found


def killed(step, store, monkeypatch):
    model(7).save(source := store.with_suffix(".json"))
    return subprocess.run([sys.executable, "-c", KILLED_ACCEPT, str(step), source, store], timeout=60).returncode == 9


def disk_full(step, store, monkeypatch):
    calls = itertools.count()

    def failing(function):
        def call(*arguments):
            if next(calls) >= step:
                raise OSError(28, "No space left on device")
            return function(*arguments)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing(os.fsync))
        patch.setattr(os, "replace", failing(os.replace))
        try:
            snapshot.accept("m", model(7), reason="full", baselines_dir=store)
        except snapshot.SnapshotError as error:
            assert "No space left" in str(error)
            return True
    return False


@pytest.mark.parametrize("interrupt", [killed, disk_full])
@pytest.mark.parametrize("earlier", [[], [1, 2]])
def test_an_interruption_at_any_step_leaves_the_old_version_or_the_new(tmp_path, monkeypatch, interrupt, earlier):
    for step in itertools.count():
        store = tmp_path / str(step)
        for width in earlier:
            snapshot.accept("m", model(width), reason="earlier", baselines_dir=store)
        if not interrupt(step, store, monkeypatch):
            break
        assert widths(store) == earlier
        snapshot.accept("m", model(8), reason="afterwards", baselines_dir=store)
        assert widths(store) == [*earlier, 8]
    assert step >= 5
    assert widths(store) == [*earlier, 7]


def test_accepts_at_once_lose_nothing(tmp_path):
    accept = "import snapshot, sys\nfor source in sys.argv[1:]: snapshot.accept('m', source, reason='at once')"
    for width in range(12):
        model(width).save(tmp_path / f"{width}.json")
    sources = [[f"{width}.json" for width in range(start, 12, 4)] for start in range(4)]
    processes = [subprocess.Popen([sys.executable, "-c", accept, *files], cwd=tmp_path) for files in sources]
    assert [process.wait(120) for process in processes] == [0] * 4
    assert sorted(widths(tmp_path / "baselines")) == list(range(12))
