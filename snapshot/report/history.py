"""The store, for a person: the baselines, one's log, and what an accept did."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from snapshot.report.columns import align, one_line
from snapshot.store.log import LogEntry

if TYPE_CHECKING:
    from snapshot.compare.comparison import Comparison


def describe_baselines(current: Mapping[str, LogEntry]) -> str:
    rows = [(name, str(entry.version), entry.date, _engine(entry), entry.reason) for name, entry in current.items()]
    return "\n".join(align([("NAME", "VERSION", "DATE", "ENGINE", "REASON"), *rows]))


def describe_log(name: str, entries: Sequence[LogEntry]) -> str:
    return "\n\n".join(
        one_line(f"{name}@{entry.version}  {entry.date}  {_engine(entry)}")
        + f"\n  reason:  {one_line(entry.reason)}\n  changes: {one_line(entry.summary)}"
        for entry in reversed(entries)
    )


def describe_acceptance(name: str, entry: LogEntry, added: bool, comparison: Comparison | None) -> str:
    if not added:
        return f"{name}@{entry.version} already has this content; nothing changed"
    outcome = one_line(f"accepted {name}@{entry.version} ({_engine(entry)}): {entry.summary}")
    if comparison is None or not comparison.changes:
        return outcome
    from snapshot.report.documents import comparison_section
    from snapshot.report.text import section_lines, title_line

    section = comparison_section(comparison, fails=lambda _: False)
    return "\n".join([*map(str, [title_line(section), *section_lines(section)]), "", outcome])


def _engine(entry: LogEntry) -> str:
    if entry.engine == "predict":
        return f"predicted, after FastDeploy {entry.engine_version}" if entry.engine_version else "predicted"
    return f"{entry.engine} {entry.engine_version}".strip()
