"""The padding of experts whose kernel needs rounder sizes. vLLM makes it zero, and its loader need not write it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from snapshot.core.copies import Box, box_size, uncovered

_GROUP = 32  # gpt-oss's loader shards MXFP4 experts by whole groups, so the last rank may get fewer


def expert_padding(model: Any, written: Mapping[str, Sequence[Box]]) -> Iterator[tuple[str, list[Box]]]:
    """What is unwritten counts as padding only if it has exactly the size that the layer's config gives for that."""
    for path, layer in model.named_modules():
        sizes = getattr(layer, "moe_config", None)
        if not getattr(sizes, "intermediate_size_per_partition_unpadded", None):
            continue
        for key, tensor in layer.named_parameters(path, recurse=False):
            shape, boxes = tuple(tensor.shape), written.get(key, ())
            filled = sum(map(box_size, boxes))
            if 0 < filled < math.prod(shape) and filled in _unpadded_sizes(key, shape, sizes):
                yield key, uncovered(shape, boxes)


def _unpadded_sizes(key: str, shape: tuple[int, ...], sizes: Any) -> set[int]:
    hidden, even_width = sizes.hidden_dim_unpadded, sizes.intermediate_size_per_partition_unpadded
    padded_hidden, padded_width = sizes.hidden_dim, sizes.intermediate_size_per_partition
    step = math.ceil(even_width / _GROUP) * _GROUP
    widths = {even_width, min(step, even_width * sizes.tp_size - step * sizes.tp_rank)}
    if key.endswith("w13_bias"):
        hidden = padded_hidden
    if key.endswith("w2_bias"):
        widths = {padded_width}
    return {math.prod(shape) * hidden * width // (padded_hidden * padded_width) for width in widths}
