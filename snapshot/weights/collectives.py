"""The collectives that we need of a framework's process group."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from snapshot.weights.tensor import Tensor


class Collectives(ABC):
    rank: int
    size: int

    @abstractmethod
    def all_gather_object(self, value: Any) -> list[Any]: ...

    @abstractmethod
    def new_bucket(self, size: int) -> Tensor:
        """A vector of `size` bytes, on the device that the group's backend sends from."""

    @abstractmethod
    def all_to_all(self, sent: Tensor, sent_sizes: Sequence[int], received: Tensor, sizes: Sequence[int]) -> None:
        """Each bucket holds a run of bytes for each rank, in rank order. None go from a rank to itself."""
