"""`snapshot capture` as the script of the user's own launcher, and under scripts/run_dist.sh."""

import json
import os
import re
import signal
import socket
import sys

import pytest
from command_site import LAUNCH

from support import ROOT

pytestmark = pytest.mark.slow

RUN_DIST = ROOT / "scripts" / "run_dist.sh"
QWEN2_KEY = "qwen2.layers.0.self_attn.o_proj.weight"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def switch_over(site, words, **options):
    """Upstream's command, with only the script's name changed. The launcher wants its GPUs to be visible."""
    return site.launch("--gpus", "0,1", "snapshot", "capture", *words.split(), CUDA_VISIBLE_DEVICES="0,1", **options)


def test_the_switch_over_command_passes_on_an_upstream_baseline(site):
    site.predict("qwen2 --tensor_parallel_size 2 --quantization wint8", "baseline.txt")
    (site.work / "snapshot").mkdir()  # the launcher finds the command on PATH, whatever lies here
    result = switch_over(
        site, "--model_path qwen2 --baseline_path baseline.txt --quantization wint8", fault="abort-at-exit@build"
    )

    assert result.returncode == 0, result.stdout + result.stderr
    assert site.record("config", 1)["arguments"]["tensor_parallel_size"] == 2
    assert "stand-in:" not in result.stdout
    assert (site.records / "log" / "workerlog.1").read_text().count("baseline.txt") == 0
    site.assert_clean()


def test_a_change_on_rank_1_is_one_verdict_and_exit_1(site):
    site.predict("qwen2 --tensor_parallel_size 2")
    result = switch_over(
        site, "--model_path qwen2 --baseline_path predicted.json --format json", fault="reshape@build:1"
    )

    assert result.returncode == 1, result.stdout + result.stderr
    assert result.stdout.count('"reshaped"') >= 1
    assert result.stdout.count('"format_version"') == 1
    site.assert_clean()


def test_a_crash_on_rank_1_is_exit_2_and_not_a_signal(site):
    result = switch_over(site, "--model_path qwen2", fault="abort@import:1")

    assert result.returncode == 2
    assert result.stdout.count("rank 1: was killed by SIGABRT") == 1
    site.assert_clean()


def test_a_rank_that_the_launcher_loses_is_named(site):
    capture = ("snapshot", "capture", "--model_path", "qwen2")
    process = site.start(*LAUNCH, "--log_dir", site.records, "--nproc_per_node", 2, *capture, fault="hang@import")
    site.record("hanging", 0)
    os.kill(site.record("hanging", 1)["parent"], signal.SIGKILL)

    assert site.finish(process).returncode != 0
    assert re.search(r"rank 1(: its process has| had) exited", (site.records / "workerlog.0").read_text())
    site.assert_no_orphans()


def by_hand(site, *commands, **variables):
    """Each rank's own result, which a launcher would hide."""
    shared = {
        "PADDLE_TRAINERS_NUM": str(len(commands)),
        "PADDLE_MASTER": f"127.0.0.1:{free_port()}",
        "PADDLE_CURRENT_ENDPOINT": f"127.0.0.1:{free_port()}",
        "PADDLE_NNODES": "1",
        **variables,
    }
    processes = [
        site.start(sys.executable, "-m", "snapshot", "capture", *words.split(), PADDLE_TRAINER_ID=str(rank), **shared)
        for rank, words in enumerate(commands)
    ]
    return [site.finish(process) for process in processes]


@pytest.mark.parametrize(("model", "code"), [("qwen2", 0), ("glm", 1)])
def test_every_rank_exits_with_the_verdict_and_one_prints_it(site, model, code):
    site.predict("qwen2 --tensor_parallel_size 2")
    first, second = by_hand(site, *[f"--engine predict --model_path {model} --baseline_path predicted.json"] * 2)

    assert (first.returncode, second.returncode) == (code, code)
    assert "predicted.json" in first.stdout
    assert second.stdout == ""


@pytest.mark.parametrize("engine", ["predict", "fastdeploy"])
@pytest.mark.parametrize("faulty", [0, 1, 3])
def test_an_error_on_any_rank_is_exit_2_on_all(site, engine, faulty):
    models = ["missing" if rank == faulty else "qwen2" for rank in range(4)]
    results = by_hand(site, *[f"--engine {engine} --model_path {model}" for model in models])

    assert [(result.returncode, result.stdout) for result in results] == [(2, "")] * 4
    assert ["no such folder" in result.stderr for result in results] == [True, False, False, False]
    assert (f"rank {faulty}:" in results[0].stderr) == (faulty != 0)


