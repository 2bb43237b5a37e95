"""`plan.load` and `plan.apply` in one process, and over threads that stand in for a sharded trainer's ranks."""

from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import paddle
import pytest
from rules.values.reference_sync import as_bits, in_fp8, in_integers, sync
from sync.tiny_moe import TinyMoe, exactly
from synced.planted import DOWNS, EMBEDDING, NORM, OUTPUT, trainer_rank
from synced.threads import Ranks, ThreadRank

import snapshot
from snapshot import SnapshotError
from snapshot.distributed import transfer
from snapshot.weights.live import wrap
from snapshot.weights.paddle import PaddleTensor
from snapshot.workflows import plan as plan_workflow

BIAS, ALIAS = "model.layers.1.mlp.gate.e_score_correction_bias", "model.layers.1.mlp.experts.gate_correction_bias"
LAST_EXPERT = "model.layers.1.mlp.experts.3.down_proj.weight"


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return TinyMoe(tmp_path_factory.mktemp("moe"))


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr(transfer, "BUCKET_BYTES", 90_000)


def stale(arrays):
    return {key: np.full_like(array, 7) for key, array in arrays.items()}


def changed(tensors, name, value):
    array = tensors[name].copy()
    array.flat[-1] = value
    return tensors | {name: array}


def on_paddle(arrays):
    tensors = {key: paddle.to_tensor(array) for key, array in as_bits(arrays).items()}
    is_fp8 = {key for key, array in arrays.items() if array.dtype == ml_dtypes.float8_e4m3fn}
    return {key: tensor.view(paddle.float8_e4m3fn) if key in is_fp8 else tensor for key, tensor in tensors.items()}


def bytes_of(tensors):
    return {key: tensor.clone().numpy().tobytes() for key, tensor in tensors.items()}


