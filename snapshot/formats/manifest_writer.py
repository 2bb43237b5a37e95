"""A manifest to JSON: sorted, one entry on each line, the same bytes for the same manifest."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snapshot.core.manifest import Manifest, Parameter, TrainingNames
from snapshot.core.patterns import format_ids, split_names
from snapshot.core.project import path_in_project, project_root
from snapshot.formats.model_config import without_local_paths
from snapshot.formats.stored_trace import trace_json


def to_json(manifest: Manifest, project: Path | None = None) -> str:
    """Format 1, unless there is a trace. That takes format 2, where it stands in place of the training names.

    The config's path is written relative to `project`, by default the current one.
    """
    trace = f'  "trace": {trace_json(manifest.traces)},\n' if manifest.traces else ""
    provenance = json.dumps(_provenance(manifest, project), indent=2, sort_keys=True)
    entries = ",\n".join(f"    {json.dumps(entry)}" for entry in _entries(manifest))
    return (
        "{\n"
        f'  "format_version": {2 if trace else 1},\n'
        f'  "predicted": {json.dumps(manifest.predicted)},\n'
        f'  "ranks": {len(manifest.views)},\n'
        f'  "holds": {json.dumps(sorted(manifest.holds))},\n'
        f'  "provenance": {textwrap.indent(provenance, "  ").lstrip()},\n'
        f"{trace}"
        f'  "entries": [\n{entries}\n  ]\n'
        "}\n"
    )


def portable_json(manifest: Manifest) -> str:
    """The JSON without the config's path, so that processes in different folders get the same text."""
    return to_json(manifest.with_config_file(None))


def _provenance(manifest: Manifest, project: Path | None) -> dict[str, Any]:
    provenance = manifest.provenance
    result: dict[str, Any] = {"engine": provenance.engine, "versions": dict(provenance.versions)}
    if provenance.notes:
        result["notes"] = list(provenance.notes)
    if provenance.fallback:
        result["fallback"] = True
    if provenance.config:
        result["config"] = without_local_paths(dict(provenance.config))
    if recipe := manifest.recipe:
        result["recipe"] = {
            "config": without_local_paths(dict(recipe.config)),
            "settings": without_local_paths(dict(recipe.settings)),
            "environment": dict(recipe.environment),
        }
        if recipe.config_file and (path := path_in_project(recipe.config_file, project or project_root())):
            result["recipe"]["config_path"] = path
    return result


def _entries(manifest: Manifest) -> Iterator[dict[str, Any]]:
    union, views = manifest.union, manifest.ranks_by_view()
    for key in sorted(union.parameters.keys() | union.mapping.keys()):
        ranks_by_content: dict[tuple[Parameter | None, TrainingNames | None], list[int]] = {}
        for view, ranks in views:
            names = None if view.trace else view.mapping.get(key)
            ranks_by_content.setdefault((view.parameters.get(key), names), []).extend(ranks)
        for (parameter, names), ranks in ranks_by_content.items():
            if parameter is None and names is None:
                continue
            entry: dict[str, Any] = {"key": key}
            if len(ranks) < len(manifest.views):
                entry["ranks"] = format_ids(sorted(ranks))
            if parameter is None:
                entry["tensor"] = False
            else:
                entry.update((name, value) for name, value in parameter._asdict().items() if value is not None)
            if names is not None:
                entry["maps_to"] = names if isinstance(names, str) else _compact(names)
            yield entry


def _compact(names: tuple[str, ...]) -> list[str | list[str]]:
    """Neighbours that differ in one index become `[prefix, ids, suffix]`. Any other name stays as it is."""
    items: list[str | list[str]] = []
    split = list(split_names(names))
    position = 0
    while position < len(names):
        first, following = split[position], split[min(position + 1, len(names) - 1)]
        differing = [slot for slot in range(1, len(first), 2) if first[slot : slot + 1] != following[slot : slot + 1]]
        if first[::2] != following[::2] or len(differing) != 1:
            items.append(names[position])
            position += 1
            continue
        slot, ids = differing[0], []
        before, after = first[:slot], first[slot + 1 :]
        while position < len(names) and (split[position][:slot], split[position][slot + 1 :]) == (before, after):
            ids.append(int(split[position][slot]))
            position += 1
        items.append(["".join(before), format_ids(ids), "".join(after)])
    return items
