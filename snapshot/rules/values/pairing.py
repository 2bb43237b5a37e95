"""Pairs what a rank was sent with the trainer's tensors behind it, or says why the two cannot be compared."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from snapshot.core.manifest import Manifest, Shape, TrainingNames, names_in
from snapshot.core.roles import QKV, Role, rank_shape
from snapshot.rules.shapes.storage import Storage, is_quantized
from snapshot.rules.values import fp8
from snapshot.rules.values.pieces import Cut
from snapshot.tensors.metadata import dtype_of, number_name, shape_of
from snapshot.tensors.stored import StoredTensor

_FUSED_ATTENTION = re.compile(r"qkv|q_k_v|kv_|query_key_value|c_attn|w_pack|in_proj", re.IGNORECASE)
_HEAD_OR_ROUTER = re.compile(r"head|router|\bgate\.", re.IGNORECASE)
_PACKED = "wint8 and wint4 weights are packed for the GPU kernel, so they and their scales cannot be read back"
_UNDESCRIBED = "there is no description of the parameter"


class CannotCompare(Exception):
    """The message is the reason."""


class Delivery(NamedTuple):
    """What one rank was sent for one key."""

    tensor: Any
    dtype: str  # that its bits stand for
    scale: Any = None


class Origin(NamedTuple):
    """Where a key's values come from. Ranks with the same origin are compared together."""

    cut: Cut
    names: tuple[str, ...]  # the trainer's own: one, or one for each expert


@dataclass
class Pairing:
    manifest: Manifest
    trainer: Mapping[str, Any]
    sent: Mapping[int, Mapping[str, Any]]
    storage: Storage

    def origin(self, key: str, mapping: TrainingNames | None, shape: Shape | None) -> Origin:
        """`mapping` and `shape` are the key's, as one rank has them."""
        role = self.storage.roles.get(key)
        weight = self.storage.roles.get(role.weight_key or "", role) if role else None
        if weight and weight.quantization in ("wint8", "wint4"):
            raise CannotCompare(_PACKED)
        if role and role.kind == "scale":
            raise CannotCompare("it is the scale of a weight that was not compared")
        if not mapping:
            raise CannotCompare("the mapping gives no training name")
        if shape is None:
            raise CannotCompare("the manifest holds no shapes")
        names = tuple(map(self.storage.conventions.trainer_name, names_in(mapping)))
        if not all(name in self.trainer for name in names):
            raise CannotCompare("the trainer lacks a training name")
        sources = [self.trainer[name] for name in names]
        if role is None:
            return Origin(Cut(self._plain_copy(key, names, shape, shape_of(sources[0])), 1), names)
        self._require_shapes(role, mapping, shape, sources)
        return Origin(self._cut(key, role, sources), names)

    def delivery(self, key: str, rank: int, origin: Origin) -> Delivery:
        role = origin.cut.role
        tensor, _, dtype = self._sent(key, rank)
        quantized = {is_quantized(dtype_of(self.trainer[name])) for name in origin.names}
        if role.quantization is None:
            if quantized != {is_quantized(dtype)}:
                raise CannotCompare("one side is quantized, in a layout that is not known")
            return Delivery(tensor, dtype)
        if True in quantized:
            raise CannotCompare("the trainer's tensor is itself quantized")
        if dtype != fp8.DTYPE or role.scale_key not in self.storage.roles or role.block is None:
            raise CannotCompare("it is quantized in a layout that is not known")
        scale, shape, scale_dtype = self._sent(role.scale_key, rank, "its scale")
        if shape != rank_shape(self.storage.roles[role.scale_key], self.storage.size) or "float" not in scale_dtype:
            raise CannotCompare("its scales are in a layout that is not known")
        return Delivery(tensor, dtype, scale)

    def _sent(self, key: str, rank: int, what: str = "it") -> tuple[Any, Shape, str]:
        parameter = self.manifest.views[rank].parameters.get(key)
        if parameter is None or key not in self.sent.get(rank, ()):
            raise CannotCompare(f"{what} was not sent")
        tensor = self.sent[rank][key]
        shape, dtype = shape_of(tensor), number_name(dtype_of(tensor))
        wanted = number_name(parameter.dtype or dtype)
        if shape != parameter.shape:
            raise CannotCompare(f"{what} was sent in the wrong shape")
        if dtype != wanted and not (dtype == "int8" and wanted.startswith("float8")):
            raise CannotCompare(f"{what} was sent in the wrong dtype")
        return tensor, shape, wanted

    def _require_shapes(self, role: Role, mapping: TrainingNames, shape: Shape, sources: list[Any]) -> None:
        storage = self.storage
        if shape != rank_shape(role, storage.size):
            raise CannotCompare("its shape is not the one that follows from the config")
        shapes = set(map(shape_of, sources))
        if role.experts is not None and isinstance(mapping, str):
            fits = shapes == {(role.experts, *storage.trainer_shape(role))}
        else:
            fits = len(sources) == (role.experts or 1) and all(storage.trainer_fits(role, each) for each in shapes)
        if not fits:
            raise CannotCompare("the trainer's tensors have the wrong shape, or are not whole")
        if len(self.manifest.views) < max(storage.ranks_sharing(role), role.expert_parallel_size):
            raise CannotCompare("the manifest holds only some ranks, and does not say which; give that of all ranks")

    def _cut(self, key: str, role: Role, sources: list[Any]) -> Cut:
        ranks = self.storage.ranks_sharing(role)
        if role.fused is None:
            return Cut(role, ranks)
        if isinstance(role.fused, QKV) and self.storage.trainer_groups_qkv(key):
            return Cut(role, ranks, role.fused.kv_heads)
        # Each shard of a tensor-parallel trainer holds its own gate and up, or its own q, k and v.
        axis = -2 if self.storage.trainer_transposes(role) else -1
        counts = {_shard_count(source, axis) for source in sources}
        cut = Cut(role, ranks, max(counts))
        if len(counts) > 1 or any(length % cut.groups for length in cut.sections):
            raise CannotCompare("the trainer's checkpoint divides the fused axis unevenly")
        return cut

    def _plain_copy(self, key: str, names: tuple[str, ...], shape: Shape, source: Shape) -> Role:
        """The role of an undescribed tensor that a sync can only copy."""
        if self.storage.size > 1 or len(names) > 1 or shape != source:
            raise CannotCompare(f"{_UNDESCRIBED}, and it is not a plain copy on one rank")
        both_names = f"{key} {names[0]}"
        conventions = self.storage.conventions
        if conventions.qkv_order != "blocks" and _FUSED_ATTENTION.search(both_names):
            raise CannotCompare(f"{_UNDESCRIBED}, and a fused qkv cannot be regrouped without its head counts")
        if _shard_count(self.trainer[names[0]], -1) > 1:
            raise CannotCompare(f"{_UNDESCRIBED} to say how the trainer's shards join")
        square = len(shape) > 1 and shape[-1] == shape[-2] > 1
        if square and (conventions.orientation == "out_in" or _HEAD_OR_ROUTER.search(both_names)):
            raise CannotCompare(f"{_UNDESCRIBED}, and a square matrix does not show whether it must be transposed")
        return Role("plain", shape)


def _shard_count(tensor: Any, axis: int) -> int:
    """Into how many runs a distributed checkpoint divides the axis."""
    if not isinstance(tensor, StoredTensor) or not tensor.shape:
        return 1
    return len({shard.offset[axis] for shard in tensor.shards}) or 1