def by_rows(tensors, count):
    """Each rank's shards, as FSDP splits the rows and as Paddle's `sharded_state_dict()` describes them."""

    def shard(array, rank):
        height = -(-len(array) // count)
        start = min(rank * height, len(array))
        offset = (start, *[0] * (array.ndim - 1))
        return SimpleNamespace(
            local_tensor=array[start : start + height], global_shape=array.shape, global_offset=offset
        )

    return [{name: shard(array, rank) for name, array in tensors.items()} for rank in range(count)]


def load_from_three(baseline, shards, rollouts, ranks=None):
    """Processes 0 and 1 fill the rollout ranks, and process 2 only sends."""

    def load(rank, group):
        plan = snapshot.plan(baseline, shards[rank], group)
        return plan.load([*rollouts, None][rank], shards[rank], rank if rank < 2 else None, group)

    return (ranks or Ranks()).each(3, load)


def the_error(results):
    assert all(isinstance(result, SnapshotError) for result in results), results
    [message] = set(map(str, results))
    return message


@pytest.mark.parametrize("size", [1, 2, 8])
def test_load_writes_every_element_in_place_and_zeroes_the_padding(moe, size):
    plan = snapshot.plan(moe.predict(size), moe.export)
    for rank, right in enumerate(sync(moe, size)):
        arrays = stale(right)
        plan.load(dict(arrays), moe.export, rank)
        assert exactly(arrays) == exactly(right)
    assert not arrays[EMBEDDING][-1].any()


def test_load_reads_a_checkpoint(moe):
    right = sync(moe, 2)[1]
    snapshot.plan(moe.predict(2), moe.checkpoint).load(rollout := stale(right), moe.checkpoint, 1)
    assert exactly(rollout) == exactly(right)


@pytest.mark.parametrize("held", ["as one tensor", "under one name"])
def test_aliases_are_filled_however_the_model_holds_them(moe, held):
    right = sync(moe, 1)[0]
    rollout = stale(right)
    rollout[ALIAS] = rollout[BIAS]
    if held == "under one name":
        del rollout[BIAS]
    snapshot.plan(moe.predict(1), moe.export).load(rollout, moe.export, 0)
    assert exactly(rollout) == exactly({key: right[key] for key in rollout})


@pytest.mark.parametrize("on_host", [True, False])
@pytest.mark.parametrize("form", ["bfloat16", "float32", "numpy", "wint8", "wint4", "block_wise_fp8"])
def test_paddle_tensors_are_written_in_place_on_the_host_and_as_on_a_device(moe, form, on_host, monkeypatch):
    right, trainer, settings = sync(moe, 2)[1], moe.export, {}
    if form == "float32":
        trainer = {name: array.astype(np.float32) for name, array in trainer.items()}
    elif form not in ("bfloat16", "numpy"):
        settings = {"quantization": form}
        right = in_integers(right, form) if "wint" in form else in_fp8(right, (128, 128))
    baseline, trainer = moe.predict(2, **settings), trainer if form == "numpy" else on_paddle(trainer)
    rollout = on_paddle(stale(right))
    addresses = [tensor.data_ptr() for tensor in rollout.values()]
    monkeypatch.setattr(PaddleTensor, "on_host", on_host)
    snapshot.plan(baseline, trainer, trainer_format="huggingface").load(rollout, trainer, 1)
    monkeypatch.undo()

    assert [tensor.data_ptr() for tensor in rollout.values()] == addresses
    if form == "block_wise_fp8":  # the reference divides by a scale where FastDeploy multiplies
        assert snapshot.check(baseline, moe.export, [in_fp8(sync(moe, 2)[0], (128, 128)), rollout], True).ok
    else:
        assert bytes_of(rollout) == {key: array.tobytes() for key, array in right.items()}


@pytest.mark.parametrize("on_host", [True, False])
def test_parameters_in_fused_buffers_are_read_and_written_at_their_offsets(moe, on_host, monkeypatch):
    def fused(arrays):
        narrow = {key: array for key, array in arrays.items() if array.itemsize == 2}
        runs = [np.ones(8, ml_dtypes.bfloat16), *(array.ravel() for array in narrow.values())]
        buffer, ends = on_paddle({"": np.concatenate(runs)})[""], np.cumsum(list(map(len, runs))).tolist()
        views = {key: buffer[ends[n] : ends[n + 1]].reshape(narrow[key].shape) for n, key in enumerate(narrow)}
        for view in views.values():
            view.stop_gradient = False
        return buffer, on_paddle(arrays) | views

    right = sync(moe, 2)[1]
    (buffer, rollout), trainer = fused(stale(right)), fused(moe.export)[1]
    monkeypatch.setattr(PaddleTensor, "on_host", on_host)
    snapshot.plan(moe.predict(2), trainer, trainer_format="huggingface").load(rollout, trainer, 1)
    assert buffer.numpy().tobytes() == fused(right)[0].numpy().tobytes()


@pytest.mark.parametrize("on_host", [True, False])
def test_a_paddle_scalar_and_a_scaled_slice_are_written(on_host, monkeypatch):
    scalar, matrix = paddle.zeros([], "float32"), paddle.zeros([2, 3], "bfloat16")
    monkeypatch.setattr(PaddleTensor, "on_host", on_host)
    wrap(scalar).write((), wrap(paddle.full([], 5, "bfloat16")))
    source = wrap(paddle.to_tensor([[1.0, 2, 3], [4, 6, 8], [10, 12, 14]])).view(((1, 3), (1, 3)))
    wrap(matrix).write(((0, 2), (1, 3)), source, transpose=True, scale=0.5)
    assert (float(scalar), matrix.astype("float32").tolist()) == (5, [[0, 3, 6], [0, 4, 7]])


@pytest.mark.parametrize("held", [dict, on_paddle])
def test_a_model_whose_state_dict_gives_copies_is_refused_and_one_that_gives_views_is_filled(moe, held):
    right, plan = sync(moe, 1)[0], snapshot.plan(moe.predict(1), moe.export)
    tensors = held(stale(right))
    copying = SimpleNamespace(state_dict=lambda: tensors | {NORM: held(stale(right))[NORM]})
    with pytest.raises(SnapshotError, match=f"gives a copy of {NORM}"):
        plan.load(copying, moe.export, 0)
    viewing = SimpleNamespace(state_dict=lambda: {key: tensor[:] for key, tensor in tensors.items()})
    plan.load(viewing, moe.export, 0)
    assert exactly({key: wrap(tensor).read() for key, tensor in tensors.items()}) == exactly(right)


def read_only(array):
    array.flags.writeable = False
    return array


def restrided(array, strides):
    return np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes, np.uint8), strides=strides)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda rollout: rollout.pop(OUTPUT), f"it has no {OUTPUT}"),
        (lambda rollout: rollout.update(extra=np.ones(2)), "such as extra"),
        (lambda rollout: rollout.update({DOWNS: rollout[DOWNS][:2]}), f"its {DOWNS} is bfloat16 [2, "),
        (lambda rollout: rollout.update({NORM: rollout[NORM].astype(np.float16)}), "is float16 [64], and not bfloat16"),
        (lambda rollout: read_only(rollout[NORM]), f"its {NORM} cannot be written"),
        (lambda rollout: rollout.update({NORM: rollout["model.layers.0.input_layernorm.weight"]}), "share memory"),
        (lambda rollout: rollout.update({NORM: rollout[EMBEDDING][1]}), f"{EMBEDDING} and {NORM} share memory"),
        (lambda rollout: rollout.update({NORM: restrided(rollout[NORM], [0])}), "its elements overlap"),
        (lambda rollout: rollout.update({OUTPUT: restrided(rollout[OUTPUT], [126, 2])}), "its elements overlap"),
    ],
)
def test_no_rank_writes_if_one_has_the_wrong_rollout_model(moe, spoil, words):
    rollouts = list(map(stale, sync(moe, 2)))
    spoil(rollouts[1])
    before = list(map(exactly, rollouts))
    message = the_error(load_from_three(moe.predict(2), by_rows(moe.export, 3), rollouts))
    assert message.startswith("rank 1: nothing was written") and words in message
    assert list(map(exactly, rollouts)) == before


