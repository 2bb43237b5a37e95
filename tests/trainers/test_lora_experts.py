"""LoRA on stacks of experts. PaddleFormers' names and its merge, W + A @ B * scaling, are read from its source."""

from types import SimpleNamespace

import numpy as np
import pytest
from rules.values.tiny_models import BFLOAT16
from synced.threads import Ranks
from traced.real_load import random_weights
from trainers.published import (
    EXPERTS,
    KV_HEADS,
    Published,
    converted,
    fused,
    in_out,
    make_plan,
    nested,
    renamed,
    stacked,
)
from trainers.test_lora import PEFT, assert_frozen, check, peft_adapter

import snapshot
from support import ROOT, keys_by_rule

NORM = "model.norm.weight"
DECLARED = {"settings": {"trainer": {"lora_scaling": 1.5, "lora_merged": False}}}


@pytest.fixture
def qwen(tmp_path):
    return Published("qwen3_moe", tmp_path)


def paddles_adapter(tensors):
    """On the stacks of a model that has a matrix for each expert; and its merged weights, in the same layout."""
    random, adapter, merged = np.random.default_rng(1), {}, dict(tensors)
    for name, stack in sorted(stacked(tensors, in_out=True).items()):
        if stack.ndim == 3:
            a = random.normal(0, 0.3, (EXPERTS, stack.shape[1], 2)).astype("float32")
            b = random.normal(0, 0.3, (EXPERTS, 2, stack.shape[2])).astype("float32")
            adapter |= {f"{name}_lora_A": a, f"{name}_lora_B": b}
            experts, _, module = name.rpartition(".")
            parts = ("gate", "up") if module == "gate_up_proj" else ("down",)
            for expert, matrix in enumerate((stack.astype("float64") + a @ b * 1.5).astype(BFLOAT16)):
                for part, values in zip(parts, np.split(matrix.T, len(parts)), strict=True):
                    merged[f"{experts}.{expert}.{part}_proj.weight"] = values
    return adapter, merged


def as_paddleformers(tensors):
    return fused(in_out(stacked(tensors, in_out=True)), KV_HEADS)


@pytest.mark.parametrize("layout", [dict, stacked, as_paddleformers, lambda one: fused(in_out(one), KV_HEADS)])
def test_paddleformers_stacked_adapter_over_any_base(qwen, layout):
    adapter, merged = paddles_adapter(qwen.tensors)
    config = {"r": 2, "lora_alpha": 3, "target_modules": [".*mlp.experts", ".*up_proj"]}
    options = {"adapter": qwen.save(adapter, "adapter", "np", lora_config=config)}
    assert check(qwen, layout(qwen.tensors), merged, **options).ok
    frozen = assert_frozen(check(qwen, layout(qwen.tensors), qwen.tensors, **options))
    assert len(frozen) == 4 and all(".experts." in key for key in frozen)

    first_stage = {name: array for name, array in adapter.items() if ".layers.0." in name}
    with pytest.raises(snapshot.SnapshotError, match=r"no adapter, such as model\.layers\.1\.mlp\.experts"):
        check(qwen, layout(qwen.tensors), merged, adapter=qwen.save(first_stage, "stage", "np", lora_config=config))


def test_a_live_layer_of_stacks_says_its_scaling_and_whether_it_is_merged(qwen):
    adapter, merged = paddles_adapter(qwen.tensors)
    layer = SimpleNamespace(gate_up_proj_lora_A=0, down_proj_lora_A=0, scaling=1.5, merged=False, disable_lora=False)
    state = as_paddleformers(qwen.tensors) | adapter
    layers = [(f"model.layers.{index}.mlp.experts", layer) for index in range(2)]
    live = SimpleNamespace(state_dict=lambda: state, named_sublayers=lambda: layers)
    assert check(qwen, live, merged).ok
    assert_frozen(check(qwen, live, qwen.tensors))
    layer.merged = True
    state |= as_paddleformers(merged)
    assert check(qwen, live, merged).ok


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda adapter: {name: array[:2] for name, array in adapter.items()}, "experts"),  # one rank's
        (  # on a stack that is [experts, out, in], as with using_sonic_moe
            lambda adapter: {
                name[:-1] + "BA"[name.endswith("B")]: array.swapaxes(1, 2) for name, array in adapter.items()
            },
            "needs .* to be",
        ),
        (lambda adapter: {name: np.concatenate(array) for name, array in adapter.items()}, "other than a matrix"),
    ],
)
@pytest.mark.parametrize("layout", [dict, as_paddleformers])
def test_what_the_source_leaves_open_is_refused(qwen, layout, change, cause):
    adapter, merged = paddles_adapter(qwen.tensors)
    with pytest.raises(snapshot.SnapshotError, match=cause):
        check(qwen, layout(qwen.tensors), merged, adapter=change(adapter), allow_partial=True, **DECLARED)


def test_an_adapter_on_each_expert_over_a_stacked_base(qwen):
    """As transformers 4 trained them, over a base that transformers 5 has loaded."""
    adapter, merged = peft_adapter(qwen)
    options = {"adapter": qwen.save(adapter, "adapter", adapter_config=PEFT)}
    assert check(qwen, stacked(qwen.tensors), merged, **options).ok
    name = "model.layers.1.mlp.experts.3.gate_proj.weight"
    assert len(assert_frozen(check(qwen, stacked(qwen.tensors), merged | {name: qwen.tensors[name]}, **options))) == 1


@pytest.mark.parametrize("layout", [dict, stacked])
def test_both_kinds_against_a_traced_loader(layout):
    manifest = snapshot.load(ROOT / "tests" / "project" / "format_2" / "glm.json")
    base = random_weights(manifest.traces[0].fed)
    for adapter, merged in (paddles_adapter(base), peft_adapter(SimpleNamespace(tensors=base), size=5)):
        for weights, code in ((merged, 0), (base, 1)):
            sent = converted(make_plan(manifest, weights))
            assert snapshot.check(manifest, layout(base), sent, True, adapter=adapter, **DECLARED).exit_code == code


