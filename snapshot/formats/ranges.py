"""Ordered lists of ids as short text: `0..31,64..95`, and `0..3 x16 +8` for a run repeated 16 times, 8 apart."""

from __future__ import annotations

import re
from collections.abc import Sequence

_NUMBER = "(0|[1-9][0-9]{0,17})"
_RUN = re.compile(rf"{_NUMBER}(?:\.\.{_NUMBER})?(?: x{_NUMBER} \+{_NUMBER})?")
_FEWEST_REPEATS = 3


def format_ids(ids: Sequence[int]) -> str:
    runs: list[list[int]] = []  # [first, length]
    for number in ids:
        if runs and sum(runs[-1]) == number:
            runs[-1][1] += 1
        else:
            runs.append([number, 1])
    parts = []
    position = 0
    while position < len(runs):
        first, length = runs[position]
        step = runs[position + 1][0] - first if position + 1 < len(runs) else 0
        repeats = 1
        while step > 0 and position + repeats < len(runs):
            if runs[position + repeats] != [first + repeats * step, length]:
                break
            repeats += 1
        text = f"{first}..{first + length - 1}" if length > 1 else str(first)
        if repeats >= _FEWEST_REPEATS:
            parts.append(f"{text} x{repeats} +{step}")
            position += repeats
        else:
            parts.append(text)
            position += 1
    return ",".join(parts)


def _runs(text: str) -> list[tuple[int, int, int, int]]:
    runs = []
    for part in text.split(","):
        match = _RUN.fullmatch(part)
        if match is None:
            raise ValueError(f"{part[:40]!r} is not a range such as 0..7")
        first, last, repeats, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1), int(match[4] or 0)
        if last < first or repeats == 0:
            raise ValueError(f"the range {part} is empty")
        runs.append((first, last, repeats, step))
    return runs


def count_ids(text: str) -> int:
    """How many ids the text stands for, without expanding it. Raises ValueError for malformed text."""
    return sum((last - first + 1) * repeats for first, last, repeats, _ in _runs(text))


def parse_ids(text: str) -> list[int]:
    """The ids in order. Hold `count_ids` against a limit first."""
    return [
        number + repeat * step
        for first, last, repeats, step in _runs(text)
        for repeat in range(repeats)
        for number in range(first, last + 1)
    ]
