"""Checks data from a file or a caller against a type, and says in plain words where and why it does not fit."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, overload

import msgspec

from snapshot.core.errors import SnapshotError

T = TypeVar("T")

_WORDS = {
    "array": "a list",
    "bool": "true or false",
    "float": "a number",
    "int": "a whole number",
    "null": "null",
    "object": "a table",
    "str": "a string",
}


@overload
def checked(value: Any, kind: type[T], where: object) -> T: ...
@overload
def checked(value: Any, kind: Any, where: object) -> Any: ...
def checked(value: Any, kind: Any, where: object) -> Any:
    """`value` as a `kind`, or a SnapshotError that reads "<where>: <path.to[0].field>: <cause>".

    Records are `msgspec.Struct`s; one with `forbid_unknown_fields=True` refuses a misspelt field.
    """
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        place, cause = _fault(value, kind, str(error))
        raise SnapshotError(": ".join(filter(None, [str(where), place.lstrip("."), cause]))) from error


def _fault(value: Any, kind: Any, message: str) -> tuple[str, str]:
    """The innermost part that does not fit, and why. msgspec's own path leaves out the keys of a table."""
    for step, part, part_kind in _parts(value, kind):
        try:
            msgspec.convert(part, part_kind)
        except msgspec.ValidationError as error:
            place, cause = _fault(part, part_kind, str(error))
            return step + place, cause
    return "", _cause(value, kind, message)


def _parts(value: Any, kind: Any) -> Iterator[tuple[str, Any, Any]]:
    for choice in _choices(kind):
        origin, arguments = get_origin(choice), get_args(choice)
        if isinstance(value, Mapping) and origin in (dict, Mapping):
            yield from ((f"[{key!r}]", part, arguments[1]) for key, part in value.items())
        elif isinstance(value, Mapping):
            yield from ((f".{name}", value[name], field) for name, field in _fields(choice).items() if name in value)
        elif isinstance(value, list | tuple) and origin in (list, tuple, set, frozenset):
            kinds = arguments if origin is tuple and ... not in arguments else arguments[:1] * len(value)
            yield from ((f"[{index}]", *pair) for index, pair in enumerate(zip(value, kinds, strict=False)))


def _cause(value: Any, kind: Any, message: str) -> str:
    if found := re.match(r"Object contains unknown field `(.*)`", message, re.DOTALL):
        known = [name for choice in _choices(kind) for name in _fields(choice)]
        return f"unknown field {found[1]!r}; the known ones are {', '.join(known)}"
    if found := re.match(r"Object missing required field `(.*)`", message):
        return f"the field {found[1]!r} is missing"
    if allowed := [one for choice in _choices(kind) if get_origin(choice) is Literal for one in get_args(choice)]:
        return f"must be one of {', '.join(map(_shown, allowed))}, not {_shown(value)}"
    if message.endswith("`key` in `$`"):
        return f"a key of the table does not fit: {message.partition(' - at ')[0]}"
    if found := re.match(r"Expected `(.*?)`(.*?)(, got .*)?$", message):
        expected = " or ".join(_WORDS.get(name, name) for name in found[1].split(" | "))
        limit = found[2].replace(" of length >= 1", " that is not empty").replace(">=", "of at least")
        return f"must be {expected}{limit.replace('<=', 'of at most')}, not {_shown(value)}"
    return message  # from a record's own __post_init__


def _choices(kind: Any) -> list[Any]:
    if get_origin(kind) is Annotated:
        return _choices(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [choice for member in get_args(kind) for choice in _choices(member)]
    return [kind]


def _fields(kind: Any) -> dict[str, Any]:
    if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
    return {}


def _shown(value: Any) -> str:
    if isinstance(value, Mapping) and value:
        return "a table"
    if isinstance(value, list | tuple) and any(isinstance(part, list | tuple | Mapping) for part in value):
        return "a list"
    text = json.dumps(value) if value is None or isinstance(value, bool) else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
