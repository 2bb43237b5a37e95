"""Views: the tensors that a plan works with, where a format stores them otherwise, such as all layers in one tensor.

A plan sees each view as a tensor of its own. Only the reader of values, and what is shown to the user, look behind it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple, TypeVar

from snapshot.core.copies import Box, Copy, box_shape, paired_axes, relative_to, with_side, with_source
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Shape
from snapshot.core.shards import Metadata, Shard, TensorMeta
from snapshot.weights.tensor import LocalShard, ShardedTensor, Tensor, Weights
from snapshot.weights.windows import ManyShards, Window

Rows = tuple[tuple[int, int], ...]
Stored = TypeVar("Stored")
AnyShard = TypeVar("AnyShard", Shard, LocalShard)


class View(NamedTuple):
    """`trainer[name][at]`, and of that only these runs of rows, one below the other."""

    name: str
    at: tuple[int, ...] = ()
    rows: Rows | None = None

    @property
    def is_whole(self) -> bool:
        return not self.at and self.rows is None

    def __str__(self) -> str:
        rows = [" + ".join(f"{start}:{stop}" for start, stop in self.rows)] if self.rows else []
        return self.name if self.is_whole else f"{self.name}[{', '.join([*map(str, self.at), *rows])}]"


Views = Mapping[str, View]


class Viewed(NamedTuple):
    views: Views
    notices: tuple[str, ...] = ()  # what was assumed


def viewed_metadata(stored: Metadata, views: Views) -> dict[str, TensorMeta]:
    """The views, in place of the tensors behind them."""
    shards_at = cache(lambda name, axes: _by_index(stored[name].shards, axes))
    shared: dict[TensorMeta, TensorMeta] = {}
    tensors = _not_viewed(stored, views)
    for name, view in views.items():
        meta, axes = stored[view.name], len(view.at)
        if not view.is_whole:
            shards = [
                Shard(box, owners)
                for around, owners in shards_at(view.name, axes).get(view.at, ())
                for _, box in _parts_in_view(view.rows, around[axes:])
            ]
            meta = meta._replace(shape=_shape(view, meta.shape or ()), shards=tuple(sorted(shards)))
        tensors[name] = shared.setdefault(meta, meta)
    return tensors


def viewed_weights(stored: Weights, views: Views) -> dict[str, Tensor]:
    """The same for this process's tensors. A view of which it holds nothing is left out."""
    shards_at = cache(lambda name, axes: _by_index(_local_shards(stored[name]), axes))
    tensors = _not_viewed(stored, views)
    for name, view in views.items():
        if (tensor := stored.get(view.name)) is None:
            continue
        axes = len(view.at)
        if view.is_whole:
            tensors[name] = tensor
        elif shards := [
            LocalShard(box, Window(shard, _relative_index(view.at, around), relative_to(part, around[axes:])))
            for around, shard in shards_at(view.name, axes).get(view.at, ())
            for part, box in _parts_in_view(view.rows, around[axes:])
        ]:
            tensors[name] = ManyShards(_shape(view, tensor.shape), tensor.dtype, shards)
    return tensors


def stored_copies(copies: list[Copy], views: Views) -> list[Copy]:
    """The copies from the trainer's own tensors."""
    if not views:
        return copies
    return [part for copy in copies for part in (_stored(copy, views[copy.name]) if copy.name in views else [copy])]


def stored_names(names: Iterable[str], views: Views) -> tuple[str, ...]:
    """For a report: a tensor's own name where all its views are meant, and otherwise each view as a slice of it."""
    names = dict.fromkeys(names)
    partly_meant = {view.name for name, view in views.items() if name not in names}

    def shown(view: View) -> str:
        return str(view) if view.name in partly_meant else view.name

    return tuple(dict.fromkeys(shown(views[name]) if name in views else name for name in names))


def _stored(copy: Copy, view: View) -> Iterator[Copy]:
    leading = tuple((position, position + 1) for position in view.at)
    if view.rows is None:
        yield copy._replace(name=view.name, source=leading + copy.source)
        return
    (first, last), offset = copy.source[0], 0
    for start, stop in view.rows:
        low, high = max(first, offset), min(last, offset + stop - start)
        if low < high:
            if (low, high) != (first, last) and paired_axes(copy) is None:
                raise SnapshotError(f"{copy.key} reshapes {view}, which cannot be done by copying slices")
            source = with_side(copy.source, 0, low - offset + start, high - offset + start)
            part = with_source(copy, with_side(copy.source, 0, low, high))
            yield part._replace(name=view.name, source=leading + source)
        offset += stop - start


def _not_viewed(stored: Mapping[str, Stored], views: Views) -> dict[str, Stored]:
    behind = {view.name for view in views.values()}
    kept = {name: tensor for name, tensor in stored.items() if name not in behind}
    if twice := kept.keys() & views.keys():
        raise SnapshotError(f"the trainer has {min(twice)} twice: under that name, and as {views[min(twice)]}")
    return kept


def _shape(view: View, stored: Shape) -> Shape:
    shape = stored[len(view.at) :]
    return shape if view.rows is None else (sum(box_shape(view.rows)), *shape[1:])


def _local_shards(tensor: Tensor) -> Iterable[LocalShard]:
    if isinstance(tensor, ShardedTensor):
        return tensor.shards
    return [LocalShard(shard.box, tensor) for shard in tensor.meta.shards]


def _by_index(shards: Iterable[AnyShard], axes: int) -> dict[tuple[int, ...], list[AnyShard]]:
    """A stack of experts has thousands of shards, and each view looks only at its own."""
    by_index = defaultdict(list)
    for shard in shards:
        for index in product(*(range(*side) for side in shard.box[:axes])):
            by_index[index].append(shard)
    return by_index


def _relative_index(index: tuple[int, ...], around: Box) -> tuple[int, ...]:
    return tuple(position - start for position, (start, _) in zip(index, around, strict=False))


@lru_cache(maxsize=4096)  # every layer asks the same
def _parts_in_view(rows: Rows | None, box: Box) -> list[tuple[Box, Box]]:
    """Each part of a stored box that the view has, with where it lies in the view."""
    if rows is None:
        return [(box, box)]
    parts, offset = [], 0
    for start, stop in rows:
        low, high = max(start, box[0][0]), min(stop, box[0][1])
        if low < high:
            parts.append((with_side(box, 0, low, high), with_side(box, 0, low - start + offset, high - start + offset)))
        offset += stop - start
    return parts
