"""Sockets from rank 0 to a launcher's other ranks, over which all ranks agree on one exit code.

Paddle's collectives cannot do this, because it must still work when a rank has crashed or hangs inside one.
These processes never load Paddle. Each builds in a child, so no crash or teardown can change its exit code.
"""

from __future__ import annotations

import json
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

from snapshot.core import progress
from snapshot.core.errors import COULD_NOT_TELL, SnapshotError, explain
from snapshot.distributed.group import Value, by_rank, name_ranks
from snapshot.launch.places import launcher_place

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.05

_PATIENCE_SECONDS = 120.0
_LINGER_SECONDS = 3  # the launcher looks at its ranks once a second
_GREETING = {"rollout-snapshot": 1}
_GONE = {"error": "its process has exited"}

Message = dict[str, Any]


class ExitOrdered(BaseException):
    """Rank 0 has given the exit code."""

    def __init__(self, code: int) -> None:
        self.code = code


class Channel:
    def __init__(self, rank: int, size: int, host: str, port: int) -> None:
        self.rank, self.size, self.host, self.port = rank, size, host, port
        self.leads = rank == 0
        self._lines: dict[int, Connection] = {}
        self._opened = size == 1

    def wait_for_all(self, seconds: float = _PATIENCE_SECONDS) -> None:
        """Rank 0 returns once every rank has come this far, and raises if one has failed instead."""
        deadline = time.monotonic() + seconds
        self._open(deadline)
        if not self.leads:
            self.send({"ready": True})
            return
        silent = {"error": f"no answer within {seconds:g} s"}
        messages = {rank: self.poll(rank, deadline - time.monotonic()) or silent for rank in range(1, self.size)}
        if errors := {rank: message["error"] for rank, message in messages.items() if "error" in message}:
            raise SnapshotError(by_rank(errors))

    def send(self, message: Message) -> None:
        """From rank 0 to all others, or from another rank to rank 0. A broken connection shows on the next read."""
        for line in self._lines.values():
            _write(line, message)

    def poll(self, rank: int, seconds: float | None) -> Message | None:
        """That rank's next message, or None if there is none within `seconds`."""
        if not self._lines[rank].poll(seconds):
            return None
        message = _read(self._lines[rank])
        if rank == 0 and "exit" in message:
            raise ExitOrdered(message["exit"])
        if rank == 0 and "error" in message:
            self._lines.clear()
            raise SnapshotError(f"rank 0: {message['error']}")
        return message

    def receive(self) -> Message:
        """Rank 0's next message. Rank 0 keeps the time, and its socket closes if it dies."""
        return self.poll(0, None) or _GONE

    def report_error(self, error: str) -> None:
        """Have rank 0 report this rank's error and order its exit. Returns only when rank 0 cannot be reached."""
        with suppress(SnapshotError):
            self._open(time.monotonic() + _PATIENCE_SECONDS)
            self.send({"error": error})
            while self._lines:
                self.receive()

    def order_exit(self, code: int) -> None:
        if self.leads:
            with suppress(SnapshotError):
                self._open(time.monotonic() + 10)  # when rank 0 fails early, the others are still on their way
            self.send({"exit": code})

    def describe_lost_ranks(self) -> str:
        """A clause that names the ranks which have died, since that is why a launcher stops the rest."""
        self._opened = True
        gone = [rank for rank, line in self._lines.items() if line.poll() and _read(line) == _GONE]
        return f", after {name_ranks(sorted(gone))} had exited" if gone else ""

    def _open(self, deadline: float) -> None:
        if not self._opened:
            self._opened = True
            (self._accept_ranks if self.leads else self._connect)(deadline)

    def _accept_ranks(self, deadline: float) -> None:
        try:
            server = socket.create_server((self.host, self.port), backlog=self.size)
        except OSError as error:
            raise SnapshotError(
                f"rank 0 cannot listen on the launcher's address, {self.host}:{self.port}: {error.strerror}"
            ) from error
        with server:
            while missing := [rank for rank in range(1, self.size) if rank not in self._lines]:
                if not wait([server], max(0, deadline - time.monotonic())):
                    raise SnapshotError(f"{name_ranks(missing)} of {self.size} did not start in time")
                line = Connection(server.accept()[0].detach())
                _write(line, _GREETING)
                if line.poll(5) and (rank := _read(line).get("rank")) in missing:
                    self._lines[rank] = line

    def _connect(self, deadline: float) -> None:
        while (left := deadline - time.monotonic()) > 0:
            with suppress(OSError):
                caller = socket.create_connection((self.host, self.port), left)
                caller.setblocking(True)
                line = Connection(caller.detach())
                # Nothing is sent until the other end has shown itself to be rank 0.
                if line.poll(left) and _read(line) == _GREETING:
                    _write(line, {"rank": self.rank})
                    self._lines[0] = line
                    return
            time.sleep(POLL_SECONDS)
        raise SnapshotError(f"rank 0 did not answer in time at {self.host}:{self.port}")


