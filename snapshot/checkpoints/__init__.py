"""Checkpoints, read from their headers: no Paddle, no pickle code, and no tensor data until it is asked for."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from snapshot.checkpoints.reading import read_checkpoint
from snapshot.core.manifest import Facet, Manifest, Parameter, Provenance, View
from snapshot.tensors.stored import StoredTensor

__all__ = ["checkpoint_manifest", "open_checkpoint"]


def open_checkpoint(path: Path) -> Mapping[str, StoredTensor]:
    """The tensors of a checkpoint file or folder, by name. `snapshot.tensors` reads their values."""
    return read_checkpoint(Path(path)).tensors


def checkpoint_manifest(path: Path, *, digests: bool = False) -> Manifest:
    checkpoint = read_checkpoint(Path(path))
    tensors = checkpoint.tensors
    holds: list[Facet] = ["shapes"]
    knows_ties = all(tensor.saved_as for tensor in tensors.values())
    if knows_ties:
        holds.append("ties")
    md5s: Mapping[str, str] = {}
    if digests:
        from snapshot.tensors.digests import digest_all

        holds.append("digests")
        md5s = digest_all(tensors)
    parameters = {}
    first_keys: dict[object, str] = {}
    for key in sorted(tensors):
        tensor, digest = tensors[key], md5s.get(key)
        first = first_keys.setdefault((tensor.identity, digest), key) if knows_ties else key
        parameters[key] = Parameter(tensor.shape, tensor.dtype, same_as=None if first == key else first, digest=digest)
    return Manifest([View(parameters, {})], holds, Provenance("checkpoint", notes=checkpoint.notes))
