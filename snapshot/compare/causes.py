"""What explains changes and is never one itself: how the config, settings and versions differ, and shared causes."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from snapshot.compare.fields import REWRITTEN
from snapshot.compare.pairing import weights_of_scales
from snapshot.compare.sides import Side
from snapshot.core.changes import Change
from snapshot.core.edits import changed_part
from snapshot.core.manifest import Manifest
from snapshot.core.patterns import show_ids, split_names
from snapshot.formats.model_config import without_local_paths

_FEWEST_FOR_A_PREFIX = 3
_LENGTH_FIELDS = {"layers": ("num_hidden_layers", "remove_tail_layer"), "blocks": ("depth",)}


class ContextChange(NamedTuple):
    field: str  # such as `config.num_hidden_layers`
    old: str | None  # as JSON; None where it is not set
    new: str | None

    def __str__(self) -> str:
        return f"{self.field} {self.old or 'unset'} -> {self.new or 'unset'}"


def context_changes(old: Manifest, new: Manifest) -> list[ContextChange]:
    before, after = _tables(old, new), _tables(new, old)
    if before == after:
        return []
    from deepdiff import DeepDiff  # slow to import, so only once something differs
    from deepdiff.helper import NotPresent

    changes = []
    # The threshold keeps DeepDiff from giving two tables with few keys in common as one change.
    for levels in DeepDiff(before, after, view="tree", threshold_to_diff_deeper=0).values():
        for level in levels:
            values = (None if isinstance(value, NotPresent) else _text(value) for value in (level.t1, level.t2))
            changes.append(ContextChange(".".join(level.path(output_format="list")), *values))
    return sorted(changes, key=lambda change: change.field)


def recipes_differ(old: Manifest, new: Manifest) -> bool:
    return any(change.field.partition(".")[0] not in ("engine", "versions") for change in context_changes(old, new))


def _tables(manifest: Manifest, other: Manifest) -> dict[str, Any]:
    """What `manifest` records, as far as `other` records such things too."""
    tables: dict[str, Any] = {}
    if manifest.provenance.versions and other.provenance.versions:
        tables |= {"engine": manifest.provenance.engine, "versions": dict(manifest.provenance.versions)}
    if (recipe := manifest.recipe) and other.recipe:
        parts = {"config": recipe.config, "settings": recipe.settings, "environment": recipe.environment}
        tables |= {name: without_local_paths(dict(part)) for name, part in parts.items()}
    return dict(_leaves_as_text(tables))


def _leaves_as_text(value: Any) -> Any:
    """A list is one value: a change within it reads better whole, and NaN equals itself as text."""
    if isinstance(value, dict):
        return {str(key): _leaves_as_text(item) for key, item in value.items()}
    return json.dumps(value, ensure_ascii=False, sort_keys=True, default=str)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {_text(item)}" for key, item in sorted(value.items())) + "}"
    return str(value)


def find_causes(changes: Sequence[Change], old: Side, new: Side, context: Sequence[ContextChange]) -> list[str]:
    by_kind: dict[str, list[Change]] = defaultdict(list)
    for change in changes:
        by_kind[change.kind].append(change)
    removed = [key for change in by_kind["removed"] if (key := change.old_keys[0]) in old.parameters]
    added = [key for change in by_kind["added"] if (key := change.new_keys[0]) in new.parameters]
    quantization = _beside(context, "quantization")
    causes = [*_prefix_change(by_kind["renamed"], old), *_shared_name_rewrite(by_kind["remapped"])]
    causes += [*_whole_layers(removed, old, "gone", context), *_whole_layers(added, new, "new", context)]
    retyped = bool(by_kind["retyped"]) or "shapes" not in old.shared
    if retyped and weights_of_scales(added, new) and not weights_of_scales(old.parameters, old):
        causes.append(f"quantization is switched on{quantization}")
    elif retyped and weights_of_scales(removed, old) and not weights_of_scales(new.parameters, new):
        causes.append(f"quantization is switched off{quantization}")
    elif quantization and (by_kind["reshaped"] or by_kind["retyped"]):
        causes.append(f"the quantization changed{quantization}")
    if by_kind["reshaped"] or by_kind["resharded"] or by_kind["remapped"]:
        if size := _beside(context, "tensor_parallel_size"):
            causes.append(f"the tensor-parallel size changed{size}")
        elif old.ranks != new.ranks and by_kind["reshaped"]:
            causes.append(f"the parallel size changed: {old.ranks} -> {new.ranks} ranks")
    return causes


def _beside(context: Sequence[ContextChange], *fields: str) -> str:
    related = [str(change).partition(".")[2] for change in context if change.field.rpartition(".")[2] in fields]
    return f" ({', '.join(related)})" if related else ""


def _prefix_change(renames: list[Change], old: Side) -> Iterator[str]:
    if len(renames) < _FEWEST_FOR_A_PREFIX:
        return
    middle = renames[len(renames) // 2]
    before, was, now, after = changed_part(middle.old_keys[0], middle.new_keys[0])
    was, now = (before + part + ("." if after.startswith(".") else "") for part in (was, now))
    if not after or any(segment.isdigit() for segment in before.split(".")):
        return
    if all(now + change.old_keys[0].removeprefix(was) == change.new_keys[0] for change in renames):
        if len(renames) == len(old.parameters):
            which = "every key"
        elif len(renames) >= sum(key.startswith(was) for key in old.parameters):
            which = f"every key under {was}"
        else:
            which = f"{len(renames):,} keys"
        yield f"one prefix change on {which}: {was or '(none)'} -> {now or '(none)'}"


def _shared_name_rewrite(remaps: list[Change]) -> Iterator[str]:
    if len(remaps) >= _FEWEST_FOR_A_PREFIX and remaps[0].detail.startswith(REWRITTEN):
        detail = remaps[0].detail
        if all(change.detail == detail for change in remaps):
            yield f"one change to the training names of {len(remaps):,} keys: {detail.removeprefix(REWRITTEN)}"


def _whole_layers(keys: list[str], side: Side, fate: str, context: Sequence[ContextChange]) -> Iterator[str]:
    """The layers of which `keys`, which only `side` has, are all the keys."""
    if not keys:
        return
    layers: dict[str, set[str]] = defaultdict(set)
    for parts in split_names(keys):
        if len(parts) > 1:
            layers[parts[0]].add(parts[1])
    for parts in split_names(side.parameters.keys() - set(keys)):
        if len(parts) > 1 and parts[0] in layers:
            layers[parts[0]].discard(parts[1])
    for stack, ids in sorted(layers.items()):
        if ids:
            name = stack.rstrip(".") or "index"
            fields = _beside(context, *_LENGTH_FIELDS.get(name.rpartition(".")[2], ()))
            yield f"{name} {show_ids(map(int, ids))} {'are' if len(ids) > 1 else 'is'} {fate}{fields}"
