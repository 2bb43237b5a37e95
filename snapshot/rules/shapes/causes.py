"""The likely cause of a wrong shape, in words."""

from __future__ import annotations

from snapshot.core.manifest import Shape
from snapshot.core.roles import QKV, GateUp, Role, rank_shape
from snapshot.rules.shapes.storage import ORIENTATION_SETTINGS, swap_last_axes, vocabulary_axis


def trainer_mismatch(role: Role, expected: Shape, found: Shape) -> str:
    message = f"expected {list(expected)} in the trainer, found {list(found)}"
    if found == swap_last_axes(expected):
        setting = ORIENTATION_SETTINGS.get(role.kind)
        remedy = f". If the sync allows for that, declare {setting} in [tool.snapshot.trainer]" if setting else ""
        return f"{message}: transposed{remedy}"
    if len(expected) == len(role.whole_shape) + 1 == len(found) + 1:
        return f"{message}: the mapping gives one name for a stack of {expected[0]} experts"
    return f"{message}: {_cause(role, expected, found)}"


def rollout_mismatch(role: Role, found: Shape, size: int) -> str:
    expected = rank_shape(role, size)
    cause = "transposed" if found == swap_last_axes(expected) else _cause(role, expected, found)
    return (
        f"expected {list(expected)} in the rollout model, from its config at tensor-parallel size {size}, "
        f"found {list(found)}: {cause}"
    )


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
    vocabulary = vocabulary_axis(role)
    if vocabulary is not None and wanted != role.whole_shape[1 - vocabulary]:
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
