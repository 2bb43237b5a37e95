"""Megatron-Core's `sharded_state_dict()`, as the tensors that its distributed checkpoint would hold.

The dict's own names number layers and experts as each rank does, so an entry's `key` names it instead. Megatron is
never imported here.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from snapshot.core.copies import box_at, lies_in
from snapshot.core.errors import SnapshotError
from snapshot.weights.tensor import LocalShard, Tensor
from snapshot.weights.windows import ManyShards


def is_megatrons(thing: Any) -> bool:
    """A model or an entry of a sharded state dict; or a list or dict that has one, however deep."""
    if isinstance(thing, Mapping | list | tuple):
        inner = thing.values() if isinstance(thing, Mapping) else thing
        return "megatron.core" in sys.modules and any(map(is_megatrons, inner))
    if (wrapped := _wrapped(thing)) is not None:
        return is_megatrons(wrapped)
    return any(kind.__module__.startswith("megatron.core.") for kind in type(thing).__mro__)


def _wrapped(thing: Any) -> Any:
    """The model inside a data-parallel, mixed-precision or compiling wrapper, or None."""
    children = getattr(thing, "_modules", {})
    return next(iter(children.values())) if list(children) in (["module"], ["_orig_mod"]) else None


def tensors_by_key(given: Any) -> dict[str, Tensor]:
    """`given` is a model or its sharded state dict, or a list or dict of those of a rank's model chunks."""
    from snapshot.weights.torch import TorchTensor

    shards: dict[str, list[LocalShard]] = defaultdict(list)
    first_entries: dict[str, Any] = {}
    for entry in _sharded_tensors(given):
        if entry.data is None or getattr(entry, "flattened_range", None) is not None:
            raise SnapshotError(f"Megatron's {entry.key} has no data, or is an optimizer's flat shard; give the model")
        local = TorchTensor(entry.data.detach()[(None,) * entry.prepend_axis_num + (...,)])
        box, first = box_at(entry.global_offset, local.shape), first_entries.setdefault(entry.key, entry)
        if (entry.global_shape, entry.dtype) != (first.global_shape, first.dtype) or not lies_in(
            box, entry.global_shape
        ):
            raise SnapshotError(f"the shards of Megatron's {entry.key} do not make one tensor")
        shards[entry.key].append(LocalShard(box, local))
    return {
        key: ManyShards(tuple(map(int, first_entries[key].global_shape)), own[0].tensor.dtype, own)
        for key, own in shards.items()
    }


def _sharded_tensors(entry: Any) -> Iterator[Any]:
    if isinstance(entry, Mapping | list | tuple):
        for inner in entry.values() if isinstance(entry, Mapping) else entry:
            yield from _sharded_tensors(inner)
    elif (wrapped := _wrapped(entry)) is not None:  # a wrapper may prefix the keys; a checkpoint does not
        yield from _sharded_tensors(wrapped)
    elif hasattr(entry, "sharded_state_dict"):
        yield from _sharded_tensors(entry.sharded_state_dict())
    elif hasattr(entry, "build_fn"):  # a factory, which takes a rank's own gate and up apart
        yield from _sharded_tensors(entry.build())
    elif hasattr(entry, "prepend_axis_num"):
        yield entry
    elif hasattr(entry, "shape"):
        raise SnapshotError("Megatron's sharded state dict contains a plain tensor, which has no shard offsets")
