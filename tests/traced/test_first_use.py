"""What a newcomer with a two-rank vLLM baseline is told: counts are true, advice works, and a pass is short."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from traced.test_stored_trace import K_PROJ, QKV, QWEN2, synced, weights_for

import snapshot
from support import keys_by_rule, run


@pytest.fixture
def weights():
    return weights_for(QWEN2)


def checksums(ranks):
    return [snapshot.checksums(one, QWEN2, side="rollout", rank=rank) for rank, one in enumerate(ranks)]


def test_plan_and_convert_count_what_the_files_hold(weights, tmp_path):
    save_file(weights, tmp_path / "model.safetensors")
    result = run("convert", QWEN2, "--trainer", tmp_path / "model.safetensors", "-o", tmp_path / "out")
    count = (tmp_path / "out" / "rank0.safetensors").read_bytes().count(b'"data_offsets"')

    assert count < len(snapshot.load(QWEN2).parameters)  # the engine fills its attention scales
    assert f"converted {count} tensors on 2 ranks" in result.stdout
    assert f"planned {count} tensors on 2 ranks" in str(snapshot.plan(QWEN2, weights))


def test_errors_say_what_the_call_takes(weights):
    ranks = synced(QWEN2, weights)
    sums = [snapshot.checksums(weights, QWEN2, side="trainer")]
    calls = {
        "pass rank=N": lambda: snapshot.checksums(ranks[0], QWEN2, side="rollout"),
        "one rank's model or dict of tensors, not a list": lambda: snapshot.assert_matches(ranks, QWEN2),
        "a list of all its ranks": lambda: snapshot.assert_synced(ranks[0], weights, QWEN2),
        "json.loads": lambda: snapshot.assert_synced(list(map(json.dumps, checksums(ranks))), sums, QWEN2),
        "decode it": lambda: snapshot.assert_synced(ranks, json.dumps(sums), QWEN2),
    }
    for advice, call in calls.items():
        with pytest.raises(snapshot.SnapshotError, match=advice):
            call()
    assert "allow_partial=True" in str(snapshot.check(QWEN2, sent={0: ranks[0]}))


def test_a_pass_is_short_and_keeps_its_notices_for_programs(weights):
    checked, guarded = snapshot.check(QWEN2, weights), snapshot.assert_synced(synced(QWEN2, weights), weights, QWEN2)

    assert [line.split()[0] for line in str(checked).splitlines()] == ["PASS:", "convert", "notice"]
    assert "CPU platform" not in str(guarded) and "were traced" not in str(guarded)
    assert all("CPU platform" in str(report.notices) for report in (checked, guarded))


def test_checksums_show_swapped_ranks(weights):
    ranks = synced(QWEN2, weights)
    with pytest.raises(snapshot.MismatchError, match="rank 0 has rank 1's shard; rank 1 has rank 0's") as caught:
        snapshot.assert_synced(checksums(ranks[::-1]), weights, QWEN2)

    split = {key for key in ranks[0] if ranks[0][key].tobytes() != ranks[1][key].tobytes()}
    assert keys_by_rule(caught.value.report) == {"wrong-shard": split}


def test_a_finding_names_its_ranks_once(weights):
    ranks = [one | {QKV: np.zeros_like(one[QKV])} for one in synced(QWEN2, weights)]
    with pytest.raises(snapshot.MismatchError) as caught:
        snapshot.assert_synced(checksums(ranks), weights, QWEN2)

    assert "values-differ error in 1 key on ranks 0..1" in str(caught.value)
    assert str(caught.value).count("0..1") == 1


def test_a_faulty_trainer_tensor_is_named(weights):
    [finding] = snapshot.check(QWEN2, weights | {K_PROJ: weights[K_PROJ][:1]}).findings
    assert (finding.rule, finding.keys) == ("shape-mismatch", (QKV,)) and "`k_proj.weight`" in finding.message

    del weights[K_PROJ]
    assert "to do     Add the tensor to the trainer" in str(snapshot.check(QWEN2, weights))
