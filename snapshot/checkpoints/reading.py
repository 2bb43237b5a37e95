"""A path to its reader. A file's format is told by its first bytes: FastDeploy calls safetensors `.pdparams` too."""

from __future__ import annotations

import gc
import os
from pathlib import Path

from snapshot.checkpoints.contents import Checkpoint, opened
from snapshot.checkpoints.distributed import read_distributed
from snapshot.checkpoints.folder import NUMBERED_SHARD, checkpoint_files
from snapshot.checkpoints.pdparams import read_pdparams
from snapshot.checkpoints.pickle_objects import Record
from snapshot.checkpoints.pickle_walker import walk_pickle
from snapshot.checkpoints.safetensors_file import read_safetensors
from snapshot.checkpoints.shard_files import join_files, read_index
from snapshot.core.errors import SnapshotError
from snapshot.core.files import LFS_POINTER


def read_checkpoint(path: Path) -> Checkpoint:
    collecting = gc.isenabled()
    gc.disable()  # the collector would go over the growing tables again and again, and find nothing
    try:
        checkpoint = _read_folder(path) if os.path.isdir(path) else _read_named_file(path)
    finally:
        if collecting:
            gc.enable()
    if not checkpoint.tensors:
        raise SnapshotError(f"{path}: the checkpoint holds no tensors")
    return checkpoint


def _read_folder(folder: Path) -> Checkpoint:
    names, notes = checkpoint_files(folder)
    checkpoint = join_files(folder, {name: _read_entry(folder / name) for name in names})
    return checkpoint._replace(notes=notes + checkpoint.notes)


def _read_named_file(path: Path) -> Checkpoint:
    checkpoint = _read_entry(path)
    numbered = NUMBERED_SHARD.fullmatch(path.name)
    if path.suffix == ".distcp" or (numbered and int(numbered["count"]) != 1):
        note = f"{path.name} is one shard of a checkpoint; give its folder for the whole"
        return checkpoint._replace(notes=(note, *checkpoint.notes))
    return checkpoint


def _read_entry(path: Path) -> Checkpoint:
    """A file of tensors, or one that names such files."""
    kind = _format_of(path)
    if kind == "json":
        return read_index(path, _read_shard)
    if kind == "safetensors":
        return read_safetensors(path)
    pickled = walk_pickle(path)
    return read_distributed(path, pickled, _read_shard) if type(pickled) is Record else read_pdparams(path, pickled)


def _read_shard(path: Path) -> Checkpoint:
    kind = _format_of(path)
    if kind == "json":
        raise SnapshotError(f"{path}: named as a shard, but it is JSON")
    return read_safetensors(path) if kind == "safetensors" else read_pdparams(path, walk_pickle(path))


def _format_of(path: Path) -> str:
    with opened(path) as (file, size):
        start = file.read(256)
    # First, because the length of a safetensors header may start with any byte.
    if start[4:9] == b"\0\0\0\0{":
        return "safetensors"
    if start[:1] == b"\x80" and start[1:2] != b"\0":
        return "pickle"
    if start.startswith(LFS_POINTER):
        raise SnapshotError(f"{path}: a Git LFS pointer, not the file itself; run `git lfs pull`")
    if start.startswith(b"PK\3\4"):
        raise SnapshotError(f"{path}: a zip archive, as PyTorch writes, which is not supported; save it as safetensors")
    if size < 9:
        raise SnapshotError(
            f"{path}: the file is cut off after {size} byte(s)" if size else f"{path}: the file is empty"
        )
    # What may precede JSON: a byte-order mark, white space, and the zeros of UTF-16.
    if start.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"{") or path.suffix == ".json":
        return "json"
    raise SnapshotError(f"{path}: not a checkpoint: neither safetensors nor a pickle of protocol 2 to 5")
