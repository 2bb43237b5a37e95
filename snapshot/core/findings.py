"""What a check finds, how serious each rule is, and one finding for all the keys that share a cause."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from snapshot.core.patterns import natural_key

Level = Literal["error", "warning"]

LEVELS: dict[str, Level] = {
    "dangling-mapping": "warning",
    "unexpanded-stack": "warning",
    "unmapped-parameter": "error",
    "duplicate-source": "error",
    "expert-order": "error",
    "expert-gap": "error",
    "layer-mismatch": "error",
    "crossed-names": "error",
    "missing-on-rank": "error",
    "config-mismatch": "error",
    "missing-in-trainer": "error",
    "shape-mismatch": "error",
    "left-behind": "error",
    "partly-filled": "error",
    "rejected-by-loader": "error",
    "unused-by-rollout": "warning",
    "dtype-mismatch": "warning",
    "unreadable-by-receiver": "error",
    "never-sent": "error",
    "unknown-to-rollout": "error",
    "sent-mismatch": "error",
    "halves-swapped": "error",
    "qkv-order": "error",
    "experts-permuted": "error",
    "transposed": "error",
    "wrong-shard": "error",
    "values-differ": "error",
    "stale": "error",
    "not-checked": "warning",
}


@dataclass(frozen=True)
class Finding:
    """One problem, with every key that has it.

    Attributes:
        rule (str): The rule's id, such as "wrong-shard".
        level (str): "error" or "warning".
        keys (tuple[str, ...]): The rollout keys or, for a rule about the trainer's tensors, their names.
        message (str): What is wrong. It does not repeat the keys.
        ranks (tuple[int, ...]): The rollout ranks. It is empty if the problem is not about particular ranks.
    """

    rule: str
    keys: tuple[str, ...]
    message: str
    ranks: tuple[int, ...] = ()  # empty when the finding is not about particular ranks
    paste: tuple[str, ...] = ()  # lines to copy, such as TOML or a command, which no format wraps
    lenient: bool = False  # a warning, whatever its rule's level

    @property
    def level(self) -> Level:
        return "warning" if self.lenient else LEVELS[self.rule]


@dataclass
class Outcome:
    """What one stage of a check did."""

    findings: list[Finding] = field(default_factory=list)
    compared: int = 0  # tensors that were really compared, each key once
    conversions: dict[str, list[str]] = field(default_factory=dict)  # what a sync must do -> the keys that need it
    notices: list[str] = field(default_factory=list)
    partial: list[str] = field(default_factory=list)  # what was skipped, and `allow_partial` may excuse
    undecided: list[str] = field(default_factory=list)  # why it could not tell; nothing excuses that
    secondary: list[Finding] = field(
        default_factory=list
    )  # the other side of its errors: shown if those are all declared


class Causes:
    """Keys with the same message on the same ranks make one finding.

    One that holds on all of `rank_count` ranks names none. Without a count, each names its ranks.
    """

    def __init__(self, rank_count: int | None = None) -> None:
        self._rank_count = rank_count
        self._ranks: dict[tuple[str, str, str], set[int]] = {}

    def add(self, rule: str, message: str, key: str, ranks: Iterable[int]) -> None:
        self._ranks.setdefault((rule, message, key), set()).update(ranks)

    def findings(self) -> list[Finding]:
        keys: dict[tuple[str, str, tuple[int, ...]], list[str]] = {}
        for (rule, message, key), ranks in self._ranks.items():
            named = () if len(ranks) == self._rank_count else tuple(sorted(ranks))
            keys.setdefault((rule, message, named), []).append(key)
        return [
            Finding(rule, tuple(sorted(group, key=natural_key)), message, ranks)
            for (rule, message, ranks), group in keys.items()
        ]
