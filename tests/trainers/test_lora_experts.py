"""LoRA on stacks of experts. PaddleFormers' names and its merge, W + A @ B * scaling, are read from its source."""

from types import SimpleNamespace

import numpy as np
import pytest
from rules.values.tiny_models import BFLOAT16
from traced.real_load import random_weights
from trainers.published import EXPERTS, KV_HEADS, Published, converted, fused, in_out, make_plan, stacked
from trainers.test_lora import PEFT, assert_frozen, check, peft_adapter

import snapshot
from support import ROOT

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
