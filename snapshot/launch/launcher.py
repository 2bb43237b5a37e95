"""Starting ranks on Paddle's launcher. The verdict is what they store: the launcher's exit code says too little."""

from __future__ import annotations

import json
import os
import pickle
import runpy
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from snapshot.core.errors import SnapshotError
from snapshot.core.files import write_atomically
from snapshot.launch.channel import LOOPBACK, POLL_SECONDS, exit_together, launcher_channel
from snapshot.launch.processes import child_process, how_it_ended, last_lines, python_command, stop_with_parent
from snapshot.launch.workers import JOB_FILE, Job, run_alone, run_as_rank, without_outer_job

_RESULTS = "results.json"
# The ranks keep the time-out themselves, as they know who is late. This is for a launcher that hangs.
_OVERTIME_SECONDS = 30


def run_on_ranks(job: Job, size: int) -> list[str]:
    """Each rank's result, in rank order."""
    if size == 1:
        return [run_alone(job)]
    scratch = job.scratch
    (scratch / JOB_FILE).write_bytes(pickle.dumps(job))
    log, result = scratch / "launcher.log", scratch / _RESULTS
    options = ["--host", LOOPBACK, "--nproc_per_node", size, "--log_dir", scratch / "log"]
    command = python_command(run_launcher, os.getpid(), *options, *python_command(run_rank, scratch / JOB_FILE))
    with child_process(command, log, without_outer_job(), grace=10) as launcher:
        while launcher.poll() is None and job.seconds_left() > -_OVERTIME_SECONDS:
            if result.exists() or _error_file(job, 0).exists():
                break
            time.sleep(POLL_SECONDS)
        code = launcher.poll()
        errors = [path.read_text("utf-8") for rank in range(size) if (path := _error_file(job, rank)).exists()]
    if result.exists():
        return list(json.loads(result.read_bytes()))
    if errors:
        raise SnapshotError(errors[0])
    if code is None:
        raise SnapshotError(f"Paddle's launcher gave no result within {job.timeout:g} s{last_lines(log)}")
    if b"selected_dev_list[i]" in log.read_bytes():  # where it runs out of devices to hand out
        raise SnapshotError(
            f"{size} ranks need {size} devices, and Paddle sees fewer. "
            "Check CUDA_VISIBLE_DEVICES, or lower --tensor_parallel_size"
        )
    raise SnapshotError(f"Paddle's launcher {how_it_ended(code)} before the ranks had a result{last_lines(log)}")


def run_launcher(parent: str, *arguments: str) -> None:
    stop_with_parent(signal.SIGTERM, int(parent))
    try:
        import paddle
    except ImportError as error:
        sys.exit(f"Paddle cannot be imported: {error}. Install it, or repair it, in this environment")
    if not paddle.is_compiled_with_cuda() and not paddle.is_compiled_with_xpu():
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # the launcher would count GPUs that this Paddle cannot use
    sys.argv[1:] = arguments
    runpy.run_module("paddle.distributed.launch", run_name="__main__")


def run_rank(job_file: str) -> NoReturn:
    stop_with_parent(signal.SIGTERM, os.getppid())
    job, channel = pickle.loads(Path(job_file).read_bytes()), launcher_channel()

    def store(results: list[str]) -> int:
        write_atomically(job.scratch / _RESULTS, json.dumps(results))
        return 0

    exit_together(
        lambda: run_as_rank(job, channel),
        store,
        complain=lambda message: write_atomically(_error_file(job, channel.rank), message),
    )


def _error_file(job: Job, rank: int) -> Path:
    return job.scratch / f"error{rank}.txt"
