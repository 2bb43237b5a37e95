"""Without a description: could any conversion at all turn the trainer's shape into the rollout model's?"""

from __future__ import annotations

from snapshot.manifest import Shape
from snapshot.rules.shapes_storage import swap_last_axes, without_unit_axes

_VOCABULARY_MULTIPLE = 64


def could_convert(source: Shape, target: Shape, ranks: int | None, *, packed: bool) -> bool:
    """`ranks` is None for one rank of an unknown number. A `packed` target may hold two values in a byte."""
    sources = {source, without_unit_axes(source)}
    targets = {target, without_unit_axes(target)}
    if packed and len(target) >= 2:
        targets.add((*target[:-2], 2 * target[-2], target[-1]))
    sources |= {swap_last_axes(shape) for shape in sources}
    return any(_could_split(whole, part, ranks) for whole in sources for part in targets)


def _could_split(whole: Shape, part: Shape, ranks: int | None) -> bool:
    if len(whole) != len(part):
        return False
    changed = [(before, after) for before, after in zip(whole, part, strict=True) if before != after]
    if len(changed) != 1:
        return not changed
    before, after = changed[0]
    padded = before + -before % _VOCABULARY_MULTIPLE
    if ranks is None:
        return after < before or after == padded
    # Replicated KV heads leave each rank more than an even share, and less than the whole.
    return after * ranks == padded or after < before <= after * ranks