@pytest.mark.parametrize("held", [dict, on_paddle])
def test_slices_of_one_buffer_are_refused_only_if_they_overlap(moe, held):
    right, other = sync(moe, 1)[0], "model.layers.0.input_layernorm.weight"
    plan, buffer = snapshot.plan(moe.predict(1), moe.export), held({"": np.zeros(128, ml_dtypes.bfloat16)})[""]
    with pytest.raises(SnapshotError, match="share memory"):
        plan.load(held(stale(right)) | {NORM: buffer[:64], other: buffer[63:127]}, moe.export, 0)
    plan.load(held(stale(right)) | {NORM: buffer[::2], other: buffer[1::2]}, moe.export, 0)
    assert wrap(buffer).read().tobytes() == np.stack([right[NORM], right[other]], 1).tobytes()


def test_a_trainer_may_hold_views_of_the_rollout_model_that_the_load_leaves_as_they_are(moe):
    right = sync(moe, 1)[0]
    rollout = stale(right) | {key: right[key].copy() for key in (NORM, OUTPUT)}
    trainer = moe.export | {NORM: rollout[NORM][:], OUTPUT: rollout[OUTPUT].T}
    snapshot.plan(moe.predict(1), trainer).load(rollout, trainer, 0)
    assert exactly(rollout) == exactly(right)


@pytest.mark.parametrize("held", [dict, on_paddle])
def test_reversed_and_stepped_views_are_written(moe, held):
    right = sync(moe, 1)[0]
    wide = held({OUTPUT: np.zeros((128, 127), ml_dtypes.bfloat16)})[OUTPUT]
    rollout = held(stale(right)) | {OUTPUT: wide[::-1, ::2]}
    snapshot.plan(moe.predict(1), moe.export).load(rollout, moe.export, 0)
    assert wrap(wide).read()[::-1, ::2].tobytes() == right[OUTPUT].tobytes()


@pytest.mark.parametrize("is_in_place", [True, False])
def test_a_shard_may_be_a_view_of_the_slice_that_it_fills_and_of_no_other(moe, is_in_place):
    right, shards = sync(moe, 1)[0], by_rows(moe.export, 2)
    rollouts = [stale(right), stale(right)]
    for rank in (0, 1):
        half = np.split(rollouts[rank][NORM], 2)[rank if is_in_place else 1 - rank]
        half[:] = shards[rank][NORM].local_tensor
        shards[rank][NORM].local_tensor = half
    baseline = moe.predict(1)

    def load(rank, group):
        snapshot.plan(baseline, shards[rank], group).load(rollouts[rank], shards[rank], 0, group)

    results = Ranks().each(2, load)
    if is_in_place:
        assert results == [None, None]
        assert list(map(exactly, rollouts)) == [exactly(right)] * 2
    else:
        assert "shares memory with the trainer's" in the_error(results)
    assert np.concatenate([one[NORM].local_tensor for one in shards]).tobytes() == right[NORM].tobytes()


