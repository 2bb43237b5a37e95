"""Refuses a trainer whose weights are zeros, as they are when it was offloaded or never loaded."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cache

from snapshot.core.copies import full_box
from snapshot.core.patterns import split_indices
from snapshot.planning.plan import Plan
from snapshot.weights.numbers import widen
from snapshot.weights.tensor import Tensor, Weights, naming

_BLOCK = re.compile(r".*\.(\w*attn|\w*attention|mlp)(?=\.)")
_EMBEDDING = re.compile(r"(embed_tokens|word_embeddings|wte)\.(base_layer\.)?weight$")


def zero_weights(plan: Plan, weights: Weights) -> str | None:
    """A norm or one projection may be zero, but not a whole block or the embedding. `weights` may be a rank's."""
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
        elif block := _BLOCK.match(name):
            layers[block[0]].append(name)
    holds_everything = len(shapes) == len(used)
    groups = {"the model": list(shapes) if holds_everything and not matrices else matrices}
    groups |= {layer: names for layer, names in layers.items() if len(names) > 1}
    for name in filter(_EMBEDDING.search, matrices):  # a later shard may hold nothing but padding
        if any(not any(start for start, _ in shard.box) for shard in weights[name].meta.shards):
            groups[name.removesuffix(".weight")] = [name]
    is_zero = cache(lambda name: _is_zero(name, tensors[name]))
    for what, names in groups.items():
        if names and all(map(is_zero, names)):
            return (
                f"the trainer's weights of {what} are all zeros, such as {names[0]}. Check that they are loaded, and "
                "not offloaded"
            )
    return None


def _is_zero(name: str, tensor: Tensor) -> bool:
    """One row nearly always tells. It is the middle one, since an embedding's first may be the padding token's."""
    full = full_box(tensor.shape)
    row = (*((length // 2, length // 2 + 1) for length in tensor.shape[:-1]), *full[-1:])
    with naming(f"the trainer's {name}"):
        return not any(widen(tensor.read(box)).any() for box in (row, full))
