"""From what a caller hands us, a model, a tensor or a process group, to the module for its framework."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from snapshot.core.errors import SnapshotError, explain
from snapshot.weights import megatron
from snapshot.weights.collectives import Collectives
from snapshot.weights.tensor import Tensor


class EmptyModelError(SnapshotError):
    """In a group this need be no fault: torch can give a full state dict to rank 0, and an empty one to the others."""


def weights_of(model: Any, whose: str = "the model", *, sharded: bool = False) -> dict[str, Tensor]:
    """The tensors of anything with `state_dict()`, or of a mapping. `sharded` prefers `sharded_state_dict()`."""
    if sharded and megatron.is_megatrons(model):
        try:
            model = megatron.tensors_by_key(model)
        except Exception as error:
            raise SnapshotError(f"{whose}'s sharded_state_dict(): {explain(error)}") from error
    weights = {}
    for name, raw in state_dict_of(model, whose, sharded=sharded).items():
        if name.endswith("_extra_state") and not hasattr(raw, "shape"):  # torch lets a module save any object there
            continue
        try:
            weights[name] = wrap(raw)
        except Exception as error:
            raise SnapshotError(f"{whose}'s tensor {name!r}: {explain(error)}") from error
    if not weights:
        raise EmptyModelError(f"{whose} is empty: it has no tensors")
    return weights


def local_weights(model: Any, whose: str) -> dict[str, Tensor]:
    """A rollout rank's tensors are its own shards, also where they are distributed tensors."""
    return {key: tensor.local for key, tensor in weights_of(model, whose).items()}


def state_dict_of(model: Any, whose: str = "the model", *, sharded: bool = False) -> Mapping[str, Any]:
    state = model
    if sharded and callable(getattr(unwrapped(model), "sharded_state_dict", None)):
        method = unwrapped(model).sharded_state_dict
    else:
        method = getattr(model, "state_dict", None)
    if callable(method):
        try:
            state = method()
        except Exception as error:
            raise SnapshotError(f"{whose}'s state_dict() failed: {explain(error)}") from error
    if not isinstance(state, Mapping):
        raise SnapshotError(
            f"{whose} must have a state_dict() that returns a mapping of name to tensor, or be such a mapping; "
            f"found {type(state).__name__}"
        )
    for name in state:
        if not isinstance(name, str) or not name:
            raise SnapshotError(f"{whose}'s keys must be text, and not empty; found {name!r}")
    return state


def inner_attribute(model: Any, name: str) -> Any:
    """An attribute of the model, or of the one that its data-parallel wrappers hold. None if neither has it."""
    while model is not None and not hasattr(model, name):
        model = getattr(model, "module", getattr(model, "_layers", None))
    return getattr(model, name, None)


def unwrapped(model: Any) -> Any:
    """Fleet's wrappers hide themselves from `state_dict()`, but not from `sharded_state_dict()`."""
    while type(model).__module__.startswith("paddle.distributed."):
        inner = getattr(model, "_sub_layers", {})
        if list(inner) not in (["_layers"], ["_layer"]):
            break
        [model] = inner.values()
    return model


def wrap(raw: Any) -> Tensor:
    return _wrapper_of(type(raw))(raw)  # type: ignore[arg-type]


@cache
def _wrapper_of(kind: type) -> Callable[[Any], Tensor]:
    """Whoever holds a framework's tensor has imported the framework, so none is imported here for nothing."""
    if issubclass(kind, Tensor):
        return lambda tensor: tensor
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        from snapshot.weights.torch import wrap_torch

        return wrap_torch
    if issubclass(kind, getattr(sys.modules.get("paddle"), "Tensor", ())):
        from snapshot.weights.paddle import wrap_paddle

        return wrap_paddle
    return _wrap_other


def _wrap_other(raw: Any) -> Tensor:
    from snapshot.weights.arrays import ArrayTensor

    if hasattr(raw, "local_tensor"):
        from snapshot.weights.paddle import from_sharded_weight

        return from_sharded_weight(raw, wrap(raw.local_tensor))
    return ArrayTensor(raw)


def collectives_of(group: Any) -> Collectives:
    if isinstance(group, Collectives):
        return group
    if isinstance(group, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ())):
        from snapshot.weights.torch import TorchCollectives

        return TorchCollectives(group)
    if isinstance(getattr(group, "nranks", None), int) and isinstance(getattr(group, "rank", None), int):
        from snapshot.weights.paddle import PaddleCollectives

        return PaddleCollectives(group)
    raise SnapshotError(
        f"group must be a Paddle or torch process group, found {type(group).__name__}; "
        "fleet.get_hybrid_communicate_group().get_model_parallel_group() gives the tensor-parallel one, and "
        "vllm.distributed.get_world_group().cpu_group that of vLLM's ranks"
    )
