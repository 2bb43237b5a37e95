"""What is stored, for a person: a manifest on one screen, the baselines, one's log, and what an accept did."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from snapshot.core.manifest import REPLICATED, Manifest, Parameter, View
from snapshot.core.patterns import fold, natural_key
from snapshot.core.progress import one_line
from snapshot.core.project import path_in_project, project_root
from snapshot.report.diff_document import comparison_section
from snapshot.report.document import Document, condensed
from snapshot.report.text import Line, align, fact_lines, section_lines
from snapshot.store.accepting import Acceptance
from snapshot.store.baseline import LogEntry

_BITS = re.compile(r"[a-z]+([0-9]+)")


def overview_lines(name: str, manifest: Manifest, width: int | None) -> list[Line]:
    """`width` is the terminal's, if there is one."""
    facts = _facts(manifest)
    lead = max(len(label) for label, _ in facts)
    lines = [Line(body=one_line(name)), *(Line(f"  {label:{lead}}  ", one_line(text)) for label, text in facts)]
    lines += [Line(), *_pattern_lines(_patterns(manifest), width)]
    union = manifest.union
    if dangling := union.mapping.keys() - union.parameters.keys():
        rows = [(str(count), pattern) for pattern, count, _ in fold(dangling)]
        lines += [Line(), Line("in the name mapping, but not in the model:"), *_pattern_lines(rows, width)]
    return lines


def _pattern_lines(rows: Sequence[Sequence[str]], width: int | None) -> Iterator[Line]:
    """Rows of a count, a pattern and a layout. Where they do not fit, the layout goes under a long pattern."""
    lead = max((len(row[0]) for row in rows), default=0) + 2
    patterns, layouts = [one_line(row[1]) for row in rows], align([row[2:] for row in rows])
    room = max(map(len, patterns), default=0)
    if width is not None:
        room = max(min(room, width - lead - max(map(len, layouts), default=0) - 2), 0)
    for row, pattern, layout in zip(rows, patterns, layouts, strict=True):
        if len(pattern) <= room or not layout:
            yield Line(row[0].ljust(lead), f"{pattern:{room}}  {layout}".rstrip())
        else:
            yield Line(row[0].ljust(lead), pattern)
            yield Line(" " * (lead + room + 2), layout)


def _facts(manifest: Manifest) -> list[tuple[str, str]]:
    provenance = manifest.provenance
    recipe = manifest.recipe
    engine = "predicted from the config; no model was built" if manifest.predicted else provenance.engine
    facts = [("model", recipe.architecture or "unknown" if recipe else "not recorded"), ("engine", engine)]
    if recipe and recipe.config_file and (path := path_in_project(recipe.config_file, project_root())):
        facts.append(("config", path))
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
        facts.append(("parameters", "unknown: this source records no shapes"))
    return facts + [("note", note) for note in provenance.notes]


def _sizes(manifest: Manifest) -> list[tuple[str, str]]:
    sizes = [_size(view) for view in manifest.distinct_views]
    counts, byte_counts = (sorted(set(column)) for column in zip(*sizes, strict=True))
    each = f" on each of {len(manifest.views)} ranks" if len(manifest.views) > 1 else ""
    count_text = " to ".join(dict.fromkeys(f"{count:,}" for count in (counts[0], counts[-1])))
    byte_text = " to ".join(dict.fromkeys(map(_byte_count, (byte_counts[0], byte_counts[-1]))))
    return [
        ("parameters", f"{count_text}{each} (stored elements; tied weights count once)"),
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
    rows: list[tuple[str, ...]] = []
    for layout, keys in keys_by_layout.items():
        shape = "" if layout.shape is None else str(list(layout.shape))
        split = "" if layout.placement in (None, REPLICATED) else str(layout.placement)
        rows += [(str(count), pattern, shape, layout.dtype or "", split) for pattern, count, _ in fold(keys)]
    return sorted(rows, key=lambda row: natural_key(re.sub(r"\{[0-9.,]+\}|(?<=\.)[0-9]+(?=\.)", "", row[1]) + row[1]))


def baseline_lines(current: Mapping[str, LogEntry]) -> list[Line]:
    rows = [(name, str(entry.version), entry.date, _engine(entry), entry.reason) for name, entry in current.items()]
    table = align([("NAME", "VERSION", "DATE", "ENGINE", "REASON"), *rows])
    lead = table[0].index("VERSION")  # a terminal wraps each row beside the name
    return [Line(text[:lead], text[lead:]) for text in table] if rows else []


def log_lines(name: str, entries: Sequence[LogEntry]) -> list[Line]:
    lines = []
    for entry in reversed(entries):
        lines += [Line(), Line(body=one_line(f"{name}@{entry.version}  {entry.date}  {_engine(entry)}"))]
        lines += [Line("  reason:  ", one_line(entry.reason)), Line("  changes: ", one_line(entry.summary))]
    return lines[1:]


def acceptance_lines(taken: Mapping[str, Acceptance]) -> list[Line]:
    """The changes, each set of them once, and then a line for each baseline."""
    comparisons = [one.comparison for one in taken.values() if one.comparison and one.comparison.changes]
    sections = [comparison_section(one, fails=lambda _: False) for one in comparisons]
    document, lines = condensed(Document("snapshot accept", sections, [], "passed", "")), list[Line]()
    for section in document.sections:
        lines += [Line(body=section.headline), *section_lines(section), Line()]
    lines += fact_lines(document.facts)
    for name, (entry, added, _) in taken.items():
        accepted = f"accepted {name}@{entry.version} ({_engine(entry)}): {entry.summary}"
        unchanged = f"{name}@{entry.version} already has this content; nothing changed"
        lines.append(Line(body=one_line(accepted if added else unchanged)))
    return lines


def _engine(entry: LogEntry) -> str:
    if entry.engine == "predict":
        return f"predicted, for FastDeploy {entry.engine_version}" if entry.engine_version else "predicted"
    return f"{entry.engine} {entry.engine_version}".strip()
