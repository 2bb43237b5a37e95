"""What a diff tells the sender to do."""

import json
from pathlib import Path

import numpy as np
import pytest

import snapshot
from snapshot.core.copies import full_box
from snapshot.core.manifest import Manifest, Parameter, Recipe, View, names_in
from snapshot.core.settings import Settings
from snapshot.core.trace import Trace, Write
from snapshot.report.reports import DiffReport, render
from snapshot.workflows.gate import compare_capture
from snapshot.workflows.sources import open_source
from support import ROOT, manifest_of, view

ROUTER = "model.layers.1.mlp.gate.weight"
STACK = "model.layers.1.mlp.experts.down_proj_weight"
NORM, LAYER_NORM = "model.norm.weight", "model.layers.0.input_layernorm.weight"
ROUTER_OUT_IN = {"layout": [{"keys": "mlp.gate", "orientation": "out_in"}]}


@pytest.fixture(scope="module")
def predict(tmp_path_factory):
    def predicted(size=2, config=None, **settings):
        folder = tmp_path_factory.mktemp("model")
        tiny = json.loads((ROOT / "examples/tiny-moe/config.json").read_text())
        # The shared experts' down_proj is square on two ranks.
        (folder / "config.json").write_text(json.dumps(tiny | {"vocab_size": 128} | (config or {})))
        return snapshot.capture_path(folder, "predict", size, **settings)

    return predicted


@pytest.fixture(scope="module")
def old(predict):
    return predict()


@pytest.fixture(scope="module")
def trainer(predict):
    """Random tensors of three layers, as PaddleFormers holds them."""
    whole, random, tensors = predict(1, {"num_hidden_layers": 3}), np.random.default_rng(0), {}
    for key, names in whole.mapping.items():
        if key in whole.parameters:
            shape = whole.parameters[key].shape[not isinstance(names, str) :]
            shape = shape[::-1] if key.startswith("lm_head") or key.endswith("mlp.gate.weight") else shape
            tensors |= {name: random.standard_normal(shape, np.float32) for name in names_in(names)}
    return tensors


def edited(manifest, key, to=None, names=None, **fields):
    parameters, mapping = dict(manifest.parameters), dict(manifest.mapping)
    parameter, own = parameters.pop(key), mapping.pop(key)
    parameters[to or key], mapping[to or key] = parameter._replace(**fields), names or own
    return Manifest(
        [View(parameters, mapping)] * len(manifest.views), manifest.holds, manifest.provenance, manifest.recipe
    )


def turned(manifest):
    return edited(manifest, ROUTER, shape=manifest.parameters[ROUTER].shape[::-1])


def said(old, new, **options):
    lines = str(snapshot.diff(old, new, **options)).splitlines()
    to_do = [line.removeprefix("to do").strip() for line in lines if line.startswith("to do")]
    return [line for line in to_do if not line[0].isupper()]  # without the general remedy for a kind of change


def steps(old, new, **options):
    return json.loads(render(snapshot.diff(old, new, **options), "json"))["comparisons"][0]["advice"]


def known(kind, keys):
    return {"known": [{"kind": kind, "keys": keys, "reason": "intended"}]}


def sent(manifest, trainer, settings=None):
    """What a sender that is right for the manifest gives rank 1."""
    layers = range(manifest.recipe.config["num_hidden_layers"], 3)
    own = {name: tensor for name, tensor in trainer.items() if not any(f"layers.{n}." in name for n in layers)}
    declared = {"known": [{"kind": kind, "keys": "**", "reason": "a test"} for kind in ("expert-order", "left-behind")]}
    plan = snapshot.plan(manifest, own, settings=declared | (settings or {}), trainer_format="paddleformers")
    return {key: (array.shape, array.dtype, array.tobytes()) for key, array in plan.apply(own, 1)}


