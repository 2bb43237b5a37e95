"""Walks the keys: compares what can be compared, and says why the rest cannot."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from snapshot.layouts.roles import Role
from snapshot.layouts.sharding import rank_shape
from snapshot.manifest import Manifest, Shape, TrainingNames, names_in
from snapshot.patterns import natural_key
from snapshot.progress import track
from snapshot.rules.findings import Outcome
from snapshot.rules.shapes_causes import Causes
from snapshot.rules.shapes_storage import Storage, is_quantized
from snapshot.rules.values import fp8
from snapshot.rules.values.comparing import Comparison, Delivery, number_dtype
from snapshot.rules.values.faults import Fault, findings_of
from snapshot.rules.values.pieces import Cut
from snapshot.settings import Conventions
from snapshot.tensors.metadata import shape_of

_FUSED_ATTENTION = re.compile(r"qkv|q_k_v|kv_|query_key_value|c_attn|w_pack|in_proj", re.IGNORECASE)
_HEAD_OR_ROUTER = re.compile(r"head|router|\bgate\.", re.IGNORECASE)
_PACKED = "wint8 and wint4 weights are packed for the GPU kernel, so they and their scales cannot be read back"


class _CannotCompare(Exception):
    """The message is the reason."""


def check_values(
    manifest: Manifest,
    trainer: Mapping[str, Any],
    sent: Mapping[int, Mapping[str, Any]],
    roles: Mapping[str, Role],
    conventions: Conventions,
) -> Outcome:
    """`trainer` holds whole tensors by name, and `sent` each rank's tensors by rollout key."""
    with np.errstate(all="ignore"):  # NaN and overflow are findings, not warnings
        return _ValueCheck(manifest, trainer, sent, Storage(manifest, roles, conventions)).run()


