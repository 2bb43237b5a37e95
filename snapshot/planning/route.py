"""The copies that fill one rollout tensor. They are made on demand, since a large model has millions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from snapshot.core.copies import Box, Copy
from snapshot.core.manifest import Shape
from snapshot.planning.steps import Step


class Matrix(NamedTuple):
    """What is converted and compared at one time: a rank's tensor, or one expert of its stack."""

    rank: int
    position: int | None  # in the rank's stack
    expert: int | None
    copies: list[Copy]


class Section(NamedTuple):
    """A slice of a rank's tensor that a report can name, such as its k."""

    name: str
    start: int
    stop: int


PADDING = "padding"  # the name of a section that no trained value fills


class Mistake(NamedTuple):
    """A known way to get a sync wrong."""

    rule: str
    cause: str
    instead: str = ""  # what the tensor holds, where that differs from one rank or expert to the next


TRANSPOSED = Mistake("transposed", "the matrix is transposed")


def another_ranks_shard(what: str) -> Mistake:
    return Mistake("wrong-shard", "the wrong shard was sent", what)


class Route(ABC):
    """In a stack, each copy fills a part of one expert. What no copy writes is zero."""

    key: str
    shape: Shape  # on each rank, before quantization
    stacked: bool  # the first axis counts experts

    @abstractmethod
    def copies(self, rank: int) -> list[Copy]: ...

    @abstractmethod
    def steps(self) -> Iterable[Step]:
        """What the copies do to the layout."""

    @abstractmethod
    def sections(self, rank: int) -> tuple[int, tuple[Section, ...]]:
        """An axis and the sections that make it up; none for a tensor that is of one piece."""

    @abstractmethod
    def first_peer(self, rank: int) -> int:
        """The first rank that is sent the same values as this one."""

    @abstractmethod
    def slicing(self) -> Hashable:
        """Equal for two routes that shard a full tensor alike, in what their steps leave open, such as the axis."""

    @abstractmethod
    def unread(self, ranks: Iterable[int], shapes: Mapping[str, Shape]) -> Mapping[str, list[Box]]:
        """For the trainer's tensors in `shapes`, the boxes that reach none of these ranks."""

    @abstractmethod
    def wrong_copies(self, matrix: Matrix) -> Iterator[tuple[Mistake, list[Copy]]]:
        """The copies that a sender with a known mistake would make in place of the matrix's."""

    def experts(self, rank: int) -> range:
        """The experts of a rank's stack."""
        return range(self.shape[0])

    def copies_of_each_expert(self, rank: int) -> Iterator[tuple[int, list[Copy]]]:
        """For every expert that a sender could take, the copies of this rank's shard of it."""
        return ((matrix.expert, matrix.copies) for matrix in self.matrices(rank) if matrix.expert is not None)

    def copies_with_padding(self, rank: int) -> list[Copy] | None:
        """A trainer that pads its vocabulary itself may send its padding in place of zeros."""
        return None

    def pattern(self, layer: str) -> Hashable:
        """Equal for routes whose copies differ only in the name of their `layer`, where that is cheap to tell."""
        return id(self)

    def matrices(self, rank: int) -> list[Matrix]:
        if not self.stacked:
            return [Matrix(rank, None, None, self.copies(rank))]
        copies: dict[int, list[Copy]] = defaultdict(list)
        for copy in self.copies(rank):
            copies[copy.target[0][0]].append(copy)
        return [Matrix(rank, n, expert, copies[n]) for n, expert in enumerate(self.experts(rank))]
