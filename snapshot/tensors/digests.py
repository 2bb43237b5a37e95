"""MD5s equal to Paddle's `Tensor._md5sum()`: of the values in C order, blind to shape and dtype."""

from __future__ import annotations

import hashlib
import math
import os
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from snapshot.core.errors import SnapshotError
from snapshot.core.progress import track
from snapshot.tensors.data import Array, in_host_memory, read_array, storage_dtype
from snapshot.tensors.metadata import shape_of
from snapshot.tensors.stored import StoredTensor, read_blocks

_MOST_THREADS = 16
_BLOCK_BYTES = 1 << 20  # what one thread holds at a time
_COPIED_BYTES = 1 << 26  # with this much waiting in copies (from a GPU, or joined from shards), no more are made
_SMALL_BYTES = 1 << 15  # hashing these takes less time than handing them to a thread


def digest_all(tensors: Mapping[str, Any]) -> dict[str, str]:
    """Each key's MD5. A tensor with several keys is hashed once."""
    held = dict(tensors)  # so that no id is used twice, even by a mapping that makes its values on demand
    first_keys: dict[int, str] = {}
    for key, tensor in held.items():
        first_keys.setdefault(id(tensor), key)
    # The largest go first, or one thread would still be at a model's head when the others have finished.
    by_size = sorted(first_keys.values(), key=lambda key: _elements(key, held[key]), reverse=True)
    distinct = {key: held[key] for key in by_size}
    pool = ThreadPoolExecutor(thread_count())
    try:
        digests = dict(track(_digests(distinct, pool), "Hashing", total=len(distinct)))
    finally:
        pool.shutdown(cancel_futures=True)
    return {key: digests[first_keys[id(tensor)]] for key, tensor in held.items()}


def _elements(key: str, tensor: Any) -> int:
    with _naming(key):
        return math.prod(shape_of(tensor))


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def _digests(tensors: Mapping[str, Any], pool: ThreadPoolExecutor) -> Iterator[tuple[str, str]]:
    # Only this thread calls the framework, whose current device and stream belong to a thread.
    waiting: deque[tuple[Future[tuple[str, str]], int]] = deque()
    copied = 0
    for key, tensor in tensors.items():
        with _naming(key):
            blocks, size, is_copy = _blocks(tensor)
        if size <= _SMALL_BYTES:
            yield _hash(key, blocks)
            continue
        waiting.append((pool.submit(_hash, key, blocks), size * is_copy))
        copied += size * is_copy
        while waiting and (copied > _COPIED_BYTES or waiting[0][0].done()):
            future, released = waiting.popleft()
            copied -= released
            yield future.result()
    for future, _ in waiting:
        yield future.result()


@contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except SnapshotError as error:
        raise SnapshotError(f"cannot take the digest of {key!r}: {error}") from error


def _hash(key: str, blocks: Iterator[memoryview]) -> tuple[str, str]:
    md5 = hashlib.md5(usedforsecurity=False)
    with _naming(key):
        for block in blocks:
            md5.update(block)
    return key, md5.hexdigest()


def _blocks(tensor: Any) -> tuple[Iterator[memoryview], int, bool]:
    """The bytes to hash, how many they are, and whether they take up memory until they are hashed."""
    if isinstance(tensor, StoredTensor):
        size = math.prod(tensor.shape) * storage_dtype(tensor.dtype).itemsize
        if parts := _parts_in_order(tensor):
            return _file_blocks(parts, size), size, False
    array = read_array(tensor)
    return _array_blocks(array), array.nbytes, not in_host_memory(tensor)


def _parts_in_order(tensor: StoredTensor) -> list[StoredTensor]:
    """Stored tensors whose bytes, one after another, are this one's in C order. Empty if there are none."""
    if any(shard.shape[1:] != tensor.shape[1:] for shard in tensor.shards):
        return []
    shards = sorted(tensor.shards, key=lambda shard: (shard.offset, shard.flat_start))
    parts = [shard.tensor for shard in shards] or [tensor]
    return [] if any(part.column_major or part.big_endian for part in parts) else parts


def _file_blocks(parts: list[StoredTensor], size: int) -> Iterator[memoryview]:
    done = 0
    for extent in (extent for part in parts for extent in part.extents):
        for block in read_blocks(extent, _BLOCK_BYTES):
            done += len(block)
            yield block
    if done != size:
        raise SnapshotError(f"{parts[0].extents[0].path}: damaged: the tensor has {done:,} bytes, and needs {size:,}")


def _array_blocks(array: Array) -> Iterator[memoryview]:
    """The bytes in C order. A strided view is copied a few rows at a time."""
    if array.nbytes <= _BLOCK_BYTES or (array.ndim == 1 and array.flags.c_contiguous):
        yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    elif array.flags.c_contiguous:
        yield from _array_blocks(array.reshape(-1))
    elif rows := _BLOCK_BYTES // (array.nbytes // len(array)):
        for start in range(0, len(array), rows):
            yield from _array_blocks(array[start : start + rows])
    else:
        for row in array:
            yield from _array_blocks(row)
