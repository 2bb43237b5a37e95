"""A document as GitHub's workflow commands: annotations on the baseline's lines."""

from __future__ import annotations

import bisect
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from snapshot.core.errors import SnapshotError
from snapshot.core.files import read_text
from snapshot.formats.loading import is_checkpoint
from snapshot.report.document import Document, Fact, Section
from snapshot.report.folding import unmarked

_JSON_KEY = re.compile(r'(?:"key":\s*|^\s*(?="(?:[^"\\]|\\.)*":\s*"[0-9a-fA-F]{32}"))("(?:[^"\\]|\\.)*")')


def to_annotations(document: Document) -> str:
    commands = [command for section in document.sections for command in _section_commands(section)]
    conclusion = [
        document.status.capitalize() + f": {document.conclusion}" * bool(document.conclusion),
        *_fact_texts(document.facts),
        *(f"Intended? {command}" for command in document.next_steps),
    ]
    level = "notice" if document.status == "passed" else "error"
    return "\n".join([*commands, _command(level, conclusion, title=document.command)])


def _section_commands(section: Section) -> Iterator[str]:
    file = {"file": _in_workspace(section.file)} if section.file else {}
    level = {"could not tell": "error", "skipped": "warning"}.get(section.status, "notice")
    yield _command(level, [f"{section.title}: {section.summary}", *_fact_texts(section.facts)], **file)
    lines = _key_lines(section.file) if section.file and section.groups else []
    for group in section.groups:
        for item in group.items:
            message = [f"{group.label}: {group.heading}", *(unmarked(row.text) for row in item.rows), *item.notes]
            place = {"line": str(_line_of(item.key, lines))} if lines else {}
            title = f"{group.label} in {section.title}"
            yield _command("error" if group.fails else "warning", message, **file, **place, title=title)


def _fact_texts(facts: Iterable[Fact]) -> list[str]:
    return [f"{label}: {line}" for label, lines in facts for line in lines]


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


def _command(level: str, message: list[str], **properties: str) -> str:
    texts = (f"{name}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}" for name, value in properties.items())
    body = _escaped("\n".join(message))
    return f"::{level} {','.join(texts)}".rstrip() + f"::{body}"


def _escaped(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
