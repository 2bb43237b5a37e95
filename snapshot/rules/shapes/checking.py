"""Walks the keys: holds both sides' shapes against the parameter's description, and compares the dtypes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from snapshot.core.findings import Causes, Outcome
from snapshot.core.manifest import Manifest, Parameter, Shape, TrainingNames, names_in
from snapshot.core.roles import Role, rank_shape
from snapshot.core.settings import Conventions
from snapshot.rules.shapes import conversions
from snapshot.rules.shapes.causes import rollout_mismatch, trainer_mismatch
from snapshot.rules.shapes.storage import Storage
from snapshot.rules.shapes.undescribed import undescribed_faults
from snapshot.rules.shapes.whole_tensors import Whole, is_split, whole_tensors

_UNKNOWN_WHOLE = (
    "shapes: the trainer holds only a rank's part of these tensors. "
    "Use a merged or distributed checkpoint, or --engine paddleformers"
)


def check_shapes(manifest: Manifest, trainer: Manifest, roles: Mapping[str, Role], conventions: Conventions) -> Outcome:
    return _ShapeCheck(manifest, trainer, Storage(manifest, roles, conventions)).run()


class _ShapeCheck:
    def __init__(self, manifest: Manifest, trainer: Manifest, storage: Storage) -> None:
        self.manifest = manifest
        self.storage = storage
        self.wholes = whole_tensors(trainer)
        self.conversions: dict[str, dict[str, None]] = {}
        self.compared: set[str] = set()
        one_of_several = storage.size == 1 and any(map(is_split, manifest.parameters.values()))
        self.ranks = None if one_of_several else storage.size

    def run(self) -> Outcome:
        views = self.manifest.distinct_views
        causes = Causes(len(views))
        for key in self.manifest.parameters:
            variants: dict[tuple[Shape | None, str | None, TrainingNames | None], list[int]] = {}
            for rank, view in enumerate(views):
                if (held := view.parameters.get(key)) is not None:
                    variants.setdefault((held.shape, held.dtype, view.mapping.get(key)), []).append(rank)
            for (shape, dtype, names), ranks in variants.items():
                for rule, message in self._check(key, Parameter(shape, dtype), names):
                    causes.add(rule, message, key, ranks)
        steps = {step: list(keys) for step, keys in self.conversions.items()}
        return Outcome(causes.findings(), len(self.compared), steps, self.storage.notices())

    def _check(self, key: str, parameter: Parameter, names: TrainingNames | None) -> Iterator[tuple[str, str]]:
        role, shape = self.storage.roles.get(key), parameter.shape
        faults = []
        if role is not None and shape is not None and shape != rank_shape(role, self.storage.size):
            faults.append(("shape-mismatch", rollout_mismatch(role, shape, self.storage.size)))
        sources = self._sources(names)
        if names is None or not sources:  # unmapped keys and missing names have rules of their own
            yield from faults
            return
        shapes = list(dict.fromkeys(source.shape for source in sources if source.shape is not None))
        if shape is None:
            faults.append(("not-checked", "shapes: the manifest holds none for these tensors"))
        elif any(source.shape is None for source in sources):
            faults.append(("not-checked", _UNKNOWN_WHOLE))
        elif role is None:
            faults += undescribed_faults(shape, parameter.dtype, names, shapes, self.ranks)
        else:
            faults += self._described_faults(role, names, shapes)
        if all(rule != "not-checked" for rule, _ in faults):
            self.compared.add(key)
        if not faults:
            for step in self._steps(key, parameter, names, sources, shapes[0]):
                self.conversions.setdefault(step, {})[key] = None
        yield from faults
        for source in sources:
            if conversions.casts(source.dtype, parameter.dtype, role):
                yield "dtype-mismatch", _dtype_mismatch(source.dtype, parameter.dtype)

    def _sources(self, names: TrainingNames | None) -> list[Whole]:
        """The distinct shapes and dtypes behind the names, or nothing when the trainer lacks a name."""
        own_names = map(self.storage.conventions.trainer_name, names_in(names))
        found = dict.fromkeys(map(self.wholes.get, own_names))
        return [] if None in found else [whole for whole in found if whole is not None]

    def _described_faults(self, role: Role, names: TrainingNames, shapes: list[Shape]) -> Iterator[tuple[str, str]]:
        count = len(names_in(names))
        if role.experts is None and count > 1:
            yield "not-checked", "shapes: the mapping lists several names for a tensor that is not a stack of experts"
            return
        if role.experts is not None and isinstance(names, str):  # then the trainer must hold the stack itself
            expected = (role.experts, *self.storage.trainer_shape(role))
            if shapes[0] != expected:
                yield "shape-mismatch", trainer_mismatch(role, expected, shapes[0])
            return
        if role.experts not in (None, count):
            yield "shape-mismatch", f"the model has {role.experts} experts, but the mapping lists {count} names"
        for shape in shapes:
            if not self.storage.trainer_fits(role, shape):
                yield "shape-mismatch", trainer_mismatch(role, self.storage.trainer_shape(role), shape)

    def _steps(
        self, key: str, parameter: Parameter, names: TrainingNames, sources: list[Whole], source_shape: Shape
    ) -> Iterator[str]:
        role = self.storage.roles.get(key)
        stacked = role.experts is not None if role else parameter.shape != source_shape
        if stacked and not isinstance(names, str):
            yield conversions.STACK
        if role is not None:
            yield from conversions.layout_steps(self.storage, key, role, source_shape)
        for source in sources:
            yield from conversions.dtype_steps(source.dtype, parameter.dtype, role)


def _dtype_mismatch(source: str | None, target: str | None) -> str:
    return (
        f"the trainer has {source}, the rollout model {target}; "
        "FastDeploy's receiver rejects another dtype, so the sync must convert"
    )
