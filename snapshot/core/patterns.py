"""Layer and expert indices in names: templates, folding, and the order in which people count."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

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


@lru_cache(maxsize=4096)  # every layer of a rank lists the same ids
def _runs(text: str) -> tuple[tuple[int, int, int, int], ...]:
    runs = []
    for part in text.split(","):
        match = _RUN.fullmatch(part)
        if match is None:
            raise ValueError(f"{part[:40]!r} is not a range such as 0..7")
        first, last, repeats, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1), int(match[4] or 0)
        if last < first or repeats == 0:
            raise ValueError(f"the range {part} is empty")
        runs.append((first, last, repeats, step))
    return tuple(runs)


@lru_cache(maxsize=4096)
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


def parse_ranks(text: str | None, world_size: int) -> Sequence[int]:
    """The ranks that a stored "ranks" field lists, or all of them if it is absent."""
    if text is None:
        return range(world_size)
    if count_ids(text) > world_size or max(ranks := parse_ids(text)) >= world_size:
        raise ValueError(f"a row is on ranks {text}, but there are {world_size}")
    return ranks


# A whole segment of digits, without leading zeros, so that int() and str() give it back unchanged.
# It starts with a digit, and looks behind afterwards, because the engine then skips to digits far faster.
_INDEX = re.compile(r"([0-9](?<![^.].)(?:(?<!0)[0-9]{1,17})?)(?![^.])", re.DOTALL)
_DIGITS = re.compile(r"([0-9]{1,18})")
_REPEATED_RUN = re.compile(r"([0-9]+)(?:\.\.([0-9]+))? x([0-9]+) \+([0-9]+)")

Template = tuple[str, ...]
Indices = tuple[str, ...]


class Pattern(NamedTuple):
    text: str  # such as `layers.{0..4,6}.norm.weight`
    size: int  # how many names it stands for
    first: str  # the first of them


def split_indices(name: str) -> tuple[Template, tuple[int, ...]]:
    """`a.3.b.7.w` gives the text around its indices, `("a.", ".b.", ".w")`, and the indices, `(3, 7)`."""
    parts = _INDEX.split(name)
    return tuple(parts[::2]), tuple(map(int, parts[1::2]))


def split_names(names: Iterable[str]) -> Iterable[tuple[str, ...]]:
    """Each name as text and indices in turn: `[::2]` is its template, and `[1::2]` its indices."""
    return map(tuple, map(_INDEX.split, names))


def by_template(names: Collection[str]) -> dict[Template, dict[Indices, str]]:
    groups: dict[Template, dict[Indices, str]] = defaultdict(dict)
    for name, parts in zip(names, split_names(names), strict=True):
        groups[parts[::2]][parts[1::2]] = name
    return dict(groups)


def fill(template: Template, indices: Iterable[str]) -> str:
    return template[0] + "".join(index + text for index, text in zip(indices, template[1:], strict=True))


def natural_key(name: str) -> list[str | int]:
    """A sort key under which `layers.2` comes before `layers.10`."""
    return [int(part) if position % 2 else part for position, part in enumerate(_DIGITS.split(name))]


def fold(names: Collection[str]) -> list[Pattern]:
    """Patterns that stand for exactly these names, in natural order."""
    patterns = [pattern for template, group in by_template(names).items() for pattern in fold_template(template, group)]
    return sorted(patterns, key=lambda pattern: natural_key(pattern.first))


def fold_template(template: Template, indices: Collection[Indices]) -> list[Pattern]:
    patterns = []
    for box in _boxes(indices, len(template) - 1):
        size = math.prod(map(len, box))
        texts = (f"{{{show_ids(ids)}}}" if len(ids) > 1 else str(ids[0]) for ids in box)
        patterns.append(Pattern(fill(template, texts), size, fill(template, (str(ids[0]) for ids in box))))
    return patterns


def _boxes(indices: Collection[Indices], width: int) -> list[tuple[list[int], ...]]:
    """The indices as products of id lists: layers that have the same experts go together."""
    if width == 0:
        return [()]
    if width == 1:
        return [(sorted(int(index) for (index,) in indices),)]
    rests: dict[str, list[Indices]] = defaultdict(list)
    for index in indices:
        rests[index[0]].append(index[1:])
    firsts: dict[frozenset[Indices], list[int]] = defaultdict(list)
    for first, rest in rests.items():
        firsts[frozenset(rest)].append(int(first))
    return [(sorted(ids), *box) for rest, ids in firsts.items() for box in _boxes(rest, width - 1)]


def show_ids(ids: Iterable[int]) -> str:
    """`0..4,6`, and `1,3,...,27` for an even stride."""

    def spelled(match: re.Match[str]) -> str:
        repeats, step = int(match[3]), int(match[4])
        runs = [
            "..".join(str(int(end) + repeat * step) for end in match.group(1, 2) if end)
            for repeat in (range(repeats) if repeats <= 4 else (0, 1, repeats - 1))
        ]
        return ",".join(runs if repeats <= 4 else [*runs[:2], "...", runs[2]])

    return _REPEATED_RUN.sub(spelled, format_ids(sorted(ids)))
