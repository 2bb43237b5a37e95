"""A manifest keeps working when FastDeploy moves on, and a model of no known family can be described."""

from dataclasses import replace

import numpy as np
import pytest
from rules.values.reference_sync import in_fp8, sync
from rules.values.tiny_models import compared

import snapshot
from snapshot.core.manifest import Manifest, View
from support import keys_by_rule

HEAD, ROUTER = "lm_head.linear.weight", "model.layers.1.mlp.gate.weight"


def renamed(manifest, sent, old, new, *, training_names=False):
    """Both with `old` replaced in every key, as a later FastDeploy might have it."""

    def move(table):
        return {key.replace(old, new): value for key, value in table.items()}

    mapping = move(manifest.mapping)
    if training_names:
        mapping = {key: name.replace(old, new) if isinstance(name, str) else name for key, name in mapping.items()}
    views = [View(move(manifest.parameters), mapping)] * len(manifest.views)
    return Manifest(views, manifest.holds, manifest.provenance, manifest.recipe), list(map(move, sent))


def turned(manifest, sent, keys):
    parameters = {
        key: one._replace(shape=one.shape[::-1]) if key in keys else one for key, one in manifest.parameters.items()
    }
    views = [View(parameters, manifest.mapping)] * len(manifest.views)
    sent = [tensors | {key: tensors[key].T for key in keys} for tensors in sent]
    return Manifest(views, manifest.holds, manifest.provenance, manifest.recipe), sent


def as_architecture(manifest, name):
    recipe = replace(manifest.recipe, config={**manifest.recipe.config, "architectures": [name]})
    return Manifest(manifest.views, manifest.holds, replace(manifest.provenance, engine="live"), recipe)


def check(manifest, tensors, sent, **settings):
    return snapshot.check(manifest, tensors, sent, values=True, settings=settings)


def assert_all_compared(report, sent):
    assert (report.ok, report.findings) == (True, []), str(report)
    assert compared(report) == len([key for key in sent[0] if "_scale" not in key])


@pytest.mark.parametrize(
    ("old", "new"), [("lm_head.linear", "lm_head.proj"), ("qkv_proj", "wqkv"), ("up_gate_proj_weight", "w13")]
)
def test_a_renamed_key_is_found_through_its_training_name(glm, old, new):
    manifest, sent = renamed(glm.predict(2), sync(glm, 2), old, new)
    assert_all_compared(check(manifest, glm.trainer, sent), sent)
    keys = {key for key in sent[0] if new in key}
    sent[1].update({key: sent[0][key] for key in keys})
    assert keys_by_rule(check(manifest, glm.trainer, sent)) == {"wrong-shard": keys}


def test_a_renamed_quantized_key_takes_its_scale_along(glm):
    sent = [in_fp8(tensors, (128, 128)) for tensors in sync(glm, 2)]
    manifest, sent = renamed(glm.predict(2, quantization="block_wise_fp8"), sent, "o_proj", "out")
    assert_all_compared(check(manifest, glm.trainer, sent), sent)


@pytest.mark.parametrize("key", [HEAD, ROUTER])
def test_one_class_of_matrix_that_is_turned_is_a_fault_until_it_is_declared(glm, key):
    """The one router is all of its class, and still no change of version."""
    manifest, sent = turned(glm.predict(2), sync(glm, 2), [key])
    (finding,) = snapshot.check(manifest, glm.trainer).findings
    assert (finding.rule, finding.keys) == ("shape-mismatch", (key,))
    assert 'orientation = "out_in" for these keys in [[tool.snapshot.layout]]' in finding.message
    assert_all_compared(check(manifest, glm.trainer, sent, layout=[{"keys": key, "orientation": "out_in"}]), sent)


GLM_BY_HAND = [
    {"keys": "embeddings", "kind": "embedding", "split": "inputs"},
    {"keys": "lm_head", "kind": "head", "split": "outputs"},
    {"keys": "*norm.weight", "kind": "plain", "split": "none"},
    {"keys": "qkv_proj.weight", "kind": "linear", "split": "outputs", "fused": "qkv"},
    {"keys": "qkv_proj.bias", "kind": "plain", "split": "outputs", "fused": "qkv"},
    {"keys": "up_gate_proj*", "kind": "linear", "split": "outputs", "fused": "gate_up"},
    {"keys": "down_proj*", "kind": "linear", "split": "inputs"},
    {"keys": "o_proj", "kind": "linear", "split": "inputs"},
    {"keys": "gate.weight", "kind": "router", "split": "none"},
    {"keys": "e_score_correction_bias", "kind": "plain", "split": "none"},
]


