"""Checks data from a file or a caller against a type, and says where and why it does not fit."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, overload

import msgspec

from snapshot.core.errors import SnapshotError

T = TypeVar("T")
Text = Annotated[str, msgspec.Meta(pattern=r"\S")]  # more than whitespace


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
    """msgspec's message, with the value and the valid choices, which it leaves out."""
    if allowed := [one for choice in _choices(kind) if get_origin(choice) is Literal for one in get_args(choice)]:
        return f"must be one of {', '.join(map(repr, allowed))}, not {reprlib.repr(value)}"
    if isinstance(value, str) and Text in (kind, *get_args(kind)):
        return "is required, as text that is not empty"
    if not isinstance(value, Mapping):
        return f"{message} (the value is {reprlib.repr(value)})"
    known = [name for choice in _choices(kind) for name in _fields(choice)]
    return f"{message}; the known fields are {', '.join(known)}" if known and value.keys() - known else message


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
