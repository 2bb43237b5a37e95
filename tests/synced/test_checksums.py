"""Checksums that each process takes alone, and that are carried to `assert_synced` as JSON."""

import json
import random
from unittest import mock

import numpy as np
import pytest
from rules.values.reference_sync import as_bits, in_fp8, in_integers, sync
from synced.carrying import LORA, adapters_of, by_rows, cannot_tell, carried, guard, merged
from synced.planted import DOWNS, EMBEDDING, FAULTS, NORM, OUTPUT, QKV, UP_GATE, plant
from synced.test_many_ranks import sharded
from traced.real_load import random_weights

import snapshot
from snapshot.store.baseline import Baseline
from support import ROOT, keys_by_rule

METHODS = ["block_wise_fp8", "wint8", "wint4"]


def quantized(sent, method):
    return [as_bits(in_fp8(one, (128, 128)) if "fp8" in method else in_integers(one, method)) for one in sent]


def by_experts(export):
    return [{name: one for name, one in export.items() if f".experts.{gone}." not in name} for gone in (0, 3)]


def by_layers(export):
    last = {name: one for name, one in export.items() if ".layers.0." not in name and "embed" not in name}
    return [{name: one for name, one in export.items() if name not in last}, last]


TRAINERS = {
    "one process": lambda moe: [moe.export],
    "replicas": lambda moe: [moe.export, dict(moe.export)],
    "uneven rows": lambda moe: by_rows(moe.export, 3),
    "rows and replicas": lambda moe: by_rows(moe.export, 2) + by_rows(moe.export, 2),
    "tensor-parallel and fused": lambda moe: [sharded(moe, 4, rank) for rank in range(4)],
    "experts": lambda moe: by_experts(moe.export),
    "pipeline": lambda moe: by_layers(moe.export),
}


@pytest.mark.parametrize("size", [1, 2, 8])
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_right_sync_passes_in_any_order(moe, trainer, size):
    sent, baseline = sync(moe, size), moe.predict(size)
    sides = carried(sent, baseline, "rollout"), carried(TRAINERS[trainer](moe), baseline, "trainer")
    for side in sides:
        random.Random(size).shuffle(side)
    report = snapshot.assert_synced(*sides, baseline)
    assert not report.findings
    assert report.outcomes["values"].compared == len(sent[0])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_names_its_key_and_rank(moe, fault):
    [finding] = guard(plant(sync(moe, 2), fault), by_rows(moe.export, 3), moe.predict(2)).findings
    rule = "wrong-shard" if fault.startswith("another rank's") else "values-differ"
    assert (finding.rule, *finding.keys, *finding.ranks) == (rule, FAULTS[fault][1], 1)


def test_the_report_names_the_section_and_the_expert(moe):
    sent = sync(moe, 2)
    sent[0][QKV][5, 70] *= 2  # q has 64 columns, and k the next 32
    sent[1][DOWNS][2, 0, 0] *= 2
    text = " ".join(str(guard(sent, [moe.export], moe.predict(2))).split())
    assert "on rank 0: the values differ from the trainer's (k)" in text
    assert "(expert 2 on rank 1)" in text


def flip(array, where, bits):
    array.view(f"u{array.itemsize}")[where] ^= bits


def exchange(array, one, other):
    array[one], array[other] = array[other].copy(), array[one].copy()


CARELESS = {
    "the lowest bit": lambda array, sign: flip(array, (3, 1), 1),
    "one sign": lambda array, sign: flip(array, (3, 1), sign),
    "two signs": lambda array, sign: flip(array, (3, slice(0, 2)), sign),
    "four signs in a square": lambda array, sign: flip(array, (slice(2, 4), slice(0, 2)), sign),
    "every sign": lambda array, sign: flip(array, ..., sign),
    "two elements": lambda array, sign: exchange(array, (0, 0), (0, 1)),
    "an element and its mirror": lambda array, sign: exchange(array, (0, 1), (1, 0)),
    "two rows": lambda array, sign: exchange(array, 0, 1),
    "two columns": lambda array, sign: exchange(array.T, 0, 1),
}