UPGRADES = {
    "four ranks": lambda predict, old: (old, predict(4)),
    "replicated KV heads": lambda predict, old: (predict(4), predict(8)),
    "expert parallelism": lambda predict, old: (old, predict(enable_expert_parallel=True)),
    "more expert parallelism": lambda predict, old: (
        predict(enable_expert_parallel=True),
        predict(enable_expert_parallel=True, data_parallel_size=2),
    ),
    "quantized": lambda predict, old: (old, predict(quantization="wint8")),
    "no longer quantized": lambda predict, old: (predict(quantization="wint8"), old),
    "fewer bits": lambda predict, old: (predict(quantization="wint8"), predict(quantization="wint4")),
    "a float32 head": lambda predict, old: (old, predict(lm_head_fp32=True)),
    "a layer more": lambda predict, old: (old, predict(config={"num_hidden_layers": 3})),
    "a layer less": lambda predict, old: (predict(config={"num_hidden_layers": 3}), old),
    "a transposed router": lambda predict, old: (old, turned(old)),
    "another source": lambda predict, old: (old, edited(old, NORM, names=LAYER_NORM)),
    "renamed and retyped": lambda predict, old: (old, edited(old, NORM, to="model.last.weight", dtype="float32")),
    "quantized experts in another order": lambda predict, old: (
        (quantized := predict(quantization="wint8")),
        edited(quantized, STACK, names=old.mapping[STACK][::-1]),
    ),
}


@pytest.mark.parametrize("upgrade", UPGRADES)
def test_the_old_sender_is_wrong_on_exactly_the_keys_that_the_advice_names(upgrade, predict, old, trainer):
    before, after = UPGRADES[upgrade](predict, old)
    stale, right = sent(before, trainer), sent(after, trainer, ROUTER_OUT_IN if "router" in upgrade else None)
    wrong = {key for key in stale.keys() | right.keys() if stale.get(key) != right.get(key)}
    advice = steps(before, after)
    assert wrong == {key for step in advice for key in (*step["keys"], *step.get("old_keys", ()))} != set()
    assert "unknown" not in {step["action"] for step in advice}


def test_transposing_depends_on_the_trainer(old):
    # PaddleFormers holds GLM's router as [out, in], so it had to be transposed.
    assert said(old, turned(old))[0] == f"stop transposing {ROUTER}"
    assert said(turned(old), old)[0] == f"transpose {ROUTER}"
    assert said(old, turned(old), settings={"trainer": {"router_orientation": "in_out"}})[0] == f"transpose {ROUTER}"


def test_a_square_matrix_that_turns_with_its_class_is_named_though_it_shows_no_change(old):
    new = old
    for key, parameter in old.parameters.items():
        if key.endswith("proj.weight"):
            new = edited(new, key, shape=parameter.shape[::-1])
    square = "model.layers.1.mlp.shared_experts.down_proj.weight"
    assert old.parameters[square] == new.parameters[square]
    assert square in steps(old, new)[0]["keys"]


def test_the_words_for_ranks_and_quantization(predict, old):
    lines = said(old, predict(4))
    assert lines[0] == "send to 4 ranks, and no longer to 2"
    assert lines[1].startswith("split these over 4 ranks, and no longer 2: lm_head.linear.weight, ")
    assert "no longer regroup qkv into three blocks, for " in lines[4]  # each rank now has one KV head
    verbs = [line.split()[0] for line in said(old, predict(quantization="wint8"))]
    assert verbs[:3] == ["transpose", "quantize", "send"]


def plain(tensors, mapping=None, **options):
    return manifest_of(view(tensors, mapping), **options)


def tied(**mapping):
    return plain({"a": [2], "b": Parameter((2,), "bfloat16", same_as="a")}, mapping or None)


PARTS = plain({"l.gate_proj.w": [2, 2], "l.up_proj.w": [2, 2]})
FUSED = plain({"l.up_gate_proj.w": [2, 4]})
ONE, TWO = plain({"a": [2]}), plain({"a": [2], "b": [2]})
UNDESCRIBED = "the architecture is unknown, and no [[tool.snapshot.layout]] entry describes the tensor"


