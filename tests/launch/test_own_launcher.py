"""Real Paddle ranks, started by `--tensor_parallel_size`."""

import re
import signal
import sys
from pathlib import Path

import pytest

import snapshot

pytestmark = pytest.mark.slow

CAPTURE = "capture --tensor_parallel_size 2 --model_path"


def test_two_ranks_give_the_predicted_layout_though_they_abort_in_teardown(site):
    outer_job = {"POD_IP": "outer.invalid", "PADDLE_NNODES": "4", "CUDA_VISIBLE_DEVICES": ""}
    result = site.snapshot(f"{CAPTURE} glm -o real.json", fault="abort-at-exit@build helper@build", **outer_job)

    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    real = snapshot.load(site.work / "real.json")
    assert (len(real.views), real.predicted) == (2, False)
    assert real.parameters["model.layers.0.self_attn.qkv_proj.weight"].shape == (64, 64)
    assert real.parameters["model.layers.1.mlp.experts.down_proj_weight"].shape == (12, 12, 64)
    assert real.parameters["model.layers.1.mlp.gate.e_score_correction_bias"].same_as.endswith("gate_correction_bias")
    assert real.parameters["model.layers.0.self_attn.qkv_proj.bias"].placement is None  # its mark is wrong
    predicted = snapshot.load(site.predict("glm --tensor_parallel_size 2"))
    assert not snapshot.diff(predicted, real).changes
    assert real.recipe == predicted.recipe
    for rank in (0, 1):
        record = site.record("config", rank)
        assert record["arguments"]["local_rank"] == rank
        addresses = ",".join(record["environment"][name] for name in ("PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS"))
        assert re.fullmatch(r"(127\.0\.0\.1:\d+,?){3}", addresses)
    site.assert_clean()


def test_a_key_that_only_rank_1_has_is_kept_by_rank(site):
    flags = "glm --tensor_parallel_size 2 --set enable_expert_parallel=true"
    site.predict(flags)
    result = site.snapshot(
        f"capture --model_path {flags} -o real.json --baseline_path predicted.json", fault="extra-key@build:1"
    )

    assert result.returncode == 1, result.stderr
    assert "extra.weight" in result.stdout
    real = snapshot.load(site.work / "real.json")
    assert ["extra.weight" in view.parameters for view in real.views] == [False, True]
    assert real.parameters["model.layers.1.mlp.experts.down_proj_weight"].shape == (6, 24, 64)


@pytest.mark.parametrize(
    ("fault", "cause", "last_line"),
    [
        ("abort@build:1", "rank 1: was killed by SIGABRT", "rank 1 reached build"),
        ("kill@build:0", "rank 0: was killed by SIGKILL", "rank 0 reached build"),
        ("vanish@import:1", "rank 1: exited with code 0 before", "rank 1 reached import"),
    ],
)
def test_a_crashed_or_missing_rank_is_named_with_its_log(site, fault, cause, last_line):
    result = site.snapshot(f"{CAPTURE} qwen2 -o real.json", fault=fault)

    assert (result.returncode, result.stdout) == (2, "")
    assert f"error: {cause}" in result.stderr
    assert last_line in result.stderr
    assert not (site.work / "real.json").exists()
    site.assert_clean()


def test_a_hung_rank_is_named_when_the_time_is_up(site):
    result = site.snapshot(f"{CAPTURE} qwen2 --timeout 25", fault="hang@import:1 helper@import")

    assert (result.returncode, result.stdout) == (2, "")
    assert "rank 1: did not finish within the time-out of 25 s; it was in hang (fastdeploy/faults.py" in result.stderr
    assert "rank 1 reached import" in result.stderr
    site.assert_clean()


def hanging_capture(site):
    process = site.start(sys.executable, "-m", "snapshot", *CAPTURE.split(), "qwen2", fault="helper@import hang@import")
    hanging = [site.record("hanging", rank) for rank in (0, 1)]
    assert {rank["pid"] for rank in hanging} < set(site.processes())
    return process, hanging


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 2), (signal.SIGTERM, -signal.SIGTERM)])
def test_nothing_is_left_after_a_signal(site, number, code):
    process, _ = hanging_capture(site)
    process.send_signal(number)
    result = site.finish(process)

    assert result.returncode == code
    assert "Traceback" not in result.stderr
    site.assert_clean()


def test_sigkill_leaves_no_orphans_and_no_copy_of_the_environment(site):
    site.environment["TOKEN"] = "a-dummy-value"
    process, hanging = hanging_capture(site)
    process.kill()
    site.finish(process)

    site.assert_no_orphans()
    assert site.files_with("reached import") and not site.files_with("a-dummy-value")
    assert [rank["gpu"] for rank in hanging] == ["0", "1"]


def test_cpu_ranks_open_no_socket(site):
    site.start(sys.executable, "-m", "snapshot", *CAPTURE.split(), "qwen2", fault="hang@build")
    for rank in (0, 1):
        descriptors = Path(f"/proc/{site.record('hanging', rank)['pid']}/fd").iterdir()
        assert not [path for path in descriptors if str(path.readlink()).startswith("socket:")]


def test_four_cpu_ranks_each_hold_their_own_experts(site):
    settings = "--set enable_expert_parallel=true --set data_parallel_size=2"
    result = site.snapshot(f"{CAPTURE} glm {settings} -o real.json")

    assert result.returncode == 0, result.stderr
    key, views = "model.layers.1.mlp.experts.down_proj_weight", snapshot.load(site.work / "real.json").views
    assert [view.parameters[key].shape for view in views] == [(3, 24, 64)] * 4


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("no-device@import:1", "2 ranks need 2 devices"), ("collective@build", "calls all_reduce while it is built")],
)
def test_what_the_ranks_lack_is_named(site, fault, cause):
    result = site.snapshot(f"{CAPTURE} qwen2", fault=fault)

    assert result.returncode == 2
    assert cause in result.stderr
