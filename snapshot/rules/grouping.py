"""One finding for all the keys that share a cause."""

from __future__ import annotations

from collections.abc import Iterable

from snapshot.patterns import natural_key
from snapshot.rules.findings import Finding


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
