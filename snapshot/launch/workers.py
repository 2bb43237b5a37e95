"""Worker processes, one for each rank: starting them, watching them, and saying why one has failed."""

from __future__ import annotations

import faulthandler
import json
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, NoReturn, Protocol

from snapshot.core.errors import SnapshotError
from snapshot.core.files import write_atomically
from snapshot.launch.channel import LOOPBACK, POLL_SECONDS, Message
from snapshot.launch.group import explain, name_ranks
from snapshot.launch.processes import child_process, die_with_parent, how_it_ended, last_lines, python_command

_JOB_FILE = "job.pickle"
LOG, OUTCOME, STACK = "worker.log", "outcome.json", "stack.txt"

# After one rank has failed, the others get a moment to say why they do too. Then they are taken to wait for it.
GRACE_SECONDS = 1.0
LOOPBACK_ONLY = {
    f"{library}_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0" for library in ("GLOO", "NCCL", "BKCL")
}
_FRAME = re.compile(r'File "(?:.*/)?([^/]*/[^/]*)", line (\d+) in (\S+)')
# What an outer launcher or a cluster scheduler has set. Paddle would take a worker for a part of that job.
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
    with ExitStack() as running:
        workers = [
            running.enter_context(running_worker(job, rank, without_outer_job() | variables))
            for rank, variables in enumerate(_rank_variables(size))
        ]
        return watch(workers, job.timeout, job.deadline)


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
    (folder / _JOB_FILE).write_bytes(pickle.dumps(job))
    with child_process(python_command(work, os.getpid()), folder / LOG, environment) as process:
        yield Worker(process, folder)


def work(parent: str) -> NoReturn:
    """The worker process. It stores its outcome in the working directory."""
    die_with_parent(int(parent))
    # Standard input closes when the parent dies, even of SIGKILL. Then this ends all that the model's code has started.
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -s KILL 0"])
    folder = Path.cwd()
    job: Job = pickle.loads((folder / _JOB_FILE).read_bytes())
    with (folder / STACK).open("w") as stack:
        faulthandler.register(signal.SIGUSR1, stack)
        write_atomically(folder / OUTCOME, json.dumps(outcome_of(job.work, job.name)))
        sys.stdin.read()  # other ranks may still need this one's connections; the parent ends it
    os._exit(0)


def outcome_of(action: Callable[[], str], name: str) -> Message:
    try:
        return {"result": action()}
    except SnapshotError as error:
        return {"error": str(error)}
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}"
        cause = f"{name} could not build the model: {explain(error).strip():.1500} (at {place})"
        return {"error": cause, "unexpected": True}


def without_outer_job() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _OUTER_JOB.fullmatch(name)}


class _Process(Protocol):
    def poll(self) -> int | None: ...
    def send_signal(self, number: int, /) -> None: ...


class Worker:
    """What can be learnt of a worker process from outside."""

    def __init__(self, process: _Process, folder: Path) -> None:
        self._process, self._folder = process, folder

    def outcome(self) -> Message | None:
        """None while it works. What it has stored counts, however it ends afterwards."""
        code = self._process.poll()
        if (self._folder / OUTCOME).exists():
            stored: Message = json.loads((self._folder / OUTCOME).read_text(encoding="utf-8"))
            return self._with_log(stored) if stored.get("unexpected") else stored
        if code is None:
            return None
        return self._with_log({"error": f"{how_it_ended(code)} before it had built the model", "crashed": True})

    def unfinished(self) -> Message:
        """Where it is stuck, which tells the rank that hangs from those that wait for it."""
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.3)
        stack = self._folder / STACK
        main_thread = stack.read_text(errors="replace").rpartition("hread 0x")[2] if stack.exists() else ""
        frames = [f"{function} ({file}:{line})" for file, line, function in _FRAME.findall(main_thread)[:2]]
        return self._with_log({"stuck": f"; it was in {', called by '.join(frames)}" if frames else ""})

    def _with_log(self, outcome: Message) -> Message:
        return {**outcome, "log": last_lines(self._folder / LOG)}


def watch(workers: list[Worker], timeout: float, deadline: float) -> list[str]:
    """Waits for each worker's result, and raises if one fails or is late."""
    outcomes: dict[int, Message] = {}
    while len(outcomes) < len(workers) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
        for rank, worker in enumerate(workers):
            if rank not in outcomes and (outcome := worker.outcome()):
                outcomes[rank] = outcome
                if "error" in outcome:
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    raise_failures(outcomes)
    raise_time_outs({rank: worker.unfinished() for rank, worker in enumerate(workers) if rank not in outcomes}, timeout)
    return [outcomes[rank]["result"] for rank in range(len(workers))]


def raise_time_outs(late: Mapping[int, Message], timeout: float) -> None:
    cause = f"did not finish within the time-out of {timeout:g} s"
    raise_failures({rank: {"error": cause + outcome.get("stuck", ""), **outcome} for rank, outcome in late.items()})


def raise_failures(outcomes: Mapping[int, Message]) -> None:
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
