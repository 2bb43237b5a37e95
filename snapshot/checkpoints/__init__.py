"""Checkpoints, read from their headers: no Paddle, no pickle code, and no tensor data until it is asked for."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from snapshot.checkpoints.configs import config_beside
from snapshot.checkpoints.contents import Checkpoint
from snapshot.checkpoints.reading import read_checkpoint
from snapshot.core.manifest import Facet, Manifest, Parameter, Provenance, View
from snapshot.weights.stored import StoredTensor
from snapshot.weights.tensor import Weights

__all__ = ["Checkpoint", "checkpoint_manifest", "read_checkpoint"]


def checkpoint_manifest(path: Path, *, digests: bool = False) -> Manifest:
    """A tensor-parallel trainer's files give a view for each rank."""
    checkpoint = read_checkpoint(Path(path))
    by_rank = checkpoint.by_rank
    knows_ties = all(
        isinstance(tensor, StoredTensor) and tensor.saved_as for tensors in by_rank for tensor in tensors.values()
    )
    holds: list[Facet] = ["shapes"]
    holds += ["ties"] if knows_ties else []
    holds += ["digests"] if digests else []
    views = [_view(tensors, knows_ties, digests) for tensors in by_rank]
    return Manifest(views, holds, Provenance("checkpoint", notes=checkpoint.notes, config=config_beside(Path(path))))


def _view(tensors: Weights, knows_ties: bool, digests: bool) -> View:
    md5s: Mapping[str, str] = {}
    if digests:
        from snapshot.weights.digests import digest_all  # it needs numpy

        md5s = digest_all(tensors)
    parameters = {}
    first_keys: dict[object, str] = {}
    for key in sorted(tensors):
        tensor, digest = tensors[key], md5s.get(key)
        first = first_keys.setdefault((tensor.identity, digest), key) if knows_ties else key
        parameters[key] = Parameter(tensor.shape, tensor.dtype, same_as=None if first == key else first, digest=digest)
    return View(parameters, {})
