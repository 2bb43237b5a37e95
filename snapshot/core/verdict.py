"""What the results of a diff and of a check share: an exit code, and the declarations that hid something."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NoReturn

from snapshot.core.errors import PASSED, SnapshotError
from snapshot.core.settings import Known


class Judged:
    exit_code: int
    declared: Sequence[Known]
    hidden: Counter[Known]
    other_baselines: Collection[str] = ()  # stored, and not looked at: a declaration that hid nothing may be for them

    @property
    def ok(self) -> bool:
        """True when something real was compared, and nothing fails."""
        return self.exit_code == PASSED

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: ok={self.ok}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("a report has no truth value; use report.ok")


def check_fail_on(value: str, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise SnapshotError(f"fail_on is {value!r}, but must be {' or '.join(allowed)}")
    return value
