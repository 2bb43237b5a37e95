"""A PaddleFormers trainer on two real ranks. One launch of synced_rank.py serves every test but the example's."""

import json
import sys
from pathlib import Path

import pytest
from synced.planted import DOWNS, FAULTS, NORM, OUTPUT, UP_GATE

from support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(shared_site):
    launched = shared_site.launch("--nproc_per_node", 2, Path(__file__).with_name("synced_rank.py"))
    paths = [shared_site.work / f"results.{rank}.json" for rank in (0, 1)]
    assert all(path.exists() for path in paths), launched.stdout[-6000:]
    first, second = (json.loads(path.read_text()) for path in paths)
    return {case: (first[case], second[case]) for case in first}


def agreed(results, case, verdict):
    """The text and the findings, which must be the same on both ranks."""
    first, second = results[case]
    assert first == second
    assert first[0] == verdict, first[1]
    return first[1:]


@pytest.mark.parametrize(
    "case",
    [
        *(f"2 to 2{how}" for how in ("", ", sampled", ", as sharded_state_dict", ", crossed")),
        *("2 to 2, a model with its own mapping", "2 to 2, a model and a baseline"),
        *("2 to 1", "2 to two replicas of 1", "wint8", "fp8", "lora to 2", "lora to 1, sampled"),
        *("lora, loaded", "auto-parallel, declared"),
        *("replicas", "replicas, wrapped", "a trainer on one rank"),
        *("experts to 1", "experts to 2", "experts to experts", "pipeline to 2", "pipeline to 1", "pipeline, wrapped"),
    ],
)
def test_a_right_sync_passes_with_every_key_compared(results, case):
    text, _ = agreed(results, case, "passed")
    assert text.startswith("PASS: ") and "warning" not in text
    assert "the values of 22 tensors" in " ".join(text.split())


@pytest.mark.parametrize(
    "case",
    [
        *("2 to 2", "2 to 2, crossed", "2 to 1", "2 to two replicas of 1", "sharded_state_dict", "wint8"),
        *("small buckets", "as on a device", "experts to 2", "pipeline to 2"),
        *("gathered, declared", "auto-parallel, declared", "auto-parallel by rows"),
    ],
)
def test_apply_and_load_get_no_key_wrong(results, case):
    assert agreed(results, f"send {case}", "passed")[1] == []


def test_a_capture_of_auto_parallel_tensors_has_each_ranks_shard(results):
    assert results["auto-parallel shapes"] == ([64, 256], [64, 256])


def test_each_replica_passes_alone(results):
    """Their notices may differ, since each process remembers its own earlier calls."""
    for verdict, text, _ in results["replicas, each alone"]:
        assert verdict == "passed"
        assert "the values of 22 tensors" in " ".join(text.split())


def test_each_stage_of_the_pipeline_held_one_layer(results):
    assert results["own layers"] == (["0"], ["1"])


@pytest.mark.parametrize("sample", [None, 0.01])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_on_one_rank_is_named_on_both(results, fault, sample):
    _, findings = agreed(results, f"{fault}, {sample}", "mismatch")
    rule, key, _ = FAULTS[fault]
    assert findings == [[rule, [key], [1]]]


@pytest.mark.parametrize("sample", [None, 0.01])
def test_a_stale_step(results, sample):
    _, findings = agreed(results, f"stale, {sample}", "mismatch")
    assert len({key for _, keys, _ in findings for key in keys}) == 22


@pytest.mark.parametrize(
    ("case", "rule", "keys", "words"),
    [
        ("a stale replica", "values-differ", {NORM}, "the group's rank 1"),
        ("shards joined", "wrong-shard", {UP_GATE, "model.layers.1.mlp.shared_experts.up_gate_proj.weight"}, "regroup"),
        ("wint4, halves swapped", "halves-swapped", {UP_GATE}, "up comes before gate"),
        ("pipeline, halves swapped", "halves-swapped", {UP_GATE}, "up comes before gate"),
        ("replicas disagree", "values-differ", {DOWNS}, "ranks 0..1 have different values"),
        (
            "replicas disagree, quantized",
            "values-differ",
            {DOWNS},
            "ranks 0..1 have different values",
        ),
        ("lora not merged", "stale", {UP_GATE, OUTPUT, OUTPUT.replace(".0.", ".1.")}, "earlier call"),
    ],
)
def test_other_mismatches(results, case, rule, keys, words):
    text, findings = agreed(results, case, "mismatch")
    assert {one for one, _, _ in findings} == {rule}
    assert {key for _, found, _ in findings for key in found} == keys
    assert words in " ".join(text.split())


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("plain state_dict", "the trainer is incomplete"),
        ("half a rollout", "the rollout model is incomplete"),
        ("another sample", "rank 1 was given a different sample"),
        ("no baseline", "rank 1: missing.json"),
        ("a lazy tensor", f"rank 1: the rollout model's {NORM}: the tensor has no values"),
        ("lora of unknown scaling", "scaling"),
        ("send plain state_dict", "is incomplete"),
        ("send without views", "FLAGS_use_stride_kernel is off"),
        ("send Partial", "the placement Partial"),
        *(
            (case, "fused_shards")
            for case in ("gathered", "send gathered", "send partly gathered", "send auto-parallel")
        ),
    ],
)
def test_what_cannot_be_told_is_the_same_error_on_both(results, case, words):
    assert words in agreed(results, case, "could not tell")[0]


@pytest.mark.parametrize(
    "case",
    ["no group", "send no group", "a model without a group", "experts without a group", "a stage without a group"],
)
def test_a_local_call_cannot_tell_from_a_part_of_either_side(results, case):
    for verdict, text, _ in results[case]:
        assert verdict == "could not tell"
        assert "incomplete" in text


def test_the_example_trains_syncs_and_stops_at_a_sync_that_was_skipped(site):
    result = site.run(sys.executable, "-O", ROOT / "examples" / "trainer.py", "--steps", 4, "--skip_sync", 3)
    assert result.returncode == 1
    losses = [float(line.split()[3].rstrip(",")) for line in result.stdout.splitlines() if line.endswith("synced")]
    assert len(losses) == 2, result.stderr[-3000:]
    assert losses[1] < losses[0]
    assert "MismatchError" in result.stderr
    assert "\nstale " in result.stderr
