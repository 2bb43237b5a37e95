"""The plan: for each key of each rank, the route from the trainer's tensors, or why there is none.

It is built from headers alone. Checks, the list of conversions and `convert` all read it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from snapshot.core.copies import Copy
from snapshot.core.manifest import Manifest, Parameter, Shape, TrainingNames
from snapshot.core.roles import QKV, Role, rank_shape, sections, unquantized_shape
from snapshot.core.settings import Settings
from snapshot.sync.assembling import dequantize, has_fp8, join_parts
from snapshot.sync.descriptions import Description, describe_keys
from snapshot.sync.fitting import is_quantized, is_wide_integer, rollout_misfit, trainer_misfits, undescribed_misfit
from snapshot.sync.format_choice import choose_format
from snapshot.sync.merging import merge_adapters
from snapshot.sync.places import places_of
from snapshot.sync.routes import CutRoute, Route
from snapshot.sync.trainer import Header, Trainer, fp8_block, is_split
from snapshot.sync.trainer_formats import Finder, Holding, TrainerFormat

# By its last segment. FastDeploy leaves any key with `_scale` in it out of the mapping, a learned `logit_scale` too.
QUANTIZATION_SCALE = re.compile(
    r"(weight_scale(_inv|_2)?|(^|[._])(in|input|act|activation)_scale|(^|\.)cache_[kv]_(out_)?(scale|zp))$"
)
_FUSED_ATTENTION = re.compile(r"qkv|q_k_v|kv_|query_key_value|c_attn|w_pack|in_proj", re.IGNORECASE)
_HEAD_OR_ROUTER = re.compile(r"head|router|\bgate\.", re.IGNORECASE)
_UNDESCRIBED = "there is no description of these parameters"


class Gap(NamedTuple):
    """Why the plan cannot say how a key is filled."""

    # A `fault` is one that a rule reports. `ranks`: the manifest does not say which ranks it holds.
    cause: Literal["fault", "no shapes", "unknown layout", "ranks", "trainer not whole"]
    message: str


NOT_WHOLE = Gap(
    "trainer not whole",
    "the trainer holds only a rank's part of these tensors. Give a merged or distributed checkpoint, or use "
    "snapshot.assert_synced on the live ranks",
)


@dataclass
class Supply:
    """Where one key gets its values, on the ranks that hold it alike."""

    key: str
    ranks: tuple[int, ...]
    parameter: Parameter
    role: Role | None = None
    names: tuple[str, ...] = ()  # the trainer's own, of every tensor that the key asks for
    missing: tuple[str, ...] = ()  # those that the trainer lacks
    source_dtypes: tuple[str | None, ...] = ()
    misfits: list[str] = field(default_factory=list)  # what is wrong with either side's shapes
    route: Route | None = None  # there is one when the shapes fit
    gap: Gap | None = None  # None when the route's copies can be relied on, and for a scale that its weight brings
    second_name: bool = False  # it is filled from the training name of a key that shares its tensor

    @property
    def is_derived_scale(self) -> bool:
        return self.role is not None and self.role.kind == "scale"


def bits_gap(supply: Supply) -> Gap | None:
    """Where a cast would take one side's bits for numbers, or drop a part of each number."""
    dtypes = {supply.parameter.dtype, *supply.source_dtypes}
    if len(set(map(is_wide_integer, dtypes))) > 1:
        return Gap("unknown layout", "one side holds a weight as integers, which may be bits or packed codes")
    if len({(dtype or "").startswith("complex") for dtype in dtypes}) > 1:
        return Gap("unknown layout", "only one side holds complex numbers")
    if len(dtypes) > 1 and all(map(is_quantized, dtypes)):
        return Gap("unknown layout", "the two sides hold codes of different types, which may be the same bits")
    return None


