"""Checkpoints, read from their headers: no Paddle, no pickle code, and no tensor data until it is asked for."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from snapshot.checkpoints.contents import Checkpoint
from snapshot.checkpoints.reading import read_checkpoint
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Facet, Manifest, Parameter, Provenance, View
from snapshot.tensors.stored import StoredTensor

__all__ = ["Checkpoint", "checkpoint_manifest", "manifest_of", "open_checkpoint", "read_checkpoint"]


def open_checkpoint(path: Path) -> Mapping[str, StoredTensor]:
    """The whole tensors of a checkpoint file or folder, by name. `snapshot.tensors` reads their values."""
    checkpoint = read_checkpoint(Path(path))
    if checkpoint.parts:
        raise SnapshotError(
            f"{path}: the files of {len(checkpoint.by_rank)} tensor-parallel ranks, which hold parts of tensors and "
            "do not say how those join"
        )
    return checkpoint.tensors


def checkpoint_manifest(path: Path, *, digests: bool = False) -> Manifest:
    return manifest_of(read_checkpoint(Path(path)), digests=digests)


def manifest_of(checkpoint: Checkpoint, *, digests: bool = False) -> Manifest:
    """A tensor-parallel trainer's files give a view for each rank."""
    by_rank = checkpoint.by_rank
    knows_ties = all(tensor.saved_as for tensors in by_rank for tensor in tensors.values())
    holds: list[Facet] = ["shapes"]
    holds += ["ties"] if knows_ties else []
    holds += ["digests"] if digests else []
    views = [_view(tensors, knows_ties, digests) for tensors in by_rank]
    return Manifest(views, holds, Provenance("checkpoint", notes=checkpoint.notes))


def _view(tensors: Mapping[str, StoredTensor], knows_ties: bool, digests: bool) -> View:
    md5s: Mapping[str, str] = {}
    if digests:
        from snapshot.tensors.digests import digest_all  # it needs numpy

        md5s = digest_all(tensors)
    parameters = {}
    first_keys: dict[object, str] = {}
    for key in sorted(tensors):
        tensor, digest = tensors[key], md5s.get(key)
        first = first_keys.setdefault((tensor.identity, digest), key) if knows_ties else key
        parameters[key] = Parameter(tensor.shape, tensor.dtype, same_as=None if first == key else first, digest=digest)
    return View(parameters, {})
