"""How a live tensor is placed over ranks. A wrong placement would read as a change, so in doubt there is none."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from snapshot.core.manifest import REPLICATED, Shape, split_on


def has_fastdeploy_marks(tensors: Iterable[Any]) -> bool:
    """FastDeploy's layers keep `split_axis` as it was when they transpose a weight, or do not split it at all."""
    return any("output_dim" in (own := getattr(tensor, "__dict__", ())) or "weight_loader" in own for tensor in tensors)


def marked_placement(tensor: Any, shape: Shape) -> str | None:
    """The split that Paddle's parallel layers mark. Expert weights are marked as distributed with no axis."""
    axis = getattr(tensor, "split_axis", None)
    if type(axis) is int and 0 <= axis < len(shape) and getattr(tensor, "is_distributed", False) is True:
        return split_on(axis)
    return None


def dist_placement(tensor: Any) -> str | None:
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
