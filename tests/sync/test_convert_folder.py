"""Whatever happens to `convert`, its folder never holds files of two steps."""

import errno
import os
import signal
import subprocess
import sys

import pytest
from safetensors.numpy import save_file
from sync.tiny_moe import TinyMoe, command

import snapshot

# Sends itself a signal after the given call of a function in `os`, and otherwise is the command.
SIGNALLED = """
import os, runpy, sys
name, calls, number = sys.argv.pop(1), int(sys.argv.pop(1)), int(sys.argv.pop(1))
def wrapped(*arguments, real=getattr(os, name)):
    global calls
    real(*arguments)
    calls -= 1
    if calls == 0:
        os.kill(os.getpid(), number)
setattr(os, name, wrapped)
runpy.run_module("snapshot", run_name="__main__")
"""


class Steps:
    """Three checkpoints of one model, and an output folder that starts with the files of step 1 at size 2."""

    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self._fixtures = folder, (monkeypatch, capsys)
        tiny = TinyMoe(folder)
        for size in (1, 2):
            tiny.predict(size).save(folder / f"size{size}.json")
        self._step_of = {}
        for step in (1, 2, 3):
            weights = {name: (array * step).astype(array.dtype) for name, array in tiny.export.items()}
            save_file(weights, folder / f"step{step}.safetensors", {"format": "pt"})
            self.out = folder / f"alone{step}"
            self.convert(step)
            self._step_of |= {path.read_bytes(): step for path in self.out.glob("model_state*")}
        self.out = folder / "out"
        self.convert(1)

    def arguments(self, step, *options, size=2):
        trainer = self.folder / f"step{step}.safetensors"
        return ["convert", self.folder / f"size{size}.json", "--trainer", trainer, "-o", self.out, *options]

    def convert(self, step, *options, size=2):
        code, _, notices = command(*self._fixtures, *self.arguments(step, *options, size=size))
        assert code == 0
        return notices

    def start(self, step, *options, function="fsync", call=0, number=0):
        words = [sys.executable, "-c", SIGNALLED, function, call, int(number), *self.arguments(step, *options)]
        return subprocess.Popen(list(map(str, words)))

    def held(self):
        """The step in each file, by its rank and GPU."""
        paths = self.out.glob("model_state*")
        return {path.stem.removeprefix("model_state.tp"): self._step_of.get(path.read_bytes()) for path in paths}

    def leftovers(self):
        return {path.name for path in self.out.glob(".*")} - {".convert.json", ".convert.lock"}


@pytest.fixture
def steps(tmp_path, monkeypatch, capsys):
    return Steps(tmp_path, monkeypatch, capsys)


def test_no_moment_between_the_renames_has_two_steps(steps, monkeypatch):
    moments = []

    def replace(source, target, real=os.replace):
        real(source, target)
        moments.append(steps.held())

    monkeypatch.setattr(os, "replace", replace)
    steps.convert(2)
    assert {"0.0": 2} in moments
    assert all(len(set(held.values())) <= 1 for held in moments)
    assert steps.held() == {"0.0": 2, "1.1": 2}


@pytest.mark.parametrize(("function", "calls"), [("fsync", 3), ("replace", 6)])
def test_a_full_disk_at_any_call_leaves_the_old_step(steps, monkeypatch, function, calls):
    real = getattr(os, function)
    for failing in range(calls):
        count = iter(range(100))

        def wrapped(*arguments, failing=failing, count=count):
            if next(count) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            real(*arguments)

        monkeypatch.setattr(os, function, wrapped)
        with pytest.raises(snapshot.SnapshotError, match="cannot be written: No space left"):
            steps.convert(2)
        assert (steps.held(), steps.leftovers()) == ({"0.0": 1, "1.1": 1}, set())


@pytest.mark.parametrize(
    ("number", "function", "call", "code"),
    [(signal.SIGTERM, "fsync", 1, -15), (signal.SIGTERM, "replace", 4, -15), (signal.SIGINT, "replace", 4, 2)],
)
def test_a_signal_leaves_the_old_step_and_nothing_else(steps, number, function, call, code):
    assert steps.start(2, function=function, call=call, number=number).wait(120) == code
    assert (steps.held(), steps.leftovers()) == ({"0.0": 1, "1.1": 1}, set())


def test_the_next_run_removes_what_sigkill_left(steps):
    assert steps.start(2, function="replace", call=4, number=signal.SIGKILL).wait(120) == -9
    assert steps.held() == {"0.0": 2}
    assert steps.leftovers()
    steps.convert(3, "--rank", 1)
    assert (steps.held(), steps.leftovers()) == ({"1.1": 3}, set())


@pytest.mark.parametrize(("other_step", "held"), [(2, {"0.0": 2, "1.1": 2}), (3, {"0.0": 2})])
def test_a_run_that_starts_and_ends_within_another(steps, other_step, held):
    first = steps.start(2, "--rank", 0, call=1, number=signal.SIGSTOP)
    os.waitpid(first.pid, os.WUNTRACED)
    try:
        steps.convert(other_step, "--rank", 1)
    finally:
        first.send_signal(signal.SIGCONT)
    assert first.wait(120) == 0
    assert (steps.held(), steps.leftovers()) == (held, set())


def test_files_stay_only_beside_those_of_their_own_step(steps):
    assert "removed" not in steps.convert(1, "--gpus", "4,5")
    assert steps.held() == {"0.0": 1, "1.1": 1, "0.4": 1, "1.5": 1}
    assert "removed model_state.tp0.0.pdparams, model_state.tp0.4.pdparams, " in steps.convert(2, "--rank", 1)
    assert steps.held() == {"1.1": 2}
    steps.convert(2, "--rank", 0)
    assert steps.held() == {"0.0": 2, "1.1": 2}


def test_another_size_replaces_every_rank_and_no_other_file(steps):
    (steps.out / "model_state.tp1.1.backup.pdparams").touch()
    steps.convert(1, size=1)
    assert steps.held().keys() == {"0.0", "1.1.backup"}


def test_a_checkpoint_that_was_saved_again_in_place_is_another_step(steps):
    (steps.folder / "step1.safetensors").write_bytes((steps.folder / "step2.safetensors").read_bytes())
    steps.convert(1, "--rank", 1)
    assert steps.held() == {"1.1": 2}


def test_a_file_that_something_else_has_replaced_does_not_stay(steps):
    name = "model_state.tp0.0.pdparams"
    os.replace(steps.folder / "alone3" / name, steps.out / name)
    steps.convert(1, "--rank", 1)
    assert steps.held() == {"1.1": 1}
