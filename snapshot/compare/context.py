"""How the config, settings and versions differ. That explains changes, and is never one itself."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from snapshot.core.manifest import Provenance
from snapshot.formats.model_config import without_local_paths


class ContextChange(NamedTuple):
    field: str  # such as `config.num_hidden_layers`
    old: str | None  # as JSON; None where it is not set
    new: str | None

    def __str__(self) -> str:
        return f"{self.field} {self.old or 'unset'} -> {self.new or 'unset'}"


def context_changes(old: Provenance, new: Provenance) -> list[ContextChange]:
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


def _tables(own: Provenance, other: Provenance) -> dict[str, Any]:
    """What `own` records, as far as `other` records such things too."""
    tables: dict[str, Any] = {}
    if own.versions and other.versions:
        tables |= {"engine": own.engine, "versions": dict(own.versions)}
    if own.recipe and other.recipe:
        recipe = own.recipe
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
