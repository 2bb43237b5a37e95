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

    def get(self, group: Group, inputs: Inputs, make: Callable[[list[Inputs]], Value]) -> Value:
        """A collective. `make` takes every rank's inputs, which travel only when it is called."""
        kept = self._kept[group.rank, group.size]
        unchanged = {token for token, (earlier, _) in kept.items() if earlier == inputs}
        if usable := unchanged.intersection(*group.gather(unchanged)):
            return kept[min(usable)][1]
        for token in list(kept)[: 1 - _MOST_KEPT]:
            del kept[token]
        tokens, of_ranks = zip(*group.gather((uuid.uuid4().hex, inputs)), strict=True)
        value = make(list(of_ranks))
        kept[tokens[0]] = inputs, value
        return value
