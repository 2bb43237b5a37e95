"""The guard on more ranks than a test can launch."""

from types import SimpleNamespace

import numpy as np
import pytest
from rules.values.reference_sync import in_fp8, sync
from synced.planted import NORM, OUTPUT, QKV, plant, trainer_rank
from traced.real_load import random_weights

import snapshot
from snapshot.distributed import transfer
from support import ROOT, keys_by_rule


def sharded(moe, size, rank):
    """With the fields of Paddle's ShardedWeight."""
    weights = {}
    for name, (array, axis) in trainer_rank(moe.export, size, rank).items():
        whole = [length * (size if n == axis else 1) for n, length in enumerate(array.shape)]
        offset = [length * rank * (n == axis) for n, length in enumerate(array.shape)]
        weights[name] = SimpleNamespace(local_tensor=array, global_shape=whole, global_offset=offset)
    return weights


def by_rank(sent, rank):
    return [tensors if n == rank else None for n, tensors in enumerate(sent)]


@pytest.mark.parametrize(("trainer_size", "size"), [(4, 2), (2, 4), (2, 8), (4, 1)])
def test_ranks_that_hold_one_side_each(ranks, moe, trainer_size, size):
    rollouts = [None] * trainer_size + sync(moe, size)
    trainers = [sharded(moe, trainer_size, rank) for rank in range(trainer_size)] + [None] * size
    assert not ranks.call(rollouts, trainers, moe.predict(size)).findings
    rollouts[-1][QKV][3, -1] = 1
    [finding] = ranks.call(rollouts, trainers, moe.predict(size)).report.findings
    assert (finding.keys, finding.ranks) == ((QKV,), (size - 1,))
    assert "1 of " in finding.message


def test_a_tie_on_one_replica_does_not_excuse_the_others_head(ranks):
    baseline = snapshot.load(ROOT / "tests" / "project" / "format_2" / "headless.json")
    weights = random_weights(baseline.traces[0].fed)
    plan, embedding = snapshot.plan(baseline, weights), weights["model.embed_tokens.weight"]
    rollouts = [[dict(plan.apply(weights, rank)) for rank in range(len(baseline.views))]] * 2
    tied, copied, apart = (weights | {"lm_head.weight": head} for head in (embedding, embedding.copy(), embedding * 2))

    assert ranks.call(rollouts, [tied, copied], baseline).ok
    assert isinstance(ranks.call(rollouts, [tied, apart], baseline), snapshot.MismatchError)
    assert isinstance(ranks.call(rollouts, [apart, tied], baseline), snapshot.MismatchError)
    assert ranks.call(rollouts, [tied, {"lm_head.weight": embedding.copy()}], baseline).ok
    assert isinstance(ranks.call(rollouts, [tied, {"lm_head.weight": embedding * 2}], baseline), snapshot.MismatchError)


@pytest.mark.parametrize("shard", [1, 2])
def test_a_sample_meets_every_trainer_shard_of_a_merged_tensor(ranks, moe, shard):
    module, sent = OUTPUT.removesuffix(".weight"), sync(moe, 1)[0]
    adapter = {f"{module}.lora_A": np.zeros((128, 2), "float32"), f"{module}.lora_B": np.zeros((2, 64), "float32")}
    arguments = [sent, None, None, None], [sharded(moe, 4, rank) | adapter for rank in range(4)], moe.predict(1)
    options = {"sample": 0.01, "settings": {"trainer": {"lora_scaling": 1, "lora_merged": False}}}
    assert ranks.call(*arguments, **options).ok
    sent[OUTPUT] = sent[OUTPUT].copy()
    np.split(sent[OUTPUT], 4)[shard][...] = 0
    assert keys_by_rule(ranks.call(*arguments, **options).report) == {"values-differ": {OUTPUT}}


