"""`snapshot capture` as one rank under Paddle's launcher: one verdict, and the same exit code on every rank.

These processes never load Paddle. Each builds in a child, so no crash or teardown can change its exit code.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from snapshot.core import progress
from snapshot.core.errors import COULD_NOT_TELL, SnapshotError
from snapshot.core.manifest import Manifest
from snapshot.launch.group import explain, launcher_place

if TYPE_CHECKING:
    from snapshot.launch.meeting import Meeting

_LINGER_SECONDS = 3  # the launcher looks at its ranks once a second


def under_launcher() -> bool:
    # Cluster schedulers set the rank and the count for a whole node; the endpoint is the launcher's own.
    return launcher_place() is not None and "PADDLE_CURRENT_ENDPOINT" in os.environ


def launcher_size() -> int:
    place = launcher_place()
    return place[1] if place and under_launcher() else 1


def exit_together(
    capture: Callable[[], Manifest],
    verdict: Callable[[Manifest], int],
    complain: Callable[[str], None] = lambda message: progress.notice(f"error: {message}"),
) -> NoReturn:
    """Every rank captures, rank 0 gives the verdict, and all exit with it. An error on any rank is exit 2 on all."""
    from snapshot.launch.meeting import Dismissed, launcher_meeting

    meeting = launcher_meeting()
    code = COULD_NOT_TELL
    stop = _StopSignals()
    try:
        try:
            code = _agreed_code(meeting, capture, verdict)
        finally:
            stop.interrupts = False
    except Dismissed as dismissal:
        code = dismissal.code
    except KeyboardInterrupt:
        complain(f"interrupted{meeting.absences()}")
    except BaseException as error:
        complain(explain(error))
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        meeting.dismiss(code)
        # The launcher repeats the output of the first rank that fails. That must not be the one with the verdict.
        if code and meeting.leads and os.environ.get("PADDLE_LOCAL_SIZE", "1") != "1":
            stop.wait(_LINGER_SECONDS)
        os._exit(code)


def _agreed_code(meeting: Meeting, capture: Callable[[], Manifest], verdict: Callable[[Manifest], int]) -> int:
    try:
        manifest = capture()
    except Exception as error:
        if not meeting.leads:
            meeting.hand_over(explain(error))
        raise
    meeting.wait_for_all()
    if not meeting.leads:
        meeting.receive()  # raises Dismissed, with the code
        raise SnapshotError("rank 0 was given other arguments than this rank")
    code = verdict(manifest)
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
