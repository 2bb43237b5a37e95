"""A report as a person reads it, before any format. All its text is escaped already: one line, no control codes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from snapshot.report.columns import one_line

Status = Literal["passed", "failed", "could not tell", "skipped"]
STATUS_OF_EXIT_CODE: tuple[Status, ...] = ("passed", "failed", "could not tell")

# Marks around the old and the new part of a name. No escaped text can hold them.
OLD, NEW, END = "\x01", "\x02", "\x03"


def unmarked(text: str) -> str:
    return text.replace(OLD, "").replace(NEW, "").replace(END, "")


class Row(NamedTuple):
    size: int | None  # None for a row that continues the one above
    text: str


class Fact(NamedTuple):
    label: str
    lines: Sequence[str]


def fact(label: str, text: str) -> Fact:
    return Fact(label, [one_line(line) for line in text.split("\n")])


class Item(NamedTuple):
    """Keys to which the same thing happened."""

    rows: Sequence[Row]
    notes: Sequence[str]
    key: str  # the first, to find the place in a file


class Group(NamedTuple):
    """The items of one kind and impact, or one finding."""

    label: str
    heading: str
    fails: bool
    items: Sequence[Item]


@dataclass
class Section:
    """One comparison, or one check."""

    title: str
    summary: str
    status: Status
    before: list[Fact] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    after: list[Fact] = field(default_factory=list)
    file: Path | None = None

    @property
    def facts(self) -> list[Fact]:
        return self.before + self.after


class Document(NamedTuple):
    command: str
    sections: Sequence[Section]
    facts: Sequence[Fact]
    status: Status
    conclusion: str
    next_steps: Sequence[str] = ()  # commands to run
