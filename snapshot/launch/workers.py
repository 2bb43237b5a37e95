"""Worker processes, one for each rank: starting them, watching them, and saying why one has failed."""

from __future__ import annotations

import faulthandler
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from snapshot.core.errors import SnapshotError, explain
from snapshot.core.files import write_atomically
from snapshot.distributed.group import name_ranks
from snapshot.launch.channel import LOOPBACK, POLL_SECONDS, Message
from snapshot.launch.processes import how_it_ended, last_lines

LOG = "worker.log"
_JOB, _OUTCOME, _STACK = "job.pickle", "outcome.pickle", "stack.txt"

# After one rank has failed, the others get a moment to say why they do too. Then they are taken to wait for it.
_GRACE_SECONDS = 1.0
LOOPBACK_ONLY = {
    f"{library}_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0" for library in ("GLOO", "NCCL", "BKCL")
}
_FRAME = re.compile(r'File "(?:.*/)?([^/]*/[^/]*)", line (\d+) in (\S+)')
# What an outer launcher or a cluster scheduler has set. Paddle would take a worker for a rank of that job.
_OUTER_JOB = re.compile(
    r"POD_IP|MASTER_(ADDR|PORT)|DISTRIBUTED_TRAINER_ENDPOINTS|FLAGS_FIXED_PORT|PADDLE_(TRAINER|SERVER|ELASTIC_|GLOBAL_"
    r"|LOCAL_|RANK|MASTER|CURRENT_ENDPOINT|NNODES|NPROC|DEVICES|RUN_MODE|LOG_|JOB_ID|IPS|START_PORT|AUTO_|BACKUP_ENV).*"
)


class Job(NamedTuple):
    work: Callable[[], str]  # it is pickled, and called in each worker, in a working directory of its own
    name: str  # who is to blame for an exception
    scratch: Path  # private, and removed by the process that the user started
    timeout: float
    deadline: float  # on the monotonic clock, which all processes of a machine share


def run_on_ranks(job: Job, size: int) -> list[str]:
    """Each rank's result, in rank order. Paddle's launcher is not used: it writes the whole environment to disk."""
    inherited = {name: value for name, value in os.environ.items() if not _OUTER_JOB.fullmatch(name)}
    with ExitStack() as running:
        workers = [
            running.enter_context(running_worker(job, rank, inherited | variables))
            for rank, variables in enumerate(_rank_variables(size))
        ]
        return watch(workers, job.deadline)


