"""The reports that callers get: a result that has been judged, and its formats by name."""

from __future__ import annotations

from typing import TextIO

from snapshot.compare.verdict import JudgedDiff
from snapshot.core.verdict import Judged
from snapshot.report.check_document import check_document
from snapshot.report.diff_document import diff_document
from snapshot.report.document import Document
from snapshot.report.github import to_annotations
from snapshot.report.json_report import to_json
from snapshot.report.junit import to_junit
from snapshot.report.markdown import to_markdown
from snapshot.report.text import document_lines, print_lines, to_text
from snapshot.rules.verdict import JudgedCheck, JudgedChecks

_FROM_DOCUMENT = {"text": to_text, "markdown": to_markdown, "github": to_annotations, "junit": to_junit}


def document_of(report: Judged) -> Document:
    if isinstance(report, JudgedDiff):
        return diff_document(report)
    if isinstance(report, JudgedChecks):
        return check_document(report, report.checks)
    assert isinstance(report, JudgedCheck)
    return check_document(report, {report.source: report})


def render(report: Judged, output_format: str) -> str:
    return to_json(report) if output_format == "json" else _FROM_DOCUMENT[output_format](document_of(report))


def write(report: Judged, output_format: str, stream: TextIO) -> None:
    if output_format == "text":
        print_lines(document_lines(document_of(report)), stream)
    else:
        stream.write(render(report, output_format) + "\n")


class DiffReport(JudgedDiff):
    """What `snapshot.diff` found. `str()` is the text report.

    Attributes:
        ok (bool): Whether something was compared and nothing fails. `bool(report)` raises, so that nobody can write
            an `assert report` that always passes.
        exit_code (int): 0 if it passes, 1 if it fails, and 2 if it could not tell.
        changes (list[Change]): One for each key and kind of change, without those that the settings declare as known.
    """

    def __str__(self) -> str:
        return render(self, "text")


class CheckReport(JudgedCheck):
    """What `snapshot.check` or `snapshot.assert_synced` found. `str()` is the text report.

    Attributes:
        ok (bool): Whether something was compared and nothing fails. `bool(report)` raises, so that nobody can write
            an `assert report` that always passes.
        exit_code (int): 0 if it passes, 1 if it fails, and 2 if it could not tell.
        findings (list[Finding]): The errors, and then the warnings.
    """

    def __str__(self) -> str:
        return render(self, "text")
