"""More ranks than a test can launch: threads, with a barrier in the place of a framework's collectives."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import numpy as np

import snapshot
from snapshot.weights.arrays import ArrayTensor
from snapshot.weights.collectives import Collectives


class ThreadRank(Collectives):
    def __init__(self, ranks, rank):
        self.ranks, self.rank, self.size = ranks, rank, len(ranks.posts)

    def _share(self, value):
        self.ranks.posts[self.rank] = value
        self.ranks.barrier.wait()
        values = list(self.ranks.posts)
        self.ranks.barrier.wait()
        return values

    def all_gather_object(self, value):
        values = self._share(value)
        if self.rank == 0:
            self.ranks.gathered.append(sum(map(len, values)))
        return values

    def new_bucket(self, size):
        self.ranks.buckets.append(size)
        return ArrayTensor(np.empty(size, np.uint8))

    def all_to_all(self, sent, sent_sizes, received, sizes):
        runs = self._share(np.split(sent.raw, list(accumulate(sent_sizes))))
        received.raw[:] = np.concatenate([of_sender[self.rank] for of_sender in runs])


class Ranks:
    def __init__(self):
        self.gathered = []  # the bytes of the objects that rank 0 got in each round
        self.buckets = []  # the bytes of every bucket

    def each(self, count, action):
        """What `action(rank, group)` returns or raises on each rank. A rank left waiting breaks the barrier."""
        self.posts, self.barrier = [None] * count, threading.Barrier(count, timeout=60)

        def one(rank):
            try:
                return action(rank, ThreadRank(self, rank))
            except (snapshot.MismatchError, snapshot.SnapshotError) as error:
                return error

        with ThreadPoolExecutor(count) as pool:
            results = list(pool.map(one, range(count)))
        assert not self.barrier.broken
        return results

    def call(self, rollouts, trainers, baseline, **options):
        """The report or the error of `assert_synced`, which every rank must have alike."""

        def guard(rank, group):
            return snapshot.assert_synced(rollouts[rank], trainers[rank], baseline, group, **options)

        results = self.each(len(rollouts), guard)
        assert len({(type(result), str(result)) for result in results}) == 1
        return results[0]
