"""The errors that callers can catch, and the exit codes."""

from __future__ import annotations

from typing import Any

PASSED, FAILED, COULD_NOT_TELL = 0, 1, 2


class SnapshotError(Exception):
    """The tool could not tell: bad input, a missing engine, a crashed rank. The commands exit with 2."""


class MismatchError(AssertionError):
    """A guard found a difference. It is an `AssertionError`, and its message is the text report.

    Attributes:
        report (CheckReport | DiffReport): What the guard found.
    """

    def __init__(self, report: Any) -> None:
        super().__init__(report)
        self.report = report


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, SnapshotError) else f"{type(error).__name__}: {error}"
