"""A capture under the user's own Paddle launcher: each rank watches one worker, and rank 0 gathers the outcomes."""

from __future__ import annotations

import os
import re
import time
from typing import NamedTuple

from snapshot.launch.channel import LOOPBACK, POLL_SECONDS, Channel, Message, launcher_channel
from snapshot.launch.workers import LOOPBACK_ONLY, Job, Worker, free_ports, running_worker, watch

_ANSWER_SECONDS = 10.0


def run_as_rank(job: Job) -> list[str]:
    """The results of all ranks on rank 0, and its own on any other."""
    channel = launcher_channel()
    channel.wait_for_all(max(job.deadline - time.monotonic(), _ANSWER_SECONDS))
    with running_worker(job, channel.rank, _rank_environment(channel)) as worker:
        if not channel.leads:
            return [_report_to_rank_0(worker, channel)]
        others = [_RemoteWorker(rank, channel, job) for rank in range(1, channel.size)]
        results = watch([worker, *others], job.deadline)
        channel.send({"done": True})
        return results


def _rank_environment(channel: Channel) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in ("MASTER_ADDR", "MASTER_PORT")}
    environment["PADDLE_MASTER"] = f"{channel.host}:{_agree_on_port(channel)}"  # the channel has the launcher's port
    if channel.host == LOOPBACK:
        for name in environment.keys() & {"PADDLE_CURRENT_ENDPOINT", "PADDLE_TRAINER_ENDPOINTS"}:
            environment[name] = re.sub(r"[^,]+:", f"{LOOPBACK}:", environment[name])
        environment |= LOOPBACK_ONLY
    return environment


def _agree_on_port(channel: Channel) -> int:
    """A port on rank 0's node for Paddle's own rendezvous."""
    if not channel.leads:
        return int(channel.receive()["port"])
    (port,) = free_ports(channel.host, 1)
    channel.send({"port": port})
    return port


def _report_to_rank_0(worker: Worker, channel: Channel) -> str:
    """Send this rank's outcome, and return its result once all ranks have one. Otherwise rank 0 orders the exit."""
    while (outcome := worker.outcome()) is None:
        if channel.poll(0, POLL_SECONDS):  # rank 0 has stopped waiting
            outcome = worker.time_out()
            break
    channel.send(outcome)
    # The worker is kept until all have finished: its end would break the others' connections.
    while "done" not in channel.receive():
        pass
    return str(outcome["result"])


class _RemoteWorker(NamedTuple):
    """Another rank's worker, as rank 0 sees it through the channel."""

    rank: int
    channel: Channel
    job: Job

    def outcome(self) -> Message | None:
        return self.channel.poll(self.rank, 0)

    def time_out(self) -> Message:
        self.channel.send({"stop": True})
        answer = self.channel.poll(self.rank, self.job.deadline + _ANSWER_SECONDS - time.monotonic())
        return answer or {"error": f"did not finish within the time-out of {self.job.timeout:g} s"}
