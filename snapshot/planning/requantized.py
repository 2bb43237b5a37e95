"""The plan for a live engine that quantizes FP8 weights anew after loading, so that their bytes are not the trainer's.

Such a weight times its scales must be the trainer's product, to within FP8's rounding.
"""

from __future__ import annotations

from dataclasses import replace

from snapshot.core.dtypes import FP8
from snapshot.planning.plan import Plan, Target, with_steps
from snapshot.planning.steps import Quantize
from snapshot.trainers.derived import Derivation, Scales


def with_requantized(plan: Plan) -> Plan:
    blocks = {key: block for trace in plan.manifest.traces for key, block in trace.requantized.items()}
    if not blocks:
        return plan
    targets, derived = dict(plan.targets), dict(plan.derived)
    for key, block in blocks.items():
        scale_key = f"{key}_scale_inv"
        weights, scales = targets.get(key, ()), targets.get(scale_key, ())
        if len(weights) != len(scales) or not all(map(_is_copied, weights, scales)):
            continue
        quantized = []
        for weight, scale in zip(weights, scales, strict=True):
            for name, scale_name in zip(weight.sources, scale.sources, strict=True):
                shape = plan.trainer.tensors[scale_name].shape or ()
                derived[name] = Derivation(name, Scales(scale_name, (*(1,) * (len(shape) - 2), *block), shape))
            step = Quantize("block_wise_fp8", block, scale_key, scale.parameter.shape or (), "float32", 0)
            quantized.append(with_steps(weight, derived, step))
        targets[key] = tuple(quantized)
        targets[scale_key] = tuple(replace(scale, route=None, steps=(), filled_by_engine=True) for scale in scales)
    return replace(plan, targets=targets, derived=derived)


def _is_copied(weight: Target, scale: Target) -> bool:
    """From FP8 tensors of the trainer, and from the scales of the same tensors."""
    if not (weight.resolved_route and scale.resolved_route) or weight.is_computed or weight.source_dtypes != (FP8,):
        return False
    return weight.ranks == scale.ranks and len(weight.sources) == len(scale.sources)
