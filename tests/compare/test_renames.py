"""What is paired as renamed, merged or split, and what must not be."""

from collections import Counter

import pytest
from upstream import upstream_baseline

import snapshot
from snapshot.core.manifest import Parameter
from support import changes_of, example, manifest_of, view

LAYERS = range(4)


def diff(old, new):
    return snapshot.diff(manifest_of(old), manifest_of(new))


def names_only(keys, mapping=None):
    return manifest_of(view(dict.fromkeys(keys, Parameter()), mapping), holds=["mapping"])


def layers(*patterns, shape=(4, 8)):
    return {f"model.layers.{n}.{pattern}": shape for n in LAYERS for pattern in patterns}


def kinds(report):
    return Counter(change.kind for change in report.changes)


def renames(report):
    return {change.old_keys[0]: change.new_keys[0] for change in report.changes if change.kind == "renamed"}


def rewritten(manifest, rewrite):
    """The manifest after a refactor. A key that mapped to itself still does; other training names stay."""
    parameters = {rewrite(key): value for key, value in manifest.parameters.items()}
    mapping = {rewrite(key): rewrite(key) if names == key else names for key, names in manifest.mapping.items()}
    return manifest_of(view(parameters, mapping), holds=manifest.holds)


def test_real_history_of_ernie_vl(tmp_path):
    before, after = (upstream_baseline(f"ernie-vl-{when}", tmp_path) for when in ("before", "after"))
    report = snapshot.diff(before, after)
    assert kinds(report) == {"merged": 27, "renamed": 1}
    assert kinds(snapshot.diff(after, before)) == {"split": 27, "renamed": 1}
    assert "ernie.layers.{1..27}.mlp.{image,text}_fused_moe.experts.gate_correction_bias" in str(report)
    assert len(str(report).splitlines()) < 20


def test_real_history_of_glm(tmp_path):
    report = snapshot.diff(upstream_baseline("glm-4.5-air", tmp_path), upstream_baseline("glm-4.5-air-mtp", tmp_path))
    assert kinds(report).keys() == {"added"}


REFACTORS = {
    "look-alike experts": [("_fused_moe.", "_moe.")],
    "separators": [("_proj_weight", "_proj.weight"), (".gate.weight", ".gate_weight")],
    "experts and routers": [("fused_moe.experts.", "fused_moe."), ("_proj_weight", "_proj.w"), (".gate.", ".router.")],
    "root": [("ernie.", "model.")],
    "root and attention": [("ernie.", "model.language_model."), ("self_attn.", "attention.")],
    "vision": [("vision_model.", "visual."), ("mlp.fc", "mlp.linear_fc")],
}


@pytest.mark.parametrize("source", ["text", "predicted"])
@pytest.mark.parametrize("refactor", REFACTORS)
def test_every_key_of_a_large_refactor_is_paired_on_one_screen(tmp_path, refactor, source):
    def rewrite(key):
        for old, new in REFACTORS[refactor]:
            key = key.replace(old, new)
        return key

    if source == "text":
        old = snapshot.load(upstream_baseline("ernie-vl-after", tmp_path))
    else:
        old = snapshot.capture_path(example("ernie-4.5-vl-28b-a3b"), "predict", quantization="wint8", enable_mm=True)
    expected = {key: rewrite(key) for key in {*old.parameters, *old.mapping} if rewrite(key) != key}
    report = snapshot.diff(old, rewritten(old, rewrite))
    assert len(expected) > 200
    assert renames(report) == expected
    assert kinds(report).keys() <= {"renamed", "remapped"}
    assert len(str(report).splitlines()) <= 50


def test_a_rename_that_keeps_everything_is_compatible_and_shows_its_evidence():
    report = diff(view({"x.gate_weight": [2]}, {"x.gate_weight": "t"}), view({"y": [2]}, {"y": "t"}))
    assert [(change.kind, change.impact) for change in report.changes] == [("renamed", "compatible")]
    assert "same training name: t" in str(report)


def test_without_shapes_a_rename_is_not_known_to_be_compatible():
    report = snapshot.diff(names_only(["a"], {"a": "t"}), names_only(["b"], {"b": "t"}))
    assert [(change.kind, change.impact) for change in report.changes] == [("renamed", "breaking")]


