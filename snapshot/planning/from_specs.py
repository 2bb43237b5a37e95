"""The plan of an engine that has a name mapping, from each key's parameter spec and the trainer's format."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from dataclasses import replace

from snapshot.core.dtypes import FP8, is_float, is_quantized, number_name
from snapshot.core.manifest import Manifest, Parameter, Shape, TrainingNames
from snapshot.core.quantization import why_not_packed
from snapshot.core.shards import TensorMeta
from snapshot.core.specs import (
    ParameterSpec,
    rank_shape,
    section_specs,
    sections,
    sharded_axis,
    unquantized_shape,
    without_unit_axes,
)
from snapshot.planning.key_specs import KeySpecs
from snapshot.planning.plan import (
    MISSING_SOURCE,
    NOT_WHOLE,
    QUANTIZATION_SCALE,
    SHAPE_MISMATCH,
    Cause,
    Plan,
    Target,
    Unresolved,
    unknown_cast,
    unknown_layout,
    with_steps,
)
from snapshot.planning.shape_mismatches import mismatch_without_spec, rollout_mismatch, trainer_mismatches
from snapshot.planning.spec_route import SpecRoute
from snapshot.planning.steps import Quantize
from snapshot.trainers.derived import Derivation
from snapshot.trainers.formats import Locator, SourceLayout
from snapshot.trainers.trainer import Trainer

_FUSED_ATTENTION = re.compile(r"qkv|q_k_v|kv_|query_key_value|c_attn|w_pack|in_proj", re.IGNORECASE)
_FUSED_MLP = re.compile(r"gate_up|up_gate|w13|linear_fc1")
_HEAD_OR_ROUTER = re.compile(r"head|router|\bgate\.", re.IGNORECASE)
_NO_SPEC = "the layout of these tensors is unknown"
_SOME_RANKS = Unresolved(
    Cause.UNKNOWN_RANK, "the manifest covers only some ranks, and does not say which; give a manifest of all ranks"
)
_UNKNOWN_ORDER = Unresolved(
    Cause.UNKNOWN_ORDER,
    "the trainer's fused tensor comes from tensor-parallel shards, and it is not known whether each has its own gate "
    "and up (or q, k and v). Give a fleet model or its sharded_state_dict(), or declare fused_shards in "
    "[tool.snapshot.trainer]: the number of such shards, or 1 if all of gate comes before all of up",
)
_UNKNOWN_GROUPING = Unresolved(
    Cause.UNKNOWN_ORDER,
    "the trainer's format groups a fused qkv by KV head, and it is not known whether it groups these declared parts "
    'too. Declare qkv_order = "grouped" or "blocks" in [tool.snapshot.trainer]',
)
_UNEVEN = unknown_layout("the trainer's shards of these tensors are uneven")
_PER_SHARD = "each shard of the trainer's checkpoint was assumed to have its own gate and up, as in Paddle"
_IN_ONE_PIECE = (
    "plain tensors do not show how they were gathered, so a fused one was assumed to have all of gate, then all of "
    "up. If it was concatenated from tensor-parallel shards, declare their number as fused_shards"
)

Rows = list[tuple[TensorMeta, ...]]  # the distinct rows of tensors behind a key's rows of names


def plan_from_specs(
    manifest: Manifest,
    trainer: Trainer,
    derived: Mapping[str, Derivation],
    specs: KeySpecs,
    locator: Locator,
    keys: Container[str] | None = None,
) -> Plan:
    planner = _Planner(manifest, trainer, derived, specs, locator)
    targets = {
        key: tuple(planner.target(Target(key, ranks, parameter), names) for parameter, names, ranks in variants)
        for key, variants in manifest.variants.items()
        if keys is None or key in keys
    }
    return Plan(manifest, trainer, locator.format, targets, derived, tuple(planner.notices))


def _trainer_axis(spec: ParameterSpec, shape: Shape, out_in: bool) -> int:
    """The fused axis in a trainer's tensor, which may be stacked or transposed, or have other axes of length 1."""
    axis = sharded_axis(spec)
    later_axes = without_unit_axes(spec.full_shape[:axis] if out_in else spec.full_shape[axis + 1 :])
    return [index - len(shape) for index, length in enumerate(shape) if length != 1][-1 - len(later_axes)]