@dataclass
class Plan:
    manifest: Manifest
    trainer: Trainer
    format: TrainerFormat
    supplies: dict[str, list[Supply]]
    notices: list[str]
    explained: frozenset[str] = frozenset()  # training names that feed nothing, for a reason that is said elsewhere
    handed_over: bool = False  # a traced loader is taken to get every tensor of the trainer, as it is

    def __iter__(self) -> Iterator[Supply]:
        return (supply for supplies in self.supplies.values() for supply in supplies)

    @property
    def packing(self) -> int:
        return _packing(self.manifest)

    def of_rank(self, rank: int) -> list[Supply]:
        self.manifest.rank(rank)  # refuses a rank that does not exist
        return [supply for supply in self if rank in supply.ranks]

    def copies(self, rank: int) -> list[Copy]:
        return [copy for supply in self.of_rank(rank) if supply.route for copy in supply.route.copies(rank)]


def make_plan(manifest: Manifest, trainer: Trainer, settings: Settings, trainer_format: str | None) -> Plan:
    """Without a `trainer_format`, the mapping's names are held against the trainer literally."""
    description = describe_keys(manifest, settings)
    finder, notices = choose_format(manifest, description.roles, trainer, settings.trainer, trainer_format)
    description.notices.extend(notices)
    dequantizes = finder.format.translates and has_fp8(trainer)
    if trainer.parts or trainer.adapters or dequantizes:
        places = places_of(finder, manifest, description.roles, sample=False)
        trainer = join_parts(trainer, places) if trainer.parts.keys() & places.keys() else trainer
        if dequantizes:
            block = fp8_block(trainer.config) or fp8_block(manifest.recipe and manifest.recipe.config)
            trainer = dequantize(trainer, places, block)
        trainer = merge_adapters(trainer, places, settings.trainer.qkv_order)
    return _Planner(manifest, trainer, description, finder).plan()


def _packing(manifest: Manifest) -> int:
    """The GPU architecture that weight-only codes are packed for. Paddle packs alike from 80 to 90."""
    arch = manifest.recipe.environment.get("FLAGS_weight_only_linear_arch", "") if manifest.recipe else ""
    return int(arch) if arch.isdecimal() else 80


