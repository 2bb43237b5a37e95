"""The supervisor with plain callables, and no engine."""

import os
import subprocess
import time
from functools import partial

import pytest

from snapshot import SnapshotError
from snapshot.launch.workers import Job, run_on_ranks


def run(work, folder, timeout=60):
    return run_on_ranks(Job(work, "the test", folder, timeout, time.monotonic() + timeout), 1)[0]


def test_a_worker_gives_its_result_from_a_folder_of_its_own(tmp_path):
    assert run(os.getcwd, tmp_path) == str(tmp_path / "rank0")


@pytest.mark.parametrize(
    ("work", "timeout", "cause"),
    [
        (partial(int, "x"), 60, "rank 0: the test could not build the model: ValueError"),
        (partial(os._exit, 0), 60, "rank 0: exited with code 0 before"),
        (partial(subprocess.call, ["sleep", "600"]), 1, "rank 0: did not finish within the time-out of 1 s"),
    ],
)
def test_a_worker_without_a_result_is_an_error(tmp_path, work, timeout, cause):
    with pytest.raises(SnapshotError, match=cause):
        run(work, tmp_path, timeout)
