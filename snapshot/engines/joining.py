"""`snapshot capture` as one rank under Paddle's launcher: one verdict, and the same exit code on every rank.

These processes never load Paddle. Each builds in a child, so no crash or teardown can change its exit code.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

from snapshot import progress
from snapshot.engines.group import explain, launcher_place
from snapshot.errors import SnapshotError
from snapshot.manifest import Manifest

if TYPE_CHECKING:
    from snapshot.engines.meeting import Meeting

_COULD_NOT_TELL = 2
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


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
    from snapshot.engines.meeting import Dismissed, launcher_meeting

    meeting = launcher_meeting()
    code = _COULD_NOT_TELL
    _on_stop_signal(_interrupt)
    try:
        try:
            code = _agreed_code(meeting, capture, verdict)
        finally:
            # The launcher stops all ranks when the first one exits, and would report that signal as the result.
            _on_stop_signal(signal.SIG_IGN)
    except Dismissed as dismissal:
        code = dismissal.code
    except KeyboardInterrupt:
        complain(f"interrupted{meeting.absences()}")
    except BaseException as error:
        if meeting.leads or not meeting.hand_over(explain(error)):
            complain(explain(error))
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        meeting.dismiss(code)
        os._exit(code)


def _agreed_code(meeting: Meeting, capture: Callable[[], Manifest], verdict: Callable[[Manifest], int]) -> int:
    manifest = capture()
    meeting.wait_for_all()
    if not meeting.leads:
        meeting.receive()  # raises Dismissed, with the code
        raise SnapshotError("rank 0 was given other arguments than this rank")
    code = verdict(manifest)
    sys.stdout.flush()
    return code


def _interrupt(number: int, frame: object) -> NoReturn:
    _on_stop_signal(signal.SIG_IGN)  # a second signal must not cut the cleaning up short
    raise KeyboardInterrupt


def _on_stop_signal(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)