class _Planner:
    def __init__(self, manifest: Manifest, trainer: Trainer, description: Description, finder: Finder) -> None:
        self.manifest, self.trainer, self.finder = manifest, trainer, finder
        self.roles, self.size, self.notices = description
        self.ties = manifest.union.ties()
        one_of_several = self.size == 1 and any(map(is_split, manifest.parameters.values()))
        self.rank_count = None if one_of_several else self.size

    def plan(self) -> Plan:
        supplies = {
            key: [self._supply(Supply(key, ranks, parameter), names) for parameter, names, ranks in variants]
            for key, variants in self.manifest.variants.items()
        }
        return Plan(self.manifest, self.trainer, self.finder.format, supplies, list(self.notices))

    def _supply(self, supply: Supply, own_names: TrainingNames | None) -> Supply:
        shape = supply.parameter.shape
        supply.role = self.roles.get(supply.key)
        role = None if self._is_repacked(supply) else supply.role
        if role and shape is not None and (misfit := rollout_misfit(role, shape, self.size)):
            supply.misfits.append(misfit)
        if supply.is_derived_scale:
            weight = supply.role and self.manifest.views[supply.ranks[0]].parameters.get(supply.role.weight_key or "")
            supply.gap = None if weight else Gap("unknown layout", "it is the scale of a weight that the rank lacks")
            return supply
        names, holding = self._find(supply, own_names)
        if names is None or holding is None:
            is_scale = QUANTIZATION_SCALE.search(supply.key)
            supply.gap = Gap("unknown layout" if is_scale else "fault", "the mapping gives no training name")
        elif supply.missing:
            supply.gap = Gap("fault", "the trainer lacks a training name")
        else:
            supply.gap = self._route(supply, names, holding)
        return supply

    def _is_repacked(self, supply: Supply) -> bool:
        """Some GPUs' kernels keep codes or scales in int32: Machete's weights, and FP8's scales from SM100 on."""
        role, held = supply.role, self.manifest.views[supply.ranks[0]].parameters
        keys = (supply.key, role.scale_key, role.weight_key) if role and role.quantization else ()
        return any(held[key].dtype == "int32" for key in keys if key and key in held)

    def _find(self, supply: Supply, own_names: TrainingNames | None) -> tuple[TrainingNames | None, Holding | None]:
        """The training names that feed the key: its own, or else those of a key that shares its tensor."""
        key, mapping = supply.key, self.manifest.views[supply.ranks[0]].mapping
        choices = [(key, own_names), *((twin, mapping.get(twin)) for twin in sorted(self.ties.get(key, {key}) - {key}))]
        found = []
        for source_key, names in choices:
            if names:
                role = supply.role or self.roles.get(source_key)
                holding = self.finder.holding(names, role)
                missing = tuple(name for name in holding.all_names() if name not in self.trainer.headers)
                found.append((source_key, names, holding.role or role, holding, missing))
        if not found and QUANTIZATION_SCALE.search(key):  # unmapped, but the trainer may well hold it
            holding = self.finder.holding(key, None)
            if holding.names[0][0] in self.trainer.headers:
                found.append((key, key, None, holding, ()))
        if not found:
            return None, None
        source_key, names, supply.role, holding, supply.missing = min(found, key=lambda choice: bool(choice[-1]))
        supply.names, supply.second_name = tuple(holding.all_names()), source_key != key
        return names, holding

    def _route(self, supply: Supply, names: TrainingNames, holding: Holding) -> Gap | None:
        rows = list(dict.fromkeys(tuple(map(self.trainer.headers.__getitem__, row)) for row in holding.names))
        supply.source_dtypes = tuple(dict.fromkeys(header.dtype for row in rows for header in row))
        shape, role = supply.parameter.shape, supply.role
        if shape is None or not self.trainer.holds_shapes:
            return Gap("no shapes", f"the {'manifest' if shape is None else 'trainer'} holds no shapes")
        if any(header.shape is None for row in rows for header in row):
            return NOT_WHOLE
        shapes = list(dict.fromkeys(tuple(header.shape or () for header in row) for row in rows))
        if role is None:
            return self._undescribed(supply, shape, names, holding, shapes, rows)
        if role.experts is None and len(holding.names) > 1:
            return Gap("unknown layout", "the mapping lists several names for a tensor that is not a stack of experts")
        supply.misfits += trainer_misfits(role, holding, shapes)
        if not supply.misfits and self._is_repacked(supply):
            return Gap("unknown layout", "its codes or scales are packed into int32, in a layout that is not known")
        if supply.misfits or shape != rank_shape(role, self.size):
            return Gap("fault", "the shapes do not fit")
        groups = self._groups(role, holding, rows)
        stack_axes = int(holding.slots is not None)
        source_shapes = tuple(part[stack_axes:] for part in shapes[0])
        supply.route = route = CutRoute(supply.key, role, self.size, holding, source_shapes, groups or 1)
        if groups is None or len(shapes) > 1:
            return Gap("unknown layout", "the trainer divides or shapes these tensors unevenly")
        gap = self._quantization_gap(supply, role)
        if gap is None and len(self.manifest.views) < max(route.size, role.expert_parallel_size):
            return Gap("ranks", "the manifest holds only some ranks, and does not say which; give that of all ranks")
        return gap

    def _groups(self, role: Role, holding: Holding, rows: list[tuple[Header, ...]]) -> int | None:
        """Into how many groups the trainer's fused axis falls, each with its share of every section."""
        if role.fused is None or len(rows[0]) > 1:
            return 1
        if holding.grouped and isinstance(role.fused, QKV):
            return role.fused.kv_heads
        # Each shard of a tensor-parallel trainer holds its own gate and up, or its own q, k and v.
        counts = {header.shards[-2 if holding.out_in else -1] if header.shards else 1 for (header,) in rows}
        even = len(counts) == 1 and all(length % max(counts) == 0 for length in sections(role))
        return max(counts) if even else None

    def _quantization_gap(self, supply: Supply, role: Role) -> Gap | None:
        if gap := bits_gap(supply):
            return gap
        quantized = set(map(is_quantized, supply.source_dtypes))
        if role.quantization is None:
            if quantized != {is_quantized(supply.parameter.dtype)}:
                return Gap("unknown layout", "one side is quantized, in a layout that is not known")
            return None
        if True in quantized:
            return Gap("unknown layout", "the trainer's tensor is itself quantized")
        scale = self.manifest.views[supply.ranks[0]].parameters.get(role.scale_key or "")
        scale_role = self.roles.get(role.scale_key or "")
        codes_known = supply.parameter.dtype in (("float8_e4m3fn", "int8") if role.block else ("int8",))
        if not (codes_known and scale and scale_role):
            return Gap("unknown layout", "it is quantized in a layout that is not known")
        if scale.shape != rank_shape(scale_role, self.size) or not re.search("float|uint16", scale.dtype or ""):
            return Gap("unknown layout", "its scales are in a layout that is not known")
        if role.block is None:
            from snapshot.sync.quantizers import why_not_packed  # it needs numpy

            *_, outputs, inputs = unquantized_shape(role, self.size)
            if reason := why_not_packed(role.quantization, outputs, inputs, _packing(self.manifest)):
                return Gap("unknown layout", reason)
        return None

    def _undescribed(
        self,
        supply: Supply,
        shape: Shape,
        names: TrainingNames,
        holding: Holding,
        shapes: list[tuple[Shape, ...]],
        rows: list[tuple[Header, ...]],
    ) -> Gap | None:
        """Nothing is guessed: only a plain copy or stack on one rank has a route, and a scale that is whole."""
        count = len(supply.names)
        sources = list(dict.fromkeys(part for row in shapes for part in row))
        stack = () if isinstance(names, str) and count == 1 else (count,)
        alone = self.rank_count == 1 or bool(QUANTIZATION_SCALE.search(supply.key))
        is_copy = count == 1 and shape == sources[0]
        if alone and len(sources) == len(rows[0]) == 1 and (is_copy or shape == (*stack, *sources[0])):
            role = Role("plain", sources[0], experts=None if is_copy else count)
            supply.route = CutRoute(supply.key, role, 1, Holding(holding.names), (sources[0],))
            return self._doubt(supply, sources[0], rows) or self._quantization_gap(supply, role)
        if misfit := undescribed_misfit(shape, supply.parameter.dtype, stack, sources, self.rank_count):
            supply.misfits.append(misfit)
            return Gap("fault", "the shapes do not fit")
        return Gap("unknown layout", f"{_UNDESCRIBED} to say which conversions are right")

    def _doubt(self, supply: Supply, shape: Shape, rows: list[tuple[Header, ...]]) -> Gap | None:
        """Why a tensor whose shape is the trainer's may still be no plain copy."""
        both_names = f"{supply.key} {supply.names[0]}"
        square = len(shape) > 1 and shape[-1] == shape[-2] > 1
        if self.finder.groups_qkv and _FUSED_ATTENTION.search(both_names):
            why = "and a fused qkv cannot be regrouped without its head counts"
        elif any(header.shards and header.shards[-1] > 1 for (header,) in rows):
            why = "to say how the trainer's shards join"
        elif square and (self.finder.holds_out_in(Role("linear", shape), "") or _HEAD_OR_ROUTER.search(both_names)):
            why = "and a square matrix does not show whether it must be transposed"
        else:
            return None
        return Gap("unknown layout", f"{_UNDESCRIBED}, {why}")
