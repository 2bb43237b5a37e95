"""The formats, by name. Each is imported when it is used, since most runs need one."""

from __future__ import annotations

from importlib import import_module
from typing import TextIO

from snapshot.core.verdict import Judged
from snapshot.report.documents import document_of

_FROM_DOCUMENT = {
    "text": ("text", "to_text"),
    "markdown": ("markdown", "to_markdown"),
    "github": ("github", "to_annotations"),
    "junit": ("junit", "to_junit"),
}


def render(report: Judged, output_format: str) -> str:
    if output_format == "json":
        from snapshot.report.json_report import to_json

        return to_json(report)
    module, function = _FROM_DOCUMENT[output_format]
    return str(getattr(import_module(f"snapshot.report.{module}"), function)(document_of(report)))


def write(report: Judged, output_format: str, stream: TextIO) -> None:
    if output_format == "text" and stream.isatty():
        from snapshot.report.terminal import print_document

        print_document(document_of(report), stream)
    else:
        stream.write(render(report, output_format) + "\n")
