"""A document as lines of text: plain for a pipe, and wrapped and in colour for a terminal."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, TextIO

from snapshot.core.progress import one_line
from snapshot.report.document import TO_DO, VERDICTS, Document, Fact, Group, Section, condensed
from snapshot.report.folding import END, NEW, OLD, unmarked

ACCEPT = "If the change is intended, accept it:"
_LABEL_WIDTH = 10
_STATUS_STYLES = {"passed": "bold green", "failed": "bold red", "could not tell": "bold yellow", "skipped": "bold dim"}
_FACT_STYLES = {"error": "bold red", "cause": "bold cyan", TO_DO: "bold cyan"}
_LABELS_ABOVE = ("baselines", "cause", "context")  # the other facts follow the groups
_MARKED = re.compile(f"([{OLD}{NEW}])([^{END}]*){END}")
_NARROWEST = 30


class Line(NamedTuple):
    """A line's lead, such as a label or a count, and its body, which a terminal wraps beside the lead."""

    lead: str = ""
    body: str = ""
    lead_style: str = ""
    body_style: str = ""

    def __str__(self) -> str:
        return unmarked(self.lead + self.body).rstrip()


def to_text(document: Document) -> str:
    return "\n".join(map(str, document_lines(document)))


def document_lines(document: Document) -> Iterator[Line]:
    """The verdict comes first. It stands for the title of a report's only section."""
    yield _verdict_line(document.status, document.headline)
    is_single = len(document.sections) == 1
    document = condensed(document)
    if is_single:
        yield from section_lines(document.sections[0])
    else:
        for section in document.sections:
            yield from (Line(), _verdict_line(section.status, section.headline), *section_lines(section))
    if document.facts and not is_single:
        yield Line()
    yield from fact_lines(document.facts)
    if document.next_steps:
        yield from (Line(), Line(body=ACCEPT), *_paste_lines(document.next_steps, 2))


def _verdict_line(status: str, headline: str) -> Line:
    return Line(f"{VERDICTS[status]}: ", headline, _STATUS_STYLES[status])


def section_lines(section: Section) -> Iterator[Line]:
    yield from fact_lines(fact for fact in section.facts if fact.label in _LABELS_ABOVE)
    for remedy, groups in groupby(section.groups, attrgetter("remedy")):
        for group in groups:
            yield from _group_lines(group)
        if remedy:
            yield from fact_lines([Fact(TO_DO, remedy)])
    below = [fact for fact in section.facts if fact.label not in _LABELS_ABOVE]
    if section.groups and below:
        yield Line()
    yield from fact_lines(below)


def fact_lines(facts: Iterable[Fact]) -> Iterator[Line]:
    for label, text in facts:
        for line in text.split("\n"):
            yield Line(label.ljust(_LABEL_WIDTH), line, _FACT_STYLES.get(label, "dim"))


def _paste_lines(lines: Iterable[str], indent: int) -> Iterator[Line]:
    """All lead and no body, since what is wrapped cannot be copied."""
    return (Line(" " * indent + line, lead_style="cyan") for line in lines)


def _group_lines(group: Group) -> Iterator[Line]:
    yield Line()
    yield Line(f"{group.label} ".ljust(_LABEL_WIDTH), group.heading, "bold red" if group.fails else "bold yellow")
    for item in group.items:
        for size, text in item.rows:
            count = "|" if size is None else f"{size:,}"
            yield Line(f"{count:>{_LABEL_WIDTH - 2}}  ", text, "dim")
        for note in item.notes:
            yield Line("|  ".rjust(_LABEL_WIDTH), note, "dim", "cyan")
        yield from _paste_lines(item.paste, _LABEL_WIDTH)


def align(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def terminal_width(stream: TextIO) -> int | None:
    return shutil.get_terminal_size().columns if stream.isatty() else None


def print_lines(lines: Iterable[Line], stream: TextIO) -> None:
    """Plain for a pipe. On a terminal in colour, with each body wrapped beside its lead."""
    if not stream.isatty():
        stream.writelines(f"{line}\n" for line in lines)
        return
    from rich.console import Console
    from rich.text import Text

    # rich keeps bold and dim under NO_COLOR, but a user who sets it wants no escape codes at all.
    console = Console(file=stream, highlight=False, color_system=None if os.environ.get("NO_COLOR") else "auto")
    for line in lines:
        body = line.body.encode(console.encoding, "backslashreplace").decode(console.encoding)
        plain, *rest = _MARKED.split(body)
        text, lead = Text(plain, line.body_style), Text(line.lead, line.lead_style)
        for mark, changed, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            text.append(changed, "bold red" if mark == OLD else "bold green").append(after)
        for part in text.wrap(console, max(console.width - lead.cell_len, _NARROWEST)):
            part.rstrip()
            console.print(Text.assemble(lead, part), soft_wrap=True)
            lead = Text(" " * lead.cell_len)