@pytest.mark.parametrize("key", [OUTPUT, "model.layers.1.mlp.gate.weight"])  # bfloat16, and float32
@pytest.mark.parametrize("fault", CARELESS)
def test_the_faults_that_a_careless_sum_misses(moe, fault, key):
    sent = sync(moe, 1)
    sent[0][key] = np.ascontiguousarray(sent[0][key])
    CARELESS[fault](sent[0][key], 1 << 8 * sent[0][key].itemsize - 1)
    assert keys_by_rule(guard(sent, by_rows(moe.export, 2), moe.predict(1))) == {"values-differ": {key}}


def test_ranks_that_are_exchanged(moe):
    sent = sync(moe, 2)
    split = {key for key in sent[0] if sent[0][key].tobytes() != sent[1][key].tobytes()}
    assert keys_by_rule(guard(sent[::-1], [moe.export], moe.predict(2))) == {"wrong-shard": split}


def test_nan_on_both_sides_and_zeros_on_both_sides_do_not_pass(moe):
    moe.export[NORM][0] = np.nan
    assert "NaN or infinity" in str(guard(sync(moe, 1), [moe.export], moe.predict(1)))
    moe.export = {name: np.zeros_like(array) for name, array in moe.export.items()}
    with cannot_tell("all zeros"):
        guard(sync(moe, 1), by_rows(moe.export, 2), moe.predict(1))


def test_a_missing_or_doubled_process_never_passes(moe):
    baseline = moe.predict(2)
    rollouts = carried(sync(moe, 2), baseline, "rollout")
    trainers, again = (carried(by_rows(moe.export, 3), baseline, "trainer") for _ in range(2))
    numbered = [snapshot.checksums(moe.export, baseline, "trainer", rank) for rank in (0, 2, 2)]
    for sides, words in [
        ((rollouts[:1], trainers), "0 checksums of its rank 1"),
        (([], trainers), "no checksums of the rollout model"),
        (([rollouts[0], None], trainers), "entry 1 of the rollout's checksums is NoneType"),
        (([*rollouts, rollouts[0]], trainers), "twice"),
        (([rollouts], moe.export), "entry 0 of the rollout's checksums is list"),
        (([*rollouts, carried(sync(moe, 2), baseline, "rollout")[0]], trainers), "1 checksums of its rank 1, and 2"),
        ((rollouts, []), "no checksums of the trainer"),
        ((rollouts, trainers[:2]), "the trainer is incomplete"),
        ((rollouts, [*trainers[:2], again[1]]), "the trainer is incomplete"),
        ((rollouts, [*trainers, trainers[1]]), "twice"),
        ((rollouts, [*trainers, again[1]]), "more often than others"),
        ((rollouts, numbered[:2]), "rank 1 gave checksums not at all"),
        ((trainers, rollouts), "come first"),
    ]:
        with cannot_tell(words):
            snapshot.assert_synced(*sides, baseline, allow_partial=True)
    assert "missing-in-trainer" in keys_by_rule(guard(sync(moe, 2), by_layers(moe.export)[:1], baseline))


def test_the_processes_may_run_in_different_folders(moe, tmp_path, monkeypatch):
    baseline = moe.predict(1)
    monkeypatch.chdir(baseline.recipe.config_file.parent)
    baseline.save("here.json")
    rollouts = carried(sync(moe, 1), "here.json", "rollout")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert snapshot.assert_synced(rollouts, carried([moe.export], baseline, "trainer"), baseline).ok


def test_checksums_for_another_baseline_or_other_settings(moe):
    baseline, sent = moe.predict(1), sync(moe, 1)
    rollouts, trainers = carried(sent, baseline, "rollout"), carried([moe.export], baseline, "trainer")
    for arguments, options in [
        ((carried(sent, moe.predict(1, lm_head_fp32=True), "rollout"), trainers, baseline), {}),
        ((rollouts, trainers, baseline), {"settings": {"trainer": {"qkv_order": "blocks"}}}),
        ((rollouts, trainers, baseline), {"trainer_format": "paddleformers"}),
    ]:
        with cannot_tell("another baseline or with other settings"):
            snapshot.assert_synced(*arguments, **options)
    with cannot_tell("need a baseline"):
        snapshot.assert_synced(rollouts, trainers)
    with cannot_tell("corrupted"):
        snapshot.assert_synced([rollouts[0] | {"sums": rollouts[0]["sums"][:-8]}], trainers, baseline)


