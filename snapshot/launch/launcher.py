"""A capture under the user's own Paddle launcher: each rank watches one worker, and rank 0 gathers the outcomes."""

from __future__ import annotations

import os
import re
import time

from snapshot.launch.channel import LOOPBACK, Channel, Message
from snapshot.launch.workers import (
    GRACE_SECONDS,
    LOOPBACK_ONLY,
    Job,
    Worker,
    free_ports,
    raise_failures,
    raise_time_outs,
    running_worker,
    without_outer_job,
)

_ANSWER_SECONDS = 10.0


def run_as_rank(job: Job, channel: Channel) -> list[str]:
    """The results of all ranks on rank 0, and its own on any other."""
    channel.wait_for_all(max(job.deadline - time.monotonic(), _ANSWER_SECONDS))
    environment = without_outer_job() if channel.size == 1 else _rank_environment(channel)
    with running_worker(job, channel.rank, environment) as watched:
        outcomes = _lead(watched, channel, job) if channel.leads else _follow(watched, channel)
    return [outcomes[rank]["result"] for rank in sorted(outcomes)]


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
    raise_failures(outcomes)
    if len(outcomes) < channel.size:
        _collect_stragglers(outcomes, watched, channel)
    raise_time_outs({rank: outcome for rank, outcome in outcomes.items() if "result" not in outcome}, job.timeout)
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
