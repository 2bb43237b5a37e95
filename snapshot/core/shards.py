"""Where a tensor's shards lie and which processes own them. Files and live models are described alike."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from snapshot.core.copies import Box, box_at, box_shape, box_size, full_box, lies_in, overlap, show_box, uncovered
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape


class Shard(NamedTuple):
    box: Box  # in the full tensor
    owners: tuple[int, ...] = (0,)  # ranks in the group of the call; several owners are replicas


class TensorMeta(NamedTuple):
    """A full tensor, without its values."""

    shape: Shape | None  # None where the source has no shapes, or holds shards that do not say where they lie
    dtype: str | None
    shards: tuple[Shard, ...] = ()  # those that are at hand, which need not be all
    candidate_shapes: tuple[Shape, ...] = ()  # what the shape may be, where only the axis of the split is unknown
    # Paddle's tensor-parallel layers give each shard its own gate and up. FSDP slices a tensor without regard to that.
    fused_per_shard: bool = False
    through_numpy: bool = False  # set for int8, which is also what Paddle's float8 becomes in numpy

    @property
    def is_at_hand(self) -> bool:
        """False for a tensor of a manifest, which no process owns."""
        return all(shard.owners for shard in self.shards)

    def joined(self, shape: Shape) -> TensorMeta:
        """With one of its candidate shapes."""
        part = self.candidate_shapes[0]
        boxes = boxes_of_ranks(part, shape, math.prod(shape) // max(math.prod(part), 1))
        return self._replace(shape=shape, shards=tuple(map(Shard, filter(box_size, boxes))), candidate_shapes=())

    @property
    def possible_shapes(self) -> tuple[Shape, ...]:
        return self.candidate_shapes if self.shape is None else (self.shape,)

    @property
    def is_complete(self) -> bool:
        return self.shape is not None and sum(box_size(shard.box) for shard in self.shards) == math.prod(self.shape)

    def boxes_of(self, process: int) -> list[Box]:
        return [box for box, owners in self.shards if process in owners]

    def shard_count(self, axis: int) -> int:
        """Into how many shards the axis is split, which one shard is enough to tell."""
        if not self.shards or not self.shape:
            return 1
        return -(-self.shape[axis] // box_shape(self.shards[0].box)[axis])


Metadata = Mapping[str, TensorMeta]


@cache  # every layer has the same
def unsharded(shape: Shape, dtype: str, through_numpy: bool = False) -> TensorMeta:
    return TensorMeta(shape, dtype, () if 0 in shape else (Shard(full_box(shape)),), through_numpy=through_numpy)


@lru_cache(maxsize=1024)  # every layer has the same
def shards_at(boxes: tuple[Box, ...]) -> tuple[Shard, ...]:
    return tuple(Shard(box) for box in sorted(set(boxes)) if box_size(box))


def boxes_of_ranks(part: Shape, full: Shape, count: int) -> list[Box]:
    """Where `count` ranks' equal parts lie in a tensor that is as large as one, or longer on one axis."""
    steps = [0 if length == full_length else length for length, full_length in zip(part, full, strict=True)]
    return [box_at([rank * step for step in steps], part) for rank in range(count)]


