"""Do the two sides' shapes fit a parameter spec? If they do not, the likely cause in words."""

from __future__ import annotations

from collections.abc import Iterator

from snapshot.core.dtypes import is_quantized
from snapshot.core.manifest import Shape, swap_last_axes
from snapshot.core.specs import (
    ParameterSpec,
    fits,
    padded_vocabulary,
    rank_shape,
    section_specs,
    sections,
    without_unit_axes,
)
from snapshot.trainers.formats import ORIENTATION_SETTINGS, SourceLayout


def rollout_mismatch(spec: ParameterSpec, actual: Shape, size: int) -> str | None:
    expected = rank_shape(spec, size)
    if actual == expected:
        return None
    cause = _cause(spec, expected, actual)
    if actual == swap_last_axes(expected):
        now = "in_out" if spec.transposed else "out_in"
        cause = "transposed"
        if spec.kind not in ("plain", "scale") and spec.quantization is None:
            cause += f'. If that is intended, declare orientation = "{now}" for these keys in [[tool.snapshot.layout]]'
    return (
        f"expected {list(expected)} in the rollout model, from its config at tensor-parallel size {size}, "
        f"found {list(actual)}: {cause}"
    )


def trainer_mismatches(spec: ParameterSpec, layout: SourceLayout, found: list[tuple[Shape, ...]]) -> Iterator[str]:
    """`found` has the distinct rows of shapes behind the layout's rows of names."""
    if spec.experts not in (None, listed := len(layout.slots or layout.names)):
        yield f"the model has {spec.experts} experts, but the mapping lists {listed} names"
    stack = () if layout.slots is None else (max(layout.slots) + 1,)
    for row in found:
        for part, shape in zip(section_specs(spec, len(row)), row, strict=True):
            expected = (*stack, *(part.full_shape[::-1] if layout.out_in else part.full_shape))
            if shape[: len(stack)] != stack or not fits(part, shape[len(stack) :], layout.out_in):
                yield _trainer_mismatch(part, expected, shape)


def mismatch_without_spec(
    shape: Shape, dtype: str | None, stack: Shape, sources: list[Shape], ranks: int | None
) -> str | None:
    """Without a spec: None when some conversion could explain the shapes. `ranks` is None for an unknown number."""
    may_be_joined = bool(stack) and len(shape) == len(sources[0])  # the names may be parts, such as q, k and v
    if may_be_joined or (
        len(sources) == 1 and _could_convert((*stack, *sources[0]), shape, ranks, is_quantized(dtype))
    ):
        return None
    shown = (f"{stack[0]} tensors of " if stack else "") + " and ".join(str(list(source)) for source in sources)
    cause = "no stacking, split, padding, transposition or quantization turns one into the other"
    return f"the rollout model has {list(shape)}, the trainer {shown}: {cause}"


def _trainer_mismatch(spec: ParameterSpec, expected: Shape, actual: Shape) -> str:
    message = f"expected {list(expected)} in the trainer, found {list(actual)}"
    if actual == swap_last_axes(expected):
        setting = ORIENTATION_SETTINGS.get(spec.kind)
        remedy = f". If the sync allows for that, declare {setting} in [tool.snapshot.trainer]" if setting else ""
        return f"{message}: transposed{remedy}"
    if len(expected) == len(spec.full_shape) + 1 == len(actual) + 1:
        return f"{message}: the mapping gives one name for a stack of {expected[0]} experts"
    return f"{message}: {_cause(spec, expected, actual)}"


def _cause(spec: ParameterSpec, expected: Shape, actual: Shape) -> str:
    if len(expected) != len(actual):
        return "the number of axes differs"
    axes = [axis for axis, length in enumerate(expected) if actual[axis] != length]
    if len(axes) > 1:
        return "the two sides may have different configs"
    axis = axes[0]
    wanted, length = expected[axis], actual[axis]
    if spec.experts is not None and len(expected) == 3 and axis == 0:
        return "the number of stacked tensors differs"
    if spec.kind in ("embedding", "head") and wanted != spec.full_shape[spec.kind == "embedding"]:
        return "the vocabulary size differs" + _ratio(wanted, length)
    if spec.kind == "router" and wanted == spec.full_shape[-1]:
        return "the number of experts differs"
    if spec.fused is not None and wanted == spec.full_shape[spec.fused.axis]:
        if spec.fused.kv_heads:
            return f"the numbers of heads may differ, or {spec.fused} are not fused" + _ratio(wanted, length)
        if length in sections(spec):
            return f"{spec.fused} are not fused" + _ratio(wanted, length)
    return f"axis {axis} differs" + _ratio(wanted, length)


def _ratio(wanted: int, length: int) -> str:
    if 0 < length < wanted and wanted % length == 0:
        return f", or it is one of {wanted // length} ranks' shards"
    if 0 < wanted < length and length % wanted == 0:
        return f", or it still has to be split over {length // wanted} ranks"
    return ""


def _could_convert(source: Shape, target: Shape, ranks: int | None, packed: bool) -> bool:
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
