"""What a sync must do to the trainer's tensor, in the words of the report."""

from __future__ import annotations

from collections.abc import Iterator

from snapshot.core.manifest import Shape
from snapshot.core.roles import QKV, GateUp, Role
from snapshot.rules.shapes.storage import Storage, is_quantized, padded_shape
from snapshot.tensors.metadata import number_name

STACK = "stack experts"


def layout_steps(storage: Storage, key: str, role: Role, source: Shape) -> Iterator[str]:
    """`source` is the trainer's shape, of one expert for a stack."""
    ranks = storage.ranks_sharing(role)
    if role.expert_parallel_size > 1:
        yield "give each rank its own experts"
    if isinstance(role.fused, QKV):
        # With one KV head on a rank, its group is three blocks already.
        if storage.trainer_groups_qkv(key) and role.fused.kv_heads > ranks:
            yield "regroup qkv into three blocks"
        if role.fused.kv_heads < ranks:
            yield "replicate KV heads"
    if padded_shape(role) != role.whole_shape and source == storage.trainer_shape(role):
        yield "pad the vocabulary"
    if ranks > 1:
        parts = {QKV: "q, k and v each ", GateUp: "gate and up each "}.get(type(role.fused), "")
        yield f"split {parts}over {ranks} ranks"
    if storage.trainer_transposes(role) != role.transposed:
        yield "transpose"
    if role.kind == "plain" and source != role.whole_shape:
        yield "add a unit axis" if len(source) <= len(role.whole_shape) else "drop a unit axis"


def quantizes(source: str | None, target: str | None, role: Role | None) -> bool:
    return bool(role and role.quantization) and is_quantized(target) and not is_quantized(source)


def casts(source: str | None, target: str | None, role: Role | None) -> bool:
    if source is None or target is None or quantizes(source, target, role):
        return False
    return number_name(source) != number_name(target)


def dtype_steps(source: str | None, target: str | None, role: Role | None) -> Iterator[str]:
    if role and quantizes(source, target, role):
        yield f"quantize to {role.quantization}"
    elif casts(source, target, role):
        yield f"cast {source} to {target}"
