"""Refuses a trainer whose weights are zeros, as they are when it was offloaded or never loaded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from snapshot.core.copies import whole_box
from snapshot.core.errors import SnapshotError
from snapshot.core.patterns import split_indices
from snapshot.sync.plan import Plan
from snapshot.tensors.data import read_box
from snapshot.tensors.metadata import dtype_of, number_name, shape_of
from snapshot.tensors.numbers import number_type, widen


def require_nonzero_weights(plan: Plan, tensors: Mapping[str, Any]) -> None:
    if reason := zero_weights(plan, tensors):
        raise SnapshotError(reason)


def zero_weights(plan: Plan, tensors: Mapping[str, Any]) -> str | None:
    """One tensor may rightly be zero, but not all matrices of the model or of a layer. `tensors` may be one rank's."""
    used = dict.fromkeys(name for supply in plan for name in supply.names)
    shapes = {name: shape for name in used if name in tensors and 0 not in (shape := shape_of(tensors[name]))}
    matrices = [name for name, shape in shapes.items() if len(shape) > 1 and min(shape[-2:]) > 1]
    layers = defaultdict(list)
    for name in matrices:
        template, indices = split_indices(name)
        if indices and template[0].endswith(("layers.", "blocks.")):
            layers[f"{template[0]}{indices[0]}"].append(name)
    holds_everything = len(shapes) == len(used)
    groups = {"the model": list(shapes) if holds_everything and not matrices else matrices}
    groups |= {layer: names for layer, names in layers.items() if len(names) > 1}
    for what, names in groups.items():
        if names and all(_is_zero(name, tensors[name]) for name in names):
            return f"the trainer's weights of {what} are all zeros, such as {names[0]}. Offloaded, or never loaded?"
    return None


def _is_zero(name: str, tensor: Any) -> bool:
    """The first row nearly always tells, so a healthy trainer costs one small read for each layer."""
    whole = whole_box(shape_of(tensor))
    first_row = (*((0, 1) for _ in whole[:-1]), *whole[-1:])
    try:
        values = (read_box(tensor, box).view(number_type(number_name(dtype_of(tensor)))) for box in (first_row, whole))
        return not any(widen(part).any() for part in values)
    except SnapshotError as error:
        raise SnapshotError(f"the trainer's {name}: {error}") from error
