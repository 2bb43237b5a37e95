"""examples/fastdeploy_plugin, loaded by its entry point into the stand-in's serving workers."""

import json
import os
import runpy
import shutil
import sys
import time

import numpy as np
import pytest
from command_site import LAUNCH
from rules.values.reference_sync import as_bits, sync
from sync.tiny_moe import TINY

import snapshot
from support import ROOT, keys_by_rule

pytestmark = pytest.mark.slow

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PLUGIN = ROOT / "examples" / "fastdeploy_plugin"
checksums_after = runpy.run_path(str(PLUGIN / "fastdeploy_guard.py"))["checksums_after"]
NORM, HEAD = "model.norm.weight", "lm_head.linear.weight"


class Server:
    """The stand-in's workers, with the part of the engine that sends them requests."""

    def __init__(self, site, moe, name, size, first_device, *method, **variables):
        self.size, self.folder, self.requests = size, site.work / name, 0
        self.folder.mkdir()
        shutil.copy(TINY / "config.json", self.folder)
        self.baseline = self.folder / "baseline.json"
        moe.predict(size).save(self.baseline)
        self.publish(moe)
        python = (*LAUNCH, "--log_dir", self.folder / "log", "--nproc_per_node", size) if size > 1 else [sys.executable]
        worker = ROOT / "tests" / "stand_in" / "fastdeploy" / "worker" / "worker_process.py"
        self.process = site.start(*python, worker, self.folder, self.folder, first_device, *method, **variables)

    def publish(self, moe, without=None):
        for rank, tensors in enumerate(sync(moe, self.size)):
            tensors = {key: np.ascontiguousarray(array) for key, array in tensors.items() if (rank, key) != without}
            np.savez(self.folder / f"rank{rank}.npz", **as_bits(tensors))

    def send(self, method, **arguments):
        (self.folder / "partial").write_text(json.dumps([method, arguments]))
        (self.folder / "partial").replace(self.folder / f"{self.requests}.json")
        self.requests += 1

    def call(self, method, **arguments):
        responses = [self.folder / f"{self.requests}.{rank}.json" for rank in range(self.size)]
        self.send(method, **arguments)
        deadline = time.monotonic() + 300
        while not all(response.exists() for response in responses):
            assert self.process.poll() is None, self.process.communicate()
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return [json.loads(response.read_text()) for response in responses]


@pytest.fixture(scope="module")
def folder(shared_site):
    return shared_site.work / "guard"


