"""Asking a model for its training names without fixing the answer.

FastDeploy keeps the first mapping that it builds and ignores any later `trainer_degree`.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from snapshot.core.errors import SnapshotError, explain
from snapshot.core.manifest import TrainingNames
from snapshot.core.validation import checked

_METHOD = "get_name_mappings_to_training"
_BUILT = "_mappings_built"
_CACHE = "infer_to_train_mapping"
_TABLE_DEPTH = 3  # by degree, by key, and a list of experts
_Name = Annotated[str, Meta(min_length=1)]


class ModelMapping(NamedTuple):
    mapping: dict[str, TrainingNames]
    notes: tuple[str, ...] = ()


def has_mapping(model: Any) -> bool:
    return callable(getattr(model, _METHOD, None))


def read_mapping(model: Any, trainer_degree: int | None, *, refuse_stale: bool = False) -> ModelMapping:
    """The mapping for `trainer_degree`, or without one the mapping that the model hands out. No cache is touched."""
    owners = _cache_owners(model)
    with _caches_set_aside(owners, emptied=False):
        current = _stable_mapping(model, trainer_degree)
    if not any(vars(owner).get(_BUILT) for owner in owners):
        return current
    with _caches_set_aside(owners, emptied=True):
        fresh = _ask(model, trainer_degree)
    if fresh.mapping == current.mapping:
        return current
    if trainer_degree is None:
        note = "the mapping is the one that the model had cached, which differs from its default: the recipe lacks "
        return ModelMapping(current.mapping, (note + "the trainer_degree that it was built for",))
    stale = (
        f"the model has cached a mapping other than that of trainer_degree={trainer_degree}, and returns the cached "
        "one for any argument"
    )
    if refuse_stale:
        raise SnapshotError(f"{stale}. Pass trainer_degree in the first call of {_METHOD}()")
    return ModelMapping(
        fresh.mapping, (f"{stale}; this manifest records the mapping of trainer_degree={trainer_degree}",)
    )


def _stable_mapping(model: Any, trainer_degree: int | None) -> ModelMapping:
    """A trainer that syncs more than once must get the same answer each time."""
    first, second = _ask(model, trainer_degree), _ask(model, trainer_degree)
    if first.mapping != second.mapping:
        keys = [key for key in first.mapping | second.mapping if first.mapping.get(key) != second.mapping.get(key)]
        raise SnapshotError(
            f"the mapping is unstable: asked twice, {_METHOD}() gave different answers for {len(keys)} key(s), "
            f"such as {min(keys)!r}. Each call must start from an empty table, or return the first answer"
        )
    return first


def _ask(model: Any, trainer_degree: int | None) -> ModelMapping:
    inner = getattr(model, "rollout_model", model)
    method = getattr(model, _METHOD)
    notes: tuple[str, ...] = ()
    try:
        first = next(iter(inspect.signature(method).parameters.values()), None)
        if first is None:
            answer = method()
            if trainer_degree is not None:
                notes = (f"trainer_degree={trainer_degree} had no effect: this model's {_METHOD}() takes no argument",)
        elif trainer_degree is None and (first.default is not first.empty or first.kind is first.VAR_POSITIONAL):
            answer = method()
        elif first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
            answer = method(trainer_degree=trainer_degree)
        else:
            answer = method(trainer_degree)
    except Exception as error:
        # For a model without the method, RolloutModel calls a stand-in that should give {} but takes no argument.
        if isinstance(error, TypeError) and "<lambda>" in str(error) and not has_mapping(inner):
            return ModelMapping({}, (f"{type(inner).__name__} has no {_METHOD}(), so the mapping is empty",))
        raise SnapshotError(f"the model's {_METHOD}() failed: {explain(error)}") from error
    return ModelMapping(_copied(answer), notes)


def _copied(answer: Any) -> dict[str, TrainingNames]:
    if not isinstance(answer, Mapping):
        raise SnapshotError(f"the model's {_METHOD}() must return a dict, found {type(answer).__name__}")
    malformed = "the model's mapping has a malformed entry"
    kinds = set(map(type, answer.values()))
    if any(issubclass(kind, set | frozenset) for kind in kinds):  # msgspec would take a set for a list
        raise SnapshotError(f"{malformed}: a set of names has no order, so give a list")
    return checked(answer, dict[_Name, _Name | tuple[_Name, ...]], malformed)


def _cache_owners(model: Any) -> list[Any]:
    """Every object that may keep a cache: the wrapper, the model inside it, and a draft model inside that."""
    owners, seen, pending = [], set(), [model]
    can_map: Callable[[type], bool] = cache(lambda kind: hasattr(kind, _METHOD))  # many layers, few classes
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        attributes = getattr(item, "__dict__", {})
        if sublayers := attributes.get("_sub_layers"):
            pending += sublayers.values()
        if attributes and (item is model or _CACHE in attributes or can_map(type(item))):
            owners.append(item)
            for value in attributes.values():
                members = value if isinstance(value, list | tuple) else [value]
                pending += [member for member in members if can_map(type(member))]
    return owners


@contextmanager
def _caches_set_aside(owners: list[Any], *, emptied: bool) -> Iterator[None]:
    """Inside, the owners may fill their caches, or start with empty ones. Afterwards all is as it was."""
    saved = [(vars(owner), dict(vars(owner))) for owner in owners]
    tables = [(table, copy.copy(table)) for table in _name_tables(owners)]
    try:
        for attributes, _ in saved:
            if emptied and attributes.get(_BUILT):
                attributes.update({_BUILT: False, _CACHE: {}})
        yield
    finally:
        for attributes, before in saved:
            for name in attributes.keys() - before.keys():
                del attributes[name]
            attributes.update(before)
        for table, content in tables:
            if table != content:  # in place, since the trainer may hold it too
                table.clear()
                (table.extend if isinstance(table, list) else table.update)(content)


def _name_tables(owners: list[Any]) -> list[Any]:
    """Whatever could be a cache, by any name: the containers of names on the owners, their classes and helpers."""
    tables: list[Any] = []

    def holds_only_names(value: Any, depth: int) -> bool:
        if depth == 0 or not isinstance(value, dict | list | set | tuple):
            return value is None or isinstance(value, str)
        members = value.values() if isinstance(value, dict) else value
        if not all(type(member) is str or holds_only_names(member, depth - 1) for member in members):
            return False
        if not isinstance(value, tuple):
            tables.append(value)
        return True

    for owner in owners:
        for holder in (owner, *type(owner).__mro__, *vars(owner).values()):
            for value in list(getattr(holder, "__dict__", {}).values()):
                holds_only_names(value, _TABLE_DEPTH)
    return tables
