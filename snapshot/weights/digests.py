"""MD5s equal to Paddle's `Tensor._md5sum()`: of the values in C order, blind to shape and dtype."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Hashable, Iterable, Iterator
from functools import partial

import numpy as np

from snapshot.core.copies import full_box, tiles
from snapshot.core.progress import track
from snapshot.weights.numbers import Array, number_type, window
from snapshot.weights.stored import StoredTensor, read_blocks
from snapshot.weights.tensor import Tensor, Weights, naming
from snapshot.weights.threads import Job, in_threads

_BLOCK_BYTES = 1 << 20  # what one thread holds at a time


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


def _job(key: str, tensor: Tensor) -> Job[str]:
    with naming(f"cannot take the digest of {key!r}"):
        item_size = number_type(tensor.dtype).itemsize
        size = math.prod(tensor.shape) * item_size
        boxes = tiles(full_box(tensor.shape), _BLOCK_BYTES // item_size)
        if not tensor.in_file:
            array = tensor.read()
            return Job(partial(_hash, key, (window(array, box) for box in boxes)), size, 0 if tensor.on_host else size)
    if isinstance(tensor, StoredTensor) and not (tensor.strides or tensor.big_endian):
        return Job(partial(_hash, key, _file_blocks(tensor, size)), size)
    return Job(partial(_hash, key, map(tensor.read, boxes)), size)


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