@pytest.fixture(scope="module")
def servers(shared_site, folder, _moe):
    # What installing the plugin leaves behind.
    metadata = shared_site.work / "packages" / "fastdeploy_guard-1.0.dist-info"
    metadata.mkdir(parents=True)
    [(group, points)] = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]["entry-points"].items()
    (metadata / "METADATA").write_text("Name: fastdeploy-guard\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, points.items())]))
    path = os.pathsep.join([shared_site.environment["PYTHONPATH"], str(metadata.parent), str(PLUGIN)])
    installed = {"PYTHONPATH": path, "FD_PLUGINS": "snapshot"}
    working = installed | {"SNAPSHOT_GUARD_DIR": str(folder)}
    return {
        "two": Server(shared_site, _moe, "two", 2, 0, **working),
        "mtp": Server(shared_site, _moe, "mtp", 1, 2, "mtp", **working),
        "broken": Server(shared_site, _moe, "broken", 1, 3, **installed),  # its plugin raises for want of the folder
    }


@pytest.fixture
def server(servers, moe):
    """Two ranks, awake, that hold the trainer's first weights."""
    server = servers["two"]
    server.publish(moe)
    server.call("wakeup", tags="kv_cache")
    server.call("wakeup", tags="weight")
    assert server.call("update_weights") == [[200, {"version": None}]] * 2
    return server


@pytest.fixture
def guard(folder, moe):
    def guard(server, update, workers=None, timeout=300):
        rollout = checksums_after(update, folder, server.baseline, workers or server.size, timeout)
        return snapshot.assert_synced(rollout, moe.export, server.baseline)

    return guard


def train_step(moe):
    moe.export = {name: array * array.dtype.type(1.5) for name, array in moe.export.items()}


UPDATES = {
    "/v1/update_weights": lambda server: server.call("update_weights", version="7"),
    "/update_model_weight": lambda server: server.send("update_parameters", pid=0),  # it returns before the checksums
    "/v1/wakeup": lambda server: [server.call(method, tags="weight,kv_cache") for method in ("sleep", "wakeup")],
}


@pytest.mark.parametrize("endpoint", UPDATES)
def test_each_way_to_update_passes_with_new_weights_and_is_stale_with_old_ones(server, guard, moe, folder, endpoint):
    def update():
        UPDATES[endpoint](server)

    train_step(moe)
    server.publish(moe)
    assert guard(server, update).ok
    train_step(moe)
    with pytest.raises(snapshot.MismatchError) as caught:
        guard(server, update)
    found = keys_by_rule(caught.value.report)
    assert found.keys() == {"stale"} and {NORM, HEAD} < found["stale"]
    assert list(folder.iterdir()) == []


def test_a_tensor_that_one_rank_was_not_sent_is_named(server, guard, moe):
    assert guard(server, lambda: server.call("update_weights")).ok
    train_step(moe)
    server.publish(moe, without=(1, HEAD))
    with pytest.raises(snapshot.MismatchError) as caught:
        guard(server, lambda: server.call("update_weights"))
    assert [(one.rule, one.keys, one.ranks) for one in caught.value.report.findings] == [("stale", (HEAD,), (1,))]


def test_an_earlier_updates_checksums_do_not_pass_though_they_would_match(server, guard, folder, monkeypatch):
    with monkeypatch.context() as patch:  # as if the trainer had been killed, and left all its files
        patch.setattr("shutil.rmtree", lambda *_, **__: None)
        patch.setattr("pathlib.Path.unlink", lambda *_, **__: None)
        assert guard(server, lambda: server.call("update_weights")).ok
    [leftover] = filter(os.path.isdir, folder.iterdir())
    assert len(list(leftover.iterdir())) == 2
    with pytest.raises(snapshot.SnapshotError, match="0 of FastDeploy's workers gave checksums"):
        guard(server, lambda: None, timeout=0.2)
    shutil.rmtree(leftover)


def test_a_failed_update_withdraws_the_checksums_of_the_one_before(server, guard):
    def update_twice():
        server.call("update_weights")
        (server.folder / "rank1.npz").unlink()
        assert [status for status, _ in server.call("update_weights")] == [200, 500]

    with pytest.raises(snapshot.SnapshotError, match="1 of FastDeploy's workers gave checksums"):
        guard(server, update_twice, timeout=0.2)


def test_a_wakeup_that_leaves_the_weights_cleared_does_not_pass(server, guard):
    server.call("sleep", tags="weight")
    with pytest.raises(snapshot.SnapshotError, match="could not be taken"):
        guard(server, lambda: server.call("wakeup", tags="weight,kv_cache"))


def test_waking_the_cache_alone_gives_no_checksums(server, guard):
    server.call("sleep", tags="weight,kv_cache")
    with pytest.raises(snapshot.SnapshotError, match="0 of FastDeploy's workers"):
        guard(server, lambda: server.call("wakeup", tags="kv_cache"), timeout=0.2)


def test_a_workers_error_reaches_the_trainer_and_leaves_the_update_alone(server, folder, moe):
    responses = []
    rollout = checksums_after(lambda: responses.extend(server.call("update_weights", version="7")), folder, "lost", 2)
    assert responses == [[200, {"version": "7"}]] * 2
    with pytest.raises(snapshot.SnapshotError, match=r"could not be taken: .*lost: no such file"):
        snapshot.assert_synced(rollout, moe.export, server.baseline)


def test_the_trainers_settings_reach_the_workers(server, folder, moe):
    settings = {"families": {"AcmeForCausalLM": "Glm4MoeForCausalLM"}}
    rollout = checksums_after(lambda: server.call("update_weights"), folder, server.baseline, 2, settings=settings)
    assert snapshot.assert_synced(rollout, moe.export, server.baseline, settings=settings).ok
    with pytest.raises(snapshot.SnapshotError, match="with other settings"):
        snapshot.assert_synced(rollout, moe.export, server.baseline)


def test_a_swallowed_plugin_does_not_pass_even_beside_a_replica_that_reports(servers, guard, moe):
    broken, working = servers["broken"], servers["mtp"]
    working.publish(moe)
    assert broken.call("update_weights") == [[200, {"version": None}]]  # the server itself sees nothing wrong
    with pytest.raises(snapshot.SnapshotError, match=r"0 of FastDeploy's workers .* FD_PLUGINS"):
        guard(broken, lambda: broken.call("update_weights"), timeout=0.2)
    with pytest.raises(snapshot.SnapshotError, match=r"1 of FastDeploy's workers .* 2 were expected"):
        guard(broken, lambda: [one.call("update_weights") for one in (broken, working)], workers=2, timeout=0.2)


def test_with_mtp_the_draft_models_tensors_are_checked(servers, guard, moe):
    server = servers["mtp"]
    server.publish(moe)
    assert guard(server, lambda: server.call("update_weights")).ok
    train_step(moe)
    server.publish(moe, without=(0, NORM))  # the stand-in's draft model holds this one
    with pytest.raises(snapshot.MismatchError) as caught:
        guard(server, lambda: server.call("update_weights"))
    assert keys_by_rule(caught.value.report) == {"stale": {NORM}}
