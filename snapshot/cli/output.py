"""Printing a report."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from snapshot.cli.options import Format
from snapshot.core import progress

if TYPE_CHECKING:
    from snapshot.report.reports import CheckReport, DiffReport


def print_report(report: DiffReport | CheckReport, output_format: Format) -> int:
    """Print the report, and return its exit code."""
    from snapshot.report.rendering import render, write

    write(report, output_format.value, sys.stdout)
    # One run gives the annotations and the job summary, since capturing twice would build every model twice.
    if output_format is Format.github and (summary := os.environ.get("GITHUB_STEP_SUMMARY")):
        try:
            with open(summary, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(render(report, "markdown") + "\n")
        except OSError as error:
            progress.notice(f"the job summary cannot be written: {error}")
    return report.exit_code
