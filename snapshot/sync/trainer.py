"""The trainer's side of a plan: the name, shape and dtype of each whole tensor, and the tensors if they are at hand."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from snapshot.core.manifest import REPLICATED, Manifest, Parameter, Shape, split_on
from snapshot.sync.derived import Derivation
from snapshot.tensors.metadata import is_torch
from snapshot.tensors.stored import StoredTensor

# Given an adapter's module as the trainer names it, its name in peft, and its rank. None is for unknown.
ScalingOf = Callable[[str, str | None, int], float | None]
# By a module's plain name and an adapter's name in peft. An adapter that is merged or switched off has 0.
LiveScalings = Mapping[tuple[str, str | None], float]


class Header(NamedTuple):
    shape: Shape | None  # of the whole tensor; None when only a rank's part of it is known, or the source has no shapes
    dtype: str | None
    shards: Shape = ()  # for each axis, into how many runs the trainer's own ranks divide it; empty for none


class Adapter(NamedTuple):
    """One module's LoRA adapter."""

    module: str
    a: str
    b: str
    rank: int
    scaling: float  # 0 for one that is merged already, or switched off
    out_in: bool  # peft's: A is [rank, in] and B is [out, rank]. Paddle's are the other way round


@dataclass
class Trainer:
    headers: Mapping[str, Header]
    ties: Mapping[str, frozenset[str]] = field(default_factory=dict)  # for a name that shares its tensor, all its names
    tensors: Mapping[str, Any] | None = None  # a manifest has none
    holds_shapes: bool = True
    notices: list[str] = field(default_factory=list)
    predicted: bool = False
    doubts: list[str] = field(default_factory=list)  # why no check of it may pass
    framework: str | None = None  # whose tensors or files these are, where they tell: "paddle" or "torch"
    origin: str = ""  # how they tell, in the words of a report
    for_loader: bool = False  # it goes to the engine's own loader, which knows no wrappers and dequantizes nothing
    folder: Path | None = None  # of a checkpoint
    config: Mapping[str, Any] = field(default_factory=dict)  # its own config.json, or a live model's `config`
    # What the plan has yet to put together: the parts in a tensor-parallel trainer's files, and the adapters.
    parts: Mapping[str, tuple[StoredTensor, ...]] = field(default_factory=dict)
    adapters: list[Adapter] = field(default_factory=list)
    scalings: LiveScalings | ScalingOf = field(default_factory=dict)  # from the live model, or from an earlier plan
    # The names whose values are computed, and the headers of what they are computed from, as that is stored.
    derived: Mapping[str, Derivation] = field(default_factory=dict)
    ingredients: Mapping[str, Header] = field(default_factory=dict)
    beside: Mapping[str, Any] = field(default_factory=dict)  # the tensors of an adapter that was given apart

    def stored(self, name: str) -> Header:
        return self.ingredients.get(name) or self.headers[name]

    def possible_shapes(self, name: str) -> list[Shape]:
        """Of the whole tensor. Each rank's file may hold all of it, or a run of any one axis."""
        if name not in self.parts:
            return [shape] if (shape := self.stored(name).shape) is not None else []
        first, *others = parts = self.parts[name]
        if any((part.shape, part.dtype) != (first.shape, first.dtype) for part in others):
            return []
        shape = first.shape
        return [shape, *((*shape[:n], length * len(parts), *shape[n + 1 :]) for n, length in enumerate(shape))]


def framework_of(tensor: Any) -> str | None:
    return "torch" if is_torch(tensor) else "paddle" if hasattr(tensor, "_is_initialized") else None


def live_origin(framework: str | None) -> str:
    return f"its tensors are {'Paddle' if framework == 'paddle' else framework}'s" if framework else ""


def live_config(model: Any) -> dict[str, Any]:
    """A live model's `config` as plain JSON values, looking through data-parallel wrappers. Empty if it has none."""
    while model is not None and not hasattr(model, "config"):
        model = getattr(model, "module", getattr(model, "_layers", None))
    config: Any = getattr(model, "config", {})
    if not isinstance(config, Mapping):
        config = config.to_dict() if hasattr(config, "to_dict") else getattr(config, "__dict__", {})
    return dict(json.loads(json.dumps(dict(config), default=str, skipkeys=True)))


def declares_fp8(config: Mapping[str, Any]) -> bool:
    quantization = config.get("quantization_config")
    return isinstance(quantization, Mapping) and quantization.get("quant_method") == "fp8"


def fp8_block(config: Any) -> Shape | None:
    """The block size that a config.json states."""
    quantization = config.get("quantization_config") if isinstance(config, Mapping) else None
    block = quantization.get("weight_block_size") if isinstance(quantization, Mapping) else None
    is_pair = isinstance(block, list | tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
    return tuple(block or ()) if is_pair else None


def trainer_of(manifest: Manifest, tensors: Mapping[str, Any] | None = None) -> Trainer:
    """`manifest` describes `tensors`, and may hold each rank's part of a tensor and not the whole."""
    # A source that says of one tensor that it is split, says so of all that are.
    unmarked_is_whole = len(manifest.views) == 1 or any(
        parameter.global_shape or parameter.placement for parameter in manifest.parameters.values()
    )
    headers = {}
    for name, first in manifest.parameters.items():
        parts = [view.parameters[name] for view in manifest.views if name in view.parameters]
        shape = first.global_shape or _joined_shape(parts, unmarked_is_whole)
        shards = _stored_shards(tensors[name]) if tensors else _rank_shards(first, shape)
        headers[name] = Header(shape, first.dtype, shards)
    notices = [f"the trainer: {note}" for note in manifest.provenance.notes]
    if manifest.predicted:
        notices.insert(0, "the trainer given is itself a predicted rollout layout, not a training model")
    trainer = Trainer(headers, manifest.union.ties(), tensors, "shapes" in manifest.holds, notices, manifest.predicted)
    trainer.config = manifest.recipe.config if manifest.recipe else {}
    if manifest.provenance.engine == "paddleformers":
        trainer.framework, trainer.origin = "paddle", "PaddleFormers built it"
    return trainer


def is_split(parameter: Parameter) -> bool:
    return parameter.placement not in (None, REPLICATED)


def _joined_shape(parts: list[Parameter], unmarked_is_whole: bool) -> Shape | None:
    first = parts[0]
    if first.shape is None or any((part.shape, part.placement) != (first.shape, first.placement) for part in parts):
        return None
    if not is_split(first):
        return first.shape if unmarked_is_whole or first.placement == REPLICATED else None
    if len(parts) == 1:  # one rank of an unknown number
        return None
    return tuple(
        length * len(parts) if first.placement == split_on(axis) else length for axis, length in enumerate(first.shape)
    )


def _rank_shards(part: Parameter, whole: Shape | None) -> Shape:
    if part.shape is None or whole is None or part.shape == whole or len(part.shape) != len(whole):
        return ()
    return tuple(-(-length // max(share, 1)) for length, share in zip(whole, part.shape, strict=True))


def _stored_shards(tensor: Any) -> Shape:
    if not isinstance(tensor, StoredTensor) or len(tensor.shards) < 2:
        return ()
    return tuple(len(set(starts)) for starts in zip(*(shard.offset for shard in tensor.shards), strict=True))
