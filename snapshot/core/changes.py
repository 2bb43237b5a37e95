"""What a comparison finds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from snapshot.core.manifest import TrainingNames

PAIRED_KINDS = ("renamed", "merged", "split")
# Each kind of change, with what to do about it. A report prints that where it has no advice for the particular keys.
REMEDIES = {
    "renamed": "Use the new names wherever these tensors are sent or loaded by name.",
    "merged": "Send or load the one new tensor in place of the old ones.",
    "split": "Send or load each of the new tensors in place of the old one.",
    "removed": "Stop sending or loading these keys.",
    "added": "Send or load these keys too.",
    "remapped": "Check that the trainer has the new training names, with `snapshot check NEW --trainer PATH`.",
    "reordered": "Stack these tensors in the new order.",
    "reshaped": "Send or load these tensors in their new shape.",
    "retyped": "Cast these tensors to their new dtype.",
    "resharded": "Give each rank its new shard, which `snapshot plan` lists.",
    "retied": "Send the same values to keys that are now tied, and send untied keys separately.",
    "revalued": "If the values should be equal, check that both sides are from the same checkpoint and step.",
}
KINDS = tuple(REMEDIES)

Impact = Literal["breaking", "compatible"]
Judgement = tuple[Impact, str]  # with the reason, for a trainer that reads the mapping at run time

NO_TENSOR: Judgement = ("compatible", "only the name mapping changed, for a key that has no tensor")


@dataclass(slots=True)
class Change:
    """One kind of change to one key.

    Attributes:
        kind (str): What happened, such as "renamed" or "reshaped".
        impact (str): "breaking" or "compatible".
        old_keys (tuple[str, ...]): The keys on the old side. It is empty if the key was added.
        new_keys (tuple[str, ...]): The keys on the new side. It is empty if the key was removed.
    """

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


# In the order in which they are said.
Action = Literal[
    "stop", "rename", "send", "take", "reorder", "convert", "quantize", "cast", "scales", "settings", "unknown", "note"
]


@dataclass(slots=True)
class Step:
    """One thing that a sender must now do, for all the keys that need it."""

    action: Action
    text: str  # `{keys}` stands for the keys, and `{names}`, say, for what they have under "names"
    keys: dict[str, dict[str, TrainingNames]] = field(default_factory=dict)


def summarize(changes: Iterable[Change]) -> str:
    counts = Counter(change.kind for change in changes)
    return ", ".join(f"{counts[kind]:,} {kind}" for kind in KINDS if counts[kind])
