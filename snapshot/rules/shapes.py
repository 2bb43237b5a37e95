"""Shapes and dtypes against the trainer's, and the conversions that a sync must make between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from snapshot.layouts.roles import QKV, GateUp, Role
from snapshot.layouts.sharding import rank_shape
from snapshot.manifest import REPLICATED, Manifest, Parameter, Shape, TrainingNames, names_in
from snapshot.rules.findings import Outcome
from snapshot.rules.shapes_causes import Causes, rollout_mismatch, trainer_mismatch
from snapshot.rules.shapes_storage import Storage, is_quantized, padded_shape
from snapshot.rules.shapes_undescribed import could_convert
from snapshot.settings import Conventions


class _Source(NamedTuple):
    """A trainer's tensor, over all of its ranks."""

    shape: Shape | None  # None when the whole shape cannot be known
    dtype: str | None


def check_shapes(manifest: Manifest, trainer: Manifest, roles: Mapping[str, Role], conventions: Conventions) -> Outcome:
    return _ShapeCheck(manifest, trainer, roles, conventions).run()


class _ShapeCheck:
    def __init__(
        self, manifest: Manifest, trainer: Manifest, roles: Mapping[str, Role], conventions: Conventions
    ) -> None:
        self.manifest = manifest
        self.storage = Storage(manifest, roles, conventions)
        self.sources = _whole_tensors(trainer)
        self.causes = Causes()
        self.conversions: dict[str, dict[str, None]] = {}
        self.compared: set[str] = set()
        marked = any(map(_is_split, manifest.parameters.values()))
        self.ranks = None if self.storage.size == 1 and marked else self.storage.size

    def run(self) -> Outcome:
        views = self.manifest.views
        for key in self.manifest.parameters:
            held: dict[tuple[Parameter, TrainingNames | None], list[int]] = {}
            for rank, view in enumerate(views[:1] if self.manifest.uniform else views):
                if key in view.parameters:
                    held.setdefault((view.parameters[key]._replace(digest=None), view.mapping.get(key)), []).append(rank)
            for (parameter, names), ranks in held.items():
                everywhere = self.manifest.uniform or len(ranks) == len(views)
                for rule, message in self._check(key, parameter, names):
                    self.causes.add(rule, message, key, () if everywhere else ranks)
        outcome = Outcome(self.causes.findings(), len(self.compared))
        outcome.conversions = {conversion: list(keys) for conversion, keys in self.conversions.items()}
        if self.storage.flipped:
            outcome.notices.append(
                f"The rollout model stores {len(self.storage.flipped)} matrices the other way round than the newest "
                "FastDeploy does. The check follows the manifest."
            )
        return outcome

    def _check(self, key: str, parameter: Parameter, names: TrainingNames | None) -> Iterator[tuple[str, str]]:
        role = self.storage.roles.get(key)
        shape = parameter.shape
        own_shape_fits = role is None or shape is None or shape == rank_shape(role, self.storage.size)
        if not own_shape_fits:
            assert role is not None and shape is not None
            yield "shape-mismatch", rollout_mismatch(role, shape, self.storage.size)
        # Unmapped keys and missing names have rules of their own.
        found = dict.fromkeys(self.sources.get(self.storage.conventions.trainer_name(name)) for name in names_in(names))
        sources = [source for source in found if source is not None]
        if names is None or not sources or None in found:
            return
        if shape is None:
            yield "not-checked", "the manifest holds no shapes, so none were compared with the trainer's"
            return
        yield from _dtype_faults(parameter, sources, role)
        shapes = list(dict.fromkeys(source.shape for source in sources if source.shape is not None))
        if any(source.shape is None for source in sources):
            faults = [("not-checked", _UNKNOWN_WHOLE)]
        elif role is None:
            faults = list(self._undescribed(shape, parameter.dtype, names, shapes))
        else:
            faults = list(self._described(role, names, shapes))
        yield from faults
        if all(rule != "not-checked" for rule, _ in faults):
            self.compared.add(key)
        if own_shape_fits and not faults:
            steps = ["stack experts"] if not isinstance(names, str) and shape != shapes[0] else []
            steps += self._layout_steps(key, role, shapes[0]) if role else []
            for conversion in (*steps, *_dtype_steps(parameter, sources, role)):
                self.conversions.setdefault(conversion, {})[key] = None

    def _described(self, role: Role, names: TrainingNames, shapes: list[Shape]) -> Iterator[tuple[str, str]]:
        if role.experts is None and len(names_in(names)) > 1:
            yield "not-checked", "the mapping lists several names for a tensor that is not a stack of experts"
            return
        if role.experts is not None and isinstance(names, str):  # then the trainer must hold the stack itself
            expected = (role.experts, *self.storage.trainer_shape(role))
            if shapes[0] != expected:
                yield "shape-mismatch", trainer_mismatch(role, expected, shapes[0])
            return
        if role.experts is not None and len(names) != role.experts:
            yield "shape-mismatch", f"stack length: the model has {role.experts} experts, the mapping lists {len(names)}"
        for shape in shapes:
            if not self.storage.trainer_fits(role, shape):
                yield "shape-mismatch", trainer_mismatch(role, self.storage.trainer_shape(role), shape)

    def _undescribed(
        self, shape: Shape, dtype: str | None, names: TrainingNames, sources: list[Shape]
    ) -> Iterator[tuple[str, str]]:
        count = len(names_in(names))
        stack = () if isinstance(names, str) else (count,)
        if self.ranks == 1 and len(sources) == 1 and shape in ((*stack, *sources[0]), sources[0] if count == 1 else None):
            return
        if stack and len(shape) == len(sources[0]):  # the names may be parts to join, such as q, k and v
            explained = True
        else:
            wholes = [(*stack, *source) for source in sources]
            explained = len(wholes) == 1 and could_convert(wholes[0], shape, self.ranks, packed=is_quantized(dtype))
        if explained:
            yield "not-checked", _UNDESCRIBED
            return
        found = " and ".join(str(list(source)) for source in sources)
        yield (
            "shape-mismatch",
            f"the rollout model has {list(shape)}, the trainer {f'{count} tensors of ' if stack else ''}{found}: "
            "no stacking, split, padding, transposition or quantization turns one into the other",
        )

    def _layout_steps(self, key: str, role: Role, source: Shape) -> Iterator[str]:
        size = self.storage.size
        split = size > 1 and role.split_axis is not None
        if role.expert_parallel_size > 1:
            yield "give each rank its own experts"
        if isinstance(role.fused, QKV):
            if self.storage.trainer_groups_qkv(key) and role.fused.kv_heads > (size if split else 1):
                yield "regroup qkv into three blocks"
            if split and role.fused.kv_heads < size:
                yield "replicate KV heads"
        if split:
            parts = {QKV: "q, k and v each ", GateUp: "gate and up each "}.get(type(role.fused), "")
            yield f"split {parts}over {size} ranks"
        if padded_shape(role) != role.whole_shape and source == self.storage.trainer_shape(role):
            yield "pad the vocabulary"
        if self.storage.trainer_transposes(role) != role.transposed:
            yield "transpose"
        if role.kind == "plain" and source != role.whole_shape:
            yield "add a unit axis" if len(source) <= len(role.whole_shape) else "drop a unit axis"


