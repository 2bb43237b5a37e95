"""The reports that callers get: a result that has been judged, and that prints as text."""

from __future__ import annotations

from snapshot.compare.verdict import JudgedDiff
from snapshot.report.rendering import render
from snapshot.rules.verdict import JudgedCheck


class DiffReport(JudgedDiff):
    def __str__(self) -> str:
        return render(self, "text")


class CheckReport(JudgedCheck):
    def __str__(self) -> str:
        return render(self, "text")
