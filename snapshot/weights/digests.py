"""MD5s equal to Paddle's `Tensor._md5sum()`: of the values in C order, blind to shape and dtype."""

from __future__ import annotations

import hashlib
import math
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np

from snapshot.core.copies import full_box, tiles
from snapshot.core.progress import track
from snapshot.weights.numbers import Array, number_type, window
from snapshot.weights.stored import StoredTensor, read_blocks
from snapshot.weights.tensor import Tensor, Weights, naming

Result = TypeVar("Result")
_MOST_THREADS = 16
_BLOCK_BYTES = 1 << 20  # what one thread holds at a time
_WAITING_BYTES = 1 << 26  # with this much waiting for a thread, no more is read
_SMALL_BYTES = 1 << 15  # working on these takes less time than handing them to a thread


def digest_all(weights: Weights) -> dict[str, str]:
    """Each key's MD5. A tensor with aliases is hashed once."""
    first_keys: dict[Hashable, str] = {}
    for key, tensor in weights.items():
        first_keys.setdefault(_memory(tensor), key)
    # The largest go first, or one thread would still be at a model's head when the others have finished.
    keys = sorted(first_keys.values(), key=lambda key: math.prod(weights[key].shape), reverse=True)
    results = track(in_threads(_job(key, weights[key]) for key in keys), "Hashing", total=len(keys))
    digests = dict(zip(keys, results, strict=True))
    return {key: digests[first_keys[_memory(tensor)]] for key, tensor in weights.items()}


def _memory(tensor: Tensor) -> Hashable:
    return id(tensor) if tensor.in_file else tensor.identity  # a file may hold other values under an alias


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def in_threads(jobs: Iterable[tuple[Callable[[], Result], int, int]]) -> Iterator[Result]:
    """The results of jobs, in order. Each comes with the bytes that it works on, and those that it keeps in memory.

    `jobs` is run in this thread, and only it may call a framework, whose current device and stream belong to a thread.
    """
    waiting: deque[tuple[Future[Result], int]] = deque()
    kept = 0
    pool = ThreadPoolExecutor(thread_count())
    try:
        for job, size, keeps in jobs:
            if size > _SMALL_BYTES:
                future = pool.submit(job)
            else:
                future = Future()
                future.set_result(job())
            waiting.append((future, keeps))
            kept += keeps
            while waiting and (kept > _WAITING_BYTES or waiting[0][0].done()):
                future, released = waiting.popleft()
                kept -= released
                yield future.result()
        yield from (future.result() for future, _ in waiting)
    finally:
        pool.shutdown(cancel_futures=True)


def _job(key: str, tensor: Tensor) -> tuple[Callable[[], str], int, int]:
    with naming(f"cannot take the digest of {key!r}"):
        item_size = number_type(tensor.dtype).itemsize
        size = math.prod(tensor.shape) * item_size
        boxes = tiles(full_box(tensor.shape), _BLOCK_BYTES // item_size)
        if not tensor.in_file:
            array = tensor.read()
            return partial(_hash, key, (window(array, box) for box in boxes)), size, 0 if tensor.on_host else size
    if isinstance(tensor, StoredTensor) and not (tensor.strides or tensor.big_endian):
        return partial(_hash, key, _file_blocks(tensor, size)), size, 0
    return partial(_hash, key, map(tensor.read, boxes)), size, 0


def _file_blocks(tensor: StoredTensor, size: int) -> Iterator[Array]:
    done = 0
    for extent in tensor.extents:
        for block in read_blocks(extent, _BLOCK_BYTES):
            done += len(block)
            yield np.frombuffer(block, np.uint8)
    tensor.require_size(done, size)


def _hash(key: str, blocks: Iterable[Array]) -> str:
    md5 = hashlib.md5(usedforsecurity=False)
    with naming(f"cannot take the digest of {key!r}"):
        for block in blocks:
            md5.update(np.ascontiguousarray(block).reshape(-1).view(np.uint8).data)
    return md5.hexdigest()