def test_renamed_and_reshaped_gives_both():
    report = diff(view({"a": [2]}, {"a": "t"}), view({"b": [3]}, {"b": "t"}))
    assert changes_of(report) == {("renamed", "a", "b"), ("reshaped", "a", "b")}
    assert {change.impact for change in report.changes} == {"breaking"}


def test_renamed_and_reordered_gives_both():
    report = diff(view({"a": [2]}, {"a": ("x", "y")}), view({"b": [2]}, {"b": ("y", "x")}))
    assert changes_of(report) == {("renamed", "a", "b"), ("reordered", "a", "b")}


def test_a_key_that_maps_to_itself_is_renamed_and_remapped():
    old, new = layers("attn.q_norm.w", "attn.k_norm.w"), layers("attn.qk_norm.q_norm.w", "attn.qk_norm.k_norm.w")
    for report in (diff(view(old), view(new)), snapshot.diff(names_only(old), names_only(new))):
        assert renames(report) == dict(zip(old, new, strict=True))
        assert kinds(report) == {"renamed": 8, "remapped": 8}


def test_a_rename_that_leaves_its_mapping_behind():
    old, new = layers("gate_weight"), layers("gate.weight")
    mapping = {key: f"trainer.{key}" for key in old}
    report = diff(view(old, mapping), view(new, mapping | {key: key for key in new}))
    assert kinds(report) == {"renamed": 4, "remapped": 4, "added": 4}


def test_two_keys_that_share_a_training_name_are_told_apart_by_their_rewrite():
    old, new = layers("text.experts.bias", "image.experts.bias"), layers("text.bias", "image.bias")
    old_side, new_side = (names_only(keys, {key: key[:14] for key in keys}) for keys in (old, new))
    assert renames(snapshot.diff(old_side, new_side)) == dict(zip(old, new, strict=True))


def test_two_keys_that_share_a_training_name_and_nothing_else_stay_apart_with_a_hint():
    report = diff(view({"a": [1], "b": [1]}, {"a": "t", "b": "t"}), view({"c": [1], "d": [1]}, {"c": "t", "d": "t"}))
    assert kinds(report) == {"removed": 2, "added": 2}
    assert report.changes[0].candidates == ("c", "d")
    assert "possibly renamed to: {c,d}" in str(report)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"model.norm.weight": [8]}, {"visual.ln.weight": [8]}),
        ({"old_bias": [8]}, {"something_else": [8]}),
        (layers("q_norm.weight", shape=[8]), layers("k_norm.weight", shape=[8])),
        (layers("a.norm.weight", "b.norm.weight"), layers("a.norm.bias", "b.norm.bias")),
        (layers("fc1.weight", "fc1.bias"), layers("adapter.weight", "adapter.bias")),
        (layers("norm.weight"), layers("pre_norm.weight", "post_attention_norm.weight")),
        (layers("a.x", "a.y"), layers("b.x", "b.y", "c.x", "c.y")),
        (layers("q_proj.weight"), layers("qkv_proj.weight")),
        (layers("q_norm.weight", "k_norm.weight"), layers("q_proj.lora_A.weight", "k_proj.lora_A.weight")),
        (layers("qkv_proj.bias", "o_proj.bias"), layers("qkv_proj.zero_point", "o_proj.zero_point")),
        ({"layers.0.w": [8]}, {"layers.1.w": [8]}),
    ],
)
def test_unrelated_or_ambiguous_keys_are_no_rename(old, new):
    kept = {"kept": (4, 8)}
    assert kinds(diff(view(old | kept), view(new | kept))).keys() == {"removed", "added"}


def test_keys_with_other_training_names_are_no_rename():
    old, new = layers("text.up", "text.down"), layers("image.up", "image.down")
    old_side, new_side = (view(keys, {key: f"t.{n}_{key[-2:]}" for key in keys}) for n, keys in enumerate((old, new)))
    assert kinds(diff(old_side, new_side)).keys() == {"removed", "added"}


