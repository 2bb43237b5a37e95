"""A document on a terminal: in colour, wrapped, with the changed part of a name highlighted."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from snapshot.report.document import END, NEW, OLD, Document
from snapshot.report.text import Line, document_lines

_MARKED = re.compile(f"([{OLD}{NEW}])([^{END}]*){END}")
# A line may break after a blank, or after a name's dot or comma.
_PIECE = re.compile(r".+?(?: +|(?<!\.)\.(?!\.)|,(?! )|$)")
_NARROWEST = 30


def print_document(document: Document, stream: TextIO) -> None:
    # rich keeps bold and dim under NO_COLOR; who sets it wants no escape codes at all.
    console = Console(file=stream, highlight=False, color_system=None if os.environ.get("NO_COLOR") else "auto")
    for line in document_lines(document):
        for text in _wrapped(line, console.width, console.encoding):
            console.print(text, soft_wrap=True)


def _wrapped(line: Line, width: int, encoding: str) -> Iterator[Text]:
    body = _highlighted(line.body.encode(encoding, "backslashreplace").decode(encoding), line.body_style)
    room = max(width - cell_len(line.lead), _NARROWEST)
    breaks = []
    used = 0
    for piece in _PIECE.finditer(body.plain):
        if used and used + cell_len(piece[0].rstrip()) > room:
            breaks.append(piece.start())
            used = 2
        used += cell_len(piece[0])
    for place, part in enumerate(body.divide(breaks)):
        part.rstrip()
        lead = Text(" " * (len(line.lead) + 2)) if place else Text(line.lead, line.lead_style)
        yield Text.assemble(lead, part)


def _highlighted(body: str, style: str) -> Text:
    plain, *rest = _MARKED.split(body)
    text = Text(plain, style)
    for mark, part, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        text.append(part, "bold red" if mark == OLD else "bold green").append(after)
    return text
