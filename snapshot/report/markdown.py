"""A document as Markdown for a pull request. Names appear only as code, so they cannot become markup."""

from __future__ import annotations

import re
from collections.abc import Sequence

from snapshot.report.document import VERDICTS, Document, Section, condensed
from snapshot.report.text import ACCEPT, fact_lines, section_lines

# GitHub takes 65,536 characters in a comment. Bytes are counted here, which are never fewer.
MAX_BYTES = 64_000
_LONGEST_LINE = 2_000
_SMALLEST_SHARE = 1_000
_WHOLE = "The text and JSON formats have all of it."


def to_markdown(document: Document) -> str:
    is_single = len(document.sections) == 1
    document = condensed(document)
    head = f"### {VERDICTS[document.status]}: {_code(document.headline)}"
    tail = _block([str(line) for line in fact_lines(document.facts)], MAX_BYTES // 10)
    if document.next_steps:
        tail += [ACCEPT, *_block(document.next_steps, MAX_BYTES // 10)]
    room = MAX_BYTES - _size("\n\n".join([head, *tail]))
    body = _details(document.sections[0], room) if is_single else _sections(document.sections, room)
    return "\n\n".join([head, *body, *tail])


def _sections(sections: Sequence[Section], room: int) -> list[str]:
    """What fails is never left out for what passes, and the short sections leave their room to the long ones."""
    whole = [_section(section, room) for section in sections]
    if sum(_size(text) + 2 for text in whole) <= room:
        return whole
    by_urgency = sorted(range(len(sections)), key=lambda place: sections[place].status in ("passed", "skipped"))
    kept = sorted(by_urgency[: room // _SMALLEST_SHARE], key=lambda place: len(whole[place]))
    texts = {}
    for done, place in enumerate(kept):
        texts[place] = _section(sections[place], room // (len(kept) - done))
        room -= _size(texts[place]) + 2
    left_out = len(sections) - len(kept)
    note = [f"{left_out:,} more comparisons are left out, for length. {_WHOLE}"] if left_out else []
    return [texts[place] for place in sorted(texts)] + note


def _section(section: Section, room: int) -> str:
    heading = f"**{VERDICTS[section.status]}** {_code(section.headline)}"
    return "\n\n".join([heading, *_details(section, room - _size(heading))])


def _details(section: Section, room: int) -> list[str]:
    lines = [str(line) for line in section_lines(section)]
    return _block(lines[1:] if lines[:1] == [""] else lines, room)


def _code(title: str) -> str:
    if _size(title) > _SMALLEST_SHARE // 2:
        title = f"{title[:50]} ... {title[-50:]}"
    ticks = _backticks(title, 1)
    return f"{ticks} {title} {ticks}"


def _block(lines: Sequence[str], room: int) -> list[str]:
    kept: list[str] = []
    used = 200  # for the note of what is left out
    fence = "```"
    for line in lines:
        if len(line) > _LONGEST_LINE:
            line = f"{line[:_LONGEST_LINE]}... ({len(line) - _LONGEST_LINE:,} more characters are left out)"
        wider = max(fence, _backticks(line, 3))
        used += _size(line) + 1
        if used + 2 * len(wider) > room:
            break
        kept.append(line)
        fence = wider
    parts = ["\n".join([f"{fence}text", *kept, fence])] if kept else []
    if len(kept) < len(lines):
        parts.append(f"{len(lines) - len(kept):,} more lines are left out, for length. {_WHOLE}")
    return parts


def _backticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def _size(text: str) -> int:
    return len(text.encode())
