"""Full, unquantized tensors from what a trainer stores: each rank's shard, or FP8 values and their scales."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from snapshot.core.dtypes import FP8, is_float
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.core.shards import TensorMeta
from snapshot.trainers.derived import Derivation, Scales
from snapshot.trainers.trainer import Trainer
from snapshot.trainers.usage import Usage

_USUAL_BLOCK = (128, 128)
_TAKEN_FOR_FP8 = "int8 weights with a `_scale_inv` are treated as float8, which numpy does not have"


def needs_assembling(trainer: Trainer) -> bool:
    kinds = set(trainer.tensors.values())
    return any(meta.candidate_shapes or meta.dtype == "int8" or _is_fp8(meta) for meta in kinds)


def join_rank_files(trainer: Trainer, usages: Mapping[str, Usage]) -> Trainer:
    """A tensor-parallel trainer's files do not say how their shards join, but only one way gives the right shape."""
    tensors = dict(trainer.tensors)
    for name, usage in usages.items():
        if shapes := tensors[name].candidate_shapes:  # where none fits, the shard itself is reported
            fitting = (shape for shape in shapes if usage.fits(shape, usage.layout.out_in))
            tensors[name] = tensors[name].joined(next(fitting, shapes[0]))
    return replace(trainer, tensors=tensors)


def dequantize(
    trainer: Trainer, usages: Mapping[str, Usage], rollout_config: Mapping[str, Any]
) -> tuple[Trainer, dict[str, Derivation]]:
    """Each FP8 matrix with scales stands for their product, which has no dtype of its own."""
    tensors, ingredients, notices = dict(trainer.tensors), dict(trainer.ingredients), dict.fromkeys(trainer.notices)
    block = _stated_block(trainer.config) or _stated_block(rollout_config) or _USUAL_BLOCK
    derived = {}
    for name, usage in usages.items():
        stored = tensors[name]
        if trainer.origin.for_loader and (usage.spec.block is None or stored.dtype not in ("int8", FP8)):
            continue
        if f"{name}_scale_inv" in tensors and _int8_stands_for_fp8(trainer, stored):
            stored, notices[_TAKEN_FOR_FP8] = stored._replace(dtype=FP8), None
        scale_name = next((own for own in (f"{name}_scale_inv", f"{name}_scale") if own in tensors), None)
        if _is_fp8(stored) and stored.shape is not None and scale_name is not None:
            ingredients |= {name: stored, scale_name: tensors.pop(scale_name)}
            derived[name] = Derivation(name, _scales(name, stored.shape, scale_name, ingredients[scale_name], block))
            tensors[name] = stored._replace(dtype=None)
    return replace(trainer, tensors=tensors, ingredients=ingredients, notices=tuple(notices)), derived


def _int8_stands_for_fp8(trainer: Trainer, stored: TensorMeta) -> bool:
    """numpy has no float8, so Paddle hands over its bits as int8. True int8 weights look the same."""
    if stored.dtype != "int8":
        return False
    if trainer.origin.for_loader:  # it reads a file's int8 as what it says
        return stored.through_numpy and not trainer.origin.in_files
    may_have_lost_it = stored.through_numpy or (trainer.origin.framework is None and not stored.is_at_hand)
    return may_have_lost_it and _quantization(trainer.config).get("quant_method") == "fp8"


def _is_fp8(meta: TensorMeta) -> bool:
    return (meta.dtype or "").startswith("float8")


def _quantization(config: Mapping[str, Any]) -> Mapping[str, Any]:
    quantization = config.get("quantization_config")
    return quantization if isinstance(quantization, Mapping) else {}


def _stated_block(config: Mapping[str, Any]) -> Shape | None:
    block = _quantization(config).get("weight_block_size")
    is_pair = isinstance(block, list | tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
    return tuple(block or ()) if is_pair else None


def _scales(name: str, shape: Shape, scale_name: str, scales: TensorMeta, block: Shape) -> Scales:
    """One scale for each block, for each row, or for the whole matrix."""
    actual, stack = scales.shape, (1,) * (len(shape) - 2)
    if actual is not None and len(shape) > 1 and is_float(scales.dtype):
        for sides in ((*stack, *block), (*stack, 1, shape[-1]), shape):
            counts = tuple(-(-length // side) for length, side in zip(shape, sides, strict=True))
            if actual == counts or (actual in ((), (1,)) and max(counts) == 1):
                return Scales(scale_name, sides, actual)
    raise SnapshotError(
        f"the trainer's {scale_name} is {scales.dtype} {list(actual or ())}, which does not fit {name}, {list(shape)}, "
        f"in blocks of {list(block)}. Another block size is read from weight_block_size in the "
        "quantization_config of a config.json beside the weights"
    )
