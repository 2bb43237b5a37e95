"""Any file or checkpoint folder to a manifest. The format is told by content, not by name."""

from __future__ import annotations

from pathlib import Path

from snapshot.checkpoints import checkpoint_manifest
from snapshot.core.errors import SnapshotError
from snapshot.core.files import SNIFFED_BYTES, file_format, format_of, parse_json, read_text
from snapshot.core.manifest import Manifest
from snapshot.formats.digest_table import from_python, from_table, may_be_python
from snapshot.formats.manifest_reader import from_json, from_sound_text
from snapshot.formats.upstream_text import from_text


def load_file(path: Path, *, digests: bool = False) -> Manifest:
    """`digests` hashes a checkpoint's tensors. Other files hold what they hold."""
    if is_checkpoint(path):
        return checkpoint_manifest(path, digests=digests)
    text = read_text(path)  # once, since it may be a pipe
    if format_of(text.lstrip()[:SNIFFED_BYTES].encode(), path) == "text":
        return from_python(text, path) if may_be_python(text) else from_text(text, path)
    if manifest := from_sound_text(text, path):
        return manifest
    try:
        document = parse_json(text, path)
    except SnapshotError:
        if may_be_python(text):
            return from_python(text, path)
        raise
    if not isinstance(document, dict):
        raise SnapshotError(
            f"{path}: expected a manifest or a table of name to MD5, found a JSON value that is neither"
        )
    if "format_version" in document:
        return from_json(document, path)
    if "architectures" in document:
        raise SnapshotError(
            f"{path}: this is a model's config, not a manifest; run `snapshot capture --model_path` on it"
        )
    return from_table(document, path)


def is_checkpoint(path: Path) -> bool:
    """True for a folder, a safetensors file or its index, a pickle, or what torch.save writes."""
    if not path.is_file():
        return path.is_dir()
    # A damaged checkpoint is best explained by the reader of the format that its name claims.
    named = path.name.endswith((".safetensors", ".pdparams", ".distcp", ".metadata", ".index.json"))
    return named or file_format(path) not in ("json", "text")
