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
CPU_LAYOUT = "this is the layout of vLLM's CPU platform before post-processing; it has not been compared with a GPU's"
CUDA_LAYOUT = "this is the layout of vLLM's CUDA platform for an H100 before post-processing, built without a GPU"
# How a note on the platform begins. Stored manifests word the second half of the CPU's in more than one way.
PLATFORM_NOTES = (CPU_LAYOUT.partition(";")[0], CUDA_LAYOUT)
TRACED_NAMES = "the names that were traced are "


class Write(NamedTuple):
    """The same box of each of `names` goes into one tensor. Several names are a stack of experts."""

    names: tuple[str, ...]
    source: Box
    target: Box  # of all the names together: several lie one after another along its first axis, one row each
    transpose: bool = False
    saved_as: str = ""  # the first name in a checkpoint, where `names` are a trainer's own; it tells gate from up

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
    # Of a live engine only: the keys that it quantizes anew after loading, with their blocks.
    requantized: Mapping[str, tuple[int, int]] = field(default_factory=dict)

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
        run = runs[-1] if runs else []
        one_name = {write.names == run[-1].names, *(other.names == run[0].names for other in run[1:2])} if run else ()
        if len(one_name) == 1 and _follows(write, run[-1]):  # a run is of one name throughout, or of several
            run.append(write)
        else:
            runs.append([write])
    return tuple(run[0] if len(run) == 1 else _stack(run) for run in runs)


def _follows(write: Write, last: Write) -> bool:
    """The next expert of a stack: the same box of another name, or the next row of a name that is a stack itself."""
    if not (_next_row(write.target, last.target) and write.transpose == last.transpose):
        return False
    if write.names == last.names:
        return len(write.source) > 2 and _next_row(write.source, last.source)
    return write.source == last.source


def _next_row(box: Box, last: Box) -> bool:
    row = last[0][0]
    return (last[0], box[0], box[1:]) == ((row, row + 1), (row + 1, row + 2), last[1:])


def _stack(run: Sequence[Write]) -> Write:
    def spanning(first: Box, last: Box) -> Box:
        return ((first[0][0], last[0][1]), *first[1:])

    first, last = run[0], run[-1]
    if first.names == run[1].names:
        return first._replace(source=spanning(first.source, last.source), target=spanning(first.target, last.target))
    return first._replace(names=tuple(write.names[0] for write in run), target=spanning(first.target, last.target))


def _names(writes: Iterable[Write]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(chain.from_iterable(write.names for write in writes)))
