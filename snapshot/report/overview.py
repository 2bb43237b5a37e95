"""What is stored, for a person: a manifest on one screen, the baselines, one's log, and what an accept did."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from snapshot.compare.comparison import Comparison
from snapshot.core.manifest import Manifest, Parameter, View
from snapshot.core.patterns import fold, natural_key
from snapshot.core.progress import one_line
from snapshot.report.document import comparison_section
from snapshot.report.text import align, section_lines, title_line
from snapshot.store.baseline import LogEntry

_BITS = re.compile(r"[a-z]+([0-9]+)")


def overview(name: str, manifest: Manifest) -> str:
    lines = [one_line(name), *align(_facts(manifest), indent="  "), "", *align(_patterns(manifest))]
    union = manifest.union
    if dangling := union.mapping.keys() - union.parameters.keys():
        rows = [(str(count), pattern) for pattern, count, _ in fold(dangling)]
        lines += ["", "mapped, with no tensor:", *align(rows)]
    return "\n".join(lines)


def _facts(manifest: Manifest) -> list[tuple[str, str]]:
    provenance = manifest.provenance
    recipe = provenance.recipe
    engine = "predicted from the config; no model was built" if manifest.predicted else provenance.engine
    facts = [("model", recipe.architecture or "unknown" if recipe else "not recorded"), ("engine", engine)]
    tables = {"versions": provenance.versions}
    if recipe:
        tables |= {"settings": recipe.settings, "environment": recipe.environment}
    for label, table in tables.items():
        if table:
            pairs = (f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in table.items())
            facts.append((label, " ".join(sorted(pairs))))
    mapped = f"{len(manifest.mapping):,} mapping entries" if "mapping" in manifest.holds else "no mapping"
    digests = ", with digests" if "digests" in manifest.holds else ""
    facts.append(("keys", f"{len(manifest.parameters):,} tensors{digests}, {mapped}"))
    if "shapes" in manifest.holds:
        facts += _sizes(manifest)
    else:
        facts.append(("parameters", "unknown: this source holds no shapes"))
    return facts + [("note", note) for note in provenance.notes]


def _sizes(manifest: Manifest) -> list[tuple[str, str]]:
    sizes = [_size(view) for view in manifest.distinct_views]
    counts, byte_counts = (sorted(set(column)) for column in zip(*sizes, strict=True))
    each = f" on each of {len(manifest.views)} ranks" if len(manifest.views) > 1 else ""
    count_text = " to ".join(dict.fromkeys(f"{count:,}" for count in (counts[0], counts[-1])))
    byte_text = " to ".join(dict.fromkeys(map(_byte_count, (byte_counts[0], byte_counts[-1]))))
    return [
        ("parameters", f"{count_text}{each} (stored elements; a shared tensor counts once)"),
        ("bytes per rank", byte_text),
    ]


def _size(view: View) -> tuple[int, int]:
    elements = bits = 0
    for parameter in view.parameters.values():
        if parameter.same_as is None:
            count = math.prod(parameter.shape or ())
            width = _BITS.match(parameter.dtype or "")
            elements += count
            bits += count * (int(width[1]) if width else 8)
    return elements, bits // 8


def _byte_count(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count:,}" + (f" ({count / 1024**power:.1f} {' KMGT'[power]}iB)" if power else "")


def _patterns(manifest: Manifest) -> list[tuple[str, ...]]:
    keys_by_layout: dict[Parameter, list[str]] = defaultdict(list)
    for key, parameter in manifest.parameters.items():
        keys_by_layout[Parameter(parameter.shape, parameter.dtype, parameter.placement)].append(key)
    rows = [
        (
            str(count),
            pattern,
            "" if layout.shape is None else str(list(layout.shape)),
            layout.dtype or "",
            _split(layout),
        )
        for layout, keys in keys_by_layout.items()
        for pattern, count, _ in fold(keys)
    ]
    return sorted(rows, key=lambda row: natural_key(re.sub(r"\{[0-9.,]+\}|(?<=\.)[0-9]+(?=\.)", "", row[1]) + row[1]))


def _split(parameter: Parameter) -> str:
    return parameter.placement if parameter.placement and parameter.placement.startswith("split") else ""


def describe_baselines(current: Mapping[str, LogEntry]) -> str:
    rows = [(name, str(entry.version), entry.date, _engine(entry), entry.reason) for name, entry in current.items()]
    return "\n".join(align([("NAME", "VERSION", "DATE", "ENGINE", "REASON"), *rows]))


def describe_log(name: str, entries: Sequence[LogEntry]) -> str:
    return "\n\n".join(
        one_line(f"{name}@{entry.version}  {entry.date}  {_engine(entry)}")
        + f"\n  reason:  {one_line(entry.reason)}\n  changes: {one_line(entry.summary)}"
        for entry in reversed(entries)
    )


def describe_acceptance(name: str, entry: LogEntry, added: bool, comparison: Comparison | None) -> str:
    if not added:
        return f"{name}@{entry.version} already has this content; nothing changed"
    outcome = one_line(f"accepted {name}@{entry.version} ({_engine(entry)}): {entry.summary}")
    if comparison is None or not comparison.changes:
        return outcome
    section = comparison_section(comparison, fails=lambda _: False)
    return "\n".join([*map(str, [title_line(section), *section_lines(section)]), "", outcome])


def _engine(entry: LogEntry) -> str:
    if entry.engine == "predict":
        return f"predicted, after FastDeploy {entry.engine_version}" if entry.engine_version else "predicted"
    return f"{entry.engine} {entry.engine_version}".strip()