def test_a_baseline_by_name_is_the_same_as_its_manifest_or_file(moe, tmp_path):
    baseline = moe.predict(2)
    snapshot.accept("moe", baseline, "first", baselines_dir=tmp_path)
    baseline.save(tmp_path / "moe.json")
    rollouts = carried(sync(moe, 2), "moe", "rollout", baselines_dir=tmp_path)
    assert snapshot.assert_synced(rollouts, carried([moe.export], tmp_path / "moe.json", "trainer"), baseline).ok


@pytest.mark.one_call
def test_a_baseline_is_parsed_once_until_it_is_accepted_anew(moe, tmp_path):
    snapshot.accept("moe", moe.predict(1), "first", baselines_dir=tmp_path)
    with mock.patch.object(Baseline, "read", autospec=True, side_effect=Baseline.read) as read:
        for _ in range(2):
            assert guard(sync(moe, 1), [moe.export], "moe", baselines_dir=tmp_path).ok
    assert read.call_count == 1
    snapshot.accept("moe", moe.predict(2), "second", baselines_dir=tmp_path)
    assert "moe@2" in str(guard(sync(moe, 2), [moe.export], "moe", baselines_dir=tmp_path))


def test_either_side_may_be_at_hand_and_the_trainer_may_be_a_checkpoint(moe):
    baseline, sent = moe.predict(2), sync(moe, 2)
    rollouts = carried(sent, baseline, "rollout")
    assert snapshot.assert_synced(rollouts, moe.checkpoint, baseline).ok
    assert snapshot.assert_synced(rollouts, moe.export, baseline).ok
    assert snapshot.assert_synced(sent, carried([moe.export], baseline, "trainer"), baseline).ok
    with pytest.raises(snapshot.MismatchError, match="halves-swapped"):  # both sides' values are at hand
        snapshot.assert_synced(plant(sent, "halves swapped"), moe.checkpoint, baseline)


def test_a_group_carries_the_trainers_while_one_rank_has_the_engines(ranks, moe):
    baseline = moe.predict(2)
    for sent, is_right in ((sync(moe, 2), True), (plant(sync(moe, 2), "transposed"), False)):
        result = ranks.call([None, carried(sent, baseline, "rollout"), None], by_rows(moe.export, 3), baseline)
        assert isinstance(result, snapshot.MismatchError) != is_right
    assert not ranks.buckets


def test_the_trainers_side_and_the_live_layout_are_accounted_for(moe):
    sent, baseline, extra = sync(moe, 1), moe.predict(1), "model.layers.0.self_attn.o_proj.bias"
    assert keys_by_rule(guard(sent, [moe.export | {extra: np.ones(64)}], baseline)) == {"left-behind": {extra}}
    wider = [sent[0] | {NORM: sent[0][NORM].astype("float32")}]
    assert keys_by_rule(guard(wider, [moe.export], baseline))["sent-mismatch"] == {NORM}
    assert keys_by_rule(guard([sent[0] | {"extra": np.ones(2)}], [moe.export], baseline))["unknown-to-rollout"]


def test_replicas_that_disagree_on_either_side(moe):
    baseline, sent = moe.predict(1), sync(moe, 1)
    drifted = moe.export | {NORM: moe.export[NORM] * 2}
    assert "replicas" in guard(sent, [moe.export, drifted], baseline).findings[0].message
    replicas = carried(sent, baseline, "rollout") + carried([sent[0] | {NORM: drifted[NORM]}], baseline, "rollout")
    with pytest.raises(snapshot.MismatchError, match=r"entries \[1\]"):
        snapshot.assert_synced(replicas, moe.export, baseline)


