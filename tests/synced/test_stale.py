"""A sync that never ran, or was rolled back, also where the step is below the quantizer's tolerance."""

import numpy as np
import pytest
from numpy.random import default_rng
from rules.values.reference_sync import sync
from synced.carrying import LORA, adapters_of, by_rows, cannot_tell, carried, guard, merged
from synced.planted import DOWNS, NORM, OUTPUT, QKV
from synced.test_checksums import METHODS, quantized

import snapshot
from snapshot.workflows.verification import History
from support import keys_by_rule


def at_hand(rollouts, trainers, baseline, **options):
    try:
        return snapshot.assert_synced(rollouts, trainers, baseline, **options)
    except snapshot.MismatchError as error:
        return error.report


def as_checksums(rollouts, trainer, baseline, **options):
    return guard(rollouts, by_rows(trainer, 2), baseline, **options)


both_ways = pytest.mark.parametrize("call", [at_hand, as_checksums])


def text(report):
    return " ".join(str(report).split())


def stepped(export, factor):
    return {name: (array * factor).astype(array.dtype) for name, array in export.items()}


@both_ways
def test_a_sync_that_never_ran_and_one_that_was_rolled_back(moe, call):
    baseline, first = moe.predict(2), sync(moe, 2)
    assert "first call" in text(call(first, moe.export, baseline))
    moe.export = stepped(moe.export, 1.02)
    assert keys_by_rule(call(first, moe.export, baseline)) == {"stale": set(first[0])}
    second = sync(moe, 2)
    report = call(second, moe.export, baseline)
    assert report.ok
    assert "first call" not in text(report)
    [finding] = call([second[0], second[1] | {NORM: first[1][NORM]}], moe.export, baseline).findings
    assert (finding.rule, finding.keys, finding.ranks) == ("stale", (NORM,), (1,))


@both_ways
def test_a_call_that_failed_is_not_looked_back_on(moe, call):
    wrong = [sync(moe, 1)[0] | {NORM: moe.export[NORM] * 2}]
    for _ in range(2):
        assert keys_by_rule(call(wrong, moe.export, moe.predict(1))) == {"values-differ": {NORM}}


class LoraJob:
    """Only the adapters train, so no unquantized tensor gives a stale model away."""

    def __init__(self, moe, method):
        self.moe, self.base, self.method = moe, moe.export, method
        self.baseline, self.first = moe.predict(1, quantization=method), adapters_of(moe.export)
        self.direction = adapters_of(moe.export, seed=1, size=1)

    def adapters(self, distance):
        return {name: array + np.float32(distance) * self.direction[name] for name, array in self.first.items()}

    def trainer(self, distance):
        return self.base | self.adapters(distance)

    def synced(self, distance):
        self.moe.export = merged(self.base, self.adapters(distance))
        return quantized(sync(self.moe, 1), self.method)


@both_ways
@pytest.mark.parametrize("method", METHODS)
def test_lora_steps_below_the_quantizers_tolerance(moe, method, call):
    job, step = LoraJob(moe, method), 2e-4 if method == "wint4" else 1e-4
    first = job.synced(0)
    assert "until the next call" in text(as_checksums(first, job.trainer(5 * step), job.baseline, **LORA))
    History._passed.clear()

    assert call(first, job.trainer(0), job.baseline, **LORA).ok
    report = call(first, job.trainer(5 * step), job.baseline, **LORA)
    assert set(keys_by_rule(report)) == {"stale"}
    assert OUTPUT in keys_by_rule(report)["stale"]
    for number in range(1, 4):
        assert call(job.synced(number * step), job.trainer(number * step), job.baseline, **LORA).ok
    assert "stale" in keys_by_rule(call(first, job.trainer(5 * step), job.baseline, **LORA))


def test_steps_that_are_too_small_to_tell_add_up(moe):
    job = LoraJob(moe, "wint4")
    first = job.synced(0)
    reports = [as_checksums(first, job.trainer(number * 1e-5), job.baseline, **LORA) for number in range(40)]
    assert reports[1].ok
    assert "a correct sync and a skipped one look the same" in text(reports[1])
    assert set(keys_by_rule(reports[-1])) == {"stale"}


