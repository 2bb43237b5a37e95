"""The one description of a trainer, whether it is a live model, a checkpoint or a manifest. It holds no values."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from snapshot.checkpoints import Checkpoint
from snapshot.core.copies import full_box
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import REPLICATED, Manifest, Parameter, Shape, split_on
from snapshot.core.shards import Metadata, Shard, TensorMeta, merge
from snapshot.trainers.views import Viewed, Views, viewed_metadata
from snapshot.weights.live import inner_attribute
from snapshot.weights.megatron import is_megatrons
from snapshot.weights.tensor import Weights

# By a module's plain name and an adapter's name in peft. An adapter that is merged or switched off has 0.
LiveScalings = Mapping[tuple[str, str | None], float]


class Adapter(NamedTuple):
    """One module's LoRA adapter."""

    module: str
    a: str
    b: str
    rank: int
    scaling: float  # 0 for one that is merged already, or switched off
    out_in: bool  # peft's: A is [rank, in] and B is [out, rank]. Paddle's are transposed
    name: str | None = None  # in a peft model, which may have several
    experts: int | None = None  # how many it stacks. `module` is then the parameter, such as `experts.down_proj`


class Origin(NamedTuple):
    """Where a trainer's tensors come from, as far as that tells their layout."""

    framework: str | None = None  # "paddle" or "torch"
    evidence: str = ""  # what shows the framework, in the words of a report
    is_bare: bool = False  # tensors without a model or a config, which anyone may have put together
    under_tensor_parallelism: bool = False  # the process that handed them over is one of several such ranks
    in_files: bool = False
    adapter_apart: bool = False  # its adapter was given beside it, and may be of another framework
    predicted: bool = False
    for_loader: bool = False  # they go to the engine's own loader, which knows no wrappers and dequantizes nothing
    placed_by_megatron: bool = False  # its sharded_state_dict() says where the shards lie, live or in a checkpoint
    settings_on: frozenset[str] = frozenset()  # of those that the trainer recorded with its checkpoint


@dataclass(frozen=True)
class Trainer:
    tensors: Metadata  # the weights. An FP8 weight stands here for its product with its scales
    origin: Origin = field(default_factory=Origin)
    ties: Mapping[str, frozenset[str]] = field(default_factory=dict)  # for a name that has aliases, all its names
    config: Mapping[str, Any] = field(default_factory=dict)  # its own config.json, or a live model's `config`
    scalings: LiveScalings = field(default_factory=dict)  # what a live model's LoRA layers say
    # By an adapter's name, or by None for the only one: the path and the content of its config.
    lora_configs: Mapping[str | None, tuple[str, Any]] = field(default_factory=dict)
    replaced: tuple[str, ...] = ()  # the tensors that an adapter's file gave in full, in place of the base's
    adapters: tuple[Adapter, ...] = ()
    ingredients: Metadata = field(default_factory=dict)  # the adapters, and FP8 weights and scales, as stored
    views: Views = field(default_factory=dict)  # the tensors that are parts of stored ones, or have other names there
    notices: tuple[str, ...] = ()
    undecided: tuple[str, ...] = ()  # why no check of it may pass

    def stored(self, name: str) -> TensorMeta:
        return self.ingredients.get(name) or self.tensors[name]

    def renamed(self, names: Mapping[str, str]) -> Trainer:
        """With only the tensors in `names`, each under its new name."""
        ties = {
            names[name]: aliases
            for name in self.ties.keys() & names.keys()
            if len(aliases := frozenset(names[alias] for alias in self.ties[name] & names.keys())) > 1
        }
        return replace(self, tensors={new: self.tensors[old] for old, new in names.items()}, ties=ties)

    def with_views(self, viewed: Viewed) -> Trainer:
        views = viewed.views
        renamed = {view.name: name for name, view in views.items() if view.name in self.ties}
        ties = {
            renamed.get(name, name): frozenset(renamed.get(alias, alias) for alias in aliases)
            for name, aliases in self.ties.items()
        }
        tensors = viewed_metadata(self.tensors, views)
        return replace(self, tensors=tensors, ties=ties, views=views, notices=self.notices + viewed.notices)

    @cached_property
    def has_shapes(self) -> bool:
        return any(meta.dtype for meta in self.tensors.values())

    def fused_shards(self, meta: TensorMeta, axis: int, declared: int | None) -> int | None:
        """How many runs a fused axis has that each hold their own gate and up, or q, k and v. None if nothing tells."""
        count = meta.shard_count(axis)
        if count > 1 and meta.fused_per_shard:
            return count
        if declared is not None:
            return declared
        if count > 1:  # FSDP keeps the order. Under tensor parallelism, only the model's forward pass knows it
            return 1 if self._is_only_fsdp else None
        may_be_gathered = self.origin.is_bare and not (self.origin.in_files or meta.fused_per_shard)
        return None if may_be_gathered and self.is_tensor_parallel else 1

    @cached_property
    def is_tensor_parallel(self) -> bool:
        """FSDP and expert parallelism split only the first axis."""
        return self.origin.under_tensor_parallelism or any(
            meta.shard_count(axis) > 1
            for meta in set(self.tensors.values())
            for axis in range(1, len(meta.shape or ()))
        )

    @cached_property
    def _is_only_fsdp(self) -> bool:
        """FSDP splits every weight of the modules that it wraps. Tensor parallelism leaves the norms whole."""
        is_split: dict[int, set[bool]] = defaultdict(set)
        for meta in {meta for name, meta in self.tensors.items() if name.endswith("weight")}:
            if meta.shape and meta.shape[0] > 1:
                is_split[len(meta.shape)].add(meta.shard_count(0) > 1)
        return not self.is_tensor_parallel and (True in is_split[1] or is_split[2] == {True})


