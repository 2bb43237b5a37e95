"""Pairing separate projections with the tensor that fuses them."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from snapshot.compare.sides import Pairing, Side

FUSIONS = {
    ("q_proj", "k_proj", "v_proj"): ("qkv_proj",),
    ("gate_proj", "up_proj"): ("up_gate_proj", "gate_up_fused_proj", "gate_up_proj"),
}


def pair_by_fusion(removed: Collection[str], added: Collection[str], old: Side, new: Side) -> list[Pairing]:
    evidence = "the parts of a fused projection" + ", whose shapes add up" * ("shapes" in old.shared)
    merges = [Pairing(parts, (whole,), evidence) for parts, whole in _fused(removed, old, added, new)]
    return merges + [Pairing((whole,), parts, evidence) for parts, whole in _fused(added, new, removed, old)]


def _fused(
    separate: Collection[str], separate_side: Side, fused: Collection[str], fused_side: Side
) -> Iterator[tuple[tuple[str, ...], str]]:
    for part_names, fused_names in FUSIONS.items():
        first = f"{part_names[0]}."
        for key in [key for key in separate if first in key]:
            before, _, after = key.rpartition(first)
            parts = sorted(f"{before}{name}.{after}" for name in part_names)
            wholes = [whole for name in fused_names if (whole := f"{before}{name}.{after}") in fused]
            if before[-1:] in ("", ".") and len(wholes) == 1 and all(part in separate for part in parts):
                shapes = [separate_side.shape(part) or () for part in parts]
                if "shapes" not in fused_side.shared or _add_up(shapes, fused_side.shape(wholes[0]) or ()):
                    yield tuple(parts), wholes[0]


def _add_up(parts: list[tuple[int, ...]], whole: tuple[int, ...]) -> bool:
    if any(len(part) != len(whole) for part in parts):
        return False
    differing = [axis for axis, length in enumerate(whole) if any(part[axis] != length for part in parts)]
    return len(differing) == 1 and sum(part[differing[0]] for part in parts) == whole[differing[0]]
