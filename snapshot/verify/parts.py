"""The parts of a rollout model that get a checksum each: every expert and section of every rank's tensors.

They are numbered, and ranks that are sent the same values share their numbers.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from snapshot.core.copies import Box, Copy, common_box, full_box, with_side, with_target
from snapshot.core.manifest import Shape
from snapshot.planning.plan import Plan, Target
from snapshot.planning.route import PADDING, Section
from snapshot.planning.steps import Quantize
from snapshot.verify.sums import coverage
from snapshot.weights.numbers import Array


class Grid(NamedTuple):
    """How one tensor falls into parts: by expert, and then by section."""

    shape: Shape
    experts: int = 0  # 0 unless it is a stack
    axis: int = 0
    sections: tuple[Section, ...] = ()

    def locate(self, index: int) -> tuple[int | None, str]:
        """A part's position in the stack, and the name of its section."""
        position, section = divmod(index, len(self.sections) or 1)
        return position if self.experts else None, self.sections[section].name if self.sections else ""

    def split(self, copy: Copy) -> Iterator[tuple[int, Copy]]:
        """The copy, cut at the borders of the parts, each piece with the index of its part."""
        boxes, width = boxes_of(self), len(self.sections) or 1
        first, last = copy.target[0] if self.experts else (0, 1)
        for index in range(first * width, last * width):
            if (common := common_box(copy.target, boxes[index])) is not None:
                yield index, with_target(copy, common)


@cache  # every layer has the same
def boxes_of(grid: Grid) -> list[Box]:
    full = full_box(grid.shape)
    experts = [with_side(full, 0, position, position + 1) for position in range(grid.experts)] or [full]
    if not grid.sections:
        return experts
    return [with_side(box, grid.axis, start, stop) for box in experts for _, start, stop in grid.sections]


@cache
def _coverage_and_padding(grid: Grid) -> tuple[Array, Array]:
    boxes = boxes_of(grid)
    is_padding = [grid.locate(index)[1] == PADDING for index in range(len(boxes))]
    return np.array(list(map(coverage, boxes)), np.uint64), np.array(is_padding)


class Entry(NamedTuple):
    """One tensor, on the ranks that are sent the same values for it."""

    key: str
    ranks: list[int]
    first: int  # the number of its first part
    grid: Grid
    shape: Shape  # as it is stored
    dtype: str
    quantize: Quantize | None
    is_summed: bool


class RankParts(NamedTuple):
    entries: list[Entry]
    numbers: Array  # of all their parts, in order
    starts: Array  # where each entry's parts start among those


class Parts:
    def __init__(self, plan: Plan) -> None:
        """A key that the plan has no target for is one part."""
        self.entries: list[Entry] = []
        self.count = 0
        self._by_rank: dict[int, list[Entry]] = defaultdict(list)
        self._arrays: dict[int, RankParts] = {}
        for key in sorted(plan.manifest.variants):
            for index, (parameter, _, ranks) in enumerate(plan.manifest.variants[key]):
                is_planned = key in plan.targets
                target = plan.targets[key][index] if is_planned else Target(key, ranks, parameter)
                route, is_summed = target.route, target.resolved_route is not None or not is_planned
                stored = parameter.shape or (), target.dtype, target.step(Quantize), is_summed
                peers: dict[int, list[int]] = defaultdict(list)
                for rank in ranks:
                    peers[route.first_peer(rank) if route else rank].append(rank)
                for alike in peers.values():
                    grid = Grid(parameter.shape or ())
                    if route:
                        grid = Grid(route.shape, route.shape[0] if route.stacked else 0, *route.sections(alike[0]))
                    self._add(Entry(key, alike, self.count, grid, *stored))
        of_entries = [_coverage_and_padding(entry.grid) for entry in self.entries]
        self.coverage, self.is_padding = map(np.concatenate, zip(*of_entries, strict=True))

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.entries).encode()).hexdigest()

    @cached_property
    def by_key(self) -> dict[str, list[Entry]]:
        return {key: list(entries) for key, entries in groupby(self.entries, lambda entry: entry.key)}

    def _add(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.count += len(boxes_of(entry.grid))
        for rank in entry.ranks:
            self._by_rank[rank].append(entry)

    def of_rank(self, rank: int) -> RankParts:
        if rank not in self._arrays:
            entries = self._by_rank[rank]
            counts = np.array([len(boxes_of(entry.grid)) for entry in entries], int)
            starts = np.cumsum(counts) - counts
            shifts = np.array([entry.first for entry in entries], int) - starts
            self._arrays[rank] = RankParts(entries, np.arange(counts.sum()) + shifts.repeat(counts), starts)
        return self._arrays[rank]

    def add_up(self, numbers: Array, coverage: Array, values: Array) -> tuple[Array, Array, Array]:
        """The arguments have a row for each share that a process has in a part. Replicas count once.

        For each part, this gives the total of the values, and whether the shares cover it. For each share, it gives
        the row of its first replica.
        """
        # Replicas cover the same elements of the same part.
        shards = coverage + numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        _, firsts, replica_of = np.unique(shards, return_index=True, return_inverse=True)
        totals, covered = np.zeros((self.count, *values.shape[1:]), values.dtype), np.zeros(self.count, np.uint64)
        np.add.at(totals, numbers[firsts], values[firsts])
        np.add.at(covered, numbers[firsts], coverage[firsts])
        return totals, covered == self.coverage, firsts[replica_of]