@cache
def launcher_channel() -> Channel:
    """The channel between the ranks that Paddle's launcher has started, at the address that it set aside for them."""
    rank, size = launcher_place() or (0, 1)
    endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
    host, _, port = (os.environ.get("PADDLE_MASTER") or endpoints[0]).rpartition(":")
    if size > 1 and not port.isdecimal():
        raise SnapshotError(f"this is rank {rank} of {size}, but PADDLE_MASTER does not give rank 0's HOST:PORT")
    nodes = os.environ.get("PADDLE_NNODES") or str(len({endpoint.rpartition(":")[0] for endpoint in endpoints}))
    return Channel(rank, size, LOOPBACK if nodes == "1" else host, int(port) if size > 1 else 0)


def _write(line: Connection, message: Message) -> None:
    with suppress(OSError):
        line.send_bytes(json.dumps(message).encode())


def _read(line: Connection) -> Message:
    try:
        message = json.loads(line.recv_bytes())
    except (OSError, EOFError, ValueError):
        return _GONE
    return message if isinstance(message, dict) else _GONE


def exit_together(work: Callable[[], Value], verdict: Callable[[Value], int]) -> NoReturn:
    """Every rank works, rank 0 gives the verdict, and all exit with it. An error on any rank is exit 2 on all."""
    channel = launcher_channel()
    code = COULD_NOT_TELL
    stop = _StopSignals()
    try:
        try:
            code = _agreed_code(channel, work, verdict)
        finally:
            stop.interrupts = False
    except ExitOrdered as order:
        code = order.code
    except KeyboardInterrupt:
        progress.notice(f"error: interrupted{channel.describe_lost_ranks()}")
    except BaseException as error:
        progress.notice(f"error: {explain(error)}")
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        channel.order_exit(code)
        # The launcher repeats the output of the first rank that fails. That must not be the one with the verdict.
        if code and channel.leads and os.environ.get("PADDLE_LOCAL_SIZE", "1") != "1":
            stop.wait(_LINGER_SECONDS)
        os._exit(code)


def _agreed_code(channel: Channel, work: Callable[[], Value], verdict: Callable[[Value], int]) -> int:
    try:
        result = work()
    except Exception as error:
        if not channel.leads:
            channel.report_error(explain(error))
        raise
    channel.wait_for_all()
    if not channel.leads:
        channel.receive()  # raises ExitOrdered, with the code
        raise SnapshotError("rank 0 was given different arguments from this rank")
    code = verdict(result)
    sys.stdout.flush()
    return code


class _StopSignals:
    """The launcher signals every rank when one exits. Dying of that would replace the verdict with 241."""

    def __init__(self) -> None:
        self.interrupts = True
        self._seen = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._seen and time.monotonic() < deadline:
            time.sleep(0.02)

    def _handle(self, number: int, frame: object) -> None:
        first, self._seen = not self._seen, True
        if first and self.interrupts:  # a second signal must not cut the cleaning up short
            raise KeyboardInterrupt