def merge(by_rank: Mapping[int, Metadata]) -> dict[str, TensorMeta]:
    """The metadata of several processes as one. Shards may be missing from it, but none overlap."""
    ranks_by_meta: dict[str, dict[TensorMeta, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, metadata in by_rank.items():
        for name, meta in metadata.items():
            ranks_by_meta[name][meta].append(rank)
    merged, merge_one = {}, cache(_merge_one)
    for name, ranks in sorted(ranks_by_meta.items()):
        if len(kinds := dict.fromkeys((meta.dtype, meta.shape) for meta in ranks)) > 1:
            shown = " and ".join(f"{dtype} {list(shape or ())}" for dtype, shape in kinds)
            raise SnapshotError(f"the trainer's ranks disagree on the dtype or shape of {name}: {shown}")
        joined = merge_one(tuple((meta, tuple(owners)) for meta, owners in ranks.items()))
        if joined is None:
            raise SnapshotError(f"the trainer's ranks shard {name} in different ways, so that their shards overlap")
        merged[name] = joined
    return merged


def _merge_one(ranks_by_meta: tuple[tuple[TensorMeta, tuple[int, ...]], ...]) -> TensorMeta | None:
    owners: dict[Box, list[int]] = defaultdict(list)
    for meta, ranks in ranks_by_meta:
        for shard in meta.shards:
            owners[shard.box] += ranks
    shards = tuple(Shard(box, tuple(sorted(ranks))) for box, ranks in sorted(owners.items()))
    return None if overlap(tuple(owners)) else ranks_by_meta[0][0]._replace(shards=shards)


@lru_cache(maxsize=1024)  # every layer asks the same
def coverage_fault(shape: Shape, boxes: tuple[Box, ...]) -> str | None:
    """Unless the distinct boxes hold each element exactly once: what is wrong, as the end of a sentence about them."""
    if not all(lies_in(box, shape) for box in boxes):
        return "extend outside it"
    distinct = tuple(set(filter(box_size, boxes)))
    if overlap(distinct):
        return "overlap"
    if (held := sum(map(box_size, distinct))) < math.prod(shape):
        return f"cover only {held:,} of its {math.prod(shape):,} elements: a shard is missing"
    return None


def require_complete(metadata: Metadata, names: Iterable[str], remedy: str) -> None:
    """Raises unless every element of these tensors has an owner, so that a shard is never taken for the full tensor."""
    is_complete = cache(lambda meta: meta.is_complete)
    for name in names:
        if not is_complete(meta := metadata[name]):
            if meta.shape is None:
                cause = (
                    f"{name} is one rank's shard, with no record of its offset. Give the model or its sharded state "
                    "dict"
                )
            else:
                absent = uncovered(meta.shape, (shard.box for shard in meta.shards))[0]
                cause = f"no rank in this call has {name}[{show_box(absent)}]"
            raise SnapshotError(f"the trainer is incomplete: {cause}. {remedy}")


class Placement(NamedTuple):
    """How one dimension of a device mesh holds a DTensor or a Paddle dist tensor."""

    kind: str  # torch's name for it, such as "Shard", "_StridedShard", "Replicate" or "Partial"
    axis: int | None = None
    split_factor: int = 1  # FSDP2 over tensor parallelism: into how many shards the later dimensions split it first


def mesh_box(shape: Shape, placements: Sequence[Placement], mesh_shape: Shape, coordinate: Sequence[int]) -> Box:
    """The shard that the process at `coordinate` holds. Uneven shards are as `torch.chunk` makes them."""
    sides = list(full_box(shape))
    for dimension in sorted(range(len(mesh_shape)), key=lambda dimension: placements[dimension].split_factor):
        (kind, axis, split_factor), count = placements[dimension], mesh_shape[dimension]
        if count == 1 or kind == "Replicate":
            continue
        if kind not in ("Shard", "_StridedShard") or axis is None:
            raise _not_modelled(kind)
        counts = [size if other.axis == axis else 1 for other, size in zip(placements, mesh_shape, strict=True)]
        # Only the last split may be uneven: otherwise FSDP2 and `full_tensor()` disagree on where the shards lie.
        if split_factor > 1 and (
            split_factor != math.prod(counts[dimension + 1 :]) or shape[axis] % (math.prod(counts) // count)
        ):
            raise _not_modelled(f"{kind} with split_factor {split_factor} (uneven, or not one slice)")
        start, stop = sides[axis]
        length = -(-(stop - start) // count)
        first = min(start + length * coordinate[dimension], stop)
        sides[axis] = first, min(first + length, stop)
    return tuple(sides)


def require_mesh_order(placements: Sequence[Placement], shard_order: Iterable[Sequence[int]]) -> None:
    """For each split axis, a DTensor's `shard_order` has the mesh's dimensions in the order in which they split it."""
    if any(list(order) != sorted(order) for order in shard_order) and all(one.split_factor == 1 for one in placements):
        raise _not_modelled("Shard with a shard_order other than that of the mesh's dimensions")


def _not_modelled(placement: str) -> SnapshotError:
    return SnapshotError(f"it has the placement {placement}, which is not supported; redistribute it to Shard first")
