"""A manifest's entries, a few hundred at a time: they stay in the processor's cache, and the memory stays small."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

_ENTRIES = 256
_CHARACTERS = 40_000
_START, _END, _SEPARATOR = '\n  "entries": [\n', "\n  ]\n}\n", ",\n"


def in_batches(entries: list[Any]) -> Iterator[list[Any]]:
    return (entries[start : start + _ENTRIES] for start in range(0, len(entries), _ENTRIES))


def parse_in_batches(text: str) -> tuple[dict[str, Any], Iterator[list[Any]]]:
    """The document without its entries, and those. Either raises ValueError unless the text is laid out as we write.

    No JSON string holds a raw line break, so when every piece parses, the whole would have parsed to the same.
    """
    start = text.index(_START) + len(_START)
    if not text.endswith(_END):
        raise ValueError("the entries are not last")
    return json.loads(text[:start] + _END), _parsed(text, start, len(text) - len(_END))


def _parsed(text: str, start: int, end: int) -> Iterator[list[Any]]:
    while (cut := text.find(_SEPARATOR, start + _CHARACTERS, end)) >= 0:
        yield _parse(text[start:cut])
        start = cut + len(_SEPARATOR)
    yield _parse(text[start:end])


def _parse(piece: str) -> list[Any]:
    entries: list[Any] = json.loads(f"[{piece}]")
    if not entries:
        raise ValueError("a comma with no entry beside it")
    return entries