def test_a_dense_layer_that_becomes_a_mixture_is_no_rename():
    def model(dense):
        owners = ["mlp" if n < dense else "mlp.shared_experts" for n in range(6)]
        return names_only([f"layers.{n}.{owner}.{name}.weight" for n, owner in enumerate(owners) for name in "ab"])

    assert kinds(snapshot.diff(model(3), model(1))) == {"removed": 4, "added": 4}


def test_a_scale_follows_its_weight_and_no_other():
    def model(text, image):
        mapping = {f"{text}.weight": "t", f"{image}.weight": "i"}
        return view({key + suffix: [1] for key in mapping for suffix in ("", "_scale")}, mapping)

    found = renames(diff(model("a", "b"), model("b2", "a2")))
    assert (found["a.weight_scale"], found["b.weight_scale"]) == ("b2.weight_scale", "a2.weight_scale")


@pytest.mark.parametrize("other", ["act_scale", "weight_scale_2", "weight_scale_inv"])
def test_another_scale_of_the_same_weight_is_no_rename(other):
    old, new = (view(layers("o.weight", f"o.{name}"), {}) for name in ("weight_scale", other))
    assert kinds(diff(old, new)) == {"removed": 4, "added": 4}


def test_without_shapes_words_put_into_a_segment_are_only_a_hint():
    report = snapshot.diff(*(names_only(layers(f"mlp.{name}.weight")) for name in ("gate", "shared_expert_gate")))
    assert kinds(report) == {"removed": 4, "added": 4}
    assert report.changes[0].candidates == ("model.layers.0.mlp.shared_expert_gate.weight",)


def test_a_prefix_change_on_keys_and_training_names_fits_one_screen(tmp_path):
    old = upstream_baseline("ernie-vl-after", tmp_path)
    (tmp_path / "new.txt").write_text(old.read_text().replace("ernie.", "model."))
    report = snapshot.diff(old, tmp_path / "new.txt")
    assert kinds(report).keys() == {"renamed", "remapped"}
    assert len(str(report).splitlines()) <= 50


def test_experts_that_are_stacked_are_merged():
    experts = {f"experts.{n}.w": [2] for n in range(3)}
    separate, stacked = view(experts), view({"stack": [3, 2]}, {"stack": tuple(experts)})
    assert changes_of(diff(separate, stacked)) == {("merged", " ".join(experts), "stack")}
    assert changes_of(diff(stacked, separate)) == {("split", "stack", " ".join(experts))}


def test_projections_are_merged_only_when_their_shapes_add_up():
    separate = view({"q_proj.weight": [4, 8], "k_proj.weight": [4, 2], "v_proj.weight": [4, 2]})
    assert kinds(diff(separate, view({"qkv_proj.weight": [4, 12]}))) == {"merged": 1}
    assert kinds(snapshot.diff(names_only(separate.parameters), names_only(["qkv_proj.weight"]))) == {"merged": 1}
    assert "merged" not in kinds(diff(separate, view({"qkv_proj.weight": [4, 16]})))


def test_a_prefix_change_is_found_among_thousands_of_keys_without_indices():
    old = {f"old.block{n}.weight": [1] for n in range(3000)}
    new = {key.replace("old", "fresh"): [1] for key in old}
    assert renames(diff(view(old), view(new))) == dict(zip(old, new, strict=True))


def experts(*names):
    return {f"layers.{n}.experts.{e}.{name}.weight": (4, 8) for n in LAYERS for e in range(16) for name in names}


def test_the_only_pattern_that_left_a_module_is_the_only_one_that_came():
    kept = experts("up_proj")
    report = diff(view(experts("gate_proj") | kept), view(experts("w1") | kept))
    assert renames(report) == dict(zip(experts("gate_proj"), experts("w1"), strict=True))
    assert not renames(diff(view(experts("gate_proj") | kept), view(experts("w1", "w3"))))
    assert not renames(diff(view(experts("gate") | kept), view(experts("up") | kept)))


@pytest.mark.parametrize("count", [100, 101, 1500])
def test_many_patterns_do_not_turn_pairing_off(count):
    old = {f"layers.{n}.part{place}.gamma": [1] for n in range(2) for place in range(count)}
    new = {key.replace("gamma", "inner.g"): [1] for key in old}
    assert renames(diff(view(old), view(new))) == dict(zip(old, new, strict=True))
