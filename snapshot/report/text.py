"""A document as lines of text, for a pipe or a terminal."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from snapshot.report.document import Document, Fact, Group, Section, unmarked

_LABEL_WIDTH = 10
_STATUS_STYLES = {"passed": "bold green", "failed": "bold red", "could not tell": "bold yellow", "skipped": "bold dim"}
_FACT_STYLES = {"error": "bold red", "cause": "bold cyan"}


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
    spaced = False
    for place, section in enumerate(document.sections):
        body = list(section_lines(section))
        if place and (spaced or body):
            yield Line()
        yield title_line(section)
        yield from body
        spaced = bool(body)
    if spaced or document.facts or len(document.sections) > 1:
        yield Line()
    yield from fact_lines(document.facts)
    yield Line(document.status.capitalize(), f": {document.conclusion}" * bool(document.conclusion), _style(document))
    if document.next_steps:
        yield Line("Intended? Accept it:")
        # All lead and no body, since a command that is wrapped cannot be copied.
        yield from (Line(f"  {command}", lead_style="cyan") for command in document.next_steps)


def title_line(section: Section) -> Line:
    # A CI runner takes a line that starts with `::` for a command, and a file's name may.
    start = "./" if section.title.lstrip().startswith("::") else ""
    return Line(body=f"{start}{section.title}: {section.summary}", body_style=_style(section))


def section_lines(section: Section) -> Iterator[Line]:
    yield from fact_lines(section.before)
    for group in section.groups:
        yield Line()
        yield from _group_lines(group)
    if section.groups and section.after:
        yield Line()
    yield from fact_lines(section.after)


def fact_lines(facts: Iterable[Fact]) -> Iterator[Line]:
    for label, lines in facts:
        for line in lines:
            yield Line(label.ljust(_LABEL_WIDTH), line, _FACT_STYLES.get(label, "dim"))


def _group_lines(group: Group) -> Iterator[Line]:
    yield Line(f"{group.label} ".ljust(_LABEL_WIDTH), group.heading, "bold red" if group.fails else "bold yellow")
    for item in group.items:
        for size, text in item.rows:
            count = "|" if size is None else f"{size:,}"
            yield Line(f"{count:>{_LABEL_WIDTH - 2}}  ", text, "dim")
        for note in item.notes:
            yield Line("|  ".rjust(_LABEL_WIDTH), note, "dim", "cyan")


def _style(part: Document | Section) -> str:
    return _STATUS_STYLES[part.status]
