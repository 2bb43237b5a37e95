"""The plan seen from the trainer's side: for each of its tensors, what it should be."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from snapshot.core.manifest import Manifest, Shape
from snapshot.core.roles import Role
from snapshot.sync.fitting import fits, part_roles
from snapshot.sync.trainer_formats import Finder, Holding


class Place(NamedTuple):
    role: Role  # of the rollout key that it feeds
    holding: Holding
    part: Role  # of the tensor itself, which may be one section

    def fits(self, shape: Shape, out_in: bool) -> bool:
        return fits(self.part, shape[self.holding.slots is not None :], out_in)


def places_of(finder: Finder, manifest: Manifest, roles: Mapping[str, Role], *, sample: bool) -> dict[str, Place]:
    """For the trainer's tensors that feed described keys. A `sample` has two experts of each list."""
    places: dict[str, Place] = {}
    for key, variants in manifest.variants.items():
        for _, names, _ in variants:
            role = roles.get(key)
            if not names or role is None or role.kind == "scale":
                continue
            if sample and not isinstance(names, str):
                names, role = (names[0], names[-1]), replace(role, experts=2)
            holding = finder.holding(names, role)
            role = holding.role or role
            own = [Place(role, holding, part) for part in part_roles(role, len(holding.names[0]))]
            for row in holding.names:
                for name, place in zip(row, own, strict=False):
                    if name in finder.headers:
                        places.setdefault(name, place)
    return places