_UNDESCRIBED = (
    "a conversion could explain the shapes, but there is no description of these parameters to say that it does"
)
_UNKNOWN_WHOLE = (
    "the trainer's whole shapes are unknown: it holds no shapes, or only each rank's part. "
    "Use a merged or distributed checkpoint, or --engine paddleformers"
)


def _quantizes(parameter: Parameter, source: _Source, role: Role | None) -> bool:
    return bool(role and role.quantization) and is_quantized(parameter.dtype) and not is_quantized(source.dtype)


def _dtype_faults(parameter: Parameter, sources: list[_Source], role: Role | None) -> Iterator[tuple[str, str]]:
    for source in sources:
        if None not in (source.dtype, parameter.dtype) and source.dtype != parameter.dtype:
            if _quantizes(parameter, source, role):
                continue
            yield (
                "dtype-mismatch",
                f"the trainer has {source.dtype}, the rollout model {parameter.dtype}; "
                "FastDeploy's receiver rejects another dtype, so the sync must convert",
            )


def _dtype_steps(parameter: Parameter, sources: list[_Source], role: Role | None) -> Iterator[str]:
    for source in sources:
        if role and _quantizes(parameter, source, role):
            yield f"quantize to {role.quantization}"
        elif None not in (source.dtype, parameter.dtype) and source.dtype != parameter.dtype:
            yield f"cast {source.dtype} to {parameter.dtype}"


def _is_split(parameter: Parameter) -> bool:
    return parameter.placement not in (None, REPLICATED)


def _whole_tensors(trainer: Manifest) -> dict[str, _Source]:
    views = trainer.views[:1] if trainer.uniform else trainer.views
    # A source that states global shapes does so for every tensor that it splits.
    unmarked_is_whole = (
        len(trainer.views) == 1
        or trainer.provenance.engine == "paddleformers"
        or any(parameter.global_shape for parameter in trainer.parameters.values())
    )
    sources: dict[str, _Source] = {}
    for view in views:
        for name, parameter in view.parameters.items():
            whole = parameter.placement == REPLICATED or (unmarked_is_whole and not _is_split(parameter))
            source = _Source(parameter.global_shape or (parameter.shape if whole else None), parameter.dtype)
            if sources.setdefault(name, source).shape != source.shape:
                sources[name] = source._replace(shape=None)
    return sources
