"""The path for tensors on a device, which is made of the frameworks' own operations, run on the CPU."""

import numpy as np
from rules.values.reference_sync import as_bits, sync
from synced.carrying import LORA, adapters_of, merged
from synced.planted import OUTPUT, plant

import snapshot
from snapshot.verify.checksums import RolloutChecksums
from snapshot.workflows.checksums import TrainerSums, unpack


def cases(moe, quantize, method):
    """A float32 trainer with LoRA, its right sync, and a wrong one."""
    moe.export[OUTPUT][0, :2] = 0.0, -0.0
    base, adapters = moe.export, adapters_of(moe.export)
    moe.export = merged(base, adapters)
    right, wrong = sync(moe, 2), plant(sync(moe, 2), "halves swapped")
    trainer = {name: array.astype(np.float32) for name, array in base.items()} | adapters
    return trainer, *((quantize(sent) if method else list(map(as_bits, sent))) for sent in (right, wrong))


def assert_same_as_on_the_host(on_device, copied, baseline, trainer, right, wrong):
    """`on_device` turns arrays into tensors that say they are on a device. `copied` counts what is read to the host."""
    options = {"trainer_format": "huggingface", **LORA}

    def taken(model, side, rank=None):
        return snapshot.checksums(model, baseline, side, rank, **options)

    trainers = [taken(side, "trainer") for side in (trainer, on_device(trainer))]
    host, device = (unpack(one["sums"], TrainerSums).checksums for one in trainers)
    np.testing.assert_array_equal(device.sums, host.sums)
    np.testing.assert_allclose(device.projections.values, host.projections.values, atol=1e-3)
    rollouts = [taken(on_device(tensors), "rollout", rank) for rank, tensors in enumerate(right)]
    host, device = (unpack(one["sums"], RolloutChecksums) for one in (taken(right[1], "rollout", 1), rollouts[1]))
    np.testing.assert_array_equal(device.sums, host.sums)
    np.testing.assert_allclose(device.measured.projections, host.measured.projections, atol=1e-3)
    assert sum(copied) < sum(array.size for array in trainer.values()) / 500
    assert snapshot.assert_synced(rollouts, trainers[1], baseline, **options).ok

    with_nan = trainer | {"model.norm.weight": np.full(64, np.nan, np.float32)}
    for sides in (
        ([rollouts[0], taken(on_device(wrong[1]), "rollout", 1)], trainers[1]),
        (rollouts, taken(on_device(with_nan), "trainer")),
    ):
        try:
            snapshot.assert_synced(*sides, baseline, **options)
        except snapshot.MismatchError:
            continue
        raise AssertionError("a wrong sync passed")
