"""How a live MoE model of transformers 5 holds what it saves: all experts of a layer in two tensors.

These are the conversions of transformers' `conversion_mapping.py`, read backwards.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping

from snapshot.core.manifest import Parameter, Shape
from snapshot.trainers.locations import Location, Locations
from snapshot.trainers.naming import own_names, plain_name

_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<id>[0-9]+)\.(?P<module>\w+)\.weight(?P<scale>_scale_inv)?")
# For an expert's matrix, each stack that may hold it: its name, the matrix's place among its parts, and their number.
_GATE, _UP, _DOWN = [("gate_up_proj", 0, 2)], [("gate_up_proj", 1, 2), ("up_proj", 0, 1)], [("down_proj", 0, 1)]
_STACKS = {"gate_proj": _GATE, "up_proj": _UP, "down_proj": _DOWN, "w1": _GATE, "w3": _UP, "w2": _DOWN}
_USUAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_RENAMES = {
    ".block_sparse_moe.": ".mlp.",  # Mixtral and MiniMax
    ".mlp.moe_statics.": ".mlp.gate.moe_statics.",  # ERNIE
    ".mlp.e_score_correction_bias": ".mlp.gate.e_score_correction_bias",  # EXAONE
}


def live_name(saved: str) -> str:
    return next((saved.replace(old, new) for old, new in _RENAMES.items() if old in saved), saved)


def by_trained_name(names: Collection[str]) -> dict[str, str]:
    """A checkpoint's names by their plain names, and also by those that an adapter of the live model has for them."""
    by_name = own_names(names)
    for name in by_name.copy().values():
        if (live := live_name(name)) != name:
            by_name.setdefault(plain_name(re.sub(r"\bw[123](?=\.weight$)", lambda match: _USUAL[match[0]], live)), name)
    return by_name


def stacked_experts(saved: Mapping[str, Parameter], find: Callable[[str], str | None]) -> Locations:
    """`find` gives the trainer's own name of a tensor, or None if it has none."""
    by_name: dict[str, Location] = {}
    shapes: dict[str, Shape] = {}
    for name, parameter in saved.items():
        if (match := _EXPERT.fullmatch(name)) and parameter.shape and len(parameter.shape) == 2:
            expert, (rows, columns) = int(match["id"]), parameter.shape
            for stack, part, parts in _STACKS.get(match["module"], ()):
                if own := find(f"{match['experts']}.{stack}{match['scale'] or ''}"):
                    by_name[name] = Location(own, expert, part * rows)
                    shapes[own] = max(shapes.get(own, ()), (expert + 1, parts * rows, columns))
                    break
    return Locations(by_name, shapes)
