"""The text format of FastDeploy's CI: a line `KEY` for each tensor and a line `KEY:VALUE` for each mapping."""

from __future__ import annotations

import re
from pathlib import Path

from snapshot.core.errors import SnapshotError
from snapshot.core.files import refuse_conflict_markers
from snapshot.core.manifest import Manifest, Parameter, Provenance, TrainingNames, View

# State-dict keys have no blanks, quotes or brackets. Refusing them keeps a log or a README from reading as a baseline.
_NAME = re.compile(r"[^\s\x00-\x1f\x7f:'\"\\]+")
_ITEM = re.compile(r"""\s*(?:'([^'\\]+)'|"([^"\\]+)")\s*(?:,|$)""")
_FEW_LINES = 12
_USUAL_ENDINGS = ("]", "weight", "bias", "_scale", "_scale_inv")
_NAME_ONLY = Parameter()


def from_text(text: str, path: Path) -> Manifest:
    refuse_conflict_markers(text, path)
    parameters: dict[str, Parameter] = {}
    mapping: dict[str, TrainingNames] = {}
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        key, colon, value = (part.strip() for part in line.partition(":"))
        try:
            _check_name(key)
            if not colon:
                parameters[key] = _NAME_ONLY
            elif mapping.setdefault(key, names := _parse_value(value)) != names:
                raise ValueError(f"duplicate key {key!r}, with conflicting training names")
            if number == len(lines) and _stops_short(key, value, lines):
                raise ValueError(
                    "the file is cut off inside a name; if that last line is complete, end it with a newline"
                )
        except ValueError as error:
            raise SnapshotError(f"{path}, line {number}: {error}") from error
    if not parameters:
        raise SnapshotError(f"{path}: the baseline is empty: no line names a tensor")
    return Manifest([View(parameters, mapping)], ["mapping"], Provenance("text"))


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name[:60]!r} is not a parameter name; expected a line KEY or KEY:TRAINING_NAME")


def _parse_value(value: str) -> TrainingNames:
    if not value:
        raise ValueError("no training name after the colon; is the file cut off?")
    if not value.startswith("["):
        _check_name(value)
        return value
    if not value.endswith("]"):
        raise ValueError("the list is not closed; is the file cut off?")
    body = value[1:-1].strip()
    names = []
    position = 0
    while position < len(body):
        item = _ITEM.match(body, position)
        if item is None:
            raise ValueError(f"expected a quoted name in the list, found {body[position : position + 40]!r}")
        names.append(item[1] or item[2])
        position = item.end()
    return tuple(names)


def _stops_short(key: str, value: str, lines: list[str]) -> bool:
    """Editors drop the final newline too, so a last line without one counts as cut only if it looks it."""
    if len(lines) > _FEW_LINES and not (value or key).endswith(_USUAL_ENDINGS):
        # Among many names every ending recurs, so one that does not is the start of something longer.
        endings = {name.strip().rpartition(".")[2] for line in lines[:-1] for name in line.split(":")}
        if (value or key).rpartition(".")[2] not in endings - {""}:
            return True
    if value:
        return value.endswith(".") or (value != key and key.startswith(value))
    previous = lines[-2].partition(":")[0].strip() if len(lines) > 1 else ""
    return key.endswith(".") or (
        previous.startswith(key)
        and lines[-2].strip() == previous != key
        and (
            previous[len(key)] != "_"  # `x.weight` may well follow `x.weight_scale`
        )
    )


def to_text(manifest: Manifest) -> str:
    lines = [f"{key}\n" for key in manifest.parameters]
    for key, names in manifest.mapping.items():
        lines.append(f"{key}:{names if isinstance(names, str) else list(names)}\n")
    text = "".join(sorted(lines))
    try:
        written = from_text(text, Path("text"))
        whole = written.parameters.keys() == manifest.parameters.keys() and written.mapping == manifest.mapping
    except SnapshotError:
        whole = False
    if not whole:
        raise SnapshotError("the text format cannot store names with spaces, colons or quotes; write JSON instead")
    return text
