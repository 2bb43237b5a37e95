"""What works from a stored trace, where vLLM is not installed."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file
from traced.real_load import random_weights

import snapshot
from snapshot.core.manifest import Parameter, View
from snapshot.core.trace import Trace, Write
from snapshot.formats.manifest_reader import from_json
from snapshot.formats.manifest_writer import to_json
from support import ROOT, changes_of, example, keys_by_rule, manifest_of, run

FILES = ROOT / "tests" / "project" / "format_2"
GLM, QWEN2 = FILES / "glm.json", FILES / "qwen2.json"
QKV, K_PROJ = "model.layers.0.self_attn.qkv_proj.weight", "model.layers.0.self_attn.k_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
W13 = "model.layers.1.mlp.experts.routed_experts.w13_weight"


def weights_for(path):
    return random_weights(snapshot.load(path).traces[0].fed)


def edited(path, folder, *replacements):
    text = path.read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    (folder / "edited.json").write_text(text)
    return folder / "edited.json"


def synced(path, weights):
    plan = snapshot.plan(path, weights)
    return [dict(plan.apply(weights, rank)) for rank in (0, 1)]


def test_the_plan_cuts_as_vllms_layers_do():
    weights = weights_for(GLM)
    second = synced(GLM, weights)[1]
    q, k, v = (weights[f"model.layers.0.self_attn.{part}_proj.weight"] for part in "qkv")
    gate, up = (weights[f"model.layers.1.mlp.experts.2.{part}_proj.weight"] for part in ("gate", "up"))

    assert second[QKV].tobytes() == np.concatenate([q[64:], k[32:], v[32:]]).tobytes()
    assert second[W13][2].tobytes() == np.concatenate([gate[24:], up[24:]]).tobytes()
    assert second["lm_head.weight"].tobytes() == weights["lm_head.weight"][128:].tobytes() + bytes(56 * 128 * 2)


def test_the_commands_plan_convert_and_check(tmp_path):
    save_file(weights_for(GLM), tmp_path / "model.safetensors")
    given = (GLM, "--trainer", tmp_path / "model.safetensors")
    results = [run("plan", *given), run("convert", *given, "-o", tmp_path / "out")]
    results.append(run("check", *given, "--sent", tmp_path / "out", "--values"))

    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*")) == ["rank0.safetensors", "rank1.safetensors"]
    for result in results:
        said = " ".join((result.stdout + result.stderr).split())
        assert result.returncode == 0 and "vLLM's CPU platform" in said and "FastDeploy" not in said, said
    assert results[-1].stdout.startswith("PASS: ") and "warning" not in results[-1].stdout


def test_one_ranks_file_is_checked_as_that_rank(tmp_path):
    weights = weights_for(GLM)
    for rank in (0, 1):
        save_file(synced(GLM, weights)[1], tmp_path / f"rank{rank}.safetensors")

    def exit_code(name, **options):
        return snapshot.check(GLM, trainer=weights, sent=tmp_path / name, values=True, **options).exit_code

    assert exit_code("rank1.safetensors", allow_partial=True) == 0
    assert exit_code("rank1.safetensors") == 2
    assert exit_code("rank0.safetensors", allow_partial=True) == 1


def test_it_is_the_cpu_platforms_layout_without_its_notes_too(tmp_path):
    stored = json.loads(GLM.read_text())
    del stored["provenance"]["notes"]
    (tmp_path / "bare.json").write_text(json.dumps(stored))
    for path in (GLM, tmp_path / "bare.json"):
        assert str(snapshot.check(path).notices).count("vLLM's CPU platform") == 1


def test_scale_buffers_a_tied_head_and_aliases_are_no_findings():
    weights = weights_for(QWEN2)
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    sent = synced(QWEN2, weights)
    del sent[0]["lm_head.weight"], sent[1]["model.embed_tokens.weight"]
    report = snapshot.check(QWEN2, weights, sent, values=True)

    assert report.ok and not report.findings, str(report)


@pytest.mark.parametrize(
    ("key", "damage", "rule"),
    [
        (QKV, lambda sent, key: sent[0][key], "wrong-shard"),
        (W13, lambda sent, key: sent[1][key][::-1], "experts-permuted"),
        (W13, lambda sent, key: np.roll(sent[1][key], 24, axis=1), "halves-swapped"),
        (
            "model.layers.1.mlp.experts.router.e_score_correction_bias",
            lambda sent, key: sent[1][key] + 1,
            "values-differ",
        ),
    ],
)
def test_wrong_values_are_found(key, damage, rule):
    weights = weights_for(GLM)
    sent = synced(GLM, weights)
    sent[1][key] = np.ascontiguousarray(damage(sent, key))

    assert keys_by_rule(snapshot.check(GLM, weights, sent, values=True)) == {rule: {key}}


def test_what_the_loader_does_wrong_is_named():
    report = snapshot.check(FILES / "faulty.json")

    assert report.exit_code == 1 and keys_by_rule(report) == {
        "partly-filled": {QKV},
        "left-behind": {"model.layers.1.mlp.down_proj.weight"},
        "rejected-by-loader": {"v_head.weight"},
    }
    with pytest.raises(snapshot.SnapshotError, match="partly-filled"):
        snapshot.plan(FILES / "faulty.json", weights_for(FILES / "faulty.json")).copies(0)


@pytest.mark.parametrize(
    ("change", "exit_code", "rules"),
    [
        ({K_PROJ: None}, 1, {"missing-in-trainer", "partly-filled"}),
        ({K_PROJ: np.zeros((64, 128), "float32")}, 1, {"shape-mismatch", "dtype-mismatch"}),
        ({"v_head.weight": np.zeros((1, 128), "float32")}, 2, {"unused-by-rollout", "not-checked"}),
        ({"model.layers.2.input_layernorm.weight": np.zeros(128, "float32")}, 1, {"left-behind", "not-checked"}),
        ({K_PROJ: np.zeros((32, 128), "float8_e4m3fn")}, 2, {"not-checked", "dtype-mismatch"}),
    ],
)
def test_a_trainer_that_was_not_traced_does_not_pass_on_a_guess(change, exit_code, rules):
    weights = {name: tensor for name, tensor in (weights_for(QWEN2) | change).items() if tensor is not None}
    report = snapshot.check(QWEN2, weights)

    assert (report.exit_code, set(keys_by_rule(report))) == (exit_code, rules), str(report)


def test_what_goes_to_the_loader_is_what_its_rules_judge():
    weights = weights_for(QWEN2)
    with_head = weights | {"v_head.weight": np.zeros((1, 128), "float32")}

    assert snapshot.check(QWEN2, weights, weights, values=True, strategy="load_weights").ok
    assert snapshot.check(QWEN2, weights, with_head, strategy="load_weights").exit_code == 2


@pytest.mark.parametrize("path", [QWEN2, FILES / "headless.json"], ids=["with a head's key", "without"])
def test_a_head_that_the_trainer_does_not_tie_is_left_behind(path):
    weights = weights_for(path)
    tied, apart = (weights | {"lm_head.weight": weights[EMBEDDING] * factor} for factor in (1, 2))

    assert snapshot.plan(path, tied).ok
    assert snapshot.plan(path, tied | {"lm_head.weight": weights[EMBEDDING].astype("float32")}).ok
    assert "lm_head.weight" in keys_by_rule(snapshot.plan(path, apart).report)["left-behind"]
    assert snapshot.check(path, apart).exit_code == 1
    for earlier in (tied, snapshot.capture(apart)):  # a step ago, or without values
        with pytest.raises(snapshot.SnapshotError, match="left-behind"):
            snapshot.plan(path, earlier).apply(apart, 0)


@pytest.mark.parametrize("path", [QWEN2, FILES / "headless.json"], ids=["with a head's key", "without"])
def test_an_adapter_on_a_copy_of_the_embedding_is_left_behind(path):
    weights = weights_for(path)
    words, hidden = weights[EMBEDDING].shape
    weights["lm_head.weight"] = weights[EMBEDDING].copy()
    weights["lm_head.lora_A.weight"] = np.ones((4, hidden), "float32")
    weights["lm_head.lora_B.weight"] = np.ones((words, 4), "float32")

    report = snapshot.plan(path, weights, settings={"trainer": {"lora_scaling": 1.0}}).report
    assert "lm_head.weight" in keys_by_rule(report)["left-behind"]


def test_a_live_trainers_own_head_is_held_against_the_tied_one():
    weights = weights_for(QWEN2)
    rollout, head = synced(QWEN2, weights), weights[EMBEDDING].copy()

    assert snapshot.assert_synced(rollout, weights | {"lm_head.weight": head}, QWEN2).ok
    with pytest.raises(AssertionError) as caught:
        snapshot.assert_synced(rollout, weights | {"lm_head.weight": head * 2}, QWEN2)
    expected = {"stale": {"lm_head.weight"}, "left-behind": {"lm_head.weight", EMBEDDING}}
    assert keys_by_rule(caught.value.report) == expected


@pytest.mark.parametrize(
    ("name", "make", "rule"),
    [
        ("critic.lm_head.weight", lambda weights: weights[EMBEDDING].copy(), "not-checked"),
        ("lm_head.weight", lambda weights: weights[EMBEDDING][:3], "shape-mismatch"),
        (K_PROJ, lambda weights: weights[K_PROJ].view("uint16"), "sent-mismatch"),
        (K_PROJ, lambda weights: weights[K_PROJ].astype("int32"), "sent-mismatch"),
    ],
)
def test_what_the_loader_would_not_take_as_it_is_meant(name, make, rule):
    weights = weights_for(QWEN2)
    report = snapshot.check(QWEN2, sent=weights | {name: make(weights)}, strategy="load_weights")

    assert not report.ok and rule in keys_by_rule(report), str(report)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: "base_model.model." + name.replace("k_proj.", "k_proj.base_layer."),
        lambda name: "module._orig_mod." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."),
    ],
    ids=["peft", "torch"],
)
def test_a_plan_finds_the_names_inside_a_wrapper_and_the_loader_does_not(wrap):
    weights = weights_for(QWEN2)
    wrapped = {wrap(name): tensor for name, tensor in (weights | {"lm_head.weight": weights[EMBEDDING]}).items()}
    wrapped["v_head.weight"] = np.zeros((1, 128), "float32")
    rollout = synced(QWEN2, wrapped)

    assert snapshot.check(QWEN2, weights, rollout, values=True).ok
    assert "such as v_head.weight" in " ".join(str(snapshot.plan(QWEN2, wrapped)).split())
    assert "a sync must rename them" in str(snapshot.assert_synced(rollout, wrapped, QWEN2))
    assert snapshot.check(QWEN2, wrapped).exit_code == 1
    assert snapshot.check(QWEN2, sent=wrapped, strategy="load_weights").exit_code == 1


def test_bits_that_are_held_as_integers_are_not_cast():
    weights = weights_for(QWEN2)
    bits = weights | {K_PROJ: weights[K_PROJ].view("int16")}
    as_numbers = synced(QWEN2, weights | {K_PROJ: bits[K_PROJ].astype("bfloat16")})

    assert "as integers" in " ".join(str(snapshot.plan(QWEN2, bits)).split()) and not snapshot.plan(QWEN2, bits).ok
    assert snapshot.check(QWEN2, bits, as_numbers, values=True, trainer_format="auto").exit_code == 2
    with pytest.raises(snapshot.SnapshotError, match="as integers"):
        snapshot.assert_synced(as_numbers, bits, QWEN2)


def test_a_declared_rewrite_holds_for_the_trainer_and_not_for_what_the_loader_gets(tmp_path):
    rewrite = '[tool.snapshot.trainer]\nrewrites = [{ mapping = "model.", trainer = "policy." }]'
    (tmp_path / "pyproject.toml").write_text(rewrite)
    save_file({"policy" + name[5:]: one for name, one in weights_for(QWEN2).items()}, tmp_path / "model.safetensors")

    assert run("check", QWEN2, "--trainer", ".", cwd=tmp_path).returncode == 0
    assert run("check", QWEN2, "--sent", ".", "--strategy", "load_weights", cwd=tmp_path).returncode == 1


def test_a_peft_adapter_over_a_trace(tmp_path):
    weights, module = weights_for(QWEN2), "base_model.model." + K_PROJ.removesuffix(".weight")
    a, b = np.full((4, 128), 0.5, "float32"), np.arange(128, dtype="float32").reshape(32, 4) / 64
    save_file({f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 8}')
    merged = weights | {K_PROJ: (weights[K_PROJ].astype("float32") + 2 * b @ a).astype("bfloat16")}
    right, frozen = (
        snapshot.check(QWEN2, weights, sent, values=True, strategy="load_weights", adapter=tmp_path)
        for sent in (merged, weights)
    )

    assert right.ok and keys_by_rule(frozen) == {"values-differ": {QKV}}


def test_a_second_name_that_goes_is_not_just_dropped():
    old, lost = snapshot.load(GLM), "model.layers.1.mlp.experts.router.e_score_correction_bias"
    views = (view._replace(parameters={k: v for k, v in view.parameters.items() if k != lost}) for view in old.views)

    assert "make sure that its tensor is sent as" in str(snapshot.diff(old, manifest_of(*views, holds=old.holds)))


def test_a_full_size_plan_is_folded():
    manifest = snapshot.load("vllm-glm-4.5-air", baselines_dir=ROOT / "baselines")
    text = str(snapshot.plan(manifest, manifest_of(View(manifest.traces[0].fed, {}), holds=["shapes"])))

    assert "e = 0..127" in text and len(text.splitlines()) < 70


def test_one_ranks_trace_does_not_stand_for_all():
    report = snapshot.check(snapshot.load(GLM).rank(0))

    assert report.exit_code == 2 and not report.findings


@pytest.mark.parametrize("fed", [[], ["v_head.weight"]], ids=["fed nothing", "fed what it skips"])
@pytest.mark.parametrize("sent", [None, {"attn._k_scale": np.zeros(3, "float32")}], ids=["alone", "with a sync"])
def test_a_loader_that_writes_nothing_does_not_pass(fed, sent):
    vector = Parameter((3,), "float32")
    trace = Trace(dict.fromkeys(fed, vector), "trainer", {}, never_loaded=frozenset({"attn._k_scale"}))
    manifest = manifest_of(View({"attn._k_scale": vector}, {}, trace), engine="vllm")
    report = snapshot.check(manifest, sent=sent, allow_partial=True)

    assert report.exit_code == 2 and "nothing was compared" in " ".join(str(report).split())


def test_a_format_that_the_loader_does_not_take():
    with pytest.raises(snapshot.SnapshotError, match="not those of paddleformers"):
        snapshot.plan(GLM, weights_for(GLM), trainer_format="paddleformers")


_DOWN = "model.layers.0.mlp.down_proj.weight"
_OTHER_SLICE = (f'"{_DOWN}", "source": "0:128, 48:96"', f'"{_DOWN}", "source": "0:128, 0:48"')
_RENAMED = (f'"key": "{_DOWN}"', '"key": "model.layers.0.mlp.down.weight"')


def test_a_changed_slice_is_a_change(tmp_path):
    (change,) = snapshot.diff(GLM, edited(GLM, tmp_path, _OTHER_SLICE)).changes

    assert (change.kind, change.impact, change.new_keys, change.ranks) == ("resharded", "breaking", (_DOWN,), (1,))
    assert "down_proj.weight[0:128, 48:96]" in change.detail


def test_a_renamed_key_is_compatible_only_with_the_same_slices(tmp_path):
    same = snapshot.diff(GLM, edited(GLM, tmp_path, _RENAMED), fail_on="breaking")
    other = snapshot.diff(GLM, edited(GLM, tmp_path, _RENAMED, _OTHER_SLICE))

    assert same.ok and changes_of(same) == {("renamed", _DOWN, "model.layers.0.mlp.down.weight")}
    assert [(change.kind, change.impact) for change in other.changes] == [
        ("renamed", "breaking"),
        ("resharded", "breaking"),
    ]


def test_a_name_that_was_skipped_and_now_raises_is_a_change(tmp_path):
    document = json.loads((FILES / "faulty.json").read_text())
    del document["trace"]["rejected"]
    (tmp_path / "skipped.json").write_text(json.dumps(document))

    report = snapshot.diff(tmp_path / "skipped.json", FILES / "faulty.json")
    assert changes_of(report) == {("remapped", "v_head.weight", "v_head.weight")}


def with_trace(manifest, rank, **fields):
    """All ranks are fed the same."""
    views = [view._replace(trace=replace(view.trace, fed=fields.get("fed", view.trace.fed))) for view in manifest.views]
    views[rank] = views[rank]._replace(trace=replace(views[rank].trace, **fields))
    return manifest_of(*views, holds=manifest.holds)


_SCALE, _VECTOR = "model.layers.0.self_attn.attn._k_scale", Parameter((8,), "bfloat16")


@pytest.mark.parametrize(
    ("drift", "change"),
    [
        (lambda old: {"rejected": {K_PROJ: "KeyError"}}, ("remapped", K_PROJ)),  # as on a stage that had skipped it
        (lambda old: {"fed": {**old.fed, "new": _VECTOR}, "rejected": {"new": "KeyError"}}, ("remapped", "new")),
        (lambda old: {"fed": {**old.fed, K_PROJ: Parameter((64, 128), "bfloat16")}}, ("resharded", QKV)),
        (lambda old: {"zeroed": {**old.zeroed, _SCALE: ((),)}}, ("resharded", _SCALE)),
        (lambda old: {"never_loaded": old.never_loaded - {_SCALE}}, ("resharded", _SCALE)),
    ],
    ids=["one rank raises", "a new name raises", "half is now unread", "a scale is now cleared", "or left"],
)
def test_a_drift_that_keeps_every_copy_is_a_change(drift, change):
    old = snapshot.load(QWEN2)
    report = snapshot.diff(with_trace(old, 1), with_trace(old, 1, **drift(old.traces[1])))

    assert [(one.kind, *one.new_keys) for one in report.changes] == [change]


@pytest.mark.parametrize(("source", "passes"), [(((0, 4),), True), (((4, 8),), False)])
def test_a_declared_new_shape_does_not_hide_another_slice(source, passes):
    def traced(length, source):
        trace = Trace({"w": _VECTOR}, "trainer", {"w": (Write(("w",), source, ((0, 4),)),)}, {"w": (((4, length),),)})
        return manifest_of(View({"w": Parameter((length,), "bfloat16")}, trace.mapping(), trace))

    known = [{"kind": "reshaped", "keys": "w", "reason": "more padding"}]
    assert snapshot.diff(traced(5, ((0, 4),)), traced(6, source), settings={"known": known}).ok == passes


def test_a_new_name_that_the_loader_skips_is_said():
    old = snapshot.load(QWEN2)
    new = with_trace(old, 0, fed={**old.traces[0].fed, "model.sinks": _VECTOR})

    assert "model.sinks" in str(snapshot.diff(with_trace(old, 0), new))


def test_a_manifest_without_the_trace_holds_less():
    traced = snapshot.load(GLM)
    untraced = manifest_of(*(View(view.parameters, view.mapping) for view in traced.views))

    assert (snapshot.diff(traced, untraced).exit_code, snapshot.diff(untraced, traced).exit_code) == (2, 0)


def test_a_predicting_gate_says_that_it_skips_a_vllm_baseline(tmp_path):
    snapshot.accept("traced", GLM, "first", baselines_dir=tmp_path)
    alone = run("diff", "--engine", "predict", "--baselines_dir", tmp_path)
    snapshot.accept("predicted", snapshot.capture_path(example("qwen3-8b"), "predict"), "first", baselines_dir=tmp_path)
    beside = run("diff", "--engine", "predict", "--baselines_dir", tmp_path)

    assert (alone.returncode, beside.returncode) == (2, 0)
    assert "a vLLM baseline" in beside.stdout


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 2', '"format_version": 1', 'a "trace" exactly when'),
        ('"source": "128:200, 0:128"', '"source": "130:202, 0:128"', "is outside lm_head.weight"),
        ('"source": "128:200, 0:128"', '"source": "129:200, 0:128"', "does not fill"),
        ('"source": "128:200, 0:128"', '"source": "all"', "is not a box"),
        ('"target": "48:96, 0:128"', '"target": "47:95, 0:128"', "two copies write the same part"),
        ('{"name": "model.norm.weight"', '{"name": "lm_head.weight"', "listed twice"),
        ('{"name": "model.norm.weight"', '{"name": "other"', "model.norm.weight, which is not in the manifest"),
        ('"ranks": "1", "target"', '"ranks": "2", "target"', "on ranks 2"),
        ("{0..3}", "{0..999999999}", "past the limit"),
        ('self_attn.attn._k_scale"}', 'self_attn.qkv_proj.weight"}', "says that it is never loaded"),
        ('"zeroed"', '"zeros"', "zeros"),
    ],
)
def test_a_damaged_trace_is_refused(tmp_path, old, new, message):
    with pytest.raises(snapshot.SnapshotError, match=message):
        snapshot.load(edited(GLM, tmp_path, (old, new)))


@pytest.mark.parametrize(("experts", "million_names"), [(4, 25), (10**12, 0)])
def test_a_trace_past_the_limit_is_refused_before_it_fills_the_memory(tmp_path, experts, million_names):
    stack, box = {"shape": [experts, 2, 2], "dtype": "bfloat16"}, f"0:{experts}, 0:2, 0:2"
    fed = [{"name": name, **stack} for name in ("experts.w", *(f"a{n}.{{0..999999}}" for n in range(million_names)))]
    copies = [{"key": "experts.w", "target": box, "name": "experts.w", "source": box}]
    document = {"format_version": 2, "predicted": False, "ranks": 1, "holds": ["mapping", "shapes"]}
    document |= {"provenance": {"engine": "vllm"}, "entries": [{"key": "experts.w", **stack}]}
    document["trace"] = {"names_from": "trainer", "fed": fed, "copies": copies}
    (tmp_path / "m.json").write_text(json.dumps(document))
    tracemalloc.start()
    try:
        with pytest.raises(snapshot.SnapshotError, match="past the limit"):
            snapshot.load(tmp_path / "m.json")
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


_NAMES = st.lists(st.sampled_from(["a", "{", "}", "{1}", "0", "1", "2", "07"]), min_size=1, max_size=4).map(".".join)


@given(st.dictionaries(_NAMES, st.lists(_NAMES, min_size=2, max_size=2, unique=True), min_size=1, max_size=12))
def test_any_names_come_back_from_their_patterns(stacks):
    fed = {name: Parameter((3,), "float32") for names in stacks.values() for name in names}
    trace = Trace(
        fed, "trainer", {key: (Write(tuple(names), ((0, 3),), ((0, 2), (0, 3))),) for key, names in stacks.items()}
    )
    manifest = manifest_of(View(dict.fromkeys(stacks, Parameter((2, 3), "float32")), trace.mapping(), trace))

    assert from_json(json.loads(to_json(manifest)), GLM) == manifest
