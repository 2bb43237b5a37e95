"""A document as GitHub's workflow commands: annotations on the baseline's lines."""

from __future__ import annotations

import bisect
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.files import read_text
from snapshot.formats.loading import is_checkpoint
from snapshot.report.document import TO_DO, Document, Fact, Section
from snapshot.report.text import ACCEPT

_MOST_OF_A_LEVEL = 10  # GitHub drops the rest of a step's annotations without a word
_LONGEST_MESSAGE = 4096  # the runner cuts an annotation there, counting in UTF-16 code units
_CUT_SHORT = "%0A... (cut short; the job summary has the report)"
_URGENCY = ("could not tell", "failed", "skipped", "passed")
_JSON_KEY = re.compile(r'(?:"key":\s*|^\s*(?="(?:[^"\\]|\\.)*":\s*"[0-9a-fA-F]{32}"))("(?:[^"\\]|\\.)*")')


class _Annotation(NamedTuple):
    level: str
    message: list[str]
    properties: dict[str, str]


def to_annotations(document: Document) -> str:
    """The verdict first, then what fails, and no more than GitHub shows."""
    level = "notice" if document.status == "passed" else "error"
    sections = sorted(document.sections, key=lambda section: _URGENCY.index(section.status))
    annotations = [annotation for section in sections for annotation in _section_annotations(section)]
    counts = Counter([level])
    shown = []
    for annotation in annotations:
        counts[annotation.level] += 1
        if counts[annotation.level] <= _MOST_OF_A_LEVEL:
            shown.append(annotation)
    verdict = [
        document.verdict_line,
        *(f"{ACCEPT} {command}" for command in document.next_steps),
        *_fact_texts(document.facts),
    ]
    if left_out := len(annotations) - len(shown):
        verdict.append(
            f"{left_out:,} more annotations are left out, as GitHub shows {_MOST_OF_A_LEVEL} of each level. "
            "The job summary has the report"
        )
    return "\n".join(map(_command, [_Annotation(level, verdict, {"title": document.command}), *shown]))


def _section_annotations(section: Section) -> Iterator[_Annotation]:
    file = {"file": _in_workspace(section.file)} if section.file else {}
    lines = _key_lines(section.file) if section.file and section.groups else []
    level = {"could not tell": "error", "skipped": "warning"}.get(section.status, "notice")
    level = "error" if section.fails_as_a_whole else level
    summary = _Annotation(level, [section.headline, *_fact_texts(section.facts)], file)
    if level == "error":
        yield summary
    for group in section.groups:
        remedy = [f"{TO_DO}: {group.remedy}"] if group.remedy else []
        for item in group.items:
            place = {"line": str(_line_of(item.key, lines))} if lines else {}
            yield _Annotation(
                "error" if group.fails else "warning",
                [f"{group.label}: {group.heading}", *item.plain_lines, *remedy],
                {**file, **place, "title": f"{group.label} in {section.title}"},
            )
    if level != "error":
        yield summary


def _fact_texts(facts: Iterable[Fact]) -> list[str]:
    return [f"{label}: {text}" for label, text in facts]


def _in_workspace(file: Path) -> str:
    """GitHub finds a file by its path from the repository's root, wherever the step runs."""
    root = Path(os.environ.get("GITHUB_WORKSPACE") or ".").resolve()
    return (file.resolve().relative_to(root) if file.resolve().is_relative_to(root) else file).as_posix()


def _key_lines(file: Path) -> list[tuple[str, int]]:
    """Each key in a manifest, a text baseline or a table, with its line, sorted. A checkpoint has no lines."""
    try:
        text = "" if is_checkpoint(file) else read_text(file)
    except SnapshotError:
        return []
    numbered = enumerate(text.split("\n"), 1)
    if text.lstrip().startswith("{"):
        return sorted((json.loads(match[1]), number) for number, line in numbered if (match := _JSON_KEY.search(line)))
    return sorted((line.partition(":")[0].strip(), number) for number, line in numbered if line.strip())


def _line_of(key: str, lines: list[tuple[str, int]]) -> int:
    """The key's line or, for a key that the file lacks, the line where it would stand."""
    return lines[min(bisect.bisect_left(lines, (key, 0)), len(lines) - 1)][1]


def _command(annotation: _Annotation) -> str:
    level, message, properties = annotation
    texts = (f"{name}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}" for name, value in properties.items())
    body = _within_cap(_escaped("\n".join(message)))
    return f"::{level} {','.join(texts)}".rstrip() + f"::{body}"


def _within_cap(body: str) -> str:
    """An escaped message, or as many of its lines as fit."""
    units = body.encode("utf-16-le")
    if len(units) <= 2 * _LONGEST_MESSAGE:
        return body
    start = units[: 2 * (_LONGEST_MESSAGE - len(_CUT_SHORT))].decode("utf-16-le", "ignore")
    whole_lines = start.rpartition("%0A")[0]
    return (whole_lines if len(whole_lines) > len(start) // 2 else start) + _CUT_SHORT


def _escaped(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
