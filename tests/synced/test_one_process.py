"""Both sides in one process: what is compared, what is accounted for, and what is kept between calls."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from rules.values.reference_sync import as_bits, in_fp8, in_integers, sync
from synced.planted import DOWNS, EMBEDDING, FAULTS, HEAD, NORM, OUTPUT, UP_GATE, plant, trainer_rank
from traced.real_load import random_weights

import snapshot
from support import ROOT, keys_by_rule

sampled_or_not = pytest.mark.parametrize("sample", [None, 0.01])


def mismatch(*arguments, **options):
    with pytest.raises(snapshot.MismatchError) as raised:
        snapshot.assert_synced(*arguments, **options)
    return raised.value.report


def cannot_tell(words):
    return pytest.raises(snapshot.SnapshotError, match=words)


class Rollout:
    """A model that gives its own mapping, and no config."""

    def __init__(self, tensors, mapping):
        self.tensors, self.mapping = tensors, dict(mapping)

    def state_dict(self):
        return self.tensors

    def get_name_mappings_to_training(self, trainer_degree=None):
        return self.mapping


@sampled_or_not
@pytest.mark.parametrize("size", [1, 2, 8])
@pytest.mark.parametrize("form", ["huggingface", "paddleformers"])
def test_a_right_sync_passes(moe, form, size, sample):
    fused = {name: array for name, (array, _) in trainer_rank(moe.export, 1, 0).items()}
    sent = sync(moe, size)
    report = snapshot.assert_synced(
        sent, moe.export if form == "huggingface" else fused, moe.predict(size), None, sample
    )
    assert not report.findings
    assert report.outcomes["values"].compared == len(sent[0])
    assert "sampled" not in str(report)  # checksums always cover every element
    assert "(predicted)" in str(report)


@sampled_or_not
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_on_every_call(moe, fault, sample):
    sent, baseline = plant(sync(moe, 2), fault), moe.predict(2)
    for _ in range(3 if sample else 1):
        [finding] = mismatch(sent, moe.export, baseline, sample=sample).findings
        assert (finding.rule, *finding.keys, *finding.ranks) == (*FAULTS[fault][:2], 1)


def test_the_last_bit_of_any_tensor(moe):
    sent, baseline = sync(moe, 2), moe.predict(2)
    for key, array in sent[0].items():
        last = array.reshape(-1).view(f"u{array.itemsize}")[-1:]
        last ^= 1
        assert keys_by_rule(mismatch(sent, moe.export, baseline)) == {"values-differ": {key}}
        last ^= 1


@sampled_or_not
def test_a_stale_step_names_every_key_and_explains_a_few(moe, sample):
    sent = sync(moe, 1)[0]
    stepped = {name: (array * 1.02).astype(array.dtype) for name, array in moe.export.items()}
    report = mismatch(sent, stepped, moe.predict(1), sample=sample)
    assert keys_by_rule(report) == {"values-differ": set(sent)}
    assert sum(len(one.keys) for one in report.findings if "largest error" in one.message) == 8


@pytest.mark.parametrize("method", [None, "block_wise_fp8"])
def test_eleven_calls_at_a_tenth_meet_each_row(moe, method):
    sent, baseline = sync(moe, 1)[0], moe.predict(1, quantization=method)
    sent[UP_GATE][37, 300] = 1
    sent = in_fp8(sent, (128, 128)) if method else sent
    caught = 0
    for _ in range(11):
        try:
            snapshot.assert_synced(sent, moe.export, baseline, sample=0.1)
        except snapshot.MismatchError:
            caught += 1
    assert caught == 11 if method is None else caught >= 1


def test_replicas_that_are_sampled_in_turn_each_have_every_row_met():
    trainer = {"w": np.eye(4)}
    right = Rollout(dict(trainer), {"w": "w"})
    for row in range(4):
        wrong = Rollout({"w": np.eye(4) * (np.arange(4) != row)}, {"w": "w"})
        with pytest.raises(snapshot.MismatchError):
            [snapshot.assert_synced(model, trainer, sample=0.25) for model in (right, wrong) * 4]


def test_a_sample_meets_every_matrix_of_a_stack_that_is_copied_whole():
    stack = np.arange(240.0).reshape(8, 6, 5)
    assert snapshot.assert_synced(Rollout({"w": stack.copy()}, {"w": "w"}), {"w": stack}, sample=0.01).ok
    rollout = Rollout({"w": stack[[0, 1, 2, 4, 3, 5, 6, 7]]}, {"w": "w"})
    for _ in range(3):
        assert keys_by_rule(mismatch(rollout, {"w": stack}, sample=0.01)) == {"values-differ": {"w"}}


@pytest.mark.parametrize(
    ("source", "given", "target", "arrived"),
    [
        ("float32", 1e5, "float16", np.inf),
        ("float32", 3.4e38, "bfloat16", np.inf),
        ("float64", -1e300, "bfloat16", -np.inf),
        ("float64", 1e300, "float32", np.inf),
        ("int64", 2**32 + 7, "int32", 7),
        ("int64", -1, "uint32", 2**32 - 1),
        ("int64", 2, "bool", True),
    ],
)
def test_a_value_that_the_rollouts_dtype_cannot_hold(source, given, target, arrived):
    rollout = Rollout({"w": np.array([1, arrived], target)}, {"w": "w"})
    assert keys_by_rule(mismatch(rollout, {"w": np.array([1, given], source)})) == {"values-differ": {"w"}}
    if np.isfinite(arrived):
        assert snapshot.assert_synced(rollout, {"w": np.array([1, arrived], source)}).ok


def test_a_real_tensor_does_not_stand_for_a_complex_one():
    with cannot_tell("complex numbers"):
        snapshot.assert_synced(Rollout({"w": np.ones(2, "float32")}, {"w": "w"}), {"w": np.full(2, 1 + 2j)})


def test_sampling_leaves_the_random_states_alone(moe):
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    snapshot.assert_synced(sync(moe, 1)[0], moe.export, moe.predict(1), sample=0.5)
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2])


@pytest.mark.parametrize("sample", [0, -0.1, 1.5, float("nan"), "0.1", True])
def test_a_sample_that_is_no_share(moe, sample):
    with cannot_tell("sample is the fraction"):
        snapshot.assert_synced(sync(moe, 1)[0], moe.export, moe.predict(1), sample=sample)


@pytest.mark.parametrize("key", [NORM, "model.layers.1.mlp.gate.weight"])
def test_nan_that_is_delivered_faithfully_fails(moe, key):
    moe.export[key].flat[0] = np.nan
    [finding] = mismatch(sync(moe, 1)[0], moe.export, moe.predict(1)).findings
    assert finding.keys == (key,)
    assert "NaN or infinity: 1 sent, 1 in the trainer" in finding.message


def test_the_sign_of_zero_is_no_mismatch(moe):
    moe.export[OUTPUT][0, :2] = 0.0, -0.0
    sent = sync(moe, 1)[0]
    sent[OUTPUT][:2, 0] = -0.0, 0.0
    sent[EMBEDDING][-1] = -0.0
    assert snapshot.assert_synced(sent, moe.export, moe.predict(1)).ok


def test_a_float32_trainer_is_rounded_and_not_cut(moe):
    wide = {name: array.astype(np.float32) * np.float32(1.003) for name, array in moe.export.items()}
    moe.export = {name: array.astype(moe.export[name].dtype) for name, array in wide.items()}
    router = "model.layers.1.mlp.gate.weight"
    moe.export[router] = wide[router]
    sent = sync(moe, 1)[0]
    assert not snapshot.assert_synced(as_bits(sent), wide, moe.predict(1)).findings
    sent[NORM] = (wide[NORM].view(np.uint32) >> 16).astype(np.uint16)
    assert "truncated the low bits" in str(mismatch(sent, wide, moe.predict(1)))


def test_a_trainer_that_pads_the_vocabulary_may_send_its_padding(moe):
    name = "model.embed_tokens.weight"
    sent, baseline = sync(moe, 2), moe.predict(2)
    tensors = moe.export | {name: np.vstack([moe.export[name], np.ones((24, 64), moe.export[name].dtype)])}
    assert keys_by_rule(mismatch(sent, tensors, baseline)) == {"config-mismatch": {"vocab_size"}}  # they may be trained
    assert not snapshot.plan(baseline, tensors).ok
    trainer = SimpleNamespace(state_dict=lambda: tensors, config={"vocab_size": 1000})
    assert snapshot.assert_synced(sent, trainer, baseline).ok
    sent[1][EMBEDDING][-24:] = 1
    assert snapshot.assert_synced(sent, trainer, baseline).ok
    sent[1][EMBEDDING][-1, -1] = 2
    assert keys_by_rule(mismatch(sent, trainer, baseline)) == {"values-differ": {EMBEDDING}}


@sampled_or_not
@pytest.mark.parametrize("method", ["wint8", "wint4", "block_wise_fp8"])
def test_a_quantized_rollout(moe, method, sample):
    def quantized(sent):
        return [as_bits(in_fp8(one, (128, 128)) if "fp8" in method else in_integers(one, method)) for one in sent]

    sent, baseline = sync(moe, 2), moe.predict(2, quantization=method)
    assert not snapshot.assert_synced(quantized(sent), moe.export, baseline, sample=sample).findings
    report = mismatch(quantized(plant(sent, "experts exchanged")), moe.export, baseline, sample=sample)
    assert keys_by_rule(report) == {"experts-permuted": {DOWNS}}


@pytest.mark.parametrize("transposed", [False, True])
def test_a_matrix_of_many_tiles(transposed):
    weight = np.random.default_rng(0).standard_normal((2100, 700), np.float32)
    rollout = Rollout({"w": weight.T.copy() if transposed else weight.copy()}, {"w": "w"})
    layout = {"keys": "w", "kind": "linear", "orientation": "out_in" if transposed else "in_out"}
    options = {"settings": {"layout": [layout]}, "trainer_format": "paddleformers"}
    assert snapshot.assert_synced(rollout, {"w": weight}, **options).ok
    for corner in [(0, -1), (-1, 0), (-1, -1)]:
        before, rollout.tensors["w"][corner] = rollout.tensors["w"][corner], 9
        assert "1 of 1470000 values differ" in str(mismatch(rollout, {"w": weight}, **options))
        rollout.tensors["w"][corner] = before


def test_the_trainers_side_is_accounted_for(moe):
    sent, baseline = sync(moe, 1)[0], moe.predict(1)
    extra = "model.layers.0.self_attn.o_proj.bias"
    assert keys_by_rule(mismatch(sent, moe.export | {extra: np.ones(64)}, baseline)) == {"left-behind": {extra}}
    short = moe.export | {NORM: moe.export[NORM][:32]}
    assert keys_by_rule(mismatch(sent, short, baseline))["shape-mismatch"] == {NORM}
    del moe.export[NORM]
    assert keys_by_rule(mismatch(sent, moe.export, baseline))["missing-in-trainer"] == {NORM}


def test_the_live_layout_is_held_against_the_baseline(moe):
    sent, baseline = sync(moe, 1)[0], moe.predict(1)

    def found(rollout):
        return keys_by_rule(mismatch(rollout, moe.export, baseline))

    assert found(sent | {NORM: sent[NORM].astype(np.float32)}) == {"sent-mismatch": {NORM}}
    assert found({key: array for key, array in sent.items() if key != HEAD})["never-sent"] == {HEAD}
    more = found(sent | {"extra": np.ones(3)})
    assert more["unknown-to-rollout"] == more["unmapped-parameter"] == {"extra"}


def test_a_models_own_mapping_is_held_against_the_baselines():
    trainer = {"a": np.ones(3), "b": np.ones(3)}
    rollout = Rollout({"x": np.ones(3), "y": np.ones(3)}, {"x": "a", "y": "b"})
    baseline = snapshot.capture(rollout, digests=True)
    for tensor in (*trainer.values(), *rollout.tensors.values()):
        tensor *= 2  # the baseline's digests are of an older step
    assert snapshot.assert_synced(rollout, trainer, baseline).ok
    rollout.mapping = {"x": "b", "y": "a"}
    assert keys_by_rule(mismatch(rollout, trainer, baseline)) == {"sent-mismatch": {"x", "y"}}


def test_no_change_is_served_an_old_plan():
    trainer = {"a": np.ones(3), "b": np.zeros(3)}
    rollout = Rollout({"x": np.ones(3), "y": np.zeros(3)}, {"x": "a", "y": "b"})
    assert snapshot.assert_synced(rollout, trainer).ok
    rollout.mapping.update(x="b", y="a")
    assert keys_by_rule(mismatch(rollout, trainer)) == {"stale": {"x", "y"}}
    rollout.mapping.update(x="a", y="b")
    rewrites = {"trainer": {"rewrites": [{"mapping": "a", "trainer": "c"}]}}
    assert "missing-in-trainer" in keys_by_rule(mismatch(rollout, trainer, settings=rewrites))
    trainer["a"] = np.ones(4)
    assert keys_by_rule(mismatch(rollout, trainer))["shape-mismatch"] == {"x"}
    trainer["a"], rollout.tensors["z"] = np.ones(3), np.ones(3)
    assert keys_by_rule(mismatch(rollout, trainer))["unmapped-parameter"] == {"z"}


def test_what_is_not_compared_needs_allow_partial():
    trainer = {"a": np.ones(3), "b": np.ones((2, 3))}
    rollout = Rollout({"x": np.ones(3), "y": np.ones((3, 2))}, {"x": "a", "y": "b"})
    with cannot_tell("allow_partial"):
        snapshot.assert_synced(rollout, trainer)
    assert keys_by_rule(snapshot.assert_synced(rollout, trainer, allow_partial=True)) == {"not-checked": {"y"}}


@pytest.mark.parametrize(
    ("choose", "words"),
    [
        (lambda sent: sent[0], "incomplete: this call has 1 of its 2 ranks"),
        (lambda sent: dict(enumerate(sent)), "giving a list by rank"),
        (lambda sent: [None, sent[1]], "incomplete: no rank in this call has its rank 0"),
        (lambda sent: [*sent, sent[0]], "reported to have 2 and 3 ranks"),
        (lambda sent: None, "no rank was given a rollout model"),
    ],
)
def test_a_rollout_model_that_is_not_whole(moe, choose, words):
    with cannot_tell(words):
        snapshot.assert_synced(choose(sync(moe, 2)), moe.export, moe.predict(2), allow_partial=True)


def test_other_things_that_cannot_be_told(moe):
    sent, baseline = sync(moe, 1)[0], moe.predict(1)
    with cannot_tell("give a baseline that has its mapping"):
        snapshot.assert_synced(sent, moe.export)
    with cannot_tell("for files, use check"):
        snapshot.assert_synced("sent", moe.export, baseline)
    with cannot_tell("no rank was given a trainer"):
        snapshot.assert_synced(sent, None, baseline)
    with cannot_tell("not all 2"):
        snapshot.assert_synced(sync(moe, 2), moe.export, moe.predict(2).rank(0))
    with cannot_tell(r"the trainer's .* no values"):
        snapshot.assert_synced(sent, dict(snapshot.capture(moe.export).parameters), baseline)
    with cannot_tell("must be a Paddle or torch process group"):
        snapshot.assert_synced(sent, moe.export, baseline, "world")


def test_a_second_name_may_be_left_out_of_a_dict(moe):
    sent, second = sync(moe, 1)[0], "model.layers.1.mlp.experts.gate_correction_bias"
    del sent[second]
    assert snapshot.assert_synced(sent, moe.export, moe.predict(1)).ok
    del sent["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert second in keys_by_rule(mismatch(sent, moe.export, moe.predict(1)))["never-sent"]


@pytest.mark.parametrize("engine", ["predict", "fastdeploy"])
def test_a_predicted_baseline_is_marked_though_the_model_has_its_own_mapping(engine):
    tensors = {"w": np.ones(4, "float32")}
    model = Rollout(tensors, {"w": "w"})
    report = snapshot.assert_synced(model, tensors, snapshot.capture(model).with_provenance(engine=engine))
    assert ("(predicted)" in str(report)) == (engine == "predict")


@sampled_or_not
def test_a_baseline_that_was_traced_from_vllm(sample):
    baseline = ROOT / "tests" / "project" / "format_2" / "glm.json"
    weights = random_weights(snapshot.load(baseline).traces[0].fed)
    sent = [dict(snapshot.plan(baseline, weights).apply(weights, rank)) for rank in (0, 1)]
    assert not snapshot.assert_synced(sent, weights, baseline, sample=sample).findings
    key = "model.layers.1.mlp.experts.routed_experts.w13_weight"
    sent[1][key] = np.roll(sent[1][key], 24, axis=1)
    assert keys_by_rule(mismatch(sent, weights, baseline, sample=sample)) == {"halves-swapped": {key}}


@sampled_or_not
@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "float64", "complex64"])
@pytest.mark.parametrize("shape", [(), (1,), (3, 1), (2, 3, 1, 4)])
def test_any_shape_and_dtype(shape, dtype, sample):
    trainer = {"a": np.ones(shape, dtype), "empty": np.ones((0, 2), dtype)}
    rollout = Rollout({key: array.copy() for key, array in trainer.items()}, {"a": "a", "empty": "empty"})
    assert snapshot.assert_synced(rollout, trainer, sample=sample).ok
    rollout.tensors["a"][...] = 0
    assert keys_by_rule(mismatch(rollout, trainer, sample=sample)) == {"values-differ": {"a"}}


def test_a_change_that_is_declared_for_a_stored_baseline(moe, tmp_path):
    snapshot.accept("moe", moe.predict(1), "first", baselines_dir=tmp_path)
    sent = sync(moe, 1)[0]
    sent[NORM] = sent[NORM].astype(np.float32)
    settings = {"known": [{"kind": "retyped", "keys": NORM, "reason": "wider", "baselines": "moe"}]}
    assert snapshot.assert_synced(sent, moe.export, "moe", baselines_dir=tmp_path, settings=settings).ok
    sent[NORM][0] += 1e-6
    report = mismatch(sent, moe.export, "moe", baselines_dir=tmp_path, settings=settings)
    assert keys_by_rule(report) == {"values-differ": {NORM}}


def test_an_fp8_trainer_stands_for_its_codes_times_its_scales(moe):
    trainer = in_fp8({name: array.T if "proj.w" in name else array for name, array in moe.export.items()}, (128, 128))
    for name in [name for name in moe.export if name.endswith("proj.weight")]:
        rows, columns = trainer[name].shape
        scales = trainer[f"{name}_scale_inv"].repeat(128, 0).repeat(128, 1)[:rows, :columns]
        moe.export[name] = (trainer[name].astype(np.float32) * scales).astype(moe.export[name].dtype)
    sent = sync(moe, 2)
    assert not snapshot.assert_synced(sent, trainer, moe.predict(2)).findings
    assert keys_by_rule(mismatch(plant(sent, "halves swapped"), trainer, moe.predict(2))) == {
        "halves-swapped": {UP_GATE}
    }