@pytest.mark.parametrize(
    ("before", "after", "lines"),
    [
        (TWO, ONE, ["stop sending b"]),
        (
            ONE,
            plain({"a": [2], "b": [2]}, {"a": "a", "b": "t.b"}),
            ["send b from t.b", f"cannot say whether b needs converting: {UNDESCRIBED}"],
        ),
        (ONE, plain({"a": [2], "b": [2]}, {"a": "a"}), ["cannot say what fills b: the mapping gives no training name"]),
        (ONE, plain({"a": [2]}, {"a": "t"}), ["take a from t, and no longer from a"]),
        (
            plain({"s": [2]}, {"s": ("e.0", "e.1")}),
            plain({"s": [2]}, {"s": ("e.1", "e.0")}),
            ["stack s in the new order"],
        ),
        (ONE, plain({"a": Parameter((2,), "float32")}), ["cast a to float32, and no longer to bfloat16"]),
        (ONE, plain({"a": Parameter((2,), "int8")}), ["cannot say how to quantize a to int8: the layout is not known"]),
        (ONE, plain({"a": [3]}), [f"cannot say how to lay out a: {UNDESCRIBED}"]),
        (
            plain({"a": [2, 3]}),
            plain({"a": [3, 2]}),
            [f"cannot say whether to transpose a, whose last two axes were swapped: {UNDESCRIBED}"],
        ),
        (tied(), TWO, ["send {a,b} separately: no other key fills the tensor any more"]),
        (TWO, tied(), [f"send {x} the same values as {y}: they are one tensor" for x, y in ("ab", "ba")]),
        (manifest_of(TWO.union, TWO.union), manifest_of(TWO.union, ONE.union), ["send b to rank 0, and to no other"]),
        (
            plain({"x.gate_weight": [2]}, {"x.gate_weight": "t"}, holds=["mapping"]),
            plain({"x.gate.weight": [2]}, {"x.gate.weight": "t"}, holds=["mapping"]),
            ["send x.gate_weight as x.gate.weight"],
        ),
        (
            plain({"a": [2]}, holds=["mapping"]),
            plain({"a": [2], "b": [2]}, holds=["mapping"]),
            [
                "send b from the same name in the trainer",
                "cannot say whether b needs converting: one side records no shapes",
            ],
        ),
        (plain({"a": [2]}, {}, holds=["shapes"]), plain({"a": [3]}, {}, holds=["shapes"]), []),
        (ONE, ONE, []),
    ],
)
def test_each_kind_without_a_description(before, after, lines):
    assert said(before, after) == lines


def test_a_merge_and_a_split():
    assert said(PARTS, FUSED)[:2] == [
        "stop sending l.{gate,up}_proj.w",
        "send l.up_gate_proj.w from the same name in the trainer",
    ]
    assert said(FUSED, PARTS)[:2] == [
        "stop sending l.up_gate_proj.w",
        "send l.{gate,up}_proj.w from the same name in the trainer",
    ]


def test_another_config_is_for_the_trainer_to_share(predict, old):
    (step,) = steps(old, predict(config={"intermediate_size": 512}))
    assert step["keys"] == ["model.layers.0.mlp.down_proj.weight", "model.layers.0.mlp.up_gate_proj.weight"]
    assert (step["action"], "the trainer must change" in step["lines"][0]) == ("unknown", True)


@pytest.mark.parametrize("recipe", [Recipe({"architectures": ["Glm4MoeForCausalLM"]}, {}), Recipe({}, {})])
def test_a_recipe_that_describes_nothing_keeps_the_verdict(recipe):
    sides = ONE.with_recipe(recipe), plain({"a": [3]}, recipe=recipe)
    assert snapshot.diff(*sides).exit_code == 1
    assert said(*sides) == [f"cannot say how to lay out a: {UNDESCRIBED}"]


@pytest.mark.parametrize(("rewrite", "was"), [("qwen2", "qwen2.w"), ("", "w")])
def test_an_obsolete_rewrite(rewrite, was):
    settings = {
        "trainer": {"rewrites": [{"mapping": rewrite, "trainer": "model"}, {"mapping": "idle", "trainer": "x"}]}
    }
    before, after = plain({"a": [2]}, {"a": was}), plain({"a": [2]}, {"a": "model.w"})
    assert said(before, after, settings=settings) == [
        f'drop the rewrite {{ mapping = "{rewrite}", trainer = "model" }}: it is obsolete',
        "keep the source of a: only the mapping's name for it changed",
    ]
    assert said(before, plain({"a": [3]}, {"a": was}), settings=settings)[0].startswith("cannot say how")


def test_an_obsolete_layout(old):
    obsolete = "drop the [[tool.snapshot.layout]] entry for mlp.gate: it is obsolete"
    assert said(turned(old), old, settings=ROUTER_OUT_IN)[:2] == [f"transpose {ROUTER}", obsolete]
    assert obsolete in said(turned(old), edited(old, ROUTER, to="router", dtype="float16"), settings=ROUTER_OUT_IN)
    assert obsolete not in said(old, turned(old), settings=ROUTER_OUT_IN)


