"""The trace of a format 2 manifest: one row for each pattern of names, so that a real model's can be reviewed.

In a pattern, `{0..3}` stands for each of these ids, the last braces counting fastest, and `{{` for a brace.
A row of copies gives each of its keys, in order, an equal share of its names.
"""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, groupby, product
from typing import Annotated, Any

import msgspec

from snapshot.core.copies import Box, box_size, overlap, show_box
from snapshot.core.manifest import Parameter, Shape, View
from snapshot.core.patterns import count_ids, format_ids, natural_key, parse_ids, parse_ranks, split_indices
from snapshot.core.trace import Origin, Trace, Write

_Patterns = str | tuple[str, ...]
_Table = Iterable[tuple[Any, ...]]
_SECTIONS_BY_RANK = ("copies", "zeroed", "never_loaded", "rejected", "unclear_keys", "unclear_names")
_BRACES = re.compile(r"\{(\{|[^{}]*\})")
_BOX = re.compile(r"([0-9]{1,18}:[0-9]{1,18}(, [0-9]{1,18}:[0-9]{1,18})*)?")


class _RowOfRanks(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    ranks: str | None = None


class _FedRow(msgspec.Struct, forbid_unknown_fields=True):
    name: _Patterns
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    dtype: str


class _CopyRow(_RowOfRanks):
    key: _Patterns
    target: str
    name: _Patterns
    source: str
    transpose: bool = False


class _ZeroRow(_RowOfRanks):
    names: _Patterns = msgspec.field(name="key")
    target: str


class _KeyRow(_RowOfRanks):
    names: _Patterns = msgspec.field(name="key")
    why: str = ""


class _NameRow(_RowOfRanks):
    names: _Patterns = msgspec.field(name="name")
    why: str


class StoredTrace(msgspec.Struct, forbid_unknown_fields=True):
    names_from: Origin
    fed: list[_FedRow]
    copies: list[_CopyRow]
    zeroed: list[_ZeroRow] = []
    never_loaded: list[_KeyRow] = []
    rejected: list[_NameRow] = []
    unclear_keys: list[_KeyRow] = []
    unclear_names: list[_NameRow] = []


def trace_json(traces: Sequence[Trace]) -> str:
    """The value of "trace", with one row on each line."""
    fed = [(name, parameter.shape, parameter.dtype) for name, parameter in traces[0].fed.items()]
    zeroed = [[(key, show_box(box)) for key, boxes in trace.zeroed.items() for box in boxes] for trace in traces]
    sections = {
        "fed": _rows(("name", "shape", "dtype"), [fed]),
        "copies": _copy_rows(traces),
        "zeroed": _rows(("key", "target"), zeroed),
        "never_loaded": _rows(("key",), [[(key,) for key in trace.never_loaded] for trace in traces]),
        "rejected": _rows(("name", "why"), [trace.rejected.items() for trace in traces]),
        "unclear_keys": _rows(("key", "why"), [trace.unclear_keys.items() for trace in traces]),
        "unclear_names": _rows(("name", "why"), [trace.unclear_names.items() for trace in traces]),
    }
    parts = [f'    "names_from": "{traces[0].origin}"']
    for section, rows in sections.items():
        if rows or section in ("fed", "copies"):
            lines = ",".join(f"\n      {line}" for line in sorted(map(json.dumps, rows), key=natural_key))
            parts.append(f'    "{section}": [{lines}\n    ]')
    return "{\n" + ",\n".join(parts) + "\n  }"


def _on_ranks(tables: Sequence[_Table]) -> Iterator[tuple[tuple[Any, ...], dict[str, str]]]:
    """Each record of the ranks' tables once, with its "ranks" field, which is absent if all ranks have it."""
    ranks_by_record = defaultdict(list)
    for rank, table in enumerate(tables):
        for record in table:
            ranks_by_record[record].append(rank)
    for record, ranks in ranks_by_record.items():
        yield record, {"ranks": format_ids(ranks)} if len(ranks) < len(tables) else {}


def _rows(fields: tuple[str, ...], tables: Sequence[_Table]) -> list[dict[str, Any]]:
    """A record has the values of `fields`, of which the first is a name. Records that differ only there share a row."""
    groups = defaultdict(list)
    for (name, *values), ranks in _on_ranks(tables):
        template, indices = split_indices(name)
        groups[template, (*ranks.items(), *zip(fields[1:], values, strict=True))].append((indices, name))
    return [
        {fields[0]: pattern, **dict(shared)}
        for (_, shared), names in groups.items()
        for pattern in _fold([name for _, name in sorted(names)])
    ]


def _copy_rows(traces: Sequence[Trace]) -> list[dict[str, Any]]:
    tables = [((key, write) for key, writes in trace.writes.items() for write in writes) for trace in traces]
    groups = defaultdict(list)
    for (key, write), ranks in _on_ranks(tables):
        templates = split_indices(key)[0], split_indices(write.names[0])[0]
        groups[templates, len(write.names), write[1:], tuple(ranks.items())].append((key, write))
    fold = cache(lambda names: patterns[0] if len(patterns := _fold(names)) == 1 else patterns)
    rows = []
    for (*_, ranks_field), group in groups.items():
        keys, writes = zip(*sorted(group, key=lambda item: natural_key(item[0])), strict=True)
        names = tuple(chain.from_iterable(write.names for write in writes))
        row = {"key": fold(keys), **dict(ranks_field), "target": show_box(writes[0].target)}
        row |= {"name": fold(names), "source": show_box(writes[0].source)}
        rows.append(row | {"transpose": True} if writes[0].transpose else row)
    return rows


def _fold(names: Sequence[str]) -> list[str]:
    """Patterns that give these names in this order."""
    patterns = []
    for template, group in groupby(map(split_indices, names), key=lambda parts: parts[0]):
        texts = [text.replace("{", "{{") for text in template]
        for lists in _products([indices for _, indices in group]):
            braces = [f"{{{format_ids(ids)}}}" if len(ids) > 1 else str(ids[0]) for ids in lists]
            patterns.append("".join(chain.from_iterable(zip(texts, [*braces, ""], strict=True))))
    return patterns


def _products(indices: Sequence[tuple[int, ...]]) -> list[list[list[int]]]:
    if not indices[0]:
        return [[] for _ in indices]
    rests = [(first, [index[1:] for index in group]) for first, group in groupby(indices, key=lambda index: index[0])]
    products = []
    for rest, group in groupby(rests, key=lambda item: item[1]):
        firsts, inner = [first for first, _ in group], _products(rest)
        for ids in [firsts] if len(inner) == 1 else [[first] for first in firsts]:
            products += [[ids, *lists] for lists in inner]
    return products


def traced_views(stored: StoredTrace, views: Sequence[View], count: Callable[[int, int], None]) -> list[View]:
    """The views with their traces and the mapping that follows. Raises ValueError for a trace that cannot be.

    `count` is told how many names of what length are about to be made, and may refuse.
    """
    _count_expansion(stored, len(views), count)
    expand = cache(_expand)
    fed: dict[str, Parameter] = {}
    for row in stored.fed:
        names, before = expand(row.name), len(fed)
        fed.update(dict.fromkeys(names, Parameter(row.shape, row.dtype)))
        if len(fed) != before + len(names):
            raise ValueError(f"the trace: {row.name} is listed twice")
    fed_shapes = cache(lambda patterns: _shapes(fed, expand(patterns)))
    traced = []
    for view, rows in zip(views, _by_rank(stored, len(views)), strict=True):
        parameters = view.parameters
        writes: dict[str, list[Write]] = defaultdict(list)
        for copy in rows.copies:
            keys, names = expand(copy.key), expand(copy.name)
            source = _box(copy.source, fed_shapes(copy.name), copy.name)
            target = _box(copy.target, _shapes(parameters, keys), copy.key)
            share = _share(copy, len(keys), len(names), source, target)
            for start, key in zip(range(0, len(names), share), keys, strict=True):
                writes[key].append(Write(names[start : start + share], source, target, copy.transpose))
        zeroed: dict[str, list[Box]] = defaultdict(list)
        for zero in rows.zeroed:
            for key in expand(zero.names):
                zeroed[key].append(_box(zero.target, _shapes(parameters, [key]), key))
        trace = Trace(
            fed,
            stored.names_from,
            {key: _in_order(key, key_writes) for key, key_writes in writes.items()},
            {key: tuple(sorted(boxes)) for key, boxes in zeroed.items()},
            frozenset(_reasons(rows.never_loaded, expand, parameters)),
            _reasons(rows.rejected, expand, fed),
            _reasons(rows.unclear_keys, expand, parameters),
            _reasons(rows.unclear_names, expand, fed),
        )
        if both := trace.never_loaded & trace.writes.keys():
            raise ValueError(f"the trace copies into {min(both)}, and says that it is never loaded")
        traced.append(View(parameters, trace.mapping(), trace))
    return traced


def _by_rank(stored: StoredTrace, world_size: int) -> list[StoredTrace]:
    """For each rank, the rows that apply to it."""
    by_rank = [StoredTrace(stored.names_from, stored.fed, []) for _ in range(world_size)]
    for section in _SECTIONS_BY_RANK:
        for row in getattr(stored, section):
            for rank in parse_ranks(row.ranks, world_size):
                getattr(by_rank[rank], section).append(row)
    return by_rank


def _reasons(
    rows: Iterable[_KeyRow | _NameRow], expand: Callable[[_Patterns], Iterable[str]], known: Mapping[str, Parameter]
) -> dict[str, str]:
    reasons = {name: row.why for row in rows for name in expand(row.names)}
    if unknown := reasons.keys() - known.keys():
        raise ValueError(f"the trace names {min(unknown)}, which is not in the manifest")
    return reasons


def _count_expansion(stored: StoredTrace, ranks: int, count: Callable[[int, int], None]) -> None:
    """Count what the trace stands for before making any of it, so that a file past the limit is refused at once."""

    @cache  # equal patterns are expanded once, and shared
    def size(patterns: _Patterns) -> int:
        total = 0
        for pattern in _each(patterns):
            names = math.prod(count_ids(part[:-1]) for part in _BRACES.split(pattern)[1::2] if part != "{")
            count(names, len(pattern))
            total += names
        return total

    for fed in stored.fed:
        size(fed.name)
    for row in chain.from_iterable(getattr(stored, section) for section in _SECTIONS_BY_RANK):
        if isinstance(row, _CopyRow):
            target = _box(row.target, (), row.key)
            experts = target[0][1] - target[0][0] if len(target) == 3 else 1  # a plan has a copy for each of a stack
            items = max(size(row.key) * max(experts, 1), size(row.name))
        else:
            items = size(row.names)
        count(items * len(parse_ranks(row.ranks, ranks)), 0)


def _each(patterns: _Patterns) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else patterns


def _expand(patterns: _Patterns) -> tuple[str, ...]:
    names: list[str] = []
    for pattern in _each(patterns):
        choices = [
            list(map(str, parse_ids(part[:-1]))) if position % 2 and part != "{" else [part]
            for position, part in enumerate(_BRACES.split(pattern))
        ]
        names += map("".join, product(*choices))
    return tuple(names)


def _shapes(parameters: Mapping[str, Parameter], keys: Iterable[str]) -> set[Shape | None]:
    return {parameters[key].shape if key in parameters else None for key in keys}


def _box(text: str, shapes: Iterable[Shape | None], owner: _Patterns) -> Box:
    if not _BOX.fullmatch(text):
        raise ValueError(f"the trace: {text[:60]!r} is not a box such as 0:64, 0:32")
    box = tuple((int(start), int(stop)) for start, stop in re.findall(r"(\d+):(\d+)", text))
    for shape in shapes:
        if shape is None:
            raise ValueError(f"the trace names {owner}, which is not in the manifest")
        if len(shape) != len(box) or not all(
            start < stop <= end for (start, stop), end in zip(box, shape, strict=True)
        ):
            raise ValueError(f"the trace: {text} is outside {owner}, which is {list(shape)}")
    return box


def _share(copy: _CopyRow, keys: int, names: int, source: Box, target: Box) -> int:
    """How many names each key of the row takes."""
    share, rest = divmod(names, keys) if keys else (0, 0)
    rows = target[0][1] - target[0][0] if target else 0
    if (
        rest
        or share not in (1, rows)
        or share * box_size(source) != box_size(target)
        or (copy.transpose and len(source) < 2)
    ):
        raise ValueError(f"the trace: {copy.name} [{copy.source}] does not fill {copy.key} [{copy.target}]")
    return share


def _in_order(key: str, writes: list[Write]) -> tuple[Write, ...]:
    writes.sort(key=lambda write: (write.target[1:], write.target))
    if overlap(tuple(write.target for write in writes)):
        raise ValueError(f"the trace: two copies write the same part of {key}")
    return tuple(writes)