class _ValueCheck:
    def __init__(
        self, manifest: Manifest, trainer: Mapping[str, Any], sent: Mapping[int, Mapping[str, Any]], storage: Storage
    ) -> None:
        self.manifest = manifest
        self.trainer = trainer
        self.sent = sent
        self.storage = storage
        self.ties = [view.ties() for view in manifest.views]
        self.faults: list[Fault] = []
        self.compared: set[tuple[str, int]] = set()
        self.accounted_for: set[tuple[str, int]] = set()  # those, their second names and their scales
        self.skipped: list[tuple[str, int, str]] = []

    def run(self) -> Outcome:
        keys = sorted(self.manifest.parameters, key=natural_key)
        for key in track(keys, "Comparing values", len(keys)):
            self._check(key)
        causes = Causes()
        for key, rank, reason in self.skipped:
            if (key, rank) not in self.accounted_for:
                causes.add("not-checked", f"values not compared: {reason}", key, [rank])
        compared = {key for key, _ in self.compared}
        return Outcome([*findings_of(self.faults), *causes.findings()], len(compared), notices=self._notices(compared))

    def _check(self, key: str) -> None:
        batches: dict[tuple[Role, TrainingNames], dict[int, Delivery]] = {}
        for rank, view in enumerate(self.manifest.views):
            if key not in view.parameters:
                continue
            # A second name is filled from the training name of the first.
            twins = sorted(self.ties[rank].get(key, ()))
            mapped = next((name for name in (key, *twins) if view.mapping.get(name)), key)
            try:
                role, delivery = self._prepare(key, mapped, rank)
            except _CannotCompare as reason:
                self.skipped.append((key, rank, str(reason)))
                continue
            batches.setdefault((role, view.mapping[mapped]), {})[rank] = delivery
            self.compared.add((key, rank))
            unsent = [twin for twin in twins if twin not in self.sent[rank]]
            self.accounted_for.update((name, rank) for name in (*unsent, role.scale_key) if name)
        for (role, names), deliveries in batches.items():
            cut = Cut(role, 1 if role.split_axis is None else self.storage.size, self.storage.trainer_groups_qkv(key))
            comparison = Comparison(key, cut, self._sources(names), self.storage.trainer_transposes(role))
            self.faults += comparison.faults(deliveries)
            if role.expert_parallel_size > len(self.manifest.views):
                reason = "the manifest holds the ranks of one data-parallel replica, and the others have other experts"
                self.skipped += [(key, rank, reason) for rank in deliveries]

    def _prepare(self, key: str, mapped: str, rank: int) -> tuple[Role, Delivery]:
        role = self.storage.roles.get(mapped)
        weight = self.storage.roles.get(role.weight_key or "", role) if role else None
        if weight and weight.quantization in ("wint8", "wint4"):
            raise _CannotCompare(_PACKED)
        if role and role.kind == "scale":
            raise _CannotCompare("it is the scale of a weight that was not compared")
        names = self.manifest.views[rank].mapping.get(mapped)
        if not names:
            raise _CannotCompare("the mapping gives no training name")
        sources = [tensor for _, tensor in self._sources(names)]
        tensor, shape, dtype = self._sent(key, rank)
        if role is None:
            role = self._plain_copy(key, names, shape, shape_of(sources[0]))
        else:
            self._require_shapes(role, names, shape, sources)
        if role.quantization is None:
            if any(is_quantized(dtype) != is_quantized(number_dtype(source)) for source in sources):
                raise _CannotCompare("one side is quantized, in a layout that is not known")
            return role, Delivery(tensor, dtype)
        if any(is_quantized(number_dtype(source)) for source in sources):
            raise _CannotCompare("the trainer's tensor is itself quantized")
        return role, Delivery(tensor, dtype, self._scale(role, dtype, rank))

    def _sources(self, names: TrainingNames) -> list[tuple[str, Any]]:
        own_names = list(map(self.storage.conventions.trainer_name, names_in(names)))
        if not all(name in self.trainer for name in own_names):
            raise _CannotCompare("the trainer lacks a training name")
        return [(name, self.trainer[name]) for name in own_names]

    def _sent(self, key: str, rank: int, what: str = "it") -> tuple[Any, Shape, str]:
        """The sent tensor, its shape, and the dtype that its bits stand for."""
        parameter = self.manifest.views[rank].parameters.get(key)
        if parameter is None or key not in self.sent.get(rank, ()):
            raise _CannotCompare(f"{what} was not sent")
        tensor = self.sent[rank][key]
        shape, dtype = shape_of(tensor), number_dtype(tensor)
        wanted = "bfloat16" if parameter.dtype == "uint16" else parameter.dtype or dtype
        if parameter.shape not in (None, shape):
            raise _CannotCompare(f"{what} was sent in the wrong shape")
        if dtype != wanted and not (dtype == "int8" and wanted.startswith("float8")):
            raise _CannotCompare(f"{what} was sent in the wrong dtype")
        return tensor, shape, wanted

    def _scale(self, role: Role, dtype: str, rank: int) -> Any:
        if dtype != fp8.DTYPE or role.scale_key not in self.storage.roles or role.block is None:
            raise _CannotCompare("it is quantized in a layout that is not known")
        scale, shape, scale_dtype = self._sent(role.scale_key, rank, "its scale")
        if shape != rank_shape(self.storage.roles[role.scale_key], self.storage.size) or "float" not in scale_dtype:
            raise _CannotCompare("its scales are in a layout that is not known")
        return scale

    def _require_shapes(self, role: Role, names: TrainingNames, shape: Shape, sources: list[Any]) -> None:
        storage = self.storage
        if shape != rank_shape(role, storage.size):
            raise _CannotCompare("its shape is not the one that follows from the config")
        shapes = set(map(shape_of, sources))
        if role.experts is not None and isinstance(names, str):
            fits = shapes == {(role.experts, *storage.trainer_shape(role))}
        else:
            fits = len(sources) == (role.experts or 1) and all(storage.trainer_fits(role, each) for each in shapes)
        if not fits:
            raise _CannotCompare("the trainer's tensors have the wrong shape, or are not whole")
        if len(self.manifest.views) < storage.size and (role.split_axis is not None or role.expert_parallel_size > 1):
            raise _CannotCompare("one rank's view does not say which rank it is; give the whole manifest")

    def _plain_copy(self, key: str, names: TrainingNames, shape: Shape, source: Shape) -> Role:
        """The role of an undescribed tensor that a sync can only copy."""
        undescribed = "there is no description of the parameter"
        if self.storage.size > 1 or len(names_in(names)) > 1 or shape != source:
            raise _CannotCompare(f"{undescribed}, and it is not a plain copy on one rank")
        both_names = f"{key} {names_in(names)[0]}"
        conventions = self.storage.conventions
        if conventions.qkv_order == "grouped" and _FUSED_ATTENTION.search(both_names):
            raise _CannotCompare(f"{undescribed}, and a fused qkv cannot be regrouped without its head counts")
        square = len(shape) > 1 and shape[-1] == shape[-2] > 1
        if square and (conventions.orientation == "out_in" or _HEAD_OR_ROUTER.search(both_names)):
            raise _CannotCompare(f"{undescribed}, and a square matrix does not show whether it must be transposed")
        return Role("plain", shape)

    def _notices(self, compared: set[str]) -> list[str]:
        roles = [self.storage.roles.get(key) for key in compared]
        notices = []
        if copies := roles.count(None):
            notices.append(f"{copies} tensor(s) have no description and were compared as plain copies.")
        if quantized := sum(1 for role in roles if role and role.quantization):
            notices.append(f"{quantized} FP8 tensor(s) were compared with their scales, to within FP8's rounding.")
        return notices
