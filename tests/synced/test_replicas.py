"""A list of checksums that lacks a whole data-parallel replica of the engine, or has one twice."""

from types import SimpleNamespace

import pytest
from rules.values.reference_sync import sync
from synced.carrying import cannot_tell, carried

import snapshot


class Model:
    def __init__(self, tensors):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors


def fastdeploy(tensors, replica, count):
    model = Model(tensors)
    parallel = SimpleNamespace(data_parallel_rank=replica, data_parallel_size=count)
    model.fd_config = SimpleNamespace(parallel_config=parallel)
    return model


def vllm(tensors, replica, count, *, is_dense=False, most=None):
    """The config is on an inner module. vLLM runs each replica of a dense model as an engine of size 1."""
    parallel = SimpleNamespace(
        data_parallel_index=replica,
        data_parallel_size=1 if is_dense else count,
        enable_elastic_ep=most is not None,
        elastic_ep_max_dp_size=most or count,
    )
    model = Model(tensors)
    model.modules = lambda: [model, SimpleNamespace(vllm_config=SimpleNamespace(parallel_config=parallel))]
    return model


ENGINES = {
    "FastDeploy": fastdeploy,
    "vLLM": vllm,
    "vLLM, dense": lambda *arguments: vllm(*arguments, is_dense=True),
    "vLLM, with room to grow": lambda *arguments: vllm(*arguments, most=8),
}


def text(report):
    return " ".join(str(report).split())


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_says_how_many_replicas_it_has(moe, engine):
    baseline, sent = moe.predict(2), sync(moe, 2)
    models = [[ENGINES[engine](tensors, replica, 2) for tensors in sent] for replica in (0, 1, 0, 1)]
    first, second, third, fourth = (carried(replica, baseline, "rollout") for replica in models)
    trainer = carried([moe.export], baseline, "trainer")
    assert "2 replicas" in text(snapshot.assert_synced(second + first, trainer, baseline))
    assert "4 replicas" in text(snapshot.assert_synced(first + second + third + fourth, trainer, baseline))
    with cannot_tell(r"numbered\s+\[1\]"):
        snapshot.assert_synced(first, trainer, baseline)
    assert "1 replica of" in text(snapshot.assert_synced(first, trainer, baseline, allow_partial=True))
    for doubled in (first + third, first + second + third):
        with cannot_tell("twice"):
            snapshot.assert_synced(doubled, trainer, baseline, allow_partial=True)
    assert snapshot.assert_synced(models[0], trainer, baseline).ok  # each replica may check itself


def test_one_server_that_was_asked_twice_is_not_two(moe):
    baseline, [sent] = moe.predict(1), sync(moe, 1)
    one, other = vllm(sent, 0, 1), vllm(sent, 0, 1)
    first, again, second = (snapshot.checksums(model, baseline, "rollout") for model in (one, one, other))
    assert snapshot.assert_synced([first, second], moe.export, baseline).ok
    with cannot_tell("twice"):
        snapshot.assert_synced([first, again], moe.export, baseline)


def test_the_baseline_counts_the_replicas_of_plain_tensors(moe):
    baseline = moe.predict(1, data_parallel_size=2)
    first, second = (carried(sync(moe, 1), baseline, "rollout") for _ in range(2))
    assert snapshot.assert_synced(first + second, moe.export, baseline).ok
    with cannot_tell("2 data-parallel"):
        snapshot.assert_synced(first, moe.export, baseline)


def test_replicas_that_share_out_the_experts_are_one_model(moe):
    baseline = moe.predict(1, data_parallel_size=2, enable_expert_parallel=True)
    plan = snapshot.plan(baseline, moe.export)
    models = [fastdeploy(dict(plan.apply(moe.export, rank)), rank, 2) for rank in range(2)]
    assert "1 replica of" in text(snapshot.assert_synced(carried(models, baseline, "rollout"), moe.export, baseline))
