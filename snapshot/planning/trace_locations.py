"""A trace that reads from where the trainer holds each tensor that was fed, such as a stack or a fused tensor."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby

from snapshot.core.copies import with_side
from snapshot.core.manifest import Parameter
from snapshot.core.trace import Trace, Write
from snapshot.trainers.locations import Location, Locations


def relocated(traces: Sequence[Trace], locations: Locations) -> list[Trace]:
    """All ranks' traces, as if their loader had been fed the trainer's own tensors."""
    by_name = locations.by_name
    fed: dict[str, Parameter] = {}
    for name, parameter in traces[0].fed.items():
        if location := by_name.get(name):
            fed[location.name] = parameter._replace(shape=locations.shapes[location.name])
        else:
            fed[name] = parameter

    def own(reasons: Mapping[str, str]) -> dict[str, str]:
        return {by_name[name].name if name in by_name else name: reason for name, reason in reasons.items()}

    runs = cache(lambda names: list(_runs(names, by_name)))

    @cache  # many ranks have the same writes
    def parts(write: Write) -> list[Write]:
        return [_part(write, run, by_name) for run in runs(write.names)]

    return [
        replace(
            trace,
            fed=fed,
            writes={key: tuple(part for one in writes for part in parts(one)) for key, writes in trace.writes.items()},
            rejected=own(trace.rejected),
            unclear_names=own(trace.unclear_names),
        )
        for trace in traces
    ]


def _runs(names: tuple[str, ...], by_name: Mapping[str, Location]) -> Iterator[slice]:
    """Neighbours among a write's names that all stay, are all renamed, or follow each other in one stack."""

    def pattern(row: int) -> Hashable:
        location = by_name.get(names[row])
        if location is None or location.expert is None:
            return location is None
        return location._replace(expert=location.expert - row)

    for _, group in groupby(range(len(names)), pattern):
        rows = list(group)
        yield slice(rows[0], rows[-1] + 1)


def _part(write: Write, run: slice, by_name: Mapping[str, Location]) -> Write:
    names, source, target = write.names[run], write.source, write.target
    if len(write.names) > 1:
        target = with_side(target, 0, target[0][0] + run.start, target[0][0] + run.stop)
    if (first := by_name.get(names[0])) is None:
        return write._replace(names=names, target=target)
    saved_as = write.saved_as or names[0]
    if first.expert is None:
        return Write(tuple(by_name[name].name for name in names), source, target, write.transpose, saved_as)
    rows = source[0][0] + first.first_row, source[0][1] + first.first_row
    source = (first.expert, first.expert + len(names)), rows, *source[1:]
    return Write((first.name,), source, target, write.transpose, saved_as)