@pytest.mark.parametrize("change", ["transposed", "merged", "another tensor"])
def test_a_load_that_would_change_the_trainer_is_refused(moe, change):
    rollout, trainer = stale(sync(moe, 1)[0]), {name: array.copy() for name, array in moe.export.items()}
    rollout[OUTPUT] = trainer[OUTPUT].T
    if change == "transposed":
        rollout[OUTPUT] = trainer[OUTPUT].reshape(rollout[OUTPUT].shape)
    elif change == "merged":
        module = OUTPUT.removesuffix(".weight")
        trainer |= {f"{module}.lora_A.weight": np.ones((2, 128)), f"{module}.lora_B.weight": np.ones((64, 2))}
    else:
        rollout[NORM] = trainer["model.layers.0.input_layernorm.weight"]
    before, plan = exactly(trainer), snapshot.plan(moe.predict(1), trainer, settings={"trainer": {"lora_scaling": 2}})
    with pytest.raises(SnapshotError, match="shares memory with the trainer's"):
        plan.load(rollout, trainer, 0)
    assert exactly(trainer) == before


@pytest.mark.parametrize("call", ["load", "check"])
def test_a_full_state_dict_may_be_on_rank_0_alone(moe, call):
    """As torch's `get_model_state_dict` gives it with `full_state_dict` and `cpu_offload`."""
    baseline, right, shards = moe.predict(2), sync(moe, 2), [moe.export, {}, {}]
    if call == "load":
        rollouts = list(map(stale, right))
        assert load_from_three(baseline, shards, rollouts) == [None] * 3
        assert list(map(exactly, rollouts)) == list(map(exactly, right))
    else:
        reports = Ranks().each(
            2, lambda rank, group: snapshot.assert_synced(right[rank], shards[rank], baseline, group)
        )
        assert [report.ok for report in reports] == [True, True]
    assert "the trainer is empty" in the_error(load_from_three(baseline, [{}] * 3, right))


@pytest.mark.parametrize("nothing", [None, {}, {"linear._extra_state": None}])
def test_a_trainer_on_rank_0_alone_is_compared_with_an_engines_checksums(moe, nothing):
    baseline, right = moe.predict(1), sync(moe, 1)[0]

    def guard(rollout, trainers):
        of_rollout = [snapshot.checksums(rollout, baseline, side="rollout", rank=0)]
        return Ranks().call([of_rollout] * 2, trainers, baseline)

    assert guard(right, [moe.export, nothing]).ok
    assert isinstance(guard(changed(right, NORM, 3), [moe.export, nothing]), snapshot.MismatchError)
    assert "no checksums of the trainer" in str(guard(right, [nothing, nothing]))


def in_float32(tensors):
    return {name: array.astype(np.float32) for name, array in tensors.items()}


@pytest.mark.parametrize("quantization", [None, "wint8"])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda trainer: changed(trainer, LAST_EXPERT, np.nan), f"{LAST_EXPERT} contains NaN"),
        (lambda trainer: changed(trainer, NORM, -np.inf), f"{NORM} contains NaN or infinity"),
        (lambda trainer: changed(in_float32(trainer), LAST_EXPERT, 3.4e38), "overflow bfloat16"),
        (lambda trainer: {name: one for name, one in trainer.items() if name != LAST_EXPERT}, "missing-in-trainer"),
        (lambda trainer: trainer | {"model.layers.1.extra.weight": np.ones((3, 3))}, "left-behind"),
        (lambda trainer: trainer | {NORM: trainer[NORM][:60]}, "shape-mismatch"),
        (lambda trainer: {name: np.zeros_like(one) for name, one in trainer.items()}, "all zeros"),
    ],
)
def test_no_rank_writes_if_the_trainer_has_gone_wrong_since_the_plan(moe, spoil, words, quantization):
    baseline, right = moe.predict(2, quantization=quantization), sync(moe, 2)
    rollouts = [stale(in_integers(one, quantization) if quantization else one) for one in right]
    before, first, later = list(map(exactly, rollouts)), by_rows(moe.export, 3), by_rows(spoil(moe.export), 3)

    def load(rank, group):
        plan = snapshot.plan(baseline, first[rank], group)
        plan.load([*rollouts, None][rank], later[rank], rank if rank < 2 else None, group)

    assert words in the_error(Ranks().each(3, load))
    assert list(map(exactly, rollouts)) == before


