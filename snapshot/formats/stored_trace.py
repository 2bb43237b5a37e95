"""The trace of a format 2 manifest: one row for each pattern of names, so that a real model's can be reviewed.

In a pattern, `{0..3}` stands for each of these ids, the last braces counting fastest, and `{{` for a brace.
A row of copies gives each of its keys, in order, an equal share of its names.
"""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain, groupby, product
from typing import Annotated, Any

import msgspec

from snapshot.core.copies import Box, box_size, overlap, show_box
from snapshot.core.manifest import Parameter, Shape, View
from snapshot.core.patterns import count_ids, format_ids, natural_key, parse_ids, parse_ranks, split_indices
from snapshot.core.trace import Origin, Trace, Write

_Patterns = str | tuple[str, ...]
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
    key: _Patterns
    target: str


class _KeyRow(_RowOfRanks):
    key: _Patterns
    why: str = ""


class _NameRow(_RowOfRanks):
    name: _Patterns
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

    def rows(field: str, table: Callable[[Trace], Iterable[tuple[str, Any]]], more: str = "why") -> list[Any]:
        return [
            {field: pattern, **ranks, **({more: value} if value is not None else {})}
            for (value, ranks), names in _alike([table(trace) for trace in traces])
            for pattern in _fold(names)
        ]

    sections = {
        "fed": [
            {"name": pattern, "shape": parameter.shape, "dtype": parameter.dtype}
            for (parameter, _), names in _alike([traces[0].fed.items()])
            for pattern in _fold(names)
        ],
        "copies": _copy_rows(traces),
        "zeroed": rows(
            "key",
            lambda trace: ((key, show_box(box)) for key, boxes in trace.zeroed.items() for box in boxes),
            "target",
        ),
        "never_loaded": rows("key", lambda trace: ((key, None) for key in trace.never_loaded)),
        "rejected": rows("name", lambda trace: trace.rejected.items()),
        "unclear_keys": rows("key", lambda trace: trace.unclear_keys.items()),
        "unclear_names": rows("name", lambda trace: trace.unclear_names.items()),
    }
    parts = [f'    "names_from": "{traces[0].origin}"']
    for section, found in sections.items():
        if found or section in ("fed", "copies"):
            lines = ",".join(f"\n      {line}" for line in sorted(map(json.dumps, found), key=natural_key))
            parts.append(f'    "{section}": [{lines}\n    ]')
    return "{\n" + ",\n".join(parts) + "\n  }"


def _on_ranks(tables: Sequence[Iterable[tuple[str, Any]]]) -> Iterator[tuple[str, Any, str]]:
    """Each name and value once, with the ranks that have it, or "" for all."""
    ranks: dict[tuple[str, Any], list[int]] = defaultdict(list)
    for rank, table in enumerate(tables):
        for item in table:
            ranks[item].append(rank)
    for (name, value), found in ranks.items():
        yield name, value, format_ids(found) if len(found) < len(tables) else ""


def _alike(tables: Sequence[Iterable[tuple[str, Any]]]) -> Iterator[tuple[tuple[Any, dict[str, str]], list[str]]]:
    groups: dict[tuple[Any, str, Hashable], list[tuple[tuple[int, ...], str]]] = defaultdict(list)
    for name, value, ranks in _on_ranks(tables):
        template, indices = split_indices(name)
        groups[value, ranks, template].append((indices, name))
    for (value, ranks, _), names in groups.items():
        yield (value, {"ranks": ranks} if ranks else {}), [name for _, name in sorted(names)]


def _copy_rows(traces: Sequence[Trace]) -> list[dict[str, Any]]:
    tables = [((key, write) for key, writes in trace.writes.items() for write in writes) for trace in traces]
    groups: dict[Hashable, list[tuple[str, Write, str]]] = defaultdict(list)
    for key, write, ranks in _on_ranks(tables):
        templates = split_indices(key)[0], split_indices(write.names[0])[0]
        groups[templates, len(write.names), write[1:], ranks].append((key, write, ranks))
    fold = cache(lambda names: patterns[0] if len(patterns := _fold(names)) == 1 else patterns)
    rows = []
    for group in groups.values():
        keys, writes, (ranks, *_) = zip(*sorted(group, key=lambda item: natural_key(item[0])), strict=True)
        row = {"key": fold(keys), "ranks": ranks, "target": show_box(writes[0].target)}
        row |= {"name": fold(tuple(chain.from_iterable(write.names for write in writes)))}
        row |= {"source": show_box(writes[0].source), "transpose": writes[0].transpose}
        rows.append({field: value for field, value in row.items() if value or field in ("target", "source")})
    return rows


