"""Files: told by their content, read as people really save them, and written atomically."""

from __future__ import annotations

import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from snapshot.core.errors import SnapshotError

MAX_TEXT_BYTES = 1 << 30
SNIFFED_BYTES = 4096

FileFormat = Literal["safetensors", "pickle", "zip", "index", "json", "text"]

_CONFLICT_MARKER = re.compile(r"^(<{7}( |$)|={7}\s*$|>{7}( |$))", re.MULTILINE)


def user_path(word: str | os.PathLike[str], what: str) -> Path:
    """A path as a caller gave it, with `~` expanded. `Path("")` would be the working directory."""
    if not isinstance(word, str | os.PathLike) or not isinstance(text := os.fspath(word), str) or "\0" in text:
        raise SnapshotError(f"{what} must be a path, not {word!r}")
    if not text:
        raise SnapshotError(f"{what} is empty; is a shell variable unset?")
    return Path(os.path.expanduser(text))


@contextmanager
def accessing(path: Path, verb: Literal["read", "written"] = "read") -> Iterator[None]:
    """Turns the system's errors into ones that name the file."""
    try:
        yield
    except OSError as error:
        raise SnapshotError(f"{path}: cannot be {verb}: {error.strerror}") from error


def file_version(status: os.stat_result) -> tuple[int, ...]:
    """Changes when the file is written to, or another takes its name."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def changed_while_read(path: Path) -> SnapshotError:
    return SnapshotError(
        f"{path}: the file changed while it was read. Work on a copy, or run again when nothing is writing it"
    )


def file_format(path: Path) -> FileFormat:
    with accessing(path), path.open("rb") as file:
        return format_of(file.read(SNIFFED_BYTES), path)


def format_of(start: bytes, path: Path) -> FileFormat:
    """Told by a file's first SNIFFED_BYTES, since names mislead: FastDeploy calls safetensors `.pdparams` too."""
    _refuse_lfs_pointer(start, path)
    if start[4:9] == b"\0\0\0\0{":  # first, because the length of a safetensors header may start with any byte
        return "safetensors"
    if start[:1] == b"\x80" and start[1:2] != b"\0":
        return "pickle"
    if start.startswith(b"PK\3\4"):
        return "zip"
    start = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")  # UTF-16's zeros, and byte-order marks
    if not start.startswith((b"{", b"[")) and path.suffix.lower() != ".json":
        return "text"
    return "index" if b'"weight_map"' in start and b'"format_version"' not in start else "json"


def _refuse_lfs_pointer(start: bytes, path: Path) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise SnapshotError(f"{path}: a Git LFS pointer, not the file itself; run `git lfs pull`")


def read_text(path: Path, *, allow_empty: bool = False) -> str:
    """The file's text with `\\n` line ends, whatever its Unicode encoding."""
    data = _read_bytes(path)
    _refuse_lfs_pointer(data, path)
    text = _decode(data, path)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not allow_empty and (not text or text.isspace()):
        raise SnapshotError(f"{path}: the file is empty")
    return text


def _read_bytes(path: Path) -> bytes:
    with accessing(path), path.open("rb") as file:
        before = os.fstat(file.fileno())
        blocks: list[bytes] = []
        size = 0
        # A pipe has no size, and one read up to the limit would reserve that much memory.
        while max(size, before.st_size) <= MAX_TEXT_BYTES and (block := file.read(max(before.st_size, 1 << 16))):
            blocks.append(block)
            size += len(block)
        after = os.fstat(file.fileno())
    if max(size, before.st_size) > MAX_TEXT_BYTES:
        raise SnapshotError(f"{path}: larger than the limit of {MAX_TEXT_BYTES >> 30} GiB for a text or JSON file")
    # A file that was replaced meanwhile has been read whole from the open one.
    if stat.S_ISREG(before.st_mode) and (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise changed_while_read(path)
    return b"".join(blocks)


def _decode(data: bytes, path: Path) -> str:
    try:
        return data.decode(json.detect_encoding(data)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = "the file is cut off" if error.end == len(error.object) else "save it as UTF-8"
        raise SnapshotError(f"{path}, line {line}: not {error.encoding.upper()} text; {cause}") from error


def refuse_conflict_markers(text: str, path: Path) -> None:
    if marker := _CONFLICT_MARKER.search(text):
        line = text.count("\n", 0, marker.start()) + 1
        raise SnapshotError(f"{path}, line {line}: a merge-conflict marker; resolve the conflict first")


def parse_json(text: str, path: Path, *, check_duplicates: bool = True) -> Any:
    """Parse JSON. A key given twice with different values is refused, where `json` would keep the last silently."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            for key, value in pairs:
                if result[key] != value:
                    line = text.count("\n", 0, max(text.rfind(json.dumps(key, ensure_ascii=False)), 0)) + 1
                    raise SnapshotError(f"{path}, line {line}: duplicate key {key!r}, with conflicting values")
        return result

    try:
        return json.loads(text, object_pairs_hook=unique if check_duplicates else None)
    except json.JSONDecodeError as error:
        refuse_conflict_markers(text, path)
        found = text[error.pos : error.pos + 20].strip()
        cause = f"the file is cut off, or is not JSON ({error.msg}: found {repr(found) if found else 'the end'})"
        raise SnapshotError(f"{path}, line {error.lineno}, column {error.colno}: {cause}") from error
    except (RecursionError, ValueError) as error:
        raise SnapshotError(f"{path}: not usable JSON: nested too deeply, or a number is too long") from error


def write_atomically(path: Path, content: str | bytes) -> None:
    """A kill or a full disk leaves the old content or the new, whole."""
    data = content.encode() if isinstance(content, str) else content
    with accessing(path, "written"):
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # a pipe or a device must not be replaced by a file
        else:
            _replace(path.resolve(), data)


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
