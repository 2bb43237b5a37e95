"""The one path from a live model to a manifest. It reads no tensor data unless digests are asked for."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache
from typing import Annotated, Any

from msgspec import Meta

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import REPLICATED, Facet, Manifest, Parameter, Provenance, Shape, View, split_on
from snapshot.core.trace import Trace
from snapshot.core.validation import checked
from snapshot.engines.fastdeploy.fd_config import configured_size, recipe_of
from snapshot.engines.mapping import ModelMapping, has_mapping, read_mapping
from snapshot.engines.versions import loaded_versions
from snapshot.launch.group import explain, on_every_rank
from snapshot.tensors.metadata import dtype_of, is_dist, is_dtensor, shape_of, tensor_identity


def capture_model(
    model: Any,
    *,
    trainer_degree: int | None = None,
    digests: bool = False,
    group: Any = None,
    refuse_stale: bool = False,
    trace_like: Trace | None = None,
) -> Manifest:
    """This rank's manifest or, with `group`, that of all its ranks. The model is left as it was found.

    `refuse_stale` is for a guard: it fails when the model would hand the trainer a mapping cached for another degree.
    With `trace_like`, a model that has vLLM's `load_weights` is traced with the same names.
    """

    def capture_here() -> Manifest:
        checked(trainer_degree, Annotated[int, Meta(ge=1)] | None, "trainer_degree")
        answer = read_mapping(model, trainer_degree, refuse_stale=refuse_stale) if has_mapping(model) else None
        manifest = rank_manifest(model, answer, trainer_degree=trainer_degree, digests=digests)
        if trace_like is None or not hasattr(model, "load_weights") or not hasattr(model, "named_modules"):
            return manifest
        from snapshot.engines.vllm.tracer import trace_loader  # it imports torch, as the model has

        return with_trace(manifest, trace_loader(model, trace_like.fed, trace_like.origin))

    return capture_here() if group is None else join_ranks(on_every_rank(capture_here, group))


def rank_manifest(
    model: Any, answer: ModelMapping | None, *, trainer_degree: int | None = None, digests: bool = False
) -> Manifest:
    """One rank's tensors, with the mapping that the caller has asked the model for."""
    tensors = tensors_of(model)
    fd_config = getattr(model, "fd_config", None)
    trust_split_axis = fd_config is None and not _has_fastdeploy_layers(tensors.values())
    parameters = _parameters(tensors, trust_split_axis, whole=configured_size(fd_config) == 1)
    holds: list[Facet] = ["shapes", "ties"]
    if answer is not None:
        holds.append("mapping")
    if digests:
        from snapshot.tensors.digests import digest_all

        holds.append("digests")
        parameters = {key: parameters[key]._replace(digest=digest) for key, digest in digest_all(tensors).items()}
    recipe = None if fd_config is None else recipe_of(fd_config, parameters, trainer_degree)
    mapping, notes = answer or ModelMapping({})
    return Manifest([View(parameters, mapping)], holds, Provenance("live", loaded_versions(), notes=notes), recipe)


def with_trace(manifest: Manifest, trace: Trace) -> Manifest:
    """One rank's manifest, with the mapping that its loader was seen to follow."""
    view = View(manifest.union.parameters, trace.mapping(), trace)
    return Manifest([view], manifest.holds | {"mapping"}, manifest.provenance, manifest.recipe)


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
    return Manifest(views, first.holds, first.provenance, first.recipe).with_provenance(notes=tuple(notes))


def tensors_of(model: Any) -> dict[str, Any]:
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


def _parameters(tensors: Mapping[str, Any], trust_split_axis: bool, *, whole: bool) -> dict[str, Parameter]:
    """A wrong placement would read as a change, so in doubt there is none."""
    parameters: dict[str, Parameter] = {}
    first_keys: dict[Hashable, str] = {}
    shared = cache(Parameter)  # layers repeat, and each new object brings the garbage collector nearer
    for key in sorted(tensors):
        tensor = tensors[key]
        first = first_keys.setdefault(tensor_identity(tensor), key)
        try:
            dist = is_dist(tensor)
            shape, dtype = shape_of(tensor, dist), dtype_of(tensor)
            if dist:
                placement, global_shape = _dist_placement(tensor), tuple(map(int, tensor.shape))
            elif is_dtensor(tensor):
                placement, global_shape = _dtensor_placement(tensor), tuple(tensor.shape)
            elif whole:
                placement, global_shape = REPLICATED, None
            else:
                placement, global_shape = _marked_placement(tensor, shape) if trust_split_axis else None, None
        except Exception as error:
            raise SnapshotError(f"the model's tensor {key!r}: {explain(error)}") from error
        parameters[key] = shared(shape, dtype, placement, global_shape, None if first == key else first)
    return parameters


def _has_fastdeploy_layers(tensors: Iterable[Any]) -> bool:
    """FastDeploy's layers keep `split_axis` as it was when they transpose a weight, or do not split it at all."""
    return any("output_dim" in (own := getattr(tensor, "__dict__", ())) or "weight_loader" in own for tensor in tensors)


def _marked_placement(tensor: Any, shape: Shape) -> str | None:
    """The split that Paddle's parallel layers mark. Expert weights are marked as distributed with no axis."""
    axis = getattr(tensor, "split_axis", None)
    if type(axis) is int and 0 <= axis < len(shape) and getattr(tensor, "is_distributed", False) is True:
        return split_on(axis)
    return None


def _dist_placement(tensor: Any) -> str | None:
    """The placement of one of Paddle's distributed tensors, where a single axis or none describes it."""
    axes = set()
    for placement, length in zip(tensor.placements, tensor.process_mesh.shape, strict=False):
        if length > 1 and placement.is_shard():
            axes.add(placement.get_dim() % len(tensor.shape))
        elif length > 1 and not placement.is_replicated():
            return None
    if len(axes) > 1:
        return None
    return split_on(axes.pop()) if axes else REPLICATED


def _dtensor_placement(tensor: Any) -> str | None:
    """The same for torch. Its strided shards are no single slice, though some versions derive them from Shard."""
    spread = [one for one, length in zip(tensor.placements, tensor.device_mesh.shape, strict=True) if length > 1]
    if any(type(one).__name__ not in ("Shard", "Replicate") for one in spread):
        return None
    axes = {one.dim % len(tensor.shape) for one in spread if one.is_shard()}
    return None if len(axes) > 1 else split_on(axes.pop()) if axes else REPLICATED
