"""A report as a person reads it, before any format. All its text is escaped already, so it has no control codes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from snapshot.core.manifest import particular
from snapshot.core.progress import one_line, printable
from snapshot.core.trace import PLATFORM_NOTES, TRACED_NAMES
from snapshot.core.verdict import Judged
from snapshot.report.folding import Row, unmarked

Status = Literal["passed", "failed", "could not tell", "skipped"]
STATUS_OF_EXIT_CODE: tuple[Status, ...] = ("passed", "failed", "could not tell")
VERDICTS = {"passed": "PASS", "failed": "FAIL", "could not tell": "INCONCLUSIVE", "skipped": "SKIP"}
TO_DO = "to do"
PREDICTED = "the layout is predicted from the config, not captured from a model that FastDeploy built"


class Fact(NamedTuple):
    label: str
    text: str


def labelled(label: str, texts: Iterable[str]) -> list[Fact]:
    """Only an error keeps its line breaks, since it may quote an engine's log."""
    return [Fact(label, printable(text) if label == "error" else one_line(text)) for text in texts]


class Listing(NamedTuple):
    """Keys to which the same thing happened."""

    rows: Sequence[Row]
    notes: Sequence[str]
    key: str  # the first, to find the place in a file
    paste: Sequence[str] = ()  # lines to copy, which no format wraps

    @property
    def plain_lines(self) -> list[str]:
        return [*(unmarked(row.text) for row in self.rows), *self.notes, *self.paste]


class Group(NamedTuple):
    """The items of one kind and impact, or one finding."""

    label: str
    heading: str
    fails: bool
    items: Sequence[Listing]
    remedy: str = ""


@dataclass
class Section:
    """One comparison, or one check."""

    sides: tuple[str, ...]  # what was checked, or a comparison's old and new name
    summary: str
    status: Status
    facts: list[Fact] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    file: Path | None = None
    changed: str = ""  # a comparison's count of each kind of change

    @property
    def title(self) -> str:
        return " -> ".join(self.sides)

    @property
    def headline(self) -> str:
        return f"{self.title}: {self.summary}"

    @property
    def fails_as_a_whole(self) -> bool:
        """It fails, and no group says why."""
        return self.status == "failed" and not any(group.fails for group in self.groups)


class Document(NamedTuple):
    command: str
    sections: Sequence[Section]
    facts: Sequence[Fact]
    status: Status
    headline: str  # what follows the verdict on the first line
    next_steps: Sequence[str] = ()  # commands to run

    @property
    def verdict_line(self) -> str:
        return f"{VERDICTS[self.status]}: {self.headline}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def tensors_on_ranks(tensors: int, ranks: int) -> str:
    return counted(tensors, "tensor") + (f" on {ranks:,} ranks" if ranks > 1 else "")


def marked(name: str, predicted: bool) -> str:
    return f"{one_line(name)} (predicted)" if predicted else one_line(name)


def relevant_notices(notices: Iterable[str], *, platform: bool, names: bool) -> list[str]:
    """A trace's notes on its platform and its names are shown only where they bear on the result. JSON has them all."""
    shown = []
    for notice in particular(notices):
        if notice.startswith(PLATFORM_NOTES):
            if platform:
                shown.append(notice.replace("this is", "the manifest has", 1))  # a live model may have another
        elif names or not notice.startswith(TRACED_NAMES):
            shown.append(notice)
    return shown


def overall_headline(sections: Sequence[Section], subject: str) -> str:
    if len(sections) == 1:
        return sections[0].headline
    counts = Counter(section.status.replace("could not tell", "inconclusive") for section in sections)
    tally = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    if counts["skipped"] == len(sections):
        tally = "all were skipped, so nothing was compared"
    return f"{len(sections)} {subject}: {tally}"


def condensed(document: Document) -> Document:
    """An upgrade is read once: baselines with the same changes share a section, and what repeats is said once."""
    if len(document.sections) < 2:
        return document
    compared = [section for section in document.sections if section.status != "skipped"]
    counts = Counter(fact for section in compared for fact in dict.fromkeys(section.facts))
    repeated = [fact for fact, count in counts.items() if count > 1 and fact.label in ("notice", "error")]
    alike: dict[object, list[Section]] = defaultdict(list)
    for place, section in enumerate(document.sections):
        changes = (section.status, repr(section.groups)) if section.changed else place
        alike[changes].append(replace(section, facts=[fact for fact in section.facts if fact not in repeated]))
    return document._replace(
        sections=[members[0] if len(members) == 1 else _joined(members) for members in alike.values()],
        facts=[*(_attributed(fact, compared) for fact in repeated), *document.facts],
    )


def _joined(members: list[Section]) -> Section:
    new_names = {member.sides[1] for member in members}
    names = [member.sides[0] if len(new_names) == 1 else member.title for member in members]
    sides = (f"{len(members)} baselines", *(new_names if len(new_names) == 1 else ()))
    facts = [_attributed(fact, members) for fact in dict.fromkeys(fact for member in members for fact in member.facts)]
    summaries = {member.summary for member in members}  # models of different sizes may share their changes
    summary = summaries.pop() if len(summaries) == 1 else f"{members[0].changed} in each"
    return replace(members[0], sides=sides, summary=summary, facts=[Fact("baselines", ", ".join(names)), *facts])


def _attributed(fact: Fact, sections: Sequence[Section]) -> Fact:
    """A fact that is true of only some of the baselines names them."""
    names = [section.sides[0] for section in sections if fact in section.facts]
    return fact if len(names) == len(sections) else Fact(fact.label, f"{', '.join(names)}: {fact.text}")


def declared_facts(report: Judged, shown_kinds: Container[str]) -> Iterator[Fact]:
    for declared in report.declared:
        count = report.hidden[declared]
        if not count and declared.kind not in shown_kinds and any(map(declared.holds_for, report.other_baselines)):
            continue  # it may be for another model
        effect = f"hides {count:,}" if count else "matches nothing"
        yield Fact("known", one_line(f"{declared.kind} {declared.keys} {effect}: {declared.reason}"))
