"""Moves boxes of sharded tensors from their owners to the ranks that want them, in buckets of a bounded size.

Each rank asks for what it needs next, and in the same round packs what the others have asked of it. So ranks need not
agree on an order, and a rank that is done keeps serving in `finish`.
"""

from __future__ import annotations

import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from snapshot.core.copies import Box, box_shape, box_size, common_box, full_box, tiles
from snapshot.core.dtypes import number_name
from snapshot.core.shards import TensorMeta
from snapshot.distributed.group import Group
from snapshot.weights.numbers import number_type
from snapshot.weights.tensor import Tensor

Tag = TypeVar("Tag")
Request = tuple[str, Box]
BUCKET_BYTES = 1 << 27  # the most that a rank sends in a round, and the most that it receives
_ALIGNMENT = 16  # a run of bytes can be viewed as a wider dtype only from a multiple of its size


class Transfer:
    def __init__(self, group: Group, meta_of: Callable[[str], TensorMeta], view: Callable[[str, Box], Tensor]) -> None:
        """`view` gives a box that lies in a shard of this rank."""
        self._group, self._meta_of, self._view = group, meta_of, view

    def stream(self, wanted: Iterable[tuple[Tag, str, Box]]) -> Iterator[tuple[Tag, Box, Tensor]]:
        """Each wanted box of a named tensor, in pieces and in no fixed order. Each has its tag and its box."""
        rank, bytes_per_owner = self._group.rank, BUCKET_BYTES // self._group.size
        asked: dict[int, list[tuple[Tag, Request]]] = defaultdict(list)
        sizes: Counter[int] = Counter()
        for tag, name, box in wanted:
            meta = self._meta_of(name)
            for shard_box, owners in meta.shards:
                if (piece := common_box(box, shard_box)) is None:
                    continue
                if rank in owners:
                    yield tag, piece, self._view(name, piece)
                    continue
                owner = owners[rank % len(owners)]  # replicas share the work
                for tile in tiles(piece, max(1, bytes_per_owner // number_type(meta.dtype or "").itemsize)):
                    size = self._bytes((name, tile))
                    if sizes[owner] and sizes[owner] + size > bytes_per_owner:
                        yield from self._fetch(asked)
                        asked, sizes = defaultdict(list), Counter()
                    asked[owner].append((tag, (name, tile)))
                    sizes[owner] += size
        if asked:
            yield from self._fetch(asked)

    def finish(self) -> None:
        """Serves the other ranks until none wants more. Every rank must call it before any other collective."""
        while self._round({}) is not None:
            pass

    def _fetch(self, asked: Mapping[int, list[tuple[Tag, Request]]]) -> Iterator[tuple[Tag, Box, Tensor]]:
        pieces = self._round({owner: [request for _, request in entries] for owner, entries in asked.items()})
        entries = (entry for owner in sorted(asked) for entry in asked[owner])
        return ((tag, box, piece) for (tag, (_, box)), piece in zip(entries, pieces or (), strict=True))

    def _round(self, requests: Mapping[int, list[Request]]) -> list[Tensor] | None:
        """What was requested, in the order of the owners' ranks. None when no rank has requested anything."""
        group = self._group
        # Each is pickled apart, so that a rank decodes only what is asked of it, and not what all ask of all.
        posts = group.gather({owner: pickle.dumps(of_owner) for owner, of_owner in requests.items()})
        if group.collectives is None or not any(posts):
            return None
        owed: list[list[Request]] = [pickle.loads(post[group.rank]) if group.rank in post else [] for post in posts]
        sent, sent_sizes, places = self._new_bucket(owed)
        for place, request in zip(places, (request for of_rank in owed for request in of_rank), strict=True):
            place.write(full_box(place.shape), self._view(*request))
        received, sizes, pieces = self._new_bucket([requests.get(owner, []) for owner in range(group.size)])
        group.gather(None)  # a rank that could not fill its bucket says so here, since tensors carry no errors
        group.collectives.all_to_all(sent, sent_sizes, received, sizes)
        return pieces

    def _new_bucket(self, by_rank: Sequence[list[Request]]) -> tuple[Tensor, list[int], list[Tensor]]:
        """The bucket, its bytes for each rank, and a view of it for each request."""
        assert self._group.collectives is not None
        sizes = [sum(map(self._bytes, requests)) for requests in by_rank]
        bucket, start, views = self._group.collectives.new_bucket(sum(sizes)), 0, []
        for name, box in (request for requests in by_rank for request in requests):
            views.append(bucket.unpack(start, box_shape(box), number_name(self._meta_of(name).dtype)))
            start += self._bytes((name, box))
        return bucket, sizes, views

    def _bytes(self, request: Request) -> int:
        size = box_size(request[1]) * number_type(self._meta_of(request[0]).dtype or "").itemsize
        return size + -size % _ALIGNMENT
