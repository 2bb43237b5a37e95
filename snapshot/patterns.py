"""Layer and expert indices in names: templates, and the order in which people count."""

from __future__ import annotations

import re

# A whole segment of digits, without leading zeros, so that int() and str() give it back unchanged.
_INDEX = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,17})(?![^.])")
_DIGITS = re.compile(r"([0-9]{1,18})")

Template = tuple[str, ...]


def split_indices(name: str) -> tuple[Template, tuple[int, ...]]:
    """`a.3.b.7.w` gives the text around its indices, `("a.", ".b.", ".w")`, and the indices, `(3, 7)`."""
    parts = _INDEX.split(name)
    return tuple(parts[::2]), tuple(map(int, parts[1::2]))


def natural_key(name: str) -> list[str | int]:
    """A sort key under which `layers.2` comes before `layers.10`."""
    return [int(part) if position % 2 else part for position, part in enumerate(_DIGITS.split(name))]
