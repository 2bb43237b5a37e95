"""From a role to what one rank holds: its shape, and how the tensor is placed over ranks."""

from __future__ import annotations

from snapshot.layouts.roles import QKV, Role
from snapshot.manifest import REPLICATED, Shape, split_on

_VOCABULARY_MULTIPLE = 64


def padded_vocabulary(size: int) -> int:
    return size + -size % _VOCABULARY_MULTIPLE


def rank_shape(role: Role, size: int) -> Shape:
    """The shape on every rank, at tensor-parallel size `size`."""
    shape = list(role.whole_shape)
    if role.padded_to is not None:
        shape[0 if role.kind == "embedding" else 1] = role.padded_to
    if role.split_axis is not None:
        shape[role.split_axis] = _share(role, shape[role.split_axis], size)
    if role.transposed:
        shape.reverse()
    if role.kind == "scale":
        shape = _scale_shape(role, shape)
    elif role.quantization == "wint4":  # two outputs share a byte
        shape[0] //= 2
    stack = () if role.experts is None else (role.experts // role.expert_parallel_size,)
    return (*stack, *shape)


def placement(role: Role, size: int) -> str:
    if role.expert_parallel_size > 1:
        return split_on(0)
    if size == 1 or role.split_axis is None:
        return REPLICATED
    axis = 1 - role.split_axis if role.transposed else role.split_axis
    if role.kind == "scale" and role.block is None and axis == 1:  # one scale for each output, and inputs are split
        return REPLICATED
    return split_on(axis if role.experts is None else axis + 1)


def _share(role: Role, length: int, size: int) -> int:
    if isinstance(role.fused, QKV):
        qkv = role.fused
        return (qkv.heads // size + 2 * max(1, qkv.kv_heads // size)) * qkv.head_dim
    return 2 * (length // 2 // size) if role.fused else length // size


def _scale_shape(role: Role, weight: list[int]) -> list[int]:
    if role.block is None:
        return weight[:1]
    return [-(-length // side) for length, side in zip(weight, role.block, strict=True)]