def _fold(names: Sequence[str]) -> list[str]:
    """Patterns that give these names in this order."""
    patterns = []
    for template, group in groupby(map(split_indices, names), key=lambda parts: parts[0]):
        texts = [text.replace("{", "{{") for text in template]
        for lists in _products([indices for _, indices in group]):
            ids = [f"{{{format_ids(found)}}}" if len(found) > 1 else str(found[0]) for found in lists]
            patterns.append("".join(chain.from_iterable(zip(texts, [*ids, ""], strict=True))))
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

    @cache
    def expand(patterns: _Patterns) -> tuple[str, ...]:
        return tuple(chain.from_iterable(map(_expand, _each(patterns))))

    def spread(rows: Iterable[Any], field: str) -> list[list[tuple[Any, tuple[str, ...]]]]:
        found: list[list[tuple[Any, tuple[str, ...]]]] = [[] for _ in views]
        for row in rows:
            names = expand(getattr(row, field))
            for rank in parse_ranks(row.ranks, len(views)):
                found[rank].append((row, names))
        return found

    fed: dict[str, Parameter] = {}
    for row in stored.fed:
        names, before = expand(row.name), len(fed)
        fed.update(dict.fromkeys(names, Parameter(row.shape, row.dtype)))
        if len(fed) != before + len(names):
            raise ValueError(f"the trace: {row.name} is listed twice")

    @cache
    def shapes(patterns: _Patterns) -> set[Shape | None]:
        return {parameter.shape if parameter else None for parameter in set(map(fed.get, expand(patterns)))}

    def reasons(rows: list[tuple[Any, tuple[str, ...]]], known: Mapping[str, Parameter]) -> dict[str, str]:
        found = {name: row.why for row, names in rows for name in names}
        if unknown := found.keys() - known.keys():
            raise ValueError(f"the trace names {min(unknown)}, which is not in the manifest")
        return found

    sections = zip(
        *(spread(rows, "key") for rows in (stored.copies, stored.zeroed, stored.never_loaded, stored.unclear_keys)),
        *(spread(rows, "name") for rows in (stored.rejected, stored.unclear_names)),
        strict=True,
    )
    traced = []
    for (parameters, *_), (copies, zeros, never, keys, rejected, unclear) in zip(views, sections, strict=True):
        writes: dict[str, list[Write]] = defaultdict(list)
        for copy, targets in copies:
            names = expand(copy.name)
            source = _box(copy.source, shapes(copy.name), copy.name)
            target = _box(copy.target, _shapes(parameters, targets), copy.key)
            share = _share(copy, len(targets), len(names), source, target)
            for start, key in zip(range(0, len(names), share), targets, strict=True):
                writes[key].append(Write(names[start : start + share], source, target, copy.transpose))
        zeroed: dict[str, list[Box]] = defaultdict(list)
        for zero, targets in zeros:
            for key in targets:
                zeroed[key].append(_box(zero.target, _shapes(parameters, [key]), key))
        trace = Trace(
            fed,
            stored.names_from,
            {key: _in_order(key, found) for key, found in writes.items()},
            {key: tuple(sorted(boxes)) for key, boxes in zeroed.items()},
            frozenset(reasons(never, parameters)),
            reasons(rejected, fed),
            reasons(keys, parameters),
            reasons(unclear, fed),
        )
        if both := trace.never_loaded & trace.writes.keys():
            raise ValueError(f"the trace copies into {min(both)}, and says that it is never loaded")
        traced.append(View(parameters, trace.mapping(), trace))
    return traced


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

    def on_ranks(row: _RowOfRanks, items: int) -> None:
        count(items * len(parse_ranks(row.ranks, ranks)), 0)

    for fed in stored.fed:
        size(fed.name)
    for copy in stored.copies:
        target = _box(copy.target, (), copy.key)
        experts = target[0][1] - target[0][0] if len(target) == 3 else 1  # a plan has a copy for each of a stack
        on_ranks(copy, max(size(copy.key) * max(experts, 1), size(copy.name)))
    key_rows: list[_ZeroRow | _KeyRow] = [*stored.zeroed, *stored.never_loaded, *stored.unclear_keys]
    for key_row in key_rows:
        on_ranks(key_row, size(key_row.key))
    for name_row in (*stored.rejected, *stored.unclear_names):
        on_ranks(name_row, size(name_row.name))


def _each(patterns: _Patterns) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else patterns


def _expand(pattern: str) -> Iterable[str]:
    parts = _BRACES.split(pattern)
    choices = [
        list(map(str, parse_ids(part[:-1]))) if position % 2 and part != "{" else [part]
        for position, part in enumerate(parts)
    ]
    return map("".join, product(*choices))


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
