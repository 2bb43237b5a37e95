"""What a manifest's plan asks of a sender, without a trainer: it is taken to hold just what the manifest asks for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, TrainingNames
from snapshot.core.roles import Role, rank_shape
from snapshot.core.settings import KeyLayout, Settings
from snapshot.sync.descriptions import describe_keys, swap_last_axes, ties_head
from snapshot.sync.format_choice import check_format_name
from snapshot.sync.routes import CutRoute
from snapshot.sync.spellings import Spellings, is_ernie_vl
from snapshot.sync.traced import fed_trainer, traced_plan
from snapshot.sync.trainer_formats import FORMATS, Finder, Signs


class Demand(NamedTuple):
    """What one key asks for. `whole` and `cut` only serve to be compared with another manifest's."""

    conversions: tuple[str, ...] = ()  # in the route's words
    whole: object = None  # what the trainer must hold
    cut: object = None  # what the words leave open, such as the axis that is split
    role: Role | None = None
    unknown: str | None = None  # why the plan cannot say


class Demands(NamedTuple):
    described: dict[str, Demand]
    otherwise: Demand

    def of(self, key: str) -> Demand:
        return self.described.get(key, self.otherwise)


def assumed_format(settings: Settings) -> str:
    """Unless another is declared, the trainer is the one that FastDeploy's mappings are written for."""
    declared = settings.trainer.format or ""
    return declared if declared in FORMATS else "paddleformers"


def demands_of(manifest: Manifest, settings: Settings) -> Demands:
    if "shapes" not in manifest.holds:
        return Demands({}, Demand(unknown="one side holds no shapes"))
    try:
        check_format_name(settings.trainer.format)
        described = dict(_traced(manifest) if manifest.traces else _described(manifest, settings))
    except SnapshotError as error:
        return Demands({}, Demand(unknown=str(error)))
    return Demands(described, Demand(unknown="no family and no [[tool.snapshot.layout]] entry describes the tensor"))


def is_obsolete(layout: KeyLayout, old: Manifest, new: Manifest, settings: Settings) -> bool:
    """True when the entry matched the old side, and now matches nothing, or only what fits as well without it."""
    before, after = ({*filter(layout.matches, side.mapping)} & side.parameters.keys() for side in (old, new))
    if not (before and after):
        return bool(before)
    without = replace(settings, layout=tuple(other for other in settings.layout if other is not layout))
    if _fitting_roles(old, before, settings) in (None, _fitting_roles(old, before, without)):
        return False
    plain = _fitting_roles(new, after, without)
    return plain is not None and _fitting_roles(new, after, settings) in (None, plain)


def _fitting_roles(manifest: Manifest, keys: set[str], settings: Settings) -> dict[str, Role] | None:
    """None unless every key has a role that gives its shape."""
    try:
        roles, size, _ = describe_keys(manifest, settings)
    except SnapshotError:
        return None
    fit = all(key in roles and rank_shape(roles[key], size) == manifest.parameters[key].shape for key in keys)
    return {key: roles[key] for key in keys} if fit else None


def _described(manifest: Manifest, settings: Settings) -> Iterator[tuple[str, Demand]]:
    roles, size, _ = describe_keys(manifest, settings)
    signs = Signs(tied=ties_head(manifest), ernie_vl=is_ernie_vl(roles))
    finder = Finder(FORMATS[assumed_format(settings)], settings.trainer, {}, Spellings(()), signs)
    for key in roles.keys() & manifest.parameters.keys():
        role, shapes = roles[key], {variant.parameter.shape for variant in manifest.variants[key]}
        expected = rank_shape(role, size)
        may_turn = role.kind not in ("plain", "scale") and role.quantization is None
        if may_turn and shapes == {swap_last_axes(expected)} != {expected}:
            role = replace(role, transposed=not role.transposed)  # a check calls that a fault, but a sender must obey
        if shapes != {rank_shape(role, size)}:
            yield key, Demand(unknown="the shape is not the one that the model's config gives")
        elif role.kind == "scale":
            yield key, Demand(role=role)
        else:
            yield key, _demand(key, role, size, finder, manifest.mapping.get(key) or key)


def _demand(key: str, role: Role, size: int, finder: Finder, names: TrainingNames) -> Demand:
    holding = finder.holding(names if isinstance(names, str) else names[:1], role)  # all experts are held alike
    route = CutRoute(key, role, size, holding, (role.whole_shape[::-1] if holding.out_in else role.whole_shape,))
    cut = role.split_axis if size > 1 else None, role.expert_parallel_size, role.padded_to
    return Demand(tuple(route.conversions()), (role.whole_shape, role.experts, role.fused), cut, role)


def _traced(manifest: Manifest) -> Iterator[tuple[str, Demand]]:
    traces, trainer = manifest.traces, fed_trainer(manifest)
    for supply in traced_plan(manifest, trainer):
        if supply.gap and supply.gap.cause != "ranks":
            yield supply.key, Demand(unknown=supply.gap.message)
        elif supply.route and supply.names:
            whole = sorted(trainer.headers[name].shape or () for name in supply.names)
            cut = [[(write.source, write.target) for write in trace.writes.get(supply.key, ())] for trace in traces]
            yield (
                supply.key,
                Demand(tuple(supply.route.conversions()), whole, cut if cut.count(cut[0]) < len(cut) else cut[:1]),
            )
        else:
            yield supply.key, Demand()  # the engine fills it
