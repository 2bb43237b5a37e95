"""What a rank would hold after a plan is carried out, as a mapping that makes each tensor when it is asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from snapshot.sync.applying import SourceReader, arrays_of
from snapshot.sync.plan import Plan
from snapshot.tensors.data import Array


class Converted(Mapping[str, Array]):
    def __init__(self, plan: Plan, tensors: Mapping[str, Any], rank: int) -> None:
        self._plan, self._tensors, self._rank = plan, tensors, rank
        whole = [supply for supply in plan.of_rank(rank) if supply.route and not supply.gap]
        self._supplies = {supply.key: supply for supply in whole}
        self._supplies |= {supply.role.scale_key: supply for supply in whole if supply.role and supply.role.scale_key}
        self._last: dict[str, Array] = {}  # a weight and its scale are made together

    def __getitem__(self, key: str) -> Array:
        if key not in self._last:
            reader = SourceReader(self._plan, self._tensors)
            self._last = dict(arrays_of(self._plan, self._supplies[key], self._rank, reader))
        return self._last[key]

    def __contains__(self, key: object) -> bool:
        return key in self._supplies

    def __iter__(self) -> Iterator[str]:
        return iter(self._supplies)

    def __len__(self) -> int:
        return len(self._supplies)
