"""A trace that reads from where the trainer holds each tensor that was fed, such as a stack or a fused tensor."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import NamedTuple

from snapshot.core.copies import Copy, box_at, box_shape, common_box, paired_axes, with_side, with_source
from snapshot.core.manifest import Parameter
from snapshot.core.trace import Trace, Write
from snapshot.trainers.locations import Location, Locations


class _Run(NamedTuple):
    """Neighbours among a write's names whose locations differ only by the name, or by the next row of a stack."""

    first: int
    names: tuple[str, ...]
    locations: list[tuple[Location, tuple[str, ...]]]  # of the first name, each with the trainer's names of all


def relocated(traces: Sequence[Trace], locations: Locations) -> list[Trace]:
    """All ranks' traces, as if their loader had been fed the trainer's own tensors."""
    by_name = locations.by_name
    fed: dict[str, Parameter] = {}
    for name, parameter in traces[0].fed.items():
        if name in by_name:
            fed |= {one.name: parameter._replace(shape=locations.shapes[one.name]) for one in by_name[name]}
        else:
            fed[name] = parameter

    def own(reasons: Mapping[str, str]) -> dict[str, str]:
        moved = {one.name: reason for name, reason in reasons.items() for one in by_name.get(name, ())}
        return {name: reason for name, reason in reasons.items() if name not in by_name} | moved

    runs = cache(lambda names: list(_runs(names, by_name)))

    @cache  # many ranks have the same writes
    def parts(write: Write) -> list[Write | None]:
        return [part for run in runs(write.names) for part in _parts(write, run)]

    found = []
    for trace in traces:
        moved = {key: [part for write in writes for part in parts(write)] for key, writes in trace.writes.items()}
        unclear = {key: "a reshape of what the trainer holds in parts" for key in moved if None in moved[key]}
        found.append(
            replace(
                trace,
                fed=fed,
                writes={key: tuple(filter(None, writes)) for key, writes in moved.items() if key not in unclear},
                rejected=own(trace.rejected),
                unclear_keys={**trace.unclear_keys, **unclear},
                unclear_names=own(trace.unclear_names),
            )
        )
    return found


def _runs(names: tuple[str, ...], by_name: Mapping[str, tuple[Location, ...]]) -> Iterator[_Run]:
    def pattern(row: int) -> list[Hashable]:
        return [
            (box, name, corner[0] - row, corner[1:]) if len(corner) > len(box) else (box, corner)
            for box, name, corner in by_name.get(names[row], ())
        ]

    for _, group in groupby(range(len(names)), pattern):
        rows = list(group)
        run = names[rows[0] : rows[-1] + 1]
        alike = zip(*(by_name.get(name, ()) for name in run), strict=True)
        yield _Run(rows[0], run, [(ones[0], tuple(one.name for one in ones)) for ones in alike])


def _parts(write: Write, run: _Run) -> Iterator[Write | None]:
    """None stands for a part that is no box of the rollout tensor."""
    is_stack, count = len(write.names) > 1, len(run.names)
    row = write.target[0][0] + run.first if is_stack else 0
    if not run.locations:
        yield (
            write._replace(names=run.names, target=with_side(write.target, 0, row, row + count)) if is_stack else write
        )
    first_target = with_side(write.target, 0, row, row + 1) if is_stack else write.target
    copy = Copy(0, "", first_target, "", write.source, write.transpose)
    for (box, _, corner), names in run.locations:
        if (common := common_box(write.source, box)) is None:
            continue
        if common != write.source and paired_axes(copy) is None:
            yield None
            continue
        target = with_source(copy, common).target
        start = corner[len(corner) - len(box) :]
        source = box_at((at + a - b for at, (a, _), (b, _) in zip(start, common, box, strict=True)), box_shape(common))
        if len(corner) > len(box):
            names, source = names[:1], ((corner[0], corner[0] + count), *source)
        target = with_side(target, 0, row, row + count) if is_stack else target
        yield Write(names, source, target, write.transpose, write.saved_as or run.names[0])
