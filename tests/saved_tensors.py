"""Real Paddle tensors of every kind, and distributed checkpoints that Paddle writes for several ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist

DTYPES = ["float32", "float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
DTYPES += ["int8", "uint8", "int16", "int32", "int64", "bool"]


def random_tensor(shape, dtype="float32", seed=0):
    values = np.random.default_rng(seed).uniform(0, 100, shape).astype("float32")
    return paddle.to_tensor(values > 50 if dtype == "bool" else values).astype(dtype)


def every_kind():
    tensors = {dtype: random_tensor((3, 5), dtype, seed) for seed, dtype in enumerate(DTYPES)}
    return tensors | {
        "scalar": random_tensor(()),
        "large enough for a thread": random_tensor((130, 257)),
        "层.0.权重": random_tensor((2, 1, 3), "bfloat16"),
    }


def digests_of(manifest):
    return {key: parameter.digest for key, parameter in manifest.parameters.items()}


def paddle_digests(tensors):
    return {key: tensor._md5sum() for key, tensor in tensors.items()}


def block_of(whole, rows, columns):
    """A rank's block of a matrix, as a tensor-parallel layer's sharded_state_dict() describes it."""
    part = whole[rows[0] : rows[1], columns[0] : columns[1]].contiguous()
    return dist.ShardedWeight("", part, tuple(part.shape), tuple(whole.shape), (rows[0], columns[0]))


def save_as_ranks(states, folder, **options):
    """Paddle's own `save_state_dict`, with a thread for each rank. Only the exchange between ranks is replaced."""
    local, barrier, offered = threading.local(), threading.Barrier(len(states), timeout=60), {}

    def all_gather_object(gathered, value, group=None):
        offered[local.rank] = value
        barrier.wait()
        gathered.extend(offered[rank] for rank in range(len(states)))
        barrier.wait()

    def save(rank):
        local.rank = rank
        paddle.disable_static()  # the mode belongs to the thread
        dist.save_state_dict(states[rank], str(folder), process_group=object(), **options)

    replaced = {
        "get_rank": lambda: local.rank,
        "get_world_size": lambda: len(states),
        "all_gather_object": all_gather_object,
    }
    with mock.patch.multiple(dist, **replaced), ThreadPoolExecutor(len(states)) as pool:
        list(pool.map(save, range(len(states))))
    return folder