def test_on_one_node_the_ranks_use_loopback_whatever_the_launcher_calls_the_host(site):
    master, *ports = (free_port() for _ in range(3))
    endpoints = ",".join(f"localhost:{port}" for port in ports)
    named = {"PADDLE_MASTER": f"localhost:{master}", "PADDLE_TRAINER_ENDPOINTS": endpoints}
    results = by_hand(site, *["--model_path qwen2"] * 2, **named)

    assert [result.returncode for result in results] == [0, 0], results[0].stderr
    environment = site.record("config", 1)["environment"]
    assert environment["PADDLE_MASTER"].startswith("127.0.0.1:")
    assert environment["PADDLE_TRAINER_ENDPOINTS"] == endpoints.replace("localhost", "127.0.0.1")


def test_rank_0_says_where_another_rank_hangs(site):
    results = by_hand(site, *["--model_path qwen2 --timeout 8"] * 2, fault="hang@import:1")

    assert [result.returncode for result in results] == [2, 2]
    assert "1: did not finish within the time-out of 8 s; it was in " in results[0].stderr
    site.assert_clean()


def test_a_size_other_than_the_launchers_is_refused(site):
    results = by_hand(site, *["--model_path qwen2 --tensor_parallel_size 4"] * 2)

    assert [result.returncode for result in results] == [2, 2]
    assert "the launcher started 2 rank(s), but the settings ask for 4" in results[0].stderr


def test_a_verdict_that_cannot_be_stored_is_exit_2_on_all(site):
    results = by_hand(site, *["--engine predict --model_path qwen2 -o qwen2/config.json/out.json"] * 2)

    assert [result.returncode for result in results] == [2, 2]
    assert "cannot be written" in results[0].stderr


def test_run_dist_gives_the_commands_own_output_and_leaves_no_logs(site):
    for module in ("snapshot", "paddle", "fastdeploy"):  # the working directory must hide none of them
        (site.work / f"{module}.py").write_text("")
    result = site.run(RUN_DIST, "--gpus", "4,6", "capture", "--model_path", "qwen2", CUDA_VISIBLE_DEVICES="4,5,6")

    assert result.returncode == 0, result.stderr
    document = json.loads(result.stdout)
    assert document["ranks"] == 2
    assert next(entry["shape"] for entry in document["entries"] if entry["key"] == QWEN2_KEY) == [32, 64]
    site.assert_clean()


def test_run_dist_on_two_nodes_gives_each_the_verdict(site):
    site.predict("qwen2 --tensor_parallel_size 2")
    nodes = f"--ranks 1 --nnodes 2 --master 127.0.0.1:{free_port()} --host 127.0.0.1"
    capture = "--model_path qwen2 --baseline_path predicted.json"
    processes = [
        site.start(RUN_DIST, *f"{nodes} --node_rank={node} {capture}".split(), fault="reshape@build:1")
        for node in (0, 1)
    ]
    first, second = map(site.finish, processes)

    assert (first.returncode, second.returncode) == (1, 1), first.stderr + second.stderr
    assert "qwen2.norm.weight" in first.stdout
    assert second.stdout == ""
    site.assert_clean()


def test_run_dist_keeps_no_copy_of_the_environment_and_leaves_nothing_after_ctrl_c(site):
    process = site.start(RUN_DIST, "--ranks", 2, "--model_path", "qwen2", fault="hang@import", TOKEN="a-dummy-value")
    for rank in (0, 1):
        site.record("hanging", rank)
    copies = site.files_with("a-dummy-value")
    process.send_signal(signal.SIGINT)

    assert not copies
    assert site.finish(process).returncode == 2
    site.assert_clean()


def test_run_dist_does_not_pass_a_failed_launcher_off_as_a_change(site):
    result = site.run(RUN_DIST, "--gpus", "0,7", "--model_path", "qwen2", CUDA_VISIBLE_DEVICES="0,1")

    assert (result.returncode, result.stdout) == (2, "")
    assert "without a verdict" in result.stderr
    site.assert_clean()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--model_path m", "one of --gpus"),
        ("--gpus 0 --ranks 1 --model_path m", "one of --gpus"),
        ("--gpus", "needs a value"),
        ("--gpus a,b --model_path m", "a list such as 0,1"),
        ("--ranks 0 --model_path m", "a number from 1"),
        ("--ranks 2 --nnodes 2 --model_path m", "need --master"),
        ("--ranks 2", "options of snapshot capture"),
    ],
)
def test_run_dist_refuses_bad_options(site, words, cause):
    result = site.run(RUN_DIST, *words.split())

    assert result.returncode == 2
    assert cause in result.stderr