class _Planner:
    def __init__(
        self, manifest: Manifest, trainer: Trainer, derived: Mapping[str, Derivation], specs: KeySpecs, locator: Locator
    ) -> None:
        self.manifest, self.trainer, self.derived, self.locator = manifest, trainer, derived, locator
        self.specs, self.size, self.notices = specs.specs, specs.size, dict.fromkeys(specs.notices)
        self.ties = manifest.union.ties()
        is_one_of_several = self.size == 1 and any(one.is_split for one in manifest.parameters.values())
        self.rank_count = None if is_one_of_several else self.size
        # Paddle packs wint8 and wint4 alike for the architectures from 80 to 90.
        arch = manifest.recipe.environment.get("FLAGS_weight_only_linear_arch", "") if manifest.recipe else ""
        self.arch = int(arch) if arch.isdecimal() else 80

    def target(self, target: Target, own_names: TrainingNames | None) -> Target:
        shape, spec = target.parameter.shape, self.specs.get(target.key)
        target = replace(target, spec=spec) if spec else target
        if spec and shape is not None and not self._is_repacked(target):
            mismatch = rollout_mismatch(spec, shape, self.size)
            target = replace(target, mismatches=(mismatch,)) if mismatch else target
        if spec and target.is_scale:
            has_weight = spec.weight_key in self.manifest.views[target.ranks[0]].parameters
            orphan = unknown_layout("it is the scale of a weight that the rank lacks")
            return target if has_weight else replace(target, unresolved=orphan)
        candidates = self._candidates(target, own_names)
        if not candidates:
            cause = Cause.UNKNOWN_LAYOUT if QUANTIZATION_SCALE.search(target.key) else Cause.FAULT
            return replace(target, unresolved=Unresolved(cause, "the mapping gives no training name"))
        target, is_list = min(candidates, key=lambda candidate: bool(candidate[0].missing))
        return replace(target, unresolved=MISSING_SOURCE) if target.missing else self._routed(target, is_list)

    def _is_repacked(self, target: Target) -> bool:
        """Some GPUs' kernels keep values or scales in int32: Machete's weights, and FP8's scales from SM100 on."""
        spec, parameters = target.spec, self.manifest.views[target.ranks[0]].parameters
        keys = (target.key, spec.scale_key, spec.weight_key) if spec and spec.quantization else ()
        return any(parameters[key].dtype == "int32" for key in keys if key and key in parameters)

    def _candidates(self, target: Target, own_names: TrainingNames | None) -> list[tuple[Target, bool]]:
        """The target with its own sources, then with those of each alias; and whether the mapping has a list."""
        key, mapping = target.key, self.manifest.views[target.ranks[0]].mapping
        aliases = sorted(self.ties.get(key, {key}) - {key})
        candidates = [
            (self._with_sources(target, source_key, names), not isinstance(names, str))
            for source_key, names in [(key, own_names), *((alias, mapping.get(alias)) for alias in aliases)]
            if names
        ]
        if not candidates and QUANTIZATION_SCALE.search(key):  # unmapped, but the trainer may well hold it
            unmapped = self._with_sources(replace(target, spec=None), key, key)
            return [] if unmapped.missing else [(unmapped, False)]
        return candidates

    def _with_sources(self, target: Target, source_key: str, names: TrainingNames) -> Target:
        spec = target.spec or (self.specs.get(source_key) if source_key != target.key else None)
        layout = self.locator.layout_of(names, spec)
        sources = tuple(layout.all_names())
        return replace(
            target,
            spec=layout.spec or spec,
            sources=sources,
            source_layout=layout,
            missing=tuple(name for name in sources if name not in self.trainer.tensors),
            is_alias=source_key != target.key,
        )

    def _routed(self, target: Target, is_list: bool) -> Target:
        layout, shape, spec = target.source_layout, target.parameter.shape, target.spec
        assert layout is not None
        rows = list(dict.fromkeys(tuple(map(self.trainer.tensors.__getitem__, row)) for row in layout.names))
        target = replace(target, source_dtypes=tuple(dict.fromkeys(meta.dtype for row in rows for meta in row)))
        if shape is None or not self.trainer.has_shapes:
            message = f"the {'manifest' if shape is None else 'trainer'} records no shapes"
            return replace(target, unresolved=Unresolved(Cause.NO_SHAPES, message))
        if any(meta.shape is None for row in rows for meta in row):
            return replace(target, unresolved=NOT_WHOLE)
        shapes = list(dict.fromkeys(tuple(meta.shape or () for meta in row) for row in rows))
        if spec is None:
            return self._without_spec(target, layout, is_list, shapes, rows)
        if spec.experts is None and len(layout.names) > 1:
            message = "the mapping lists several names for a tensor that is not a stack of experts"
            return replace(target, unresolved=unknown_layout(message))
        mismatches = (*target.mismatches, *trainer_mismatches(spec, layout, shapes))
        if not mismatches and self._is_repacked(target):
            message = "the quantized values or scales are packed into int32, in a layout that is not known"
            return replace(target, unresolved=unknown_layout(message))
        if mismatches or shape != rank_shape(spec, self.size):
            return replace(target, mismatches=mismatches, unresolved=SHAPE_MISMATCH)
        groups = self._groups(spec, layout, rows)
        source_shapes = tuple(part[layout.slots is not None :] for part in shapes[0])
        route = SpecRoute(target.key, spec, self.size, layout, source_shapes, groups if isinstance(groups, int) else 1)
        quantization = self._unknown_quantization(target, spec)
        uneven = _UNEVEN if len(shapes) > 1 else None
        some_ranks = _SOME_RANKS if len(self.manifest.views) < max(route.size, spec.expert_parallel_size) else None
        unresolved = next(
            (one for one in (groups, uneven, quantization, some_ranks) if isinstance(one, Unresolved)), None
        )
        target = replace(target, route=route, unresolved=unresolved)
        return with_steps(target, self.derived, self._quantize(target, spec))

    def _groups(self, spec: ParameterSpec, layout: SourceLayout, rows: Rows) -> int | Unresolved:
        """Into how many groups the trainer's fused axis falls, each with its share of every section."""
        counts = {
            self._groups_in(source, layout, row[index])
            for index, source in enumerate(section_specs(spec, len(rows[0])))
            if source.fused and len(source.fused.parts) > 1
            for row in rows
        }
        return _UNEVEN if len(counts) > 1 else next(iter(counts), 1)

    def _groups_in(self, source: ParameterSpec, layout: SourceLayout, meta: TensorMeta) -> int | Unresolved:
        """The same for one of the trainer's tensors, which holds several parts."""
        fused, declared = source.fused, self.locator.declared
        assert fused is not None
        axis = _trainer_axis(source, meta.shape or (), layout.out_in)
        if layout.grouped and fused.kv_heads:
            if fused.kv_heads > 1 and not fused.is_qkv and declared.qkv_order is None:
                return _UNKNOWN_GROUPING
            return _UNEVEN if any((part.heads or 0) % fused.kv_heads for part in fused.parts) else fused.kv_heads
        if source.tower and meta.shard_count(axis) == 1:
            return 1  # trainers replicate a vision tower
        if (count := self.trainer.fused_shards(meta, axis, declared.fused_shards)) is None:
            return _UNKNOWN_ORDER
        if any(length % count for length in sections(source)):
            return _UNEVEN
        if not fused.kv_heads and declared.fused_shards is None and (count > 1 or self.trainer.origin.is_bare):
            self.notices[_PER_SHARD if count > 1 else _IN_ONE_PIECE] = None
        return count

    def _quantize(self, target: Target, spec: ParameterSpec) -> Quantize | None:
        if not (spec.quantization and is_quantized(target.parameter.dtype)) or any(
            map(is_quantized, target.source_dtypes)
        ):
            return None
        scale_key = spec.scale_key or ""
        scale = self.manifest.views[target.ranks[0]].parameters.get(scale_key, Parameter())
        return Quantize(
            spec.quantization, spec.block, scale_key, scale.shape or (), number_name(scale.dtype), self.arch
        )

    def _unknown_quantization(self, target: Target, spec: ParameterSpec) -> Unresolved | None:
        if unresolved := unknown_cast(target):
            return unresolved
        sources_quantized = set(map(is_quantized, target.source_dtypes))
        if spec.quantization is None:
            is_alike = sources_quantized == {is_quantized(target.parameter.dtype)}
            return None if is_alike else unknown_layout("one side is quantized, in a layout that is not known")
        if True in sources_quantized:
            return unknown_layout("the trainer's tensor is itself quantized")
        scale_key = spec.scale_key or ""
        scale, scale_spec = self.manifest.views[target.ranks[0]].parameters.get(scale_key), self.specs.get(scale_key)
        if target.parameter.dtype not in ((FP8, "int8") if spec.block else ("int8",)) or not (scale and scale_spec):
            return unknown_layout("the tensor is quantized in a layout that is not known")
        if scale.shape != rank_shape(scale_spec, self.size) or not is_float(scale.dtype):
            return unknown_layout("its scales are in a layout that is not known")
        *_, outputs, inputs = unquantized_shape(spec, self.size)
        if spec.block is None and (reason := why_not_packed(spec.quantization, outputs, inputs, self.arch)):
            return unknown_layout(reason)
        return None

    def _without_spec(
        self, target: Target, layout: SourceLayout, is_list: bool, shapes: list[tuple[Shape, ...]], rows: Rows
    ) -> Target:
        """Nothing is guessed: only a plain copy or stack on one rank has a route, and a scale that is not sharded."""
        shape, count = target.parameter.shape or (), len(target.sources)
        sources = list(dict.fromkeys(part for row in shapes for part in row))
        stack = (count,) if is_list or count > 1 else ()
        is_unsharded = self.rank_count == 1 or bool(QUANTIZATION_SCALE.search(target.key))
        is_copy = count == 1 and shape == sources[0]
        if is_unsharded and len(sources) == len(rows[0]) == 1 and (is_copy or shape == (*stack, *sources[0])):
            spec = ParameterSpec("plain", sources[0], experts=None if is_copy else count)
            route = SpecRoute(target.key, spec, 1, SourceLayout(layout.names), (sources[0],))
            unresolved = self._why_no_plain_copy(target, sources[0], rows) or self._unknown_quantization(target, spec)
            return with_steps(replace(target, route=route, unresolved=unresolved), self.derived)
        if mismatch := mismatch_without_spec(shape, target.parameter.dtype, stack, sources, self.rank_count):
            return replace(target, mismatches=(*target.mismatches, mismatch), unresolved=SHAPE_MISMATCH)
        return replace(target, unresolved=unknown_layout(f"{_NO_SPEC}, so the right conversion is not known"))

    def _why_no_plain_copy(self, target: Target, shape: Shape, rows: Rows) -> Unresolved | None:
        """Why a tensor whose shape is the trainer's may still need converting."""
        both_names = f"{target.key} {target.sources[0]}"
        is_square = len(shape) > 1 and shape[-1] == shape[-2] > 1
        is_out_in = self.locator.holds_out_in(ParameterSpec("linear", shape), "")
        if self.locator.groups_qkv and _FUSED_ATTENTION.search(both_names):
            why = "and a fused qkv cannot be regrouped without its head counts"
        elif any(self._may_be_fused_per_shard(meta, both_names) for (meta,) in rows):
            why = "so the trainer's shards cannot be concatenated"
        elif is_square and (is_out_in or _HEAD_OR_ROUTER.search(both_names)):
            why = "and a square matrix does not show whether it must be transposed"
        else:
            return None
        return unknown_layout(f"{_NO_SPEC}, {why}")

    def _may_be_fused_per_shard(self, meta: TensorMeta, names: str) -> bool:
        if meta.fused_per_shard:
            return meta.shard_count(-1) > 1
        is_fused = _FUSED_ATTENTION.search(names) or _FUSED_MLP.search(names)
        axes, declared = range(len(meta.shape or ()) if is_fused else 0), self.locator.declared.fused_shards
        return any(self.trainer.fused_shards(meta, axis, declared) != 1 for axis in axes)