@both_ways
@pytest.mark.parametrize("method", METHODS)
def test_a_right_sync_passes_whether_or_not_its_bytes_change(moe, method, call):
    job, unchanged = LoraJob(moe, method), 0
    before = job.synced(0)
    for distance in (0, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4):
        sent = job.synced(distance)
        unchanged += sent[0][OUTPUT].tobytes() == before[0][OUTPUT].tobytes()
        assert call(sent, job.trainer(distance), job.baseline, **LORA).ok, distance
    assert 2 <= unchanged < 7


@both_ways
def test_a_float32_step_that_bfloat16_does_not_show(moe, call):
    sent, wide = sync(moe, 1), {name: array.astype("float32") for name, array in moe.export.items()}
    assert call(sent, wide, moe.predict(1)).ok
    assert call(sent, wide | {NORM: wide[NORM] * np.float32(1.0001)}, moe.predict(1)).ok


@both_ways
@pytest.mark.parametrize("method", METHODS)
def test_a_model_that_was_never_synced_since_its_adapters_were_zero(moe, method, call):
    job = LoraJob(moe, method)
    job.first |= {name: 0 * array for name, array in job.first.items() if "lora_B" in name}  # as LoRA starts
    first = job.synced(0)
    assert call(first, job.trainer(0), job.baseline, **LORA).ok
    assert set(keys_by_rule(call(first, job.trainer(1e-3), job.baseline, **LORA))) == {"stale"}
    for distance in (1e-9, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3):
        assert call(job.synced(distance), job.trainer(distance), job.baseline, **LORA).ok, distance


@both_ways
@pytest.mark.parametrize("method", METHODS)
def test_adapters_that_the_trainer_merges_into_its_base_are_no_step(moe, method, call):
    job = LoraJob(moe, method)
    sent = job.synced(0)
    for trainer in (job.trainer(0), merged(job.base, job.first), job.trainer(0)):
        assert call(sent, trainer, job.baseline, **LORA).ok


@both_ways
def test_two_models_that_have_new_adapters_on_different_layers(moe, call):
    adapters = {name: array * ("lora_A" in name) for name, array in adapters_of(moe.export).items()}
    for layer in (0, 1, 0):
        own = {name: array for name, array in adapters.items() if f".layers.{layer}." in name}
        assert call(sync(moe, 1), moe.export | own, moe.predict(1), **LORA).ok


def test_checksums_of_an_earlier_step_do_not_pass_again(moe):
    baseline = moe.predict(1)

    def take():
        return carried(sync(moe, 1), baseline, "rollout"), carried([moe.export], baseline, "trainer")

    first = take()
    assert "compared before" not in text(snapshot.assert_synced(*first, baseline))
    assert snapshot.assert_synced(*take(), baseline).ok
    assert "compared before" in text(snapshot.assert_synced(*first, baseline))  # it is still the same step
    for _ in range(10):
        moe.export = stepped(moe.export, 1.02)
        assert snapshot.assert_synced(*take(), baseline).ok
        with cannot_tell("earlier step"):
            snapshot.assert_synced(*first, baseline, allow_partial=True)


def test_calls_between_two_steps_do_not_push_earlier_steps_out(moe):
    job = LoraJob(moe, "wint8")
    first, second = job.synced(0), job.synced(5e-4)
    assert at_hand(first, job.trainer(0), job.baseline, **LORA).ok
    for _ in range(9):
        assert as_checksums(second, job.trainer(5e-4), job.baseline, **LORA).ok
    assert set(keys_by_rule(as_checksums(first, job.trainer(5e-4), job.baseline, **LORA))) == {"stale"}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("skipped", "key", "place"),
    [("1.mlp.experts.2.down_proj", DOWNS, "expert 2 on rank 0"), ("1.self_attn.k_proj", QKV, "(k)")],
)
def test_one_expert_or_section_that_the_sync_skips(moe, method, skipped, key, place):
    baseline, name, random = moe.predict(1, quantization=method), f"model.layers.{skipped}.weight", default_rng(0)
    first = moe.export
    assert as_checksums(quantized(sync(moe, 1), method), first, baseline).ok
    size = {"block_wise_fp8": 5e-4, "wint8": 1e-4, "wint4": 2e-3}[method]  # well within the tolerance
    second = {name: (array + random.normal(0, size, array.shape)).astype(array.dtype) for name, array in first.items()}
    moe.export = second | {name: first[name]}
    report = as_checksums(quantized(sync(moe, 1), method), second, baseline)
    assert keys_by_rule(report) == {"stale": {key}}
    assert place in text(report)
    moe.export = second
    assert as_checksums(quantized(sync(moe, 1), method), second, baseline).ok
