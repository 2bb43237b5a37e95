"""Do a tensor's shards hold each of its elements exactly once?"""

from __future__ import annotations

import math
from collections.abc import Sequence

from snapshot.core.manifest import Shape
from snapshot.tensors.stored import Shard

Block = tuple[Shape, Shape]  # where it starts on each axis, and where it ends


def coverage_fault(shape: Shape, shards: Sequence[Shard]) -> str | None:
    """What is wrong, as the end of a sentence about the shards."""
    runs: dict[Block, list[tuple[int, int]]] = {}
    for shard in shards:
        ends = tuple(start + length for start, length in zip(shard.offset, shard.shape, strict=True))
        if len(ends) != len(shape) or any(end > length for end, length in zip(ends, shape, strict=True)):
            return "reach outside it"
        if count := math.prod(shard.tensor.shape):
            runs.setdefault((shard.offset, ends), []).append((shard.flat_start, count))
    # Flattened shards are runs within a block, and must follow one another.
    for block_runs in runs.values():
        filled = 0
        for start, count in sorted(block_runs):
            if start < filled:
                return "overlap"
            filled = start + count
    if _any_overlap(sorted(runs)):
        return "overlap"
    held = sum(count for block_runs in runs.values() for _, count in block_runs)
    if held < math.prod(shape):
        return f"hold only {held:,} of its {math.prod(shape):,} elements: a shard is missing"
    return None


def _any_overlap(blocks: list[Block]) -> bool:
    if len(blocks) < 2:
        return False
    # Sweep along the axis that is cut most often, so that the usual split costs one comparison for each block.
    axis = max(range(len(blocks[0][0])), key=lambda axis: len({starts[axis] for starts, _ in blocks}))
    reaching: list[Block] = []
    for starts, ends in sorted(blocks, key=lambda block: block[0][axis]):
        reaching = [block for block in reaching if block[1][axis] > starts[axis]]
        for other_starts, other_ends in reaching:
            if all(a < d and c < b for a, b, c, d in zip(starts, ends, other_starts, other_ends, strict=True)):
                return True
        reaching.append((starts, ends))
    return False
