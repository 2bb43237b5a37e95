"""Any file or checkpoint folder to a manifest. The format is told by content, not by name."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.core.files import parse_json, read_text
from snapshot.core.manifest import Manifest, Parameter, Provenance, View
from snapshot.formats.manifest_reader import MD5, from_json, from_tidy_text

_JSON_START = re.compile(r"\s*[{\[]")


def load_file(path: Path, *, digests: bool = False) -> Manifest:
    """`digests` hashes a checkpoint's tensors. Other files hold what they hold."""
    if is_checkpoint(path):
        from snapshot.checkpoints import checkpoint_manifest

        return checkpoint_manifest(path, digests=digests)
    text = read_text(path)
    if not _JSON_START.match(text) and path.suffix.lower() != ".json":
        from snapshot.formats.upstream_text import from_text

        return from_text(text, path)
    if manifest := from_tidy_text(text, path):
        return manifest
    # A manifest's entries are a list, whose reader finds duplicates itself, and far faster.
    document = parse_json(text, path, check_duplicates=text.count('"entries"') != 1)
    if not isinstance(document, dict):
        raise SnapshotError(
            f"{path}: expected a manifest or a table of name to MD5, found a JSON value that is neither"
        )
    if "format_version" in document:
        return from_json(document, path)
    if "architectures" in document:
        raise SnapshotError(
            f"{path}: a model's config, not a manifest; run `snapshot capture --model_path` on its folder"
        )
    return _from_digest_table(parse_json(text, path), path)


def is_checkpoint(path: Path) -> bool:
    """True for a folder, a safetensors file or its index, or a pickle."""
    if not path.is_file():
        return path.is_dir()
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError as error:
        raise SnapshotError(f"{path}: cannot be read: {error.strerror}") from error
    pickle = start[:1] == b"\x80"
    safetensors = start[4:9] == b"\0\0\0\0{"
    index = b'"weight_map"' in start.replace(b"\0", b"") and b'"format_version"' not in start
    # A damaged checkpoint is best explained by the reader of the format that its name claims.
    named = path.name.endswith((".safetensors", ".pdparams", ".distcp", ".metadata", ".index.json"))
    return pickle or safetensors or index or named


def _from_digest_table(table: dict[str, Any], path: Path) -> Manifest:
    if not table:
        raise SnapshotError(f"{path}: the table is empty")
    parameters = {}
    for name, digest in table.items():
        if not name or not isinstance(digest, str) or not MD5.fullmatch(digest.strip()):
            raise SnapshotError(
                f'{path}: neither a manifest (it has no "format_version") nor a table of name to MD5 '
                f"(the value of {name!r} is not 32 hexadecimal digits)"
            )
        parameters[name] = Parameter(digest=digest.strip().lower())
    return Manifest([View(parameters, {})], ["digests"], Provenance("digests"))
