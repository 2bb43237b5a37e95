"""A value that all ranks of a group make together, and use again for as long as no rank's inputs have changed."""

from __future__ import annotations

import uuid
from collections import defaultdict
from collections.abc import Callable
from typing import Generic, TypeVar

from snapshot.distributed.group import Group

Inputs = TypeVar("Inputs")
Value = TypeVar("Value")
_MOST_KEPT = 2  # a job may sync a second model, such as a draft


class SharedCache(Generic[Inputs, Value]):
    def __init__(self) -> None:
        # For each rank and size that this process has had, by a token that all who made the value agreed on.
        self._kept: dict[tuple[int, int], dict[str, tuple[Inputs, Value]]] = defaultdict(dict)

    def get(self, group: Group, inputs: Inputs, make: Callable[[], Value]) -> Value:
        """A collective. The inputs stay in this process, and all ranks call `make` or none does."""
        kept = self._kept[group.rank, group.size]
        unchanged = {token for token, (earlier, _) in kept.items() if earlier == inputs}
        if usable := unchanged.intersection(*group.gather(unchanged)):
            return kept[min(usable)][1]
        for token in list(kept)[: 1 - _MOST_KEPT]:
            del kept[token]
        value = make()
        kept[group.gather(uuid.uuid4().hex)[0]] = inputs, value
        return value
