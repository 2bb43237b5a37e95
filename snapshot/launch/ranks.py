"""Each rank watches a worker that builds the model, and rank 0 gathers what became of them."""

from __future__ import annotations

import json
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest
from snapshot.engines.live import join_ranks
from snapshot.formats.manifest_reader import from_json
from snapshot.launch import worker
from snapshot.launch.group import name_ranks
from snapshot.launch.job import Job
from snapshot.launch.meeting import Meeting, Message
from snapshot.launch.processes import child_process, how_it_ended, last_lines, python_command
from snapshot.launch.rank_environment import worker_environment

# After one rank has failed, the others get a moment to say why they do too. Then they are taken to wait for it.
_GRACE_SECONDS = 1.0
_ANSWER_SECONDS = 10.0
_FRAME = re.compile(r'File "(?:.*/)?([^/]*/[^/]*)", line (\d+) in (\S+)')


def build_together(job: Job, meeting: Meeting) -> Manifest:
    """The manifest of all ranks on rank 0, and of its own on any other."""
    meeting.wait_for_all(max(job.seconds_left(), _ANSWER_SECONDS))
    folder = Path(job.scratch, f"rank{meeting.rank}")
    folder.mkdir()
    job.save(folder / worker.JOB)
    environment = worker_environment(job, meeting, _agree_on_port(meeting), folder)
    with child_process(python_command(worker.main, os.getpid()), folder / worker.LOG, environment) as process:
        watched = _Worker(process, folder)
        outcomes = _lead(watched, meeting, job) if meeting.leads else _follow(watched, meeting)
    texts = [outcomes[rank]["manifest"] for rank in sorted(outcomes)]
    parts = {text: from_json(json.loads(text), Path(worker.OUTCOME)) for text in set(texts)}
    return join_ranks([parts[text] for text in texts])


def _agree_on_port(meeting: Meeting) -> int:
    """A port on rank 0's node for Paddle's own rendezvous."""
    if meeting.size == 1:
        return 0
    if not meeting.leads:
        return int(meeting.receive()["port"])
    with socket.create_server((meeting.host, 0)) as probe:
        port = int(probe.getsockname()[1])
    meeting.send({"port": port})
    return port


class _Worker:
    def __init__(self, process: subprocess.Popen[bytes], folder: Path) -> None:
        self._process, self._folder = process, folder

    def outcome(self) -> Message | None:
        """None while it works. What it has stored counts, however it ends afterwards."""
        code = self._process.poll()
        if (self._folder / worker.OUTCOME).exists():
            stored: Message = json.loads((self._folder / worker.OUTCOME).read_text(encoding="utf-8"))
            return self._with_log(stored) if stored.get("unexpected") else stored
        if code is None:
            return None
        return self._with_log({"error": f"{how_it_ended(code)} before it had built the model", "crashed": True})

    def unfinished(self) -> Message:
        """Where it is stuck, which tells the rank that hangs from those that wait for it."""
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.3)
        stack = self._folder / worker.STACK
        main_thread = stack.read_text(errors="replace").rpartition("hread 0x")[2] if stack.exists() else ""
        frames = [f"{function} ({file}:{line})" for file, line, function in _FRAME.findall(main_thread)[:2]]
        return self._with_log({"stuck": f"; it was in {', called by '.join(frames)}" if frames else ""})

    def _with_log(self, outcome: Message) -> Message:
        return {**outcome, "log": last_lines(self._folder / worker.LOG)}


def _follow(watched: _Worker, meeting: Meeting) -> dict[int, Message]:
    while (outcome := watched.outcome()) is None:
        if meeting.poll():  # rank 0 has stopped waiting
            outcome = watched.unfinished()
            break
    meeting.send(outcome)
    # The worker is kept until all have finished: its end would break the others' connections.
    while "done" not in meeting.receive():
        pass
    return {meeting.rank: outcome}


def _lead(watched: _Worker, meeting: Meeting, job: Job) -> dict[int, Message]:
    outcomes: dict[int, Message] = {}
    deadline = job.deadline
    while len(outcomes) < meeting.size and time.monotonic() < deadline:
        outcomes |= meeting.poll(skip=set(outcomes))
        if 0 not in outcomes and (own := watched.outcome()):
            outcomes[0] = own
        if any("error" in outcome for outcome in outcomes.values()):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    if failures := {rank: outcome for rank, outcome in outcomes.items() if "error" in outcome}:
        raise SnapshotError(_describe(failures))
    if len(outcomes) < meeting.size:
        _collect_stragglers(outcomes, watched, meeting)
    if late := {rank: outcome for rank, outcome in outcomes.items() if "manifest" not in outcome}:
        cause = f"did not finish within the time-out of {job.timeout:g} s"
        raise SnapshotError(
            _describe({rank: {"error": cause + outcome.get("stuck", ""), **outcome} for rank, outcome in late.items()})
        )
    meeting.send({"done": True})
    return outcomes


def _collect_stragglers(outcomes: dict[int, Message], watched: _Worker, meeting: Meeting) -> None:
    meeting.send({"stop": True})
    if 0 not in outcomes:
        outcomes[0] = watched.unfinished()
    deadline = time.monotonic() + _ANSWER_SECONDS
    while len(outcomes) < meeting.size and time.monotonic() < deadline:
        outcomes |= meeting.poll(skip=set(outcomes))
    for rank in range(meeting.size):
        outcomes.setdefault(rank, {})


def _describe(failures: Mapping[int, Message]) -> str:
    """Each cause once, with the log of the first rank that had it. Crashes lead: the rest tend to follow from them."""
    ranks_by_cause: dict[str, list[int]] = {}
    for rank in sorted(failures, key=lambda rank: (not failures[rank].get("crashed"), rank)):
        ranks_by_cause.setdefault(failures[rank]["error"], []).append(rank)
    return "\n".join(
        f"{name_ranks(ranks)}: {cause}{failures[ranks[0]].get('log', '')}" for cause, ranks in ranks_by_cause.items()
    )