def test_replicas_must_say_which_rank_they_are(ranks, moe):
    sent, baseline = sync(moe, 2), moe.predict(2)
    trainers = [sharded(moe, 2, rank % 2) for rank in range(4)]
    assert "not known which" in str(ranks.call(sent * 2, trainers, baseline))
    assert ranks.call([by_rank(sent, rank // 2) for rank in range(4)], trainers, baseline).ok

    def configured(tensors, rank):
        parallel = SimpleNamespace(tensor_parallel_rank=rank, tensor_parallel_size=2)
        return SimpleNamespace(state_dict=lambda: tensors, fd_config=SimpleNamespace(parallel_config=parallel))

    report = ranks.call([configured(sent[rank], rank) for rank in (1, 1, 0, 0)], trainers, baseline)
    assert "taken from fd_config" in str(report)
    assert report.ok
    unset = ranks.call([configured(sent[rank], 0) for rank in (0, 1)], trainers[:2], baseline)
    assert "the rollout model is incomplete" in str(unset)


def test_a_replica_with_another_layout(ranks, moe):
    whole = sync(moe, 1)[0]
    error = ranks.call([whole, whole | {NORM: whole[NORM][:3]}], [moe.export, None], moe.predict(1))
    assert keys_by_rule(error.report) == {"sent-mismatch": {NORM}}


def test_trainers_that_do_not_join(ranks, moe):
    rollouts, baseline = [sync(moe, 1)[0], None, None], moe.predict(1)
    halves = [sharded(moe, 2, rank) for rank in (0, 1)]
    assert "shards overlap" in str(ranks.call(rollouts, [*halves, sharded(moe, 1, 0)], baseline))
    assert "is incomplete" in str(ranks.call(rollouts, [halves[0], halves[0], None], baseline, allow_partial=True))
    wider = moe.export | {NORM: moe.export[NORM].astype(np.float32)}
    assert f"disagree on the dtype or shape of {NORM}" in str(ranks.call(rollouts, [moe.export, wider, None], baseline))


def test_a_change_on_one_rank_is_not_served_the_old_plan(ranks, moe):
    sent, trainers, baseline = sync(moe, 2), [sharded(moe, 2, rank) for rank in (0, 1)], moe.predict(2)
    assert ranks.call(sent, trainers, baseline).ok
    trainers[1][QKV].global_offset = [0, 0]
    assert "is incomplete" in str(ranks.call(sent, trainers, baseline))


def test_a_right_sync_sends_digests_and_no_values(ranks, moe):
    arguments = [sync(moe, 1)[0], None], [sharded(moe, 2, rank) for rank in (0, 1)], moe.predict(1)
    assert ranks.call(*arguments).ok
    ranks.gathered.clear()
    assert ranks.call(*arguments).ok
    assert not ranks.buckets
    assert sum(ranks.gathered) < sum(array.nbytes for array in moe.export.values()) / 100


def test_values_travel_in_bounded_rounds(ranks, moe, monkeypatch):
    monkeypatch.setattr(transfer, "BUCKET_BYTES", 3000)
    rollouts = [in_fp8(sync(moe, 1)[0], (128, 128)), None, None]
    arguments = rollouts, [None, sharded(moe, 2, 0), sharded(moe, 2, 1)], moe.predict(1, quantization="block_wise_fp8")
    assert ranks.call(*arguments).ok
    assert max(ranks.buckets) <= 3000 < sum(ranks.buckets) / 100


def test_a_rank_that_fails_at_any_read_stops_all_alike(ranks, moe):
    """Its reads span the digests, the values that others fetch to judge, and those that they fetch to explain."""
    reads = SimpleNamespace(count=0, last=None)

    class Failing:
        def __init__(self, array):
            self.array, self.shape, self.dtype = array, array.shape, array.dtype

        def __array__(self):
            return self.array

        def __getitem__(self, index):
            reads.count += 1
            if reads.count == reads.last:
                raise MemoryError("out of device memory")
            return self.array[index]

    trainers = [sharded(moe, 2, rank) for rank in (0, 1)]
    for weight in trainers[1].values():
        weight.local_tensor = Failing(weight.local_tensor)
    sent = [in_fp8(tensors, (128, 128)) for tensors in plant(sync(moe, 2), "another rank's head")]
    arguments = [by_rank(sent, 1), by_rank(sent, 0)], trainers, moe.predict(2, quantization="block_wise_fp8")
    assert isinstance(ranks.call(*arguments), snapshot.MismatchError)
    total = reads.count
    assert total > 12
    for reads.last in range(1, total + 1):
        reads.count = 0
        assert str(ranks.call(*arguments)) == "rank 1: MemoryError: out of device memory"
