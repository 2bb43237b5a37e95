"""The one path from a live model to a manifest. It reads no tensor data unless digests are asked for."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cache
from typing import Annotated, Any

from msgspec import Meta

from snapshot.core.errors import SnapshotError
from snapshot.core.garbage import collector_paused
from snapshot.core.manifest import REPLICATED, Facet, Manifest, Parameter, Provenance, View, split_on
from snapshot.core.trace import Trace
from snapshot.core.validation import checked
from snapshot.distributed.group import on_every_rank
from snapshot.engines.fastdeploy.fd_config import configured_size, recipe_of
from snapshot.engines.mapping import ModelMapping, has_mapping, read_mapping
from snapshot.engines.rollout import open_rollout
from snapshot.engines.versions import loaded_versions
from snapshot.weights.live import weights_of
from snapshot.weights.tensor import DistributedTensor, Weights


def capture_model(
    model: Any,
    *,
    trainer_degree: int | None = None,
    digests: bool = False,
    group: Any = None,
    refuse_stale: bool = False,
    trace_like: Trace | None = None,
    tensors: Weights | None = None,
) -> Manifest:
    """This rank's manifest or, with `group`, that of all its ranks. The model is left as it was found.

    `refuse_stale` is for a guard: it fails when the model would hand the trainer a mapping cached for another degree.
    With `trace_like`, a model that has vLLM's `load_weights` is traced with the same names, and is taken in its
    loader's layout. `tensors` stand for the model's state dict.
    """

    def capture_here() -> Manifest:
        if trace_like is None or not hasattr(model, "load_weights") or not hasattr(model, "named_modules"):
            return _rank_manifest(model, tensors, trainer_degree, digests, refuse_stale)
        from snapshot.engines.vllm.running import trace_running  # it imports torch, as the model has

        rollout = open_rollout(model, "the model")
        rollout.require_known("the model cannot be compared with its baseline")
        manifest = _rank_manifest(model, rollout.tensors, trainer_degree, digests, refuse_stale)
        return with_trace(manifest, trace_running(model, rollout, trace_like))

    return capture_here() if group is None else join_ranks(on_every_rank(capture_here, group))


@collector_paused()
def _rank_manifest(
    model: Any, tensors: Weights | None, trainer_degree: int | None, digests: bool, refuse_stale: bool
) -> Manifest:
    checked(trainer_degree, Annotated[int, Meta(ge=1)] | None, "trainer_degree")
    holds: list[Facet] = ["shapes", "ties"]
    mapping, notes = ModelMapping({})
    if has_mapping(model):
        holds.append("mapping")
        mapping, notes = read_mapping(model, trainer_degree, refuse_stale=refuse_stale)
    tensors = weights_of(model) if tensors is None else tensors
    fd_config = getattr(model, "fd_config", None)
    parameters = _parameters(tensors, fd_config)
    if digests:
        from snapshot.weights.digests import digest_all

        holds.append("digests")
        md5s = digest_all({key: tensor.local for key, tensor in tensors.items()})
        parameters = {key: parameter._replace(digest=md5s[key]) for key, parameter in parameters.items()}
    recipe = None if fd_config is None else recipe_of(fd_config, parameters, trainer_degree)
    return Manifest([View(parameters, mapping)], holds, Provenance("live", loaded_versions(), notes=notes), recipe)


def with_trace(manifest: Manifest, trace: Trace) -> Manifest:
    """One rank's manifest, with the mapping that its loader was seen to follow."""
    view = View(manifest.union.parameters, trace.mapping(), trace)
    return Manifest([view], manifest.holds | {"mapping"}, manifest.provenance, manifest.recipe)


def join_ranks(parts: Sequence[Manifest]) -> Manifest:
    """One manifest from those of consecutive ranks."""
    first = parts[0]
    views: list[View] = []
    for rank, part in enumerate(parts):
        if part.holds != first.holds:
            raise SnapshotError(
                f"rank {rank} has {', '.join(sorted(part.holds))}, but rank 0 has {', '.join(sorted(first.holds))}; "
                "every rank must pass the same kind of model and the same arguments"
            )
        views += first.views if part.views == first.views else part.views
    notes = dict.fromkeys(note for part in parts for note in part.provenance.notes)
    return Manifest(views, first.holds, first.provenance, first.recipe).with_provenance(notes=tuple(notes))


def _parameters(tensors: Weights, fd_config: Any) -> dict[str, Parameter]:
    """A wrong placement would read as a change, so in doubt there is none."""
    parameters: dict[str, Parameter] = {}
    first_keys: dict[Hashable, str] = {}
    is_unsharded = configured_size(fd_config) == 1
    shared = cache(Parameter)  # layers repeat, so they share their entries
    for key in sorted(tensors):
        tensor, placement, global_shape = tensors[key], None, None
        if isinstance(tensor, DistributedTensor):
            axes, global_shape = tensor.split_axes, tensor.shape
            placement = None if len(axes) > 1 else split_on(min(axes)) if axes else REPLICATED
        elif is_unsharded:
            placement = REPLICATED
        elif fd_config is None and (axis := tensor.split_axis) is not None:  # FastDeploy's marks cannot be trusted
            placement = split_on(axis)
        first = first_keys.setdefault(tensor.identity, key)
        parameters[key] = shared(
            tensor.local.shape, tensor.dtype, placement, global_shape, None if first == key else first
        )
    return parameters
