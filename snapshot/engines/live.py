"""The one path from a live model to a manifest. It reads no tensor data unless digests are asked for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import REPLICATED, Facet, Manifest, Parameter, Provenance, View
from snapshot.engines.fastdeploy.fd_config import configured_size, recipe_of
from snapshot.engines.mapping import Answer, ask_gently, has_mapping
from snapshot.engines.placement import dist_placement, has_fastdeploy_marks, marked_placement
from snapshot.engines.versions import loaded_versions
from snapshot.launch.group import explain, on_every_rank
from snapshot.tensors.metadata import dtype_of, is_dist, shape_of


def capture_model(
    model: Any,
    *,
    trainer_degree: int | None = None,
    digests: bool = False,
    group: Any = None,
    refuse_stale: bool = False,
) -> Manifest:
    """This rank's manifest or, with `group`, that of all its ranks. The model is left as it was found.

    `refuse_stale` is for a guard: it fails when the model would hand the trainer a mapping cached for another degree.
    """

    def capture_here() -> Manifest:
        if trainer_degree is not None and (type(trainer_degree) is not int or trainer_degree < 1):
            raise SnapshotError(f"trainer_degree must be a whole number from 1, found {trainer_degree!r}")
        answer = ask_gently(model, trainer_degree, refuse_stale=refuse_stale) if has_mapping(model) else None
        return rank_manifest(model, answer, trainer_degree=trainer_degree, digests=digests)

    return capture_here() if group is None else join_ranks(on_every_rank(capture_here, group))


def rank_manifest(
    model: Any, answer: Answer | None, *, trainer_degree: int | None = None, digests: bool = False
) -> Manifest:
    """One rank's tensors, with the mapping that the caller has asked the model for."""
    tensors = _tensors_of(model)
    fd_config = getattr(model, "fd_config", None)
    marks_hold = fd_config is None and not has_fastdeploy_marks(tensors.values())
    parameters = _parameters(tensors, marks_hold, whole=configured_size(fd_config) == 1)
    holds: list[Facet] = ["shapes", "ties"]
    if answer is not None:
        holds.append("mapping")
    if digests:
        from snapshot.tensors.digests import digest_all

        holds.append("digests")
        parameters = {key: parameters[key]._replace(digest=digest) for key, digest in digest_all(tensors).items()}
    recipe = None if fd_config is None else recipe_of(fd_config, parameters, trainer_degree)
    mapping, notes = answer or Answer({})
    return Manifest([View(parameters, mapping)], holds, Provenance("live", loaded_versions(), recipe, notes))


def join_ranks(parts: Sequence[Manifest]) -> Manifest:
    """One manifest from each rank's own, in rank order."""
    first = parts[0]
    views: list[View] = []
    for rank, part in enumerate(parts):
        if part.holds != first.holds:
            raise SnapshotError(
                f"rank {rank} has {', '.join(sorted(part.holds))}, but rank 0 has {', '.join(sorted(first.holds))}; "
                "every rank must pass the same kind of model and the same arguments"
            )
        views.append(first.views[0] if part.views == first.views else part.views[0])
    notes = dict.fromkeys(note for part in parts for note in part.provenance.notes)
    return Manifest(views, first.holds, replace(first.provenance, notes=tuple(notes)))


def _tensors_of(model: Any) -> dict[str, Any]:
    state = model
    if callable(getattr(model, "state_dict", None)):
        try:
            state = model.state_dict()
        except Exception as error:
            raise SnapshotError(f"the model's state_dict() failed: {explain(error)}") from error
    if not isinstance(state, Mapping):
        raise SnapshotError(
            "a model must have a state_dict() that returns a mapping of name to tensor, or be such a mapping; "
            f"found {type(state).__name__}"
        )
    tensors = dict(state)
    if not tensors:
        raise SnapshotError("the model is empty: it holds no tensors")
    for key in tensors:
        if not isinstance(key, str) or not key:
            raise SnapshotError(f"the model's keys must be text, and not empty; found {key!r}")
    return tensors


def _parameters(tensors: Mapping[str, Any], marks_hold: bool, *, whole: bool) -> dict[str, Parameter]:
    parameters: dict[str, Parameter] = {}
    first_keys: dict[int, str] = {}
    shared = cache(Parameter)  # layers repeat, and each new object brings the garbage collector nearer
    for key in sorted(tensors):
        tensor = tensors[key]
        first = first_keys.setdefault(id(tensor), key)
        try:
            dist = is_dist(tensor)
            shape, dtype = shape_of(tensor, dist), dtype_of(tensor)
            if dist:
                placement, global_shape = dist_placement(tensor), tuple(map(int, tensor.shape))
            elif whole:
                placement, global_shape = REPLICATED, None
            else:
                placement, global_shape = marked_placement(tensor, shape) if marks_hold else None, None
        except Exception as error:
            raise SnapshotError(f"the model's tensor {key!r}: {explain(error)}") from error
        parameters[key] = shared(shape, dtype, placement, global_shape, None if first == key else first)
    return parameters
