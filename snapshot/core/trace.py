"""What an engine's own loader did with the tensors that it was fed: the plan of an engine that has no mapping."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Literal, NamedTuple

from snapshot.core.copies import Box, Copy

if TYPE_CHECKING:
    from snapshot.core.manifest import Parameter, TrainingNames

Origin = Literal["transformers", "trainer"]


class Write(NamedTuple):
    """The same box of each of `names` goes into one tensor. Several names are a stack of experts."""

    names: tuple[str, ...]
    source: Box
    target: Box  # of all the names together: several lie one after another along its first axis, one row each
    transpose: bool = False

    def targets(self) -> Iterator[tuple[str, Box]]:
        if len(self.names) == 1:
            yield self.names[0], self.target
        else:
            for row, name in enumerate(self.names, self.target[0][0]):
                yield name, ((row, row + 1), *self.target[1:])


@dataclass(frozen=True)
class Trace:
    """One rank's. All ranks were fed the same. A tensor with several keys stands under one of them."""

    fed: Mapping[str, Parameter]  # the shape and dtype of each training name
    origin: Origin = field(compare=False)  # the names that transformers saves for the config, or a trainer's
    writes: Mapping[str, tuple[Write, ...]]  # no two of one key overlap
    zeroed: Mapping[str, tuple[Box, ...]] = field(default_factory=dict)  # such as the padding of a vocabulary
    never_loaded: frozenset[str] = frozenset()  # keys that the engine fills itself, such as attention scales
    rejected: Mapping[str, str] = field(default_factory=dict)  # training name -> the loader's error
    # What the tracer could not follow, with the operation. Nothing is known of these.
    unclear_keys: Mapping[str, str] = field(default_factory=dict)
    unclear_names: Mapping[str, str] = field(default_factory=dict)

    def copies(self, rank: int, key: str) -> list[Copy]:
        return [
            Copy(rank, key, target, name, write.source, write.transpose)
            for write in self.writes.get(key, ())
            for name, target in write.targets()
        ]

    def mapping(self) -> dict[str, TrainingNames]:
        names = {key: _names(writes) for key, writes in self.writes.items()}
        return {key: found[0] if len(found) == 1 else found for key, found in names.items()}


def stacked(writes: Iterable[Write]) -> tuple[Write, ...]:
    """Writes of one name each, in an order that does not depend on the loader's, with each stack as one."""
    runs: list[list[Write]] = []
    for write in sorted(writes, key=lambda write: (write.target[1:], write.target)):
        if runs and _follows(write, runs[-1][-1]):
            runs[-1].append(write)
        else:
            runs.append([write])
    return tuple(run[0] if len(run) == 1 else _stack(run) for run in runs)


def _follows(write: Write, last: Write) -> bool:
    row = last.target[0][0]
    return (
        (last.target[0], write.target[0]) == ((row, row + 1), (row + 1, row + 2))
        and (write.target[1:], write.source, write.transpose) == (last.target[1:], last.source, last.transpose)
        and write.names != last.names
    )


def _stack(run: Sequence[Write]) -> Write:
    first, last = run[0].target, run[-1].target
    return run[0]._replace(names=tuple(write.names[0] for write in run), target=((first[0][0], last[0][1]), *first[1:]))


def _names(writes: Iterable[Write]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(chain.from_iterable(write.names for write in writes)))