def test_a_trainer_that_pads_the_vocabulary_may_send_its_padding_or_zeros(moe):
    name, sent, baseline = "model.embed_tokens.weight", sync(moe, 2), moe.predict(2)
    trainers = by_rows(moe.export | {name: np.vstack([moe.export[name], np.ones((24, 64), moe.export[name].dtype)])}, 3)
    settings = {"known": [{"kind": "config-mismatch", "keys": "vocab_size", "reason": "The trainer pads"}]}
    for padding, is_right in ((0, True), (1, True), (2, False)):
        sent[1][EMBEDDING][-24:] = padding
        assert guard(sent, trainers, baseline, settings=settings).ok == is_right


def test_a_traced_baseline_and_a_head_that_is_stored_apart():
    baseline = snapshot.load(ROOT / "tests" / "project" / "format_2" / "headless.json")
    weights = random_weights(baseline.traces[0].fed)
    plan, embedding = snapshot.plan(baseline, weights), weights["model.embed_tokens.weight"]
    sent = [dict(plan.apply(weights, rank)) for rank in range(len(baseline.views))]
    assert guard(sent, by_rows(weights | {"lm_head.weight": embedding.copy()}, 3), baseline).ok
    untied = guard(sent, by_rows(weights | {"lm_head.weight": embedding * 2}, 3), baseline)
    assert keys_by_rule(untied)["left-behind"] == {"lm_head.weight"}


@pytest.mark.parametrize("method", METHODS)
def test_a_quantized_rollout_with_no_values_travelling(moe, method):
    baseline, trainers = moe.predict(2, quantization=method), by_rows(moe.export, 3)
    report = guard(quantized(sync(moe, 2), method), trainers, baseline)
    assert not report.findings
    assert "compared by random projections" in " ".join(str(report).split())
    for fault in ("halves swapped", "qkv grouped", "experts exchanged", "transposed", "another rank's experts"):
        report = guard(quantized(plant(sync(moe, 2), fault), method), trainers, baseline)
        assert keys_by_rule(report) == {"values-differ": {FAULTS[fault][1]}}, fault
    sent = quantized(sync(moe, 2), method)
    scale = next(key for key in sent[0] if key.startswith(f"{UP_GATE}_scale"))
    sent[0][scale] = np.zeros_like(sent[0][scale])
    assert keys_by_rule(guard(sent, trainers, baseline)) == {"values-differ": {UP_GATE}}


@pytest.mark.parametrize("method", [None, *METHODS])
def test_lora_whose_factors_are_sharded(moe, method):
    adapters, base = adapters_of(moe.export), moe.export
    baseline, trainers = moe.predict(2, quantization=method), by_rows(base | adapters, 3)
    frozen = sync(moe, 2)
    moe.export = merged(base, adapters)
    right, frozen = (quantized(sent, method) if method else sent for sent in (sync(moe, 2), frozen))
    assert not guard(right, trainers, baseline, **LORA).findings
    adapted = {key for key in right[0] if key.endswith(("qkv_proj.weight", "o_proj.weight"))}
    assert keys_by_rule(guard(frozen, trainers, baseline, **LORA)) == {"values-differ": adapted}


def test_an_adapter_below_rounding_is_said_to_be_so(moe):
    report = guard(sync(moe, 1), [moe.export | adapters_of(moe.export, size=1e-4)], moe.predict(1), **LORA)
    assert report.ok
    assert "the frozen base passes too" in " ".join(str(report).split())


def test_the_dicts_are_small_and_hold_no_values(moe):
    [taken] = carried([moe.export], moe.predict(2), "trainer")
    assert len(json.dumps(taken)) < sum(array.nbytes for array in moe.export.values()) / 200


@pytest.mark.parametrize("working", [0, 1])
def test_a_workers_error_in_place_of_its_checksums_is_quoted(moe, working):
    baseline = moe.predict(1)
    rollouts = [*carried(sync(moe, 1), baseline, "rollout")[:working], {"error": "out of memory"}]
    with cannot_tell(f"entry {working} of the rollout's checksums could not be taken: out of memory"):
        snapshot.assert_synced(rollouts, moe.export, baseline)
