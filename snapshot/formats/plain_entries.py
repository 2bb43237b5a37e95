"""The fast path of reading a manifest. Most entries differ only in their names, so each distinct rest is checked once.

The work is done column by column, in `map` and `zip`, which takes half the time of a loop over a million entries.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import repeat
from typing import Any

from snapshot.manifest import Parameter, TrainingNames


class _Checked(dict[tuple[Any, ...], Parameter | None]):
    """The Parameter for each rest that has been seen, or None where entries with that rest are not plain."""

    def __init__(self, parse: Callable[[dict[str, Any]], Parameter | None]) -> None:
        self.parse = parse

    def __missing__(self, rest: tuple[Any, ...]) -> Parameter | None:
        field_count, key_type, names_type, shape_type, dtype, placement, shape = rest
        mapped = names_type is str
        plain = key_type is str and shape_type is list and (mapped or names_type is type(None))
        fields = {"shape": list(shape), "dtype": dtype} | ({} if placement is None else {"placement": placement})
        self[rest] = self.parse(fields) if plain and field_count == len(fields) + 1 + mapped else None
        return self[rest]


def read_plain_entries(
    batches: Iterable[list[Any]],
    parse: Callable[[dict[str, Any]], Parameter | None],
    parameters: dict[str, Parameter],
    mapping: dict[str, TrainingNames],
) -> list[Any] | None:
    """Fill the empty tables from the entries with a shape, a dtype, and at most a placement and one training name.

    Returns the other entries. At any fault or repeated key it reads none and returns None: the slow path explains.
    """
    checked = _Checked(parse)
    others: list[Any] = []
    count = 0
    with suppress(KeyError, TypeError, ValueError):
        for batch in batches:
            others += _read_batch(batch, checked, parameters, mapping)
            count += len(batch)
        unique = len(parameters) + len(others) == count
        if unique and "" not in parameters and not any(entry["key"] in parameters for entry in others):
            return others
    parameters.clear()
    mapping.clear()
    return None


def _read_batch(
    entries: list[Any], checked: _Checked, parameters: dict[str, Parameter], mapping: dict[str, TrainingNames]
) -> list[Any]:
    def column(field: str, default: Any = None) -> list[Any]:
        return list(map(dict.get, entries, repeat(field), repeat(default)))

    keys, names, shapes = column("key"), column("maps_to"), column("shape", ())
    kinds = map(len, entries), map(type, keys), map(type, names), map(type, shapes)
    rests = zip(*kinds, column("dtype"), column("placement"), map(tuple, shapes), strict=True)
    found: list[Any] = list(map(checked.__getitem__, rests))
    if all(found) and all(names):
        names = keys if names == keys else names  # most keys map to themselves, and one string will do for both
        parameters.update(zip(keys, found, strict=True))
        mapping.update(zip(keys, names, strict=True))
        return []
    for key, parameter, name in zip(keys, found, names, strict=True):
        if parameter is not None:
            parameters[key] = parameter
            if name is not None:
                mapping[key] = name
    return [entry for entry, parameter in zip(entries, found, strict=True) if parameter is None]
