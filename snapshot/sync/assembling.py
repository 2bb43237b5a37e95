"""Whole, unquantized tensors from what a trainer stores: each rank's part, or FP8 codes and their scales."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.sync.derived import Derivation, Scales
from snapshot.sync.places import Place
from snapshot.sync.trainer import Header, Trainer, declares_fp8
from snapshot.tensors.metadata import went_through_numpy
from snapshot.tensors.stored import Shard, StoredTensor

_USUAL_BLOCK = (128, 128)
_FP8 = "float8_e4m3fn"
_TAKEN_FOR_FP8 = "int8 weights with a `_scale_inv` are taken for float8, which numpy does not have"


def join_parts(trainer: Trainer, places: Mapping[str, Place]) -> Trainer:
    """A tensor-parallel trainer's files do not say how their parts join, but only one way gives the right shape."""
    headers, tensors = dict(trainer.headers), dict(trainer.tensors or {})
    for name in trainer.parts.keys() & places.keys():
        place, shapes = places[name], trainer.possible_shapes(name)
        if shapes:  # where none fits, the part itself is reported
            shape = next((shape for shape in shapes if place.fits(shape, place.holding.out_in)), shapes[0])
            headers[name], tensors[name] = joined(trainer.parts[name], shape)
    count = max(map(len, trainer.parts.values()))
    notice = f"the files of the trainer's {count} ranks were joined, in the order of their names"
    return replace(trainer, headers=headers, tensors=tensors, notices=[*trainer.notices, notice])


def joined(parts: tuple[StoredTensor, ...], shape: Shape) -> tuple[Header, StoredTensor]:
    """Equal parts as one tensor of `shape`, which is theirs or is longer on one axis."""
    first = parts[0]
    if shape == first.shape:
        return Header(shape, first.dtype), first
    counts = tuple(whole // length for whole, length in zip(shape, first.shape, strict=True))
    shards = tuple(
        Shard(tuple(rank * n * (count > 1) for n, count in zip(first.shape, counts, strict=True)), part.shape, part)
        for rank, part in enumerate(parts)
    )
    whole = StoredTensor(shape, first.dtype, shards=shards, through_numpy=first.through_numpy)
    return Header(shape, first.dtype, counts), whole


def require_equal_replicas(trainer: Trainer) -> None:
    """Of a tensor that each rank's file holds whole, only the first is used. This reads their values."""
    from snapshot.tensors.data import read_array  # it needs numpy

    for name, (first, *others) in trainer.parts.items():
        if trainer.stored(name).shape == first.shape:
            values = read_array(first).tobytes()
            for rank, other in enumerate(others, 1):
                if read_array(other).tobytes() != values:
                    raise SnapshotError(
                        f"the trainer's ranks 0 and {rank} each hold all of {name}, but with other values: "
                        "their files are not of one step, or the replicas have drifted apart"
                    )


def has_fp8(trainer: Trainer) -> bool:
    return any(name.endswith("_scale_inv") or _is_fp8(header) for name, header in trainer.headers.items())


def dequantize(trainer: Trainer, places: Mapping[str, Place], block: Shape | None) -> Trainer:
    """Each FP8 matrix with scales stands for their product, which has no dtype of its own."""
    headers, derived, ingredients = dict(trainer.headers), dict(trainer.derived), dict(trainer.ingredients)
    took_int8 = False
    for name, place in places.items():
        codes = headers[name]
        if trainer.for_loader and (place.role.block is None or codes.dtype not in ("int8", _FP8)):
            continue
        if codes.dtype == "int8" and f"{name}_scale_inv" in headers and _may_have_lost_float8(trainer, name):
            codes, took_int8 = codes._replace(dtype=_FP8), True
        if not _is_fp8(codes) or codes.shape is None:
            continue
        scale_name = next((own for own in (f"{name}_scale_inv", f"{name}_scale") if own in headers), None)
        if scale_name is None:
            continue
        ingredients |= {name: codes, scale_name: headers.pop(scale_name)}
        derived[name] = Derivation(name, _scales(name, codes.shape, scale_name, ingredients[scale_name], block))
        headers[name] = codes._replace(dtype=None)
    notices = [*trainer.notices, _TAKEN_FOR_FP8] if took_int8 else trainer.notices
    return replace(trainer, headers=headers, derived=derived, ingredients=ingredients, notices=notices)


def _may_have_lost_float8(trainer: Trainer, name: str) -> bool:
    """numpy has no float8, so Paddle hands over its bits as int8. A loader reads a file's int8 as what it says."""
    if not (trainer.for_loader or declares_fp8(trainer.config)):
        return False  # true int8 weights look the same
    tensor = (trainer.tensors or {}).get(name)
    if tensor is None:
        return trainer.framework is None
    return went_through_numpy(tensor) and not (trainer.for_loader and isinstance(tensor, StoredTensor))


def _is_fp8(header: Header) -> bool:
    return (header.dtype or "").startswith("float8")


def _scales(name: str, shape: Shape, scale_name: str, scales: Header, block: Shape | None) -> Scales:
    """One scale for each block, for each row, or for the whole matrix."""
    found, stack = scales.shape, (1,) * (len(shape) - 2)
    if found is not None and len(shape) > 1 and (scales.dtype or "").startswith(("float", "bfloat", "uint16")):
        for sides in ((*stack, *(block or _USUAL_BLOCK)), (*stack, 1, shape[-1]), shape):
            counts = tuple(-(-length // side) for length, side in zip(shape, sides, strict=True))
            if found == counts or (found in ((), (1,)) and max(counts) == 1):
                return Scales(scale_name, sides, found)
    raise SnapshotError(
        f"the trainer's {scale_name} is {scales.dtype} {list(found or ())}, which does not fit {name}, {list(shape)}, "
        f"in blocks of {list(block or _USUAL_BLOCK)}. Another block size is read from weight_block_size in the "
        "quantization_config of a config.json beside the weights"
    )
