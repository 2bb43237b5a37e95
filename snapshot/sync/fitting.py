"""Do the two sides' shapes fit a route? If they do not, the likely cause in words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from snapshot.core.manifest import Shape
from snapshot.core.roles import QKV, GateUp, Role, divided_axis, padded_vocabulary, rank_shape, sections
from snapshot.sync.descriptions import swap_last_axes
from snapshot.sync.trainer_formats import ORIENTATION_SETTINGS, Holding


def is_quantized(dtype: str | None) -> bool:
    return dtype is not None and dtype.startswith(("int8", "uint8", "float8"))


def is_wide_integer(dtype: str | None) -> bool:
    """uint16 is how Paddle hands bfloat16 to numpy."""
    return dtype in ("int16", "int32", "int64", "uint32", "uint64", "bool")


def rollout_misfit(role: Role, found: Shape, size: int) -> str | None:
    expected = rank_shape(role, size)
    if found == expected:
        return None
    cause = _cause(role, expected, found)
    if found == swap_last_axes(expected):
        now = "in_out" if role.transposed else "out_in"
        remedy = f'. If that is intended, declare orientation = "{now}" for these keys in [[tool.snapshot.layout]]'
        cause = "transposed" + remedy * (role.kind not in ("plain", "scale") and role.quantization is None)
    return (
        f"expected {list(expected)} in the rollout model, from its config at tensor-parallel size {size}, "
        f"found {list(found)}: {cause}"
    )


def trainer_misfits(role: Role, holding: Holding, found: list[tuple[Shape, ...]]) -> Iterator[str]:
    """`found` has the distinct rows of shapes behind the holding's rows of names."""
    if role.experts not in (None, listed := len(holding.slots or holding.names)):
        yield f"the model has {role.experts} experts, but the mapping lists {listed} names"
    stack = () if holding.slots is None else (max(holding.slots) + 1,)
    for row in found:
        for part, shape in zip(part_roles(role, len(row)), row, strict=True):
            expected = (*stack, *(part.whole_shape[::-1] if holding.out_in else part.whole_shape))
            if shape[: len(stack)] != stack or not fits(part, shape[len(stack) :], holding.out_in):
                yield _trainer_misfit(part, expected, shape)


def undescribed_misfit(
    shape: Shape, dtype: str | None, stack: Shape, sources: list[Shape], ranks: int | None
) -> str | None:
    """Without a role: None when some conversion could explain the shapes. `ranks` is None for an unknown number."""
    may_be_joined = bool(stack) and len(shape) == len(sources[0])  # the names may be parts, such as q, k and v
    if may_be_joined or (
        len(sources) == 1 and _could_convert((*stack, *sources[0]), shape, ranks, is_quantized(dtype))
    ):
        return None
    found = (f"{stack[0]} tensors of " if stack else "") + " and ".join(str(list(source)) for source in sources)
    cause = "no stacking, split, padding, transposition or quantization turns one into the other"
    return f"the rollout model has {list(shape)}, the trainer {found}: {cause}"


def part_roles(role: Role, count: int) -> list[Role]:
    """The role of each tensor, where the trainer holds the sections apart."""
    if count == 1:
        return [role]
    return [replace(role, whole_shape=(*role.whole_shape[:-1], length), fused=None) for length in sections(role)]


def fits(role: Role, shape: Shape, out_in: bool) -> bool:
    """Give or take the vocabulary's padding, and axes of length 1."""
    if role.kind == "plain":
        return _without_unit_axes(shape) == _without_unit_axes(role.whole_shape)
    axis = divided_axis(role)
    padded = tuple(role.padded_to or length if n == axis else length for n, length in enumerate(role.whole_shape))
    return (shape[::-1] if out_in else shape) in (role.whole_shape, padded)


def _trainer_misfit(role: Role, expected: Shape, found: Shape) -> str:
    message = f"expected {list(expected)} in the trainer, found {list(found)}"
    if found == swap_last_axes(expected):
        setting = ORIENTATION_SETTINGS.get(role.kind)
        remedy = f". If the sync allows for that, declare {setting} in [tool.snapshot.trainer]" if setting else ""
        return f"{message}: transposed{remedy}"
    if len(expected) == len(role.whole_shape) + 1 == len(found) + 1:
        return f"{message}: the mapping gives one name for a stack of {expected[0]} experts"
    return f"{message}: {_cause(role, expected, found)}"


def _cause(role: Role, expected: Shape, found: Shape) -> str:
    if len(expected) != len(found):
        return "the number of axes differs"
    axes = [axis for axis, length in enumerate(expected) if found[axis] != length]
    if len(axes) > 1:
        return "the two sides may have different configs"
    axis = axes[0]
    wanted, length = expected[axis], found[axis]
    if role.experts is not None and len(expected) == 3 and axis == 0:
        return "the stack length differs"
    if role.kind in ("embedding", "head") and wanted != role.whole_shape[role.kind == "embedding"]:
        return "the vocabulary size differs" + _ratio(wanted, length)
    if role.kind == "router" and wanted == role.whole_shape[-1]:
        return "the number of experts differs"
    if role.fused is not None and wanted == role.whole_shape[-1]:
        if isinstance(role.fused, QKV):
            return "the numbers of heads may differ, or q, k and v are not fused" + _ratio(wanted, length)
        if isinstance(role.fused, GateUp) and wanted == 2 * length:
            return "gate and up are not fused, or it is one rank's part of 2"
    return f"axis {axis} differs" + _ratio(wanted, length)


def _ratio(wanted: int, length: int) -> str:
    if 0 < length < wanted and wanted % length == 0:
        return f", or it is one rank's part of {wanted // length}"
    if 0 < wanted < length and length % wanted == 0:
        return f", or it still has to be split in {length // wanted}"
    return ""


def _without_unit_axes(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _could_convert(source: Shape, target: Shape, ranks: int | None, packed: bool) -> bool:
    """A `packed` target may hold two values in a byte."""
    sources = {source, _without_unit_axes(source)}
    targets = {target, _without_unit_axes(target)}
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
