"""Each rank watches a worker process that does the job, and rank 0 gathers what became of them."""

from __future__ import annotations

import faulthandler
import json
import os
import pickle
import re
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn, Protocol

from snapshot.core.errors import SnapshotError
from snapshot.core.files import write_atomically
from snapshot.launch.channel import LOOPBACK, Channel, Message
from snapshot.launch.group import explain, name_ranks
from snapshot.launch.processes import child_process, how_it_ended, last_lines, python_command, stop_with_parent

JOB_FILE = "job.pickle"
LOG, OUTCOME, STACK = "worker.log", "outcome.json", "stack.txt"

# After one rank has failed, the others get a moment to say why they do too. Then they are taken to wait for it.
GRACE_SECONDS = 1.0
_ANSWER_SECONDS = 10.0
_FRAME = re.compile(r'File "(?:.*/)?([^/]*/[^/]*)", line (\d+) in (\S+)')
# What an outer launcher or a cluster scheduler has set. Paddle lets each of these override its own arguments.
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

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()


def run_alone(job: Job) -> str:
    """The result of a single worker. Whatever it forks or starts is killed with it."""
    return run_as_rank(job, Channel(0, 1, LOOPBACK, 0))[0]


def run_as_rank(job: Job, channel: Channel) -> list[str]:
    """The results of all ranks on rank 0, and its own on any other."""
    channel.wait_for_all(max(job.seconds_left(), _ANSWER_SECONDS))
    folder = job.scratch / f"rank{channel.rank}"
    folder.mkdir()
    (folder / JOB_FILE).write_bytes(pickle.dumps(job))
    environment = without_outer_job() if channel.size == 1 else _rank_environment(channel)
    with child_process(python_command(work, os.getpid()), folder / LOG, environment) as process:
        watched = Worker(process, folder)
        outcomes = _lead(watched, channel, job) if channel.leads else _follow(watched, channel)
    return [outcomes[rank]["result"] for rank in sorted(outcomes)]


def work(parent: str) -> NoReturn:
    """The worker process. It stores its outcome in the working directory."""
    stop_with_parent(signal.SIGKILL, int(parent))
    folder = Path.cwd()
    job: Job = pickle.loads((folder / JOB_FILE).read_bytes())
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


def _rank_environment(channel: Channel) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in ("MASTER_ADDR", "MASTER_PORT")}
    environment["PADDLE_MASTER"] = f"{channel.host}:{_agree_on_port(channel)}"  # the channel has the launcher's port
    if channel.host == LOOPBACK:
        for name in environment.keys() & {"PADDLE_CURRENT_ENDPOINT", "PADDLE_TRAINER_ENDPOINTS"}:
            environment[name] = re.sub(r"[^,]+:", f"{LOOPBACK}:", environment[name])
        interface = "lo" if sys.platform == "linux" else "lo0"
        environment |= {f"{library}_SOCKET_IFNAME": interface for library in ("GLOO", "NCCL", "BKCL")}
    return environment


def _agree_on_port(channel: Channel) -> int:
    """A port on rank 0's node for Paddle's own rendezvous."""
    if not channel.leads:
        return int(channel.receive()["port"])
    with socket.create_server((channel.host, 0)) as probe:
        port = int(probe.getsockname()[1])
    channel.send({"port": port})
    return port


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


def _follow(watched: Worker, channel: Channel) -> dict[int, Message]:
    while (outcome := watched.outcome()) is None:
        if channel.poll():  # rank 0 has stopped waiting
            outcome = watched.unfinished()
            break
    channel.send(outcome)
    # The worker is kept until all have finished: its end would break the others' connections.
    while "done" not in channel.receive():
        pass
    return {channel.rank: outcome}


def _lead(watched: Worker, channel: Channel, job: Job) -> dict[int, Message]:
    outcomes: dict[int, Message] = {}
    deadline = job.deadline
    while len(outcomes) < channel.size and time.monotonic() < deadline:
        outcomes |= channel.poll(skip=set(outcomes))
        if 0 not in outcomes and (own := watched.outcome()):
            outcomes[0] = own
        if any("error" in outcome for outcome in outcomes.values()):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
    if failures := {rank: outcome for rank, outcome in outcomes.items() if "error" in outcome}:
        raise SnapshotError(describe_failures(failures))
    if len(outcomes) < channel.size:
        _collect_stragglers(outcomes, watched, channel)
    if late := {rank: outcome for rank, outcome in outcomes.items() if "result" not in outcome}:
        cause = f"did not finish within the time-out of {job.timeout:g} s"
        raise SnapshotError(
            describe_failures(
                {rank: {"error": cause + outcome.get("stuck", ""), **outcome} for rank, outcome in late.items()}
            )
        )
    channel.send({"done": True})
    return outcomes


def _collect_stragglers(outcomes: dict[int, Message], watched: Worker, channel: Channel) -> None:
    channel.send({"stop": True})
    if 0 not in outcomes:
        outcomes[0] = watched.unfinished()
    deadline = time.monotonic() + _ANSWER_SECONDS
    while len(outcomes) < channel.size and time.monotonic() < deadline:
        outcomes |= channel.poll(skip=set(outcomes))
    for rank in range(channel.size):
        outcomes.setdefault(rank, {})


def describe_failures(failures: Mapping[int, Message]) -> str:
    """Each cause once, with the log of the first rank that had it. Crashes lead: the rest tend to follow from them."""
    ranks_by_cause: dict[str, list[int]] = {}
    for rank in sorted(failures, key=lambda rank: (not failures[rank].get("crashed"), rank)):
        ranks_by_cause.setdefault(failures[rank]["error"], []).append(rank)
    return "\n".join(
        f"{name_ranks(ranks)}: {cause}{failures[ranks[0]].get('log', '')}" for cause, ranks in ranks_by_cause.items()
    )
