"""A table of name to MD5, as precision tests keep them: a dict, or a file of JSON or of a Python literal."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.core.files import refuse_conflict_markers
from snapshot.core.manifest import Manifest, Parameter, Provenance, View
from snapshot.formats.manifest_reader import MD5

# A line that opens a dict, perhaps as `name = {`. No line of a text baseline does.
_OPENING = re.compile(r"^[ \t]*(?:[\w.]+[ \t]*(?::[^=\n]+)?=[ \t]*)?\{[\s'\"#]", re.MULTILINE)
_MOST_CHARACTERS = 1 << 24  # a syntax tree takes many times the memory of its text


def is_digest_table(value: Any) -> bool:
    """True for a mapping that holds text where a model's would hold tensors."""
    return isinstance(value, Mapping) and isinstance(next(iter(value.values()), None), str)


def from_table(table: Mapping[Any, Any], where: object) -> Manifest:
    if not table:
        raise SnapshotError(f"{where}: the table is empty")
    parameters = {}
    for name, digest in table.items():
        if not isinstance(name, str) or not name:
            raise SnapshotError(f"{where}: the names in a table of MD5s must be text, and not empty; found {name!r}")
        if not isinstance(digest, str) or not MD5.fullmatch(digest.strip()):
            raise SnapshotError(
                f'{where}: neither a manifest (it has no "format_version") nor a table of name to MD5 '
                f"(the value of {name!r} is not 32 hexadecimal digits)"
            )
        parameters[name] = Parameter(digest=digest.strip().lower())
    return Manifest([View(parameters, {})], ["digests"], Provenance("digests"))


def may_be_python(text: str) -> bool:
    if len(text) > _MOST_CHARACTERS or "{" not in text or '"format_version"' in text:
        return False
    if text.lstrip().startswith(("```", "//", "/*")):  # the JSON parser explains these
        return False
    return bool(_OPENING.search(text) and MD5.search(text))


def from_python(text: str, path: Path) -> Manifest:
    """The file's one dict, alone or assigned to a name. The text is parsed, and never run."""
    refuse_conflict_markers(text, path)
    try:
        statements = ast.parse(textwrap.dedent(text)).body
    except SyntaxError as error:
        cause = "the file is cut off" if "}" not in text else "neither JSON nor a Python dict"
        raise SnapshotError(f"{path}, line {error.lineno}: {cause} ({error.msg})") from error
    except (ValueError, RecursionError, MemoryError) as error:
        raise SnapshotError(f"{path}: neither JSON nor a Python dict: nested too deeply, or not text") from error
    tables: list[ast.Dict] = []
    for statement in statements:
        value = statement.value if isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign) else None
        if isinstance(value, ast.Dict) and not tables:
            tables.append(value)
        elif not (isinstance(statement, ast.Expr) and isinstance(value, ast.Constant)):  # a docstring may stand
            # Other code could change the table, or be the one that is meant.
            raise SnapshotError(
                f"{path}, line {statement.lineno}: a file of MD5s must contain one dict and nothing else"
            )
    table: dict[Any, Any] = {}
    for key, digest in (pair for node in tables for pair in zip(node.keys, node.values, strict=True)):
        place = f"{path}, line {digest.lineno}"
        if not isinstance(key, ast.Constant) or not isinstance(digest, ast.Constant):
            raise SnapshotError(f"{place}: a name and its MD5 must both be plain strings; nothing is evaluated")
        if table.setdefault(key.value, digest.value) != digest.value:
            raise SnapshotError(f"{place}: duplicate key {key.value!r}, with conflicting values")
    return from_table(table, path)
