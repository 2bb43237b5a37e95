"""A report as a person reads it, before any format. All its text is escaped already: one line, no control codes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Literal, NamedTuple

from snapshot.core.manifest import particular
from snapshot.core.progress import one_line
from snapshot.core.trace import CPU_LAYOUT, CUDA_LAYOUT, TRACED_NAMES
from snapshot.core.verdict import Judged
from snapshot.report.folding import Row

Status = Literal["passed", "failed", "could not tell", "skipped"]
STATUS_OF_EXIT_CODE: tuple[Status, ...] = ("passed", "failed", "could not tell")
VERDICTS = {"passed": "PASS", "failed": "FAIL", "could not tell": "INCONCLUSIVE", "skipped": "SKIP"}
TO_DO = "to do"
PREDICTED = "the layout is predicted from the config, not captured from a model that FastDeploy built"


class Fact(NamedTuple):
    label: str
    lines: Sequence[str]
    paste: Sequence[str] = ()  # lines to copy, which no format wraps


def fact(label: str, text: str) -> Fact:
    return Fact(label, [one_line(line) for line in text.split("\n")])


class Listing(NamedTuple):
    """Keys to which the same thing happened."""

    rows: Sequence[Row]
    notes: Sequence[str]
    key: str  # the first, to find the place in a file
    paste: Sequence[str] = ()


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

    title: str
    summary: str
    status: Status
    before: list[Fact] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    after: list[Fact] = field(default_factory=list)
    file: Path | None = None
    sides: tuple[str, ...] = ()  # a comparison's old and new name
    changed: str = ""  # a comparison's count of each kind of change

    @property
    def headline(self) -> str:
        return f"{self.title}: {self.summary}"

    @property
    def facts(self) -> list[Fact]:
        return self.before + self.after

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
        if notice.startswith((CPU_LAYOUT.partition(";")[0], CUDA_LAYOUT)):
            shown += [notice.replace("this is", "the manifest has", 1)] * platform  # a live model may have another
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
    looked_at = [section for section in document.sections if section.status != "skipped"]
    notices = [[one for one in section.after if one.label in ("notice", "error")] for section in looked_at]
    counts = Counter(line for own in notices for line in {tuple(one.lines) for one in own})
    repeated = [[one for one in own if counts[tuple(one.lines)] > 1] for own in notices]
    said_once = list(chain.from_iterable(repeated))
    alike: dict[object, list[Section]] = defaultdict(list)
    for place, section in enumerate(document.sections):
        changes = (section.status, repr(section.groups)) if section.groups and section.sides else place
        after = [one for one in section.after if one not in said_once]
        alike[changes].append(replace(section, after=after))
    names = [section.sides[0] if section.sides else section.title for section in looked_at]
    return document._replace(
        sections=[members[0] if len(members) == 1 else _joined(members) for members in alike.values()],
        facts=[*_joined_facts(names, repeated), *document.facts],
    )


def _joined(members: list[Section]) -> Section:
    new_names = {member.sides[1] for member in members}
    names = [member.sides[0] if len(new_names) == 1 else member.title for member in members]
    title = f"{len(members)} baselines" + f" -> {min(new_names)}" * (len(new_names) == 1)
    before, after = (_joined_facts(names, map(attrgetter(part), members)) for part in ("before", "after"))
    summaries = {member.summary for member in members}  # models of different sizes may share their changes
    summary = summaries.pop() if len(summaries) == 1 else f"{members[0].changed} in each"
    return replace(
        members[0], title=title, summary=summary, before=[Fact("baselines", [", ".join(names)]), *before], after=after
    )


def _joined_facts(names: list[str], facts: Iterable[list[Fact]]) -> list[Fact]:
    """Each line once. One that holds for only some of the baselines names them."""
    holders: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, own in zip(names, facts, strict=True):
        for label, line in dict.fromkeys((one.label, line) for one in own for line in one.lines):
            holders[label, line].append(name)
    return [
        Fact(label, [line if len(some) == len(names) else f"{', '.join(some)}: {line}"])
        for (label, line), some in holders.items()
    ]


def declared_facts(report: Judged, shown_kinds: Container[str]) -> Iterator[Fact]:
    for declared in report.declared:
        count = report.hidden[declared]
        if not count and declared.kind not in shown_kinds and any(map(declared.holds_for, report.other_baselines)):
            continue  # it may be for another model
        effect = f"hides {count:,}" if count else "matches nothing"
        yield fact("known", one_line(f"{declared.kind} {declared.keys} {effect}: {declared.reason}"))