def test_a_declared_difference_needs_no_advice(old):
    new = edited(turned(old), ROUTER, dtype="float16")
    assert [step["action"] for step in steps(old, new)] == ["convert", "cast", "note"]
    assert [step["action"] for step in steps(old, new, settings=known("retyped", "mlp.gate"))] == ["convert", "note"]
    assert [step["action"] for step in steps(old, new, settings=known("reshaped", "mlp.gate"))] == ["cast"]


def test_a_change_that_passes_but_strands_files(old):
    def strands(new, **options):
        report = snapshot.diff(old, new, **options)
        return report.ok, "model_state.tp*.pdparams" in str(report)

    renamed = edited(old, NORM, to="model.last.weight")
    assert strands(renamed, fail_on="breaking") == (True, True)
    assert said(old, renamed) == []
    assert strands(turned(old), settings=known("reshaped", "mlp.gate")) == (True, True)
    assert strands(edited(old, NORM, names="norm"), settings=known("remapped", "norm")) == (True, False)
    assert strands(old, fail_on="breaking") == (True, False)


def traced(**sources):
    fed = {name: Parameter((2, 2), "bfloat16") for name, _ in sources.values()}
    box = full_box((2, 2))
    writes = {key: (Write((name,), box, box, transpose),) for key, (name, transpose) in sources.items()}
    trace = Trace(fed, "trainer", writes)
    return manifest_of(
        View(dict.fromkeys(sources, Parameter((2, 2), "bfloat16")), trace.mapping(), trace), engine="vllm"
    )


def test_a_traced_loader_is_its_own_plan():
    lines = said(traced(a=("x", False)), traced(a=("x", True), b=("y", False)))
    assert lines[:2] == ["send b from y", "transpose a"]
    assert "load_weights" in lines[2]


@pytest.mark.parametrize("output_format", ["text", "markdown", "github", "junit"])
def test_every_format_and_the_guard_have_it(output_format):
    with pytest.raises(AssertionError, match="stop sending b"):
        snapshot.assert_matches(ONE, TWO)
    assert "stop sending b" in render(snapshot.diff(TWO, ONE), output_format)


def test_baselines_that_share_a_block_share_its_advice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root, comparisons = Path("baselines"), []
    for name in ("one", "two"):
        snapshot.accept(name, TWO, "first")
        comparisons.append(compare_capture(open_source(name, root), ONE, Settings()))
    assert str(DiffReport(comparisons)).count("to do     stop sending b\n") == 1


def test_a_long_list_is_cut_in_text_and_whole_in_json():
    keys = [f"{letter}.{letter}" for letter in "abcdefghijkl"]
    before, after = (plain(dict.fromkeys(keys, (2,)), {key: f"{root}.{key}" for key in keys}) for root in "xy")
    (step,) = steps(before, after)
    assert step["names"] == [f"y.{key}" for key in step["keys"]] == [f"y.{key}" for key in keys]
    assert [line.partition(",")[0] for line in step["lines"]] == ["take 12 keys from their training names"]


def test_a_rename_that_the_keys_contradict_is_not_advised():
    def side(q, k):
        return manifest_of(view({q: [2], k: [2]}, {q: "q", k: "k"}))

    report = snapshot.diff(side("a.q_norm.w", "a.k_norm.w"), side("p.a.k_norm.w", "p.a.q_norm.w"))
    assert [step.action for step in report.verdicts[0].comparison.advice] == ["unknown"]


def test_a_misspelt_format_gets_no_advice_for_another(predict, old):
    text = str(snapshot.diff(old, predict(quantization="wint8"), settings={"trainer": {"format": "hugginface"}}))
    assert "unknown trainer format 'hugginface'" in text
    assert "for a paddleformers trainer" not in text


def test_the_aliases_of_a_step_are_under_the_schemas_name_and_no_slot_is_left_in_the_text():
    keys = {f"{letter}.w": Parameter((2,), "bfloat16", same_as="a") for letter in "bcdefg"}
    sides = plain(dict.fromkeys(["a", *keys], (2,))), plain({"a": [2], **keys})
    (step,) = steps(*sides)
    schema = json.loads((ROOT / "snapshot/report/schema.json").read_text())
    assert step.keys() <= schema["$defs"]["step"]["properties"].keys()
    assert step["twins"][0] == list(keys)
    assert said(*sides)[0].startswith("send 7 keys the same values as their aliases")
