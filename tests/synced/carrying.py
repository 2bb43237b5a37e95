"""Checksums as they arrive from other processes, and a trainer in the shards that FSDP makes."""

import json

import numpy as np
import pytest

import snapshot
from snapshot.weights.arrays import ArrayTensor
from snapshot.weights.tensor import DistributedTensor, LocalShard


def carried(models, baseline, side, **options):
    """Each rollout model says which rank it is. A trainer's processes do not."""
    ranks = range(len(models)) if side == "rollout" else [None] * len(models)
    taken = [
        snapshot.checksums(model, baseline, side, rank, **options) for model, rank in zip(models, ranks, strict=True)
    ]
    return json.loads(json.dumps(taken))


def guard(rollouts, trainers, baseline, **options):
    """The report, whether it passes or fails."""
    sides = carried(rollouts, baseline, "rollout", **options), carried(trainers, baseline, "trainer", **options)
    try:
        return snapshot.assert_synced(*sides, baseline, **options)
    except snapshot.MismatchError as error:
        return error.report


def by_rows(tensors, count):
    """Each process's slice of the first axis. The last ones may be short, or empty."""
    processes = [{} for _ in range(count)]
    for name, array in tensors.items():
        height = -(-len(array) // count)
        for rank, held in enumerate(processes):
            rows = min(rank * height, len(array)), min((rank + 1) * height, len(array))
            box = (rows, *((0, length) for length in array.shape[1:]))
            held[name] = DistributedTensor(array.shape, LocalShard(box, ArrayTensor(array[slice(*rows)])), {0})
    return processes


def cannot_tell(words):
    return pytest.raises(snapshot.SnapshotError, match=words)


def adapters_of(export, seed=0, size=0.05):
    """Rank 4 on every attention matrix, in the names of peft's file."""
    random, adapters = np.random.default_rng(seed), {}
    for name in (name for name in export if "self_attn" in name and name.endswith("proj.weight")):
        outputs, inputs = export[name].shape
        adapters[name.replace("weight", "lora_A.weight")] = random.normal(0, size, (4, inputs)).astype("float32")
        adapters[name.replace("weight", "lora_B.weight")] = random.normal(0, size, (outputs, 4)).astype("float32")
    return adapters


def merged(export, adapters, scaling=2.0):
    def delta(name):
        return (
            scaling
            * adapters[name.replace("weight", "lora_B.weight")]
            @ adapters[name.replace("weight", "lora_A.weight")]
        )

    adapted = [name.replace("lora_A.weight", "weight") for name in adapters if "lora_A" in name]
    return export | {
        name: (export[name].astype("float32") + delta(name)).astype(export[name].dtype) for name in adapted
    }


LORA = {"settings": {"trainer": {"lora_scaling": 2.0}}}
