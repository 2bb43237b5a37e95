"""How the plan for one key differs between two manifests, by their typed steps."""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import NamedTuple

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest
from snapshot.core.settings import KeyLayout, Settings
from snapshot.core.specs import ParameterSpec, rank_shape
from snapshot.planning import steps
from snapshot.planning.assumed import assumed_plan
from snapshot.planning.key_specs import specs_of_keys
from snapshot.planning.plan import Cause, Plan, Target

_RESHARDING = (steps.Split, steps.Slice, steps.SelectExperts)


class KeyPlan(NamedTuple):
    """What a sender must do for one key."""

    unknown: str | None = None  # why the plan cannot say
    spec: ParameterSpec | None = None
    layout_steps: tuple[steps.Step, ...] = ()
    source_shapes: Hashable = None  # what the trainer must hold
    slicing: Hashable = None
    filled_by_engine: bool = False

    @property
    def is_scale(self) -> bool:
        return self.spec is not None and self.spec.kind == "scale"

    @property
    def quantization(self) -> str | None:
        return self.spec.quantization if self.spec else None

    @property
    def scale_key(self) -> str | None:
        return self.spec.scale_key if self.spec else None

    def _changed_steps(self, old: KeyPlan | None) -> tuple[list[steps.Step], list[steps.Step]]:
        """Those that have come, and those that have gone."""
        before, now = old.layout_steps if old else (), self.layout_steps
        return [step for step in now if step not in before], [step for step in before if step not in now]

    def reorients_since(self, old: KeyPlan | None) -> bool:
        come, gone = self._changed_steps(old)
        return any(isinstance(step, steps.Transpose | steps.RegroupQkv) for step in come + gone)

    def instructions_since(self, old: KeyPlan | None) -> list[str]:
        """A step in which only the number changed is said once."""
        come, gone = self._changed_steps(old)
        is_resharded = any(isinstance(step, _RESHARDING) for step in come + gone)
        texts = []
        for step in come:
            before = next((one for one in gone if type(one) is type(step)), None)
            if isinstance(before, steps.Split | steps.Divide):
                gone.remove(before)
                texts.append(step.instruction(f", and no longer {before.count}"))
            else:
                texts.append(step.instruction())
        for step in gone:
            is_transpose = isinstance(step, steps.Transpose)
            texts.append("stop transposing {keys}" if is_transpose else f"no longer {step.instruction()}")
        if old and old.source_shapes == self.source_shapes and old.slicing != self.slicing and not is_resharded:
            was, now = (plan.spec.expert_parallel_size if plan.spec else 1 for plan in (old, self))
            slices = "give each rank its new slices of {keys}, which `snapshot plan` lists"
            texts.append(
                slices if was == now else f"distribute the experts of {{keys}} over {now} ranks, and no longer {was}"
            )
        return texts


class KeyPlans:
    def __init__(self, manifest: Manifest, settings: Settings) -> None:
        self._plans: dict[str, KeyPlan] = {}
        self._otherwise = KeyPlan("one side records no shapes")
        if "shapes" in manifest.holds:
            try:
                plan = assumed_plan(manifest, settings)
                self._plans = {key: _key_plan(plan, targets) for key, targets in plan.targets.items()}
                self._otherwise = KeyPlan(
                    "the architecture is unknown, and no [[tool.snapshot.layout]] entry describes the tensor"
                )
            except SnapshotError as error:
                self._otherwise = KeyPlan(str(error))

    def keys(self) -> set[str]:
        return set(self._plans)

    def of(self, key: str) -> KeyPlan:
        return self._plans.get(key, self._otherwise)


def _key_plan(plan: Plan, targets: tuple[Target, ...]) -> KeyPlan:
    target, route = targets[-1], targets[-1].route
    if any(one.mismatches for one in targets):
        return KeyPlan("the shape is not the one that the model's config gives")
    if target.unresolved and target.unresolved.cause is not Cause.UNKNOWN_RANK and not (route and target.spec):
        return KeyPlan(target.unresolved.message)
    if route is None or not target.sources:
        return KeyPlan(spec=target.spec, filled_by_engine=target.filled_by_engine)
    shapes: Hashable = tuple(sorted(plan.trainer.tensors[name].shape or () for name in target.sources))
    if spec := target.spec:
        shapes = spec.full_shape, spec.experts, spec.fused
    return KeyPlan(None, spec, tuple(route.steps()), shapes, route.slicing())


def is_obsolete(layout: KeyLayout, old: Manifest, new: Manifest, settings: Settings) -> bool:
    """True when the entry matched the old side, and now matches nothing, or only what fits as well without it."""
    before, after = ({*filter(layout.matches, side.mapping)} & side.parameters.keys() for side in (old, new))
    if not (before and after):
        return bool(before)
    without = replace(settings, layout=tuple(other for other in settings.layout if other is not layout))
    if _fitting_specs(old, before, settings) in (None, _fitting_specs(old, before, without)):
        return False
    plain = _fitting_specs(new, after, without)
    return plain is not None and _fitting_specs(new, after, settings) in (None, plain)


def _fitting_specs(manifest: Manifest, keys: Collection[str], settings: Settings) -> dict[str, ParameterSpec] | None:
    """None unless every key has a spec that gives its shape."""
    try:
        specs, size, _ = specs_of_keys(manifest, settings)
    except SnapshotError:
        return None
    fit = all(key in specs and rank_shape(specs[key], size) == manifest.parameters[key].shape for key in keys)
    return {key: specs[key] for key in keys} if fit else None
