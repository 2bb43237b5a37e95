"""Cleaning up when this process is told to end, and describing how another one ended."""

from __future__ import annotations

import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOG_LINES = 12
_LINE_LENGTH = 300
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class _Terminated(BaseException):
    pass


@contextmanager
def cleanup_on_sigterm() -> Iterator[None]:
    """A SIGTERM that would end the process still does, but after the block's `finally` clauses have run."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def unwind(number: int, frame: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Terminated

    signal.signal(signal.SIGTERM, unwind)
    try:
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    except _Terminated:
        signal.raise_signal(signal.SIGTERM)
        raise


def how_it_ended(code: int) -> str:
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with code {code}"


def last_lines(log: Path) -> str:
    """The end of a log, as a paragraph to append to a message."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 65536))
        text = _COLOUR.sub("", file.read().decode(errors="replace"))
    # Paddle answers a fatal signal with pages of C++ frames, which would push the model's own last words out.
    text = text.partition("-\nC++ Traceback (most recent call last):")[0].rstrip("-") or text
    lines = [line.rstrip()[:_LINE_LENGTH] for line in text.splitlines() if line.strip()][-_LOG_LINES:]
    return "\n  its last log lines:" + "".join(f"\n    {line}" for line in lines) if lines else "\n  its log is empty"