def merge_trainers(of_ranks: Sequence[Trainer | None]) -> Trainer:
    """The trainer that the processes of a group hold together."""
    by_rank = {rank: trainer for rank, trainer in enumerate(of_ranks) if trainer is not None}
    if not by_rank:
        raise SnapshotError("the trainer is empty: no rank was given a trainer that has tensors")
    parts = list(by_rank.values())
    if len(of_ranks) == 1:
        return parts[0]
    ties = {name: names for part in parts for name, names in part.ties.items()}
    for part in parts:  # a tie must hold on every rank that has the name
        for name in ties.keys() & part.tensors.keys():
            ties[name] &= part.ties.get(name, frozenset([name]))
    scalings = {layer: scaling for part in parts for layer, scaling in part.scalings.items()}
    if unlike := [layer[0] for part in parts for layer, own in part.scalings.items() if own != scalings[layer]]:
        raise SnapshotError(f"the trainer's ranks disagree on the scaling of {unlike[0]}, or on whether it is merged")
    tensors = merge({rank: part.tensors for rank, part in by_rank.items()})
    config = next((part.config for part in parts if part.config), {})
    return replace(parts[0], tensors=tensors, ties=ties, scalings=scalings, config=config)


def from_live(model: Any, weights: Weights, *, under_tensor_parallelism: bool) -> Trainer:
    framework = next(iter(weights.values())).framework
    evidence = f"its tensors are {'Paddle' if framework == 'paddle' else framework}'s" if framework else ""
    origin = Origin(framework, evidence, isinstance(model, Mapping), under_tensor_parallelism)
    origin = origin._replace(placed_by_megatron=is_megatrons(model))
    return Trainer(_metadata(weights), origin, _ties(weights), _live_config(model))


