"""Plain text in aligned columns."""

from __future__ import annotations

from collections.abc import Sequence

from snapshot.core.progress import printable


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def align(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [(indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]