def as_pefts(adapter):
    """The same numbers as peft's file has them, by `ParamWrapper.get_delta_weight`."""
    found = {}
    for name, array in adapter.items():
        experts, _, parameter = name.rpartition(".")
        wrapper = f"base_model.model.{experts}{'.base_layer' if 'gate_up' in parameter else ''}"
        if name.endswith("A"):
            found[f"{wrapper}.lora_A.weight"] = array.transpose(0, 2, 1).reshape(-1, array.shape[1])
        else:
            found[f"{wrapper}.lora_B.weight"] = array.transpose(2, 1, 0).reshape(array.shape[2], -1)
    return found


def sharded_by_rows(tensors, size, rank):
    """As FSDP splits every tensor, with the fields of Paddle's ShardedWeight."""
    import paddle  # noqa: F401 - if a rank's thread imports it first, the main thread is left in static mode

    shards = {}
    for name, array in tensors.items():
        rows = np.array_split(np.arange(len(array)), size)[rank]
        offset = [int(rows[0]), *[0] * (array.ndim - 1)]
        shards[name] = SimpleNamespace(local_tensor=array[rows], global_shape=list(array.shape), global_offset=offset)
    return shards


@pytest.mark.parametrize("naming", [dict, as_pefts])
def test_checksums_of_each_side_alone_tell_one_frozen_expert(qwen, naming):
    adapter, merged = paddles_adapter(qwen.tensors)
    manifest, name = qwen.manifest(), "model.layers.1.mlp.experts.1.down_proj.weight"
    trainer = snapshot.checksums(qwen.tensors | naming(adapter), manifest, "trainer", **DECLARED)

    def guard(weights):
        ranks = enumerate(qwen.sync(manifest, weights))
        sums = [snapshot.checksums(tensors, manifest, "rollout", rank, **DECLARED) for rank, tensors in ranks]
        return snapshot.assert_synced(sums, trainer, manifest, **DECLARED)

    assert guard(merged).ok
    with pytest.raises(snapshot.MismatchError, match="expert 1 on"):
        guard(merged | {name: qwen.tensors[name]})


@pytest.mark.parametrize("naming", [dict, as_pefts])
def test_stacks_and_their_adapters_on_several_ranks(qwen, naming):
    """With three ranks, an expert's rows of peft's A lie on two of them."""
    adapter, merged = paddles_adapter(qwen.tensors)
    manifest, state = qwen.manifest(), stacked(qwen.tensors) | naming(adapter)
    # Where ranks of Paddle's split the outputs of a fused B, each has its own gate and up. So one rank gets it whole.
    whole = {name: state.pop(name) for name in list(state) if "base_layer.lora_B" in name}
    trainers = [sharded_by_rows(state, 3, rank) | (whole if rank == 1 else {}) for rank in range(3)]
    report = Ranks().call([*qwen.sync(manifest, merged), None], trainers, manifest, **DECLARED)
    assert not isinstance(report, Exception), report
    name = "model.layers.1.mlp.experts.1.down_proj.weight"
    error = Ranks().call(
        [*qwen.sync(manifest, merged | {name: qwen.tensors[name]}), None], trainers, manifest, **DECLARED
    )
    assert keys_by_rule(error.report) == {"values-differ": {"model.layers.1.mlp.experts.down_proj_weight"}}
    assert "frozen base" in str(error) and "expert 1 on" in str(error)


def test_pefts_adapter_of_a_model_with_a_tower_over_its_published_stacks(tmp_path):
    """Qwen3-VL-MoE is published as [experts, in, out], and transformers turns that as it loads."""
    model = Published("qwen3_vl_moe", tmp_path)
    adapter, merged = paddles_adapter(model.tensors)
    config = PEFT | {"r": 2, "lora_alpha": 3, "target_parameters": ["gate_up_proj", "down_proj"]}
    options = {"adapter": model.save(as_pefts(nested(adapter)), "adapter", adapter_config=config)}
    base = model.save(nested(stacked(model.tensors, in_out=True)))
    assert check(model, base, merged, **options).ok
    assert len(assert_frozen(check(model, base, model.tensors, **options))) == 4


def test_a_rank_that_holds_the_adapter_and_none_of_its_base(qwen):
    adapter, merged = paddles_adapter(qwen.tensors)
    manifest, trainers = qwen.manifest(), [qwen.tensors, as_pefts(adapter) | {NORM: qwen.tensors[NORM]}]
    assert Ranks().call(qwen.sync(manifest, merged), trainers, manifest, **DECLARED).ok
    assert "frozen base" in str(Ranks().call(qwen.sync(manifest), trainers, manifest, **DECLARED))


def test_paddlefleets_grouped_experts(qwen):
    def grouped(tensors):
        rules = (
            (r"experts\.gate_up_proj", "grouped_gemm_experts.weight1"),
            (r"experts\.down_proj", "grouped_gemm_experts.weight2"),
        )
        return renamed(tensors, *rules)

    adapter, merged = paddles_adapter(qwen.tensors)
    paddlefleet = grouped(fused(in_out(stacked(qwen.tensors, in_out=True), routers=False), KV_HEADS))
    for trainer, options in ((paddlefleet | grouped(adapter), {}), (qwen.tensors, {"adapter": grouped(adapter)})):
        assert check(qwen, trainer, merged, **options, **DECLARED).ok
        assert len(assert_frozen(check(qwen, trainer, qwen.tensors, **options, **DECLARED))) == 4