def _rank_variables(size: int) -> list[dict[str, str]]:
    """For each rank, what Paddle's launcher would set on one node."""
    if size == 1:
        return [{}]
    master, *endpoints = (f"{LOOPBACK}:{port}" for port in free_ports(LOOPBACK, size + 1))
    shared = {"PADDLE_MASTER": master, "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints), "PADDLE_NNODES": "1"}
    shared |= dict.fromkeys(("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE", "PADDLE_LOCAL_SIZE"), str(size))
    rank_names = ("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE")
    device_names = ("FLAGS_selected_gpus", "FLAGS_selected_xpus")
    return [
        {
            **shared,
            **LOOPBACK_ONLY,
            **dict.fromkeys(rank_names + device_names, str(rank)),
            "PADDLE_CURRENT_ENDPOINT": endpoint,
        }
        for rank, endpoint in enumerate(endpoints)
    ]


def free_ports(host: str, count: int) -> list[int]:
    with ExitStack() as probes:
        return [probes.enter_context(socket.create_server((host, 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def running_worker(job: Job, rank: int, environment: Mapping[str, str]) -> Iterator[Worker]:
    """On leaving the block, the worker is killed, with whatever it has forked or started."""
    folder = job.scratch / f"rank{rank}"
    folder.mkdir()
    (folder / _JOB).write_bytes(pickle.dumps(job))
    # Unlike `python -m`, this finds the same FastDeploy as this process does.
    path = [os.path.abspath(entry) for entry in sys.path]
    program = f"import sys; sys.path[:] = {path!a}; from {__name__} import worker_main; worker_main()"
    with (folder / LOG).open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", program],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that whatever it starts can be killed with it
        )
    try:
        yield Worker(process.pid, process.poll, folder, job.timeout)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def worker_main() -> None:
    """The entry point of a worker process, whose working directory holds its job."""
    # Standard input closes when the parent dies, even of SIGKILL. This then kills the worker and all that it started.
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -s KILL 0"])
    job: Job = pickle.loads(Path(_JOB).read_bytes())
    run_and_store(job.work, job.name, Path.cwd())
    sys.stdin.read()  # other ranks may still need this one's connections; the parent ends it


def run_and_store(work: Callable[[], object], name: str, folder: Path) -> None:
    """Call `work`, and leave its result or error in `folder` for the parent's `Worker`."""
    faulthandler.register(signal.SIGUSR1, (folder / _STACK).open("w"))
    try:
        outcome = pickle.dumps({"result": work()})
    except SnapshotError as error:
        outcome = pickle.dumps({"error": str(error)})
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}"
        cause = f"{name} could not build the model: {explain(error).strip():.1500} (at {place})"
        outcome = pickle.dumps({"error": cause, "log": last_lines(folder / LOG)})
    write_atomically(folder / _OUTCOME, outcome)


class Watched(Protocol):
    """A rank's worker, on this node or another. An outcome has a "result" or an "error"."""

    def outcome(self) -> Message | None:
        """None while the worker is still running."""

    def time_out(self) -> Message:
        """The outcome of a worker that has missed the deadline."""


class Worker(NamedTuple):
    """A worker process on this node, as its parent sees it."""

    pid: int
    exit_code: Callable[[], int | None]
    folder: Path
    timeout: float

    def outcome(self) -> Message | None:
        code = self.exit_code()  # read first: a stored outcome counts, however the process ends afterwards
        if (self.folder / _OUTCOME).exists():
            return dict(pickle.loads((self.folder / _OUTCOME).read_bytes()))
        if code is None:
            return None
        cause = f"{how_it_ended(code)} before it had built the model"
        return {"error": cause, "crashed": True, "log": last_lines(self.folder / LOG)}

    def time_out(self) -> Message:
        """Names the worker's innermost frames, which tell the rank that hangs from those that wait for it."""
        if self.exit_code() is None:
            os.kill(self.pid, signal.SIGUSR1)
            time.sleep(0.3)
        stack = self.folder / _STACK
        main_thread = stack.read_text(errors="replace").rpartition("hread 0x")[2] if stack.exists() else ""
        frames = [f"{function} ({file}:{line})" for file, line, function in _FRAME.findall(main_thread)[:2]]
        cause = f"did not finish within the time-out of {self.timeout:g} s"
        if frames:
            cause += f"; it was in {', called by '.join(frames)}"
        return {"error": cause, "log": last_lines(self.folder / LOG)}


def watch(workers: Sequence[Watched], deadline: float) -> list[Any]:
    """Wait for each rank's result. Raises if one fails or misses the deadline."""
    outcomes: dict[int, Message] = {}
    while len(outcomes) < len(workers) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        for rank, worker in enumerate(workers):
            if rank not in outcomes and (outcome := worker.outcome()):
                outcomes[rank] = outcome
                if "error" in outcome:
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    _raise_failures(outcomes)
    outcomes |= {rank: worker.time_out() for rank, worker in enumerate(workers) if rank not in outcomes}
    _raise_failures(outcomes)
    return [outcomes[rank]["result"] for rank in range(len(workers))]


def _raise_failures(outcomes: Mapping[int, Message]) -> None:
    """Each cause once, with the log of the first rank that had it. Crashes lead: the rest tend to follow from them."""
    ranks_by_cause: dict[str, list[int]] = {}
    for rank in sorted(outcomes, key=lambda rank: (not outcomes[rank].get("crashed"), rank)):
        if "error" in outcomes[rank]:
            ranks_by_cause.setdefault(outcomes[rank]["error"], []).append(rank)
    lines = [
        f"{name_ranks(ranks)}: {cause}{outcomes[ranks[0]].get('log', '')}" for cause, ranks in ranks_by_cause.items()
    ]
    if lines:
        raise SnapshotError("\n".join(lines))