def test_a_missing_shard_or_no_rollout_model_is_an_error(moe):
    baseline, shards = moe.predict(2), by_rows(moe.export, 3)
    assert "is incomplete" in the_error(load_from_three(baseline, [*shards[:2], None], list(map(stale, sync(moe, 2)))))

    def load_nothing(rank, group):
        snapshot.plan(baseline, shards[rank], group).load(None, shards[rank], None, group)

    assert "nothing was loaded" in the_error(Ranks().each(3, load_nothing))


def test_buckets_are_bounded_and_values_travel_only_in_them(moe, monkeypatch):
    monkeypatch.setattr(transfer, "BUCKET_BYTES", 6_000)  # less than most tensors
    right, ranks = sync(moe, 2), Ranks()
    rollouts = list(map(stale, right))
    assert load_from_three(moe.predict(2), by_rows(moe.export, 3), rollouts, ranks) == [None] * 3
    assert list(map(exactly, rollouts)) == list(map(exactly, right))
    assert 3_000 < max(ranks.buckets) <= 6_000
    assert sum(ranks.gathered) < sum(array.nbytes for array in moe.export.values()) / 4


def test_the_plan_is_made_once_and_again_only_when_a_layout_changes(moe):
    baseline, right = moe.predict(1), sync(moe, 1)[0]
    steps = [by_rows(tensors, 2) for tensors in (moe.export, changed(moe.export, NORM, 3), in_float32(moe.export))]
    counts, last_values = [], []

    def train(rank, group):
        plan, rollout = snapshot.plan(baseline, steps[0][rank], group), stale(right)
        for shards in (*steps, steps[2]):
            plan.load(rollout, shards[rank], 0, group)
            applied = dict(plan.apply(shards[rank], 0, group))
            if rank == 0:
                counts.append(planner.call_count)
                last_values.append((rollout[NORM][-1], applied[NORM][-1]))

    with mock.patch.object(plan_workflow, "plan_for", wraps=plan_workflow.plan_for) as planner:
        assert Ranks().each(2, train) == [None, None]
    assert counts == [2, 2, 4, 4]  # one for each of the two threads
    assert last_values == [(value, value) for value in (right[NORM][-1], 3, right[NORM][-1], right[NORM][-1])]


