"""What a comparison finds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

PAIRED_KINDS = ("renamed", "merged", "split")
KINDS = (
    *PAIRED_KINDS,
    *("removed", "added", "remapped", "reordered"),
    *("reshaped", "retyped", "resharded", "retied", "revalued"),
)

Impact = Literal["breaking", "compatible"]
Judgement = tuple[Impact, str]  # with the reason, for a trainer that reads the mapping at run time

NO_TENSOR: Judgement = ("compatible", "a mapping with no tensor behind it")


@dataclass(slots=True)
class Change:
    """One entry's change of one kind."""

    kind: str
    impact: Impact
    reason: str  # for the impact
    old_keys: tuple[str, ...]
    new_keys: tuple[str, ...]
    detail: str = ""  # what changed or, for keys that were paired, the evidence. The same for every layer.
    old: Any = None  # the field's value; for paired keys, the training name that they share
    new: Any = None
    ranks: tuple[int, ...] = ()  # empty unless only some ranks changed
    candidates: tuple[str, ...] = ()  # keys of the other side that may be this one, but were not paired with it


def summarize(changes: Iterable[Change]) -> str:
    counts = Counter(change.kind for change in changes)
    return ", ".join(f"{counts[kind]:,} {kind}" for kind in KINDS if counts[kind])