def from_checkpoint(checkpoint: Checkpoint, config: Mapping[str, Any]) -> Trainer:
    by_megatron = "sharded_backend" in checkpoint.settings_on
    origin = Origin(
        is_bare=not config, in_files=True, placed_by_megatron=by_megatron, settings_on=checkpoint.settings_on
    )
    if checkpoint.format in ("pt", "np"):
        framework = "torch" if checkpoint.format == "pt" else "paddle"
        origin = origin._replace(framework=framework, evidence=f"its files' metadata says '{checkpoint.format}'")
    elif "torch" in checkpoint.containers:
        origin = origin._replace(framework="torch", evidence="its files are torch's")
    elif "pickle" in checkpoint.containers:
        origin = origin._replace(framework="paddle", evidence="its files are Paddle's")
    notices = tuple(f"the trainer: {note}" for note in checkpoint.notes)
    if (ranks := len(checkpoint.by_rank)) > 1:
        notices += (f"the files of the trainer's {ranks} ranks were joined, in the order of their names",)
    return Trainer(_metadata(checkpoint.tensors), origin, _ties(checkpoint.tensors), config, notices=notices)


def _metadata(weights: Weights) -> Metadata:
    shared: dict[TensorMeta, TensorMeta] = {}  # layers repeat, and each new object brings the garbage collector nearer
    return {name: shared.setdefault(meta := weights[name].meta, meta) for name in sorted(weights)}


def _ties(weights: Weights) -> dict[str, frozenset[str]]:
    names: dict[Hashable, list[str]] = defaultdict(list)
    for name, tensor in weights.items():
        names[tensor.identity].append(name)
    return {name: frozenset(aliases) for aliases in names.values() if len(aliases) > 1 for name in aliases}


def _live_config(model: Any) -> dict[str, Any]:
    """A live model's `config` as plain JSON values, looking through data-parallel wrappers. Empty if it has none."""
    while isinstance(model, Mapping | list | tuple) and not hasattr(model, "config"):  # model chunks share one config
        model = next(iter(model.values() if isinstance(model, Mapping) else model), None)
    config = inner_attribute(model, "config")
    if not isinstance(config, Mapping):
        config = config.to_dict() if hasattr(config, "to_dict") else getattr(config, "__dict__", {})
    return dict(json.loads(json.dumps(dict(config), default=str, skipkeys=True)))


def from_manifest(manifest: Manifest) -> Trainer:
    """The manifest may hold each rank's shard of a tensor, and not the full one."""
    # A source that says of one tensor that it is split, says so of all that are.
    unmarked_is_full = len(manifest.views) == 1 or any(
        parameter.global_shape or parameter.placement for parameter in manifest.parameters.values()
    )

    @cache  # layers and experts repeat
    def meta_of(*parts: Parameter) -> TensorMeta:
        first = parts[0]
        shape = first.global_shape or _joined_shape(parts, unmarked_is_full)
        shards = (Shard(full_box(first.shape), ()),) if shape and first.shape and 0 not in first.shape else ()
        return TensorMeta(shape, first.dtype, shards, fused_per_shard=first.global_shape is None)

    by_rank = [view.parameters for view in manifest.views]
    tensors = {name: meta_of(*[rank[name] for rank in by_rank if name in rank]) for name in manifest.parameters}
    notices = tuple(f"the trainer: {note}" for note in manifest.provenance.notes)
    if manifest.predicted:
        notices = ("the trainer given is itself a predicted rollout layout, not a training model", *notices)
    origin = Origin(predicted=manifest.predicted)
    if manifest.provenance.engine == "paddleformers":
        origin = Origin("paddle", "PaddleFormers built it")
    config = manifest.recipe.config if manifest.recipe else manifest.provenance.config
    return Trainer(tensors, origin, manifest.union.ties(), config, notices=notices)


def _joined_shape(parts: Sequence[Parameter], unmarked_is_full: bool) -> Shape | None:
    first = parts[0]
    if first.shape is None or any((part.shape, part.placement) != (first.shape, first.placement) for part in parts):
        return None
    if not first.is_split:
        return first.shape if unmarked_is_full or first.placement == REPLICATED else None
    if len(parts) == 1:  # one rank of an unknown number
        return None
    return tuple(
        length * len(parts) if first.placement == split_on(axis) else length for axis, length in enumerate(first.shape)
    )
