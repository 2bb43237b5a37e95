"""Trainers that the real torch shards over three and four ranks. One launch of sharded_ranks.py serves every test."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

pytest.importorskip("torch", reason="torch is not installed; it comes with the extra `vllm`")

PACKED = ["tensor parallel", "under fsdp2", "only by columns", "stacked", "gathered"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each case, how it ended on each rank."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, Path(__file__).with_name("sharded_ranks.py"), folder]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True) as ranks:
        try:
            errors = ranks.communicate(timeout=600)[1]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(ranks.pid, signal.SIGKILL)
    by_case = {}
    for path in (folder / f"{size}.{rank}.json" for size in (3, 4) for rank in range(size)):
        assert path.exists(), errors[-6000:]
        for case, ending in json.loads(path.read_text()).items():
            by_case.setdefault(case, []).append(ending)
    return by_case


def agreed(results, case, ending="returned"):
    first, *others = results[case]
    assert first[0] == ending, first[1]
    assert all(other == first for other in others)
    return first[1]


@pytest.mark.parametrize(
    "case",
    [
        *("fsdp2 to 2", "fsdp2 to 1", "fsdp2's state dict", "fsdp2 in float32", "fsdp2 in small buckets"),
        *("fsdp1", "fsdp1's state dict", "hsdp", "tensor parallel", "fsdp2 over tensor parallel"),
        *("tied", "untied, but still equal", "fused, fsdp2", "stacked, fsdp2"),
        *(f"packed, {how}, declared" for how in PACKED),
    ],
)
def test_apply_and_load_get_no_key_wrong_and_the_guard_passes(results, case):
    assert agreed(results, case) == []


def test_the_trainers_have_empty_and_strided_shards(results):
    assert [rows for _, rows in results["rows of the router"]] == [2, 2, 0]
    assert agreed(results, "strided") == "_StridedShard"


@pytest.mark.parametrize(
    "case",
    [
        *(f"strided, {rows} rows" for rows in (8, 6, 2)),
        *(f"placements {axes}" for axes in ([0, 1], [1, 1], [None, -1])),
        "gathered asynchronously",
    ],
)
def test_shards_lie_where_full_tensor_puts_them(results, case):
    assert agreed(results, case) is True


def test_check_reads_the_global_shapes(results):
    assert agreed(results, "check") == 0


def test_a_capture_has_each_shard_and_plans_as_the_full_model_does(results):
    shapes, same_copies = agreed(results, "capture")
    assert shapes == [[[rows, 64], [4, 64]] for rows in (2, 2, 0)]
    assert same_copies


@pytest.mark.parametrize(
    "case", ["check of values", *(f"{call} without the group" for call in ("apply", "load", "guard"))]
)
def test_a_shard_is_never_taken_for_the_full_tensor(results, case):
    for ending, message in results[case]:
        assert ending == "SnapshotError"
        assert "the trainer is incomplete" in message


@pytest.mark.parametrize(
    ("case", "words"),
    [
        *((f"Partial, {call}", "the placement Partial") for call in ("plan", "check", "capture", "guard")),
        ("strided, 7 rows", "the placement _StridedShard with split_factor 2"),
        ("shard_order", "shard_order"),
        ("expanded", "model.norm.weight cannot be written"),
        *((f"drifted, {call}", "e_score_correction_bias differ between ranks 0 and 1") for call in ("load", "apply")),
        ("NaN in the last shard", "rank 2: the trainer's model.norm.weight contains NaN"),
        ("fsdp1, no baseline on a rank", "rank 0: absent.json"),
        ("fsdp1, no rank on a rank", "rank 0: give both"),
        *((f"packed, {how}{call}", "declare fused_shards") for how in PACKED for call in ("", ", guard")),
        ("packed, no spec", "shards cannot be concatenated"),
    ],
)
def test_every_rank_raises_the_same_error(results, case, words):
    assert words in agreed(results, case, "SnapshotError")


@pytest.mark.parametrize(
    ("call", "error"), [("plan", "SnapshotError"), ("load", "SnapshotError"), ("guard", "MismatchError")]
)
def test_a_head_that_fsdp2_untied_is_found_once_one_element_differs(results, call, error):
    message = agreed(results, f"untied, {call}", error)
    assert "left-behind" in message and "lm_head.weight" in message


@pytest.mark.parametrize("case", ["written despite NaN", "written despite the untied head"])
def test_a_load_that_is_refused_writes_nothing(results, case):
    assert agreed(results, case) == []


def test_the_guard_finds_one_wrong_element(results):
    assert ": 1 of 64 values differ" in agreed(results, "guard, one wrong element", "MismatchError")
