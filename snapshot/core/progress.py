"""Progress and notices. The library is silent; the commands switch these on, for standard error."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")

_shown: ContextVar[bool] = ContextVar("shown", default=False)


@contextmanager
def shown() -> Iterator[None]:
    token = _shown.set(True)
    try:
        yield
    finally:
        _shown.reset(token)


def printable(text: str) -> str:
    """The text with its control characters spelled out, line breaks apart, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def as_notice(text: str) -> str:
    """Each line has the prefix, so that no name or log line starts one and reads as a CI command."""
    return "\n".join(f"snapshot: {line}" for line in printable(text).split("\n"))


def notice(text: str) -> None:
    if _shown.get():
        print(as_notice(text), file=sys.stderr, flush=True)


def track(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """The items, with a progress bar when standard error is a terminal."""
    if not (_shown.get() and sys.stderr.isatty()):
        return items
    from rich import progress
    from rich.console import Console

    return progress.track(items, label, total=total, console=Console(stderr=True), transient=True)