@pytest.mark.parametrize("size", [2, 8])
def test_an_unknown_architecture_by_family_or_by_key_patterns(glm, size):
    manifest, sent = as_architecture(glm.predict(size), "AcmeForCausalLM"), sync(glm, size)
    report = check(manifest, glm.trainer, sent)
    assert report.exit_code == 2
    assert ROUTER in keys_by_rule(report)["not-checked"]
    assert_all_compared(check(manifest, glm.trainer, sent, families={"AcmeForCausalLM": "Glm4MoeForCausalLM"}), sent)
    by_hand = {"layout": GLM_BY_HAND, "trainer": {"router_orientation": "out_in"}}
    assert_all_compared(check(manifest, glm.trainer, sent, **by_hand), sent)
    key = "model.layers.1.mlp.experts.up_gate_proj_weight"
    sent[0][key] = np.roll(sent[0][key], 16 // size, axis=-1)
    assert keys_by_rule(check(manifest, glm.trainer, sent, **by_hand)) == {"halves-swapped": {key}}


@pytest.mark.parametrize("size", [2, 8])
def test_a_quantized_qkv_declared_by_its_parts(glm, size):
    parts = [{"size": 32, "heads": 8}, {"size": 16, "heads": 4}, {"size": 16, "heads": 4}]
    layout = {"keys": "qkv_proj.weight", "kind": "linear", "split": "outputs", "quantization": "block_wise_fp8"}
    manifest = glm.predict(size, quantization="block_wise_fp8")
    sent = [in_fp8(tensors, (128, 128)) for tensors in sync(glm, size)]
    assert_all_compared(check(manifest, glm.trainer, sent, layout=[layout | {"parts": parts}]), sent)


def test_a_model_of_the_usual_modules_needs_no_declaration(qwen2):
    manifest, sent = renamed(qwen2.predict(2), sync(qwen2, 2), "qwen2.", "model.", training_names=True)
    rewrites = [{"mapping": "gate_up_fused_proj", "trainer": "up_gate_proj"}]
    report = check(as_architecture(manifest, "LlamaForCausalLM"), qwen2.trainer, sent, trainer={"rewrites": rewrites})
    assert_all_compared(report, sent)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({"keys": "gate.weight", "orientation": "out_in"}, "give its `kind` and its `split`"),
        ({"keys": "model.norm", "kind": "linear", "split": "none"}, r"not a linear tensor: its shape is \[32\]"),
        ({"keys": "o_proj", "kind": "linear", "split": "inputs", "fused": "qkv"}, 'split by its "outputs"'),
        ({"keys": "o_proj", "split": "rows"}, "split: must be one of"),
    ],
)
def test_a_declaration_that_cannot_apply(glm, layout, cause):
    with pytest.raises(snapshot.SnapshotError, match=cause):
        snapshot.check(as_architecture(glm.predict(2), "Acme"), glm.trainer, settings={"layout": [layout]})


def test_trainer_settings_can_be_scoped_to_baselines(qwen2, tmp_path):
    for name in ("qwen-a", "glm-a"):
        snapshot.accept(name, qwen2.predict(), "first", baselines_dir=tmp_path)
    tables = [
        {"rewrites": [{"mapping": "qwen2", "trainer": "model"}]},
        {"baselines": "qwen-*", "rewrites": [{"mapping": "gate_up_fused_proj", "trainer": "up_gate_proj"}]},
    ]
    codes = [
        snapshot.check(source, qwen2.trainer, baselines_dir=tmp_path, settings={"trainer": tables}).exit_code
        for source in ("qwen-a", "qwen-a@1", "glm-a", qwen2.predict())
    ]
    assert codes == [0, 0, 1, 1]


def test_a_square_matrix_follows_its_own_module(qwen2):
    sent = sync(qwen2, 1)
    manifest, sent = turned(qwen2.predict(), sent, [key for key in sent[0] if ".mlp." in key])
    assert_all_compared(check(manifest, qwen2.export, sent, trainer={"format": "auto"}), sent)


def test_ranks_that_are_fed_from_different_tensors(glm):
    manifest, key = glm.predict(2), "model.norm.weight"
    first, second = manifest.views
    other = View(second.parameters, {**second.mapping, key: "model.layers.0.input_layernorm.weight"})
    manifest = Manifest([first, other], manifest.holds, manifest.provenance, manifest.recipe)
    assert keys_by_rule(snapshot.plan(manifest, glm.export).report)["crossed-names"] == {key}
