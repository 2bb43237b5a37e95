"""Fused layouts that no family has, declared with `parts` and `axis`. The expected shards are cut by hand."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from synced.carrying import guard as carried_guard

import snapshot
from snapshot.core.manifest import Manifest, Parameter, Provenance, View
from support import keys_by_rule, run

STEM = "model.layers.0.self_attn."
KEY, HIDDEN = f"{STEM}qkvg_proj.weight", 6
HEADS = {"q": 8, "k": 2, "v": 2, "gate": 8}
_random = np.random.default_rng(0)
FULL = {part: _random.standard_normal((HIDDEN, 4 * heads), np.float32) for part, heads in HEADS.items()}  # [in, out]


def layout(names=(None,) * 4, **fields):
    parts = [
        {"size": 4 * heads, "heads": heads, "name": name} for heads, name in zip(HEADS.values(), names, strict=True)
    ]
    return {"keys": "qkvg_proj", "kind": "linear", "split": "outputs", "parts": parts} | fields


def manifest_of(sent, mapping=None):
    parameters = {key: Parameter(tensor.shape, "float32") for key, tensor in sent[0].items()}
    view = View(parameters, mapping or {key: key for key in parameters})
    return Manifest([view] * len(sent), frozenset({"mapping", "shapes"}), Provenance("live"))


def shard(part, size, rank):
    if size <= HEADS[part]:
        return np.split(FULL[part], size, 1)[rank]
    return np.split(FULL[part], HEADS[part], 1)[rank // (size // HEADS[part])]


def synced(size, order=tuple(HEADS), owner=lambda part, rank: rank):
    return [{KEY: np.hstack([shard(part, size, owner(part, rank)) for part in order])} for rank in range(size)]


def blocks(*parts):
    return np.hstack([FULL[part] for part in parts])


def grouped(*parts):
    return np.hstack([shard(part, 2, kv_head) for kv_head in range(2) for part in parts])


# For each way to hold the parts: their declared names, the trainer's modules as [in, out], and its settings.
HF, PADDLE = {"format": "huggingface"}, {"format": "paddleformers"}
SEPARATE = ("q_proj", "k_proj", "v_proj", "gate_proj")
TRAINERS = {
    "blocks": ((None,) * 4, {"qkvg_proj": blocks(*HEADS)}, HF),
    "blocks, though named": (SEPARATE, {"qkvg_proj": blocks(*HEADS)}, HF),
    "separate": (SEPARATE, dict(zip(SEPARATE, FULL.values(), strict=True)), HF),
    "k alone": ((None, "k_proj", None, None), {"qkvg_proj": blocks("q", "v", "gate"), "k_proj": FULL["k"]}, HF),
    "grouped": ((None,) * 4, {"qkvg_proj": grouped(*HEADS)}, PADDLE | {"qkv_order": "grouped"}),
    "grouped qkv, and a gate": (("qkv_proj",) * 3 + ("g",), {"qkv_proj": grouped(*"qkv"), "g": FULL["gate"]}, PADDLE),
}


def trainer_and_settings(name):
    names, modules, conventions = TRAINERS[name]
    trainer = {f"{STEM}{module}.weight": w.T.copy() if conventions is HF else w for module, w in modules.items()}
    return trainer, {"layout": [layout(names)], "trainer": conventions}


@pytest.mark.parametrize("size", [1, 2, 8])
@pytest.mark.parametrize("name", TRAINERS)
def test_the_plan_gives_each_rank_its_heads(name, size):
    (trainer, settings), sent = trainer_and_settings(name), synced(size)
    plan = snapshot.plan(manifest_of(sent), trainer, settings=settings)
    for rank in range(size):
        np.testing.assert_array_equal(dict(plan.apply(trainer, rank))[KEY], sent[rank][KEY])
    report = snapshot.check(manifest_of(sent), trainer, sent, values=True, settings=settings)
    assert (report.ok, report.findings) == (True, []), str(report)


@pytest.mark.parametrize("name", ["blocks", "separate", "grouped qkv, and a gate"])
@pytest.mark.parametrize(
    ("sent", "rule", "cause"),
    [
        (
            synced(4, owner=lambda part, rank: rank % 2 * 2 if part in "kv" else rank),
            "wrong-shard",
            "the wrong KV head",
        ),
        (synced(4, owner=lambda part, rank: 0 if part == "gate" else rank), "wrong-shard", "rank 0's slice of"),
        (synced(4)[::-1], "wrong-shard", "the wrong shard"),
        (synced(4, order=("q", "gate", "k", "v")), "qkv-order", "the blocks are in the order"),
    ],
)
def test_faults_are_named(name, sent, rule, cause):
    trainer, settings = trainer_and_settings(name)
    report = snapshot.check(manifest_of(sent), trainer, sent, values=True, settings=settings)
    assert keys_by_rule(report) == {rule: {KEY}}
    assert cause in str(report)


@pytest.mark.parametrize("name", ["separate", "grouped"])
def test_the_guard(name):
    (trainer, settings), sent = trainer_and_settings(name), synced(4)

    def guard(ranks):
        snapshot.assert_synced(ranks, trainer, manifest_of(sent), settings=settings)

    guard(sent)
    with pytest.raises(snapshot.MismatchError, match="qkvg_proj"):
        guard(synced(4, owner=lambda part, rank: 0 if part == "k" else rank))


@pytest.mark.parametrize("name", TRAINERS)
def test_checksums_of_each_side_alone(name):
    (trainer, settings), manifest = trainer_and_settings(name), manifest_of(synced(4))
    assert carried_guard(synced(4), [trainer], manifest, settings=settings).ok
    wrong = synced(4, order=("q", "v", "k", "gate"))
    assert keys_by_rule(carried_guard(wrong, [trainer], manifest, settings=settings)) == {"values-differ": {KEY}}


def test_the_grouping_of_unusual_parts_is_not_guessed():
    (trainer, settings), sent = trainer_and_settings("grouped"), synced(2)
    report = snapshot.check(manifest_of(sent), trainer, sent, values=True, settings=settings | {"trainer": PADDLE})
    assert report.exit_code == 2
    assert "Declare qkv_order" in str(report)


def test_a_part_that_the_trainer_lacks_is_named():
    trainer, settings = trainer_and_settings("separate")
    del trainer[f"{STEM}v_proj.weight"]
    report = snapshot.check(manifest_of(synced(2)), trainer, settings=settings)
    assert keys_by_rule(report) == {"missing-in-trainer": {KEY}}
    assert "v_proj" in str(report)


def test_convert_joins_mla_s_two_projections(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    key = f"{STEM}qkv_a_proj_with_mqa.weight"
    manifest_of([{key: blocks("q", "k")}] * 2).save("rollout.json")
    trainer = {f"{STEM}q_a_proj.weight": FULL["q"].T.copy(), f"{STEM}kv_a_proj_with_mqa.weight": FULL["k"].T.copy()}
    save_file(trainer, "trainer.safetensors")
    (tmp_path / "pyproject.toml").write_text(
        '[[tool.snapshot.layout]]\nkeys = "qkv_a_proj_with_mqa"\nkind = "linear"\nsplit = "none"\n'
        'parts = [{ size = 32, name = "q_a_proj" }, { size = 8, name = "kv_a_proj_with_mqa" }]'
    )
    assert run("convert", "rollout.json", "--trainer", "trainer.safetensors", "-o", "out").returncode == 0
    for rank in range(2):
        np.testing.assert_array_equal(load_file(f"out/model_state.tp{rank}.{rank}.pdparams")[key], blocks("q", "k"))


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("sizes", [None, (4, 8)])
def test_a_plain_tensor_is_sharded_along_any_axis(axis, sizes):
    key, full = "model.layers.0.linear_attn.conv1d.weight", np.moveaxis(FULL["q"][:, :24].reshape(12, 3, 4), 0, axis)
    parts = np.split(full, [4], axis) if sizes else [full]
    sent = [{key: np.concatenate([np.split(part, 2, axis)[rank] for part in parts], axis)} for rank in range(2)]
    declared = {"keys": "conv1d", "kind": "plain", "axis": axis, "parts": sizes and [{"size": n} for n in sizes]}
    options = {"values": True, "settings": {"layout": [declared]}}
    assert snapshot.check(manifest_of(sent), {key: full}, sent, **options).exit_code == 0
    assert keys_by_rule(snapshot.check(manifest_of(sent), {key: full}, sent[::-1], **options)) == {"wrong-shard": {key}}


def test_stacked_experts_with_their_own_names_for_gate_and_up():
    key, names = "model.layers.0.mlp.experts.w13", [f"model.layers.0.mlp.experts.{n}.w13.weight" for n in range(2)]
    trainer = {
        name.replace("w13", module): FULL[part].T + n
        for n, name in enumerate(names)
        for module, part in (("w1", "q"), ("w3", "gate"))
    }
    right, swapped = (
        [{key: np.stack([tensors[KEY], tensors[KEY] + 1])} for tensors in synced(2, order)]
        for order in (("q", "gate"), ("gate", "q"))
    )
    declared = layout(keys="w13", parts=[{"size": 32, "name": "w1"}, {"size": 32, "name": "w3"}])
    options = {"values": True, "settings": {"layout": [declared], "trainer": HF}}
    manifest = manifest_of(right, {key: tuple(names)})
    assert snapshot.check(manifest, trainer, right, **options).exit_code == 0
    assert "w3 comes before w1" in str(snapshot.check(manifest, trainer, swapped, **options))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"parts": [{"size": 32}, {"size": 16}]}, r"32 \+ 16 give each of 4 ranks 8 \+ 4 = 12, and .* has 24 outputs"),
        ({"split": "none"}, r"32 \+ 8 \+ 8 \+ 32 add up to 80, and the rollout tensor has 24"),
        ({"parts": [{"size": 96, "heads": 6}]}, "part 1 has 6 heads, which 4 ranks cannot split"),
        ({"parts": [{"size": 94}, {"size": 2}]}, "part 1 has a size of 94 and no `heads`"),
        ({"parts": [{"size": 96, "heads": 5}]}, r"parts\[0\]: a size of 96 does not divide into 5 heads"),
        ({"parts": []}, "length >= 1"),
        ({"fused": "qkv"}, "give only one"),
        ({"kind": None}, "`parts` needs a `kind`"),
        ({"axis": 1}, '`axis` needs kind = "plain"'),
        ({"kind": "plain", "axis": 1}, "give only one"),
        ({"kind": "plain", "split": None, "axis": 2}, r"\[6, 24\], has no axis 2"),
    ],
)
def test_a_declaration_that_does_not_fit_is_refused(fields, cause):
    with pytest.raises(snapshot.SnapshotError, match=cause):
        snapshot.plan(manifest_of(synced(4)), {KEY: blocks(*HEADS)}, settings={"layout": [layout(**fields)]})
