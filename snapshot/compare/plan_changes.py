"""How the plan for one key differs between two manifests, by their typed steps."""

from __future__ import annotations

from collections import defaultdict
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
    is_scale: bool = False
    scale_key: str | None = None
    quantization: str | None = None
    expert_parallel_size: int = 1
    filled_by_engine: bool = False
    layout_steps: tuple[steps.Step, ...] = ()
    source_shapes: Hashable = None  # what the trainer must hold
    slicing: Hashable = None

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
            before = next((other for other in gone if type(other) is type(step)), None)
            if isinstance(before, steps.Split | steps.Divide):
                gone.remove(before)
                texts.append(step.instruction(f", and no longer {before.count}"))
            else:
                texts.append(step.instruction())
        for step in gone:
            is_transpose = isinstance(step, steps.Transpose)
            texts.append("stop transposing {keys}" if is_transpose else f"no longer {step.instruction()}")
        if old and old.source_shapes == self.source_shapes and old.slicing != self.slicing and not is_resharded:
            was, now = old.expert_parallel_size, self.expert_parallel_size
            slices = "give each rank its new slices of {keys}, which `snapshot plan` lists"
            texts.append(
                slices if was == now else f"distribute the experts of {{keys}} over {now} ranks, and no longer {was}"
            )
        return texts


def key_plans(manifest: Manifest, settings: Settings) -> defaultdict[str, KeyPlan]:
    """By key. Any other key gives a plan that says why it is unknown."""
    plans = {}
    why = "one side records no shapes"
    if "shapes" in manifest.holds:
        try:
            plan = assumed_plan(manifest, settings)
            plans = {key: _key_plan(plan, targets) for key, targets in plan.targets.items()}
            why = "the architecture is unknown, and no [[tool.snapshot.layout]] entry describes the tensor"
        except SnapshotError as error:
            why = str(error)
    return defaultdict(lambda: KeyPlan(why), plans)


def _key_plan(plan: Plan, targets: tuple[Target, ...]) -> KeyPlan:
    target = targets[-1]
    route, spec = target.route, target.spec
    if any(other.mismatches for other in targets):
        return KeyPlan("the shape is not the one that the model's config gives")
    if target.unresolved and target.unresolved.cause is not Cause.UNKNOWN_RANK and not (route and spec):
        return KeyPlan(target.unresolved.message)
    key_plan = KeyPlan()
    if spec:
        key_plan = KeyPlan(None, spec.kind == "scale", spec.scale_key, spec.quantization, spec.expert_parallel_size)
    if route is None or not target.sources:
        return key_plan._replace(filled_by_engine=target.filled_by_engine)
    shapes: Hashable = tuple(sorted(plan.trainer.tensors[name].shape or () for name in target.sources))
    if spec:
        shapes = spec.full_shape, spec.experts, spec.fused
    return key_plan._replace(layout_steps=tuple(route.steps()), source_shapes=shapes, slicing=route.slicing())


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