def test_adapters_are_merged_across_shards(moe, small_buckets):
    module, random = OUTPUT.removesuffix(".weight"), np.random.default_rng(0)
    a, b = (random.integers(-2, 3, shape).astype(np.float32) / 8 for shape in ((2, 128), (64, 2)))
    trainer = moe.export | {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    merged = moe.export | {OUTPUT: (moe.export[OUTPUT].astype(np.float32) + 2 * b @ a).astype(ml_dtypes.bfloat16)}
    right, shards = sync(SimpleNamespace(export=merged, config=moe.config), 2), by_rows(trainer, 3)
    baseline, rollouts = moe.predict(2), list(map(stale, right))

    def load(rank, group):
        plan = snapshot.plan(baseline, shards[rank], group, settings={"trainer": {"lora_scaling": 2}})
        plan.load([*rollouts, None][rank], shards[rank], rank if rank < 2 else None, group)

    assert Ranks().each(3, load) == [None] * 3
    assert list(map(exactly, rollouts)) == list(map(exactly, right))


class FailingMemory(ThreadRank):
    """It runs out of memory at its nth bucket."""

    def __init__(self, group, nth):
        super().__init__(group.ranks, group.rank)
        self.left = nth

    def new_bucket(self, size):
        self.left -= 1
        if self.left == 0:
            raise MemoryError("no room for a bucket")
        return super().new_bucket(size)


@pytest.mark.parametrize("call", ["load", "apply"])
@pytest.mark.parametrize("failing", [0, 2])
def test_all_ranks_raise_at_whichever_bucket_one_fails(moe, call, failing, monkeypatch):
    monkeypatch.setattr(transfer, "BUCKET_BYTES", 450_000)
    baseline, shards, rollouts = moe.predict(2), by_rows(moe.export, 3), [*map(stale, sync(moe, 2)), None]
    ranks = Ranks()
    plans = ranks.each(3, lambda rank, group: snapshot.plan(baseline, shards[rank], group))

    def send(rank, group, nth):
        group, filled = FailingMemory(group, nth if rank == failing else 0), rank if rank < 2 else None
        if call == "load":
            return plans[rank].load(rollouts[rank], shards[rank], filled, group)
        dict(plans[rank].apply(shards[rank], filled, group))

    assert ranks.each(3, lambda rank, group: send(rank, group, 0)) == [None] * 3
    buckets = len(ranks.buckets) // 3
    assert buckets >= 4
    for nth in range(1, buckets + 1):
        message = the_error(ranks.each(3, lambda rank, group, nth=nth: send(rank, group, nth)))
        assert message.startswith(f"rank {failing}: ") and "no room for a bucket" in message


@pytest.mark.parametrize("taken", [0, 1, 21])
@pytest.mark.parametrize("how", ["dropped", "closed"])
def test_the_others_raise_if_a_rank_abandons_apply_and_the_next_call_works(moe, taken, how, small_buckets):
    baseline, shards, right = moe.predict(2), by_rows(moe.export, 3), sync(moe, 2)
    errors = {}

    def apply(rank, group):
        plan, filled = snapshot.plan(baseline, shards[rank], group), rank if rank < 2 else None
        if rank == 1:
            pairs = plan.apply(shards[rank], filled, group)
            for _ in range(taken):
                next(pairs)
            if how == "closed":
                pairs.close()
            else:
                del pairs
        else:
            with pytest.raises(SnapshotError) as raised:
                dict(plan.apply(shards[rank], filled, group))
            errors[rank] = str(raised.value)
        return exactly(dict(plan.apply(shards[rank], filled, group)))

    assert Ranks().each(3, apply) == [*map(exactly, right), {}]
    assert errors == dict.fromkeys((0, 2), "rank 1: it stopped before it had taken all of its tensors")


def test_apply_raises_a_fault_of_one_rank_on_all_before_it_hands_out_a_tensor(moe):
    baseline, shards = moe.predict(2), by_rows(moe.export, 2)
    shards[1] = by_rows({name: np.zeros_like(array) for name, array in moe.export.items()}, 2)[1]

    def start(rank, group):
        return snapshot.plan(baseline, shards[rank], group).apply(shards[rank], rank, group)

    assert "rank 1: the trainer's weights" in the_error(Ranks().each(2, start))


def test_ranks_that_are_out_of_step_raise_and_do_not_hang(moe):
    """Only the rank whose baseline ties the head has to compare the head with the embedding."""

    class Tied:
        def state_dict(self):
            return dict.fromkeys(("embedding", "head"), trainer["a"])

        def get_name_mappings_to_training(self, trainer_degree=None):
            return {"embedding": "a", "head": "b"}

    trainer = {"a": np.ones((2, 3)), "b": np.ones((2, 3))}
    baselines = [snapshot.capture(Tied()), moe.predict(1)]
    results = Ranks().each(2, lambda rank, group: snapshot.plan(baselines[rank], trainer, group))
    assert "all must make the same call" in the_error(results)


def test_a_dict_gathered_from_the_plans_own_tensor_parallel_trainer_is_refused(moe):
    parts = [trainer_rank(moe.export, 2, rank) for rank in (0, 1)]
    gathered, shards = {}, [{}, {}]
    for name, (array, axis) in parts[0].items():
        gathered[name] = array if axis is None else np.concatenate([part[name][0] for part in parts], axis)
        for rank in (0, 1):
            offset = [rank * length if n == axis else 0 for n, length in enumerate(array.shape)]
            shape = gathered[name].shape
            shards[rank][name] = SimpleNamespace(
                local_tensor=parts[rank][name][0], global_shape=shape, global_offset=offset
            )
    baseline = moe.predict(1)
    plan = Ranks().each(2, lambda rank, group: snapshot.plan(baseline, shards[rank], group))[0]
    with pytest.raises(SnapshotError, match="fused_shards"):
        plan.apply(gathered, 0)
