"""A quantization scale has no training name. It follows its weight."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from snapshot.compare.sides import Pairing, Side

_SUFFIX = re.compile(r"_scale(_inv|_2)?$")


def weights_of_scales(keys: Iterable[str], side: Side) -> dict[str, str]:
    """For each of the keys that is a scale, its weight."""
    weights: dict[str, str] = {}
    for key in keys:
        if "scale" in key and key not in side.mapping:
            parent, _, last = key.rpartition(".")
            for weight in (_SUFFIX.sub("", key), f"{parent}.weight") if "scale" in last else ():
                if weight != key and weight in side.parameters:
                    weights.setdefault(key, weight)
    return weights


def pair_scales(removed: dict[str, str], added: dict[str, str], paired: Iterable[Pairing]) -> list[Pairing]:
    """`removed` and `added` give each scale's weight, and `paired` what became of the weights."""
    if not removed or not added:
        return []
    old_scales, new_scales = _by_weight(removed), _by_weight(added)
    weights = [(pairing.old_keys, pairing.new_keys) for pairing in paired if pairing.old_keys[0] in old_scales]
    weights += [((weight,), (weight,)) for weight in old_scales.keys() & new_scales.keys()]
    pairings = []
    for old_weights, new_weights in weights:
        before = [old_scales.get(weight, {}) for weight in old_weights]
        after = [new_scales.get(weight, {}) for weight in new_weights]
        # The suffix must stay: `_scale_inv` or `act_scale` is another quantity, not `_scale` under a new name.
        pairings += [
            Pairing(
                tuple(scales[suffix] for scales in before),
                tuple(scales[suffix] for scales in after),
                "a scale, which follows its weight",
            )
            for suffix in set(before[0]).intersection(*before, *after)
        ]
    return pairings


def _by_weight(weights: dict[str, str]) -> dict[str, dict[str, str]]:
    """Each weight's scales, by what their names add to it."""
    scales: dict[str, dict[str, str]] = defaultdict(dict)
    for key, weight in weights.items():
        scales[weight][key[len(weight) + 1 :] if key.startswith(weight) else key.rpartition(".")[2]] = key
    return scales
