"""Without a description: could any conversion at all turn the trainer's shape into the rollout model's?"""

from __future__ import annotations

from collections.abc import Iterator

from snapshot.core.manifest import Shape, TrainingNames, names_in
from snapshot.core.roles import padded_vocabulary
from snapshot.rules.shapes.storage import is_quantized, swap_last_axes, without_unit_axes

_UNDESCRIBED = "shapes: there is no description of these parameters to say which conversions are right"


def undescribed_faults(
    shape: Shape, dtype: str | None, names: TrainingNames, sources: list[Shape], ranks: int | None
) -> Iterator[tuple[str, str]]:
    """Only a plain copy or stack on one rank passes. `ranks` is None for one rank of an unknown number."""
    count = len(names_in(names))
    stack = () if isinstance(names, str) else (count,)
    stacked = (*stack, *sources[0])
    if ranks == 1 and len(sources) == 1 and (shape == stacked or (count == 1 and shape == sources[0])):
        return
    may_be_joined = bool(stack) and len(shape) == len(sources[0])  # the names may be parts, such as q, k and v
    if may_be_joined or (len(sources) == 1 and _could_convert(stacked, shape, ranks, packed=is_quantized(dtype))):
        yield "not-checked", _UNDESCRIBED
        return
    found = (f"{count} tensors of " if stack else "") + " and ".join(str(list(source)) for source in sources)
    cause = "no stacking, split, padding, transposition or quantization turns one into the other"
    yield "shape-mismatch", f"the rollout model has {list(shape)}, the trainer {found}: {cause}"


def _could_convert(source: Shape, target: Shape, ranks: int | None, *, packed: bool) -> bool:
    """A `packed` target may hold two values in a byte."""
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
    padded = padded_vocabulary(before)
    if ranks is None:
        return after < before or after == padded
    # Replicated KV heads leave each rank more than an even share, and less than the whole.
    return after * ranks == padded or after < before <= after * ranks
