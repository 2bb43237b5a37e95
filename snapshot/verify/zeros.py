"""Refuses a trainer whose weights are zeros, as they are when it was offloaded or never loaded."""

from __future__ import annotations

from collections import defaultdict

from snapshot.core.copies import full_box
from snapshot.core.patterns import split_indices
from snapshot.planning.plan import Plan
from snapshot.weights.numbers import widen
from snapshot.weights.tensor import Tensor, Weights, naming


def zero_weights(plan: Plan, weights: Weights) -> str | None:
    """One tensor may be zero, but not all matrices of the model, a layer or its experts. `weights` may be a rank's."""
    used = dict.fromkeys(name for target in plan for name in target.sources)
    tensors = {name: weights[name].local for name in used if name in weights and plan.trainer.stored(name).shape}
    shapes = {name: tensor.shape for name, tensor in tensors.items() if 0 not in tensor.shape}
    matrices = [name for name, shape in shapes.items() if len(shape) > 1 and min(shape[-2:]) > 1]
    layers = defaultdict(list)
    for name in matrices:
        template, indices = split_indices(name)
        if indices and template[0].endswith(("layers.", "blocks.")):
            layers[f"{template[0]}{indices[0]}"].append(name)
        if ".experts." in name:  # trainers keep them in a buffer of their own, which is offloaded separately
            layers[name.partition(".experts.")[0] + ".experts"].append(name)
    holds_everything = len(shapes) == len(used)
    groups = {"the model": list(shapes) if holds_everything and not matrices else matrices}
    groups |= {layer: names for layer, names in layers.items() if len(names) > 1}
    for what, names in groups.items():
        if names and all(_is_zero(name, tensors[name]) for name in names):
            return (
                f"the trainer's weights of {what} are all zeros, such as {names[0]}. Check that they are loaded, and "
                "not offloaded"
            )
    return None


def _is_zero(name: str, tensor: Tensor) -> bool:
    """The first row nearly always tells, so a healthy trainer costs one small read for each layer."""
    full = full_box(tensor.shape)
    first_row = (*((0, 1) for _ in full[:-1]), *full[-1:])
    with naming(f"the trainer's {name}"):
        return not any(widen(tensor.read(box)).any() for box in (first_row, full))
