"""For each of the trainer's tensors, the rollout parameter that it feeds, and so what shape it should have."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from snapshot.core.manifest import Manifest, Shape
from snapshot.core.specs import ParameterSpec, fits, section_specs
from snapshot.trainers.formats import Locator, SourceLayout


class Usage(NamedTuple):
    spec: ParameterSpec  # of the rollout key that it feeds
    layout: SourceLayout
    part: ParameterSpec  # of the tensor itself, which may be one section

    def fits(self, shape: Shape, out_in: bool) -> bool:
        return fits(self.part, shape[self.layout.slots is not None :], out_in)


def usages_of(
    locator: Locator, manifest: Manifest, specs: Mapping[str, ParameterSpec], *, sample: bool
) -> dict[str, Usage]:
    """For the trainer's tensors that feed keys with a spec. A `sample` has two experts of each list."""
    usages: dict[str, Usage] = {}
    for key, variants in manifest.variants.items():
        for _, names, _ in variants:
            spec = specs.get(key)
            if not names or spec is None or spec.kind == "scale":
                continue
            if sample and not isinstance(names, str):
                names, spec = (names[0], names[-1]), replace(spec, experts=2)
            layout = locator.layout_of(names, spec)
            spec = layout.spec or spec
            of_sections = [Usage(spec, layout, part) for part in section_specs(spec, len(layout.names[0]))]
            for row in layout.names:
                for name, usage in zip(row, of_sections, strict=False):
                    if name in locator.tensors:
                        usages.setdefault(name, usage)
    return usages
