"""LoRA: what is expected is the merged weight. peft's names are spelled from its documentation."""

import json
import pickle
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from rules.values.reference_sync import sync
from rules.values.tiny_models import BFLOAT16, tiny_model
from sync.tiny_moe import command
from traced.real_load import random_weights
from trainers.published import KV_HEADS, Published, converted, exactly, fused, in_fp8, in_out, make_plan, renamed
from trainers.real_saves import saved

import snapshot
from snapshot.core.manifest import Parameter
from support import ROOT, keys_by_rule, manifest_of, view

PEFT = {"peft_type": "LORA", "r": 4, "lora_alpha": 6}
UNMERGED = {"trainer": {"lora_merged": False}}


@pytest.fixture
def glm(tmp_path_factory):
    return tiny_model(tmp_path_factory, "glm")


@pytest.fixture
def save_of(tmp_path_factory):
    return lambda way: saved(tmp_path_factory, "glm", way)


@pytest.fixture
def qwen(tmp_path):
    return Published("qwen3_moe", tmp_path)


def peft_adapter(model, size=0.05, rank=lambda module: 4, scaling=lambda module: 1.5):
    """An adapter on every projection, as peft saves it; and the merged weights, from float64."""
    random = np.random.default_rng(2)
    adapter, merged = {}, dict(model.tensors)
    for name, weight in model.tensors.items():
        if (module := name.removesuffix(".weight")).endswith("_proj"):
            a = random.normal(0, 0.05, (rank(module), weight.shape[1])).astype("float32")
            b = random.normal(0, size, (weight.shape[0], rank(module))).astype("float32")
            adapter |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
            merged[name] = (weight.astype("float64") + scaling(module) * (b.astype("float64") @ a)).astype(BFLOAT16)
    return adapter, merged


def check(model, trainer, weights, **options):
    manifest = model.manifest()
    return snapshot.check(manifest, trainer, model.sync(manifest, weights), True, trainer_format="auto", **options)


def assert_frozen(report):
    errors = [finding for finding in report.findings if finding.level == "error"]
    assert report.exit_code == 1
    assert all("frozen base" in error.message for error in errors), str(report)
    return keys_by_rule(report)["values-differ"]


@pytest.mark.parametrize("layout", ["fused", "unfused"])
def test_a_checkpoint_with_both_fails_the_frozen_base_and_passes_paddleformers_merge(glm, save_of, layout):
    manifest, both = glm.predict(2), save_of(f"{layout}-lora-both")
    with pytest.raises(snapshot.SnapshotError, match="already merged"):
        make_plan(manifest, both)
    merged = converted(make_plan(manifest, save_of(f"{layout}-lora-merged.pdparams")))
    report = snapshot.check(manifest, both, merged, values=True, settings=UNMERGED)
    assert report.ok, str(report)
    assert "below rounding" not in " ".join(report.notices)
    frozen = assert_frozen(snapshot.check(manifest, both, sync(glm, 2), values=True, settings=UNMERGED))
    assert frozen == {key for key in manifest.parameters if key.endswith(("proj.weight", "proj_weight"))}


@pytest.mark.parametrize("base", ["fused-native", "unfused-native", "unfused-default", "fused-default", "tp-native"])
@pytest.mark.parametrize("way", ["fused-lora", "fused-lora-unified", "unfused-lora", "unfused-lora-unified", "tp-lora"])
def test_an_adapter_goes_over_a_base_of_any_layout(glm, save_of, base, way):
    """The unfused adapter has rslora. The tensor-parallel one has the values of the fused one."""
    manifest, merged = glm.predict(4), save_of(f"{'un' * way.startswith('un')}fused-lora-merged.pdparams")
    sent = converted(make_plan(manifest, save_of(base), adapter=save_of(way)))
    for ours, theirs in zip(sent, converted(make_plan(manifest, merged)), strict=True):
        for key, array in ours.items():  # two float32 sums may round to neighbouring bfloat16 values
            np.testing.assert_allclose(array.astype("float32"), theirs[key].astype("float32"), rtol=2**-7, atol=1e-8)
    report = snapshot.check(manifest, save_of(base), sent, True, trainer_format="auto", adapter=save_of(way))
    assert report.ok, str(report)


def test_a_planned_scaling_is_not_kept_for_an_adapter_of_another_rank(qwen):
    (same, _), (wider, _) = peft_adapter(qwen), peft_adapter(qwen, rank=lambda module: 16)
    plan = make_plan(qwen.manifest(), qwen.save(qwen.tensors | same, adapter_config=PEFT))

    assert exactly(converted(plan, qwen.tensors | same)) == exactly(converted(plan))
    with pytest.raises(snapshot.SnapshotError, match=r"scaling .* is unknown"):
        plan.apply(qwen.tensors | wider, 0)


def test_a_live_model_says_its_scaling_and_whether_it_is_merged(tmp_path, monkeypatch):
    import paddle

    # Importing PaddleFormers replaces these, and later tests need Paddle's own.
    monkeypatch.setattr(paddle, "to_tensor", paddle.to_tensor)
    for name in ("numpy", "numel", "set_value"):
        monkeypatch.setattr(paddle.Tensor, name, getattr(paddle.Tensor, name))
    from paddleformers.peft import LoRAConfig, LoRAModel
    from paddleformers.transformers import Qwen2Config, Qwen2ForCausalLM

    model = Published("qwen2", tmp_path)
    config = Qwen2Config(**{key: value for key, value in model.config.items() if key != "torch_dtype"})
    live = Qwen2ForCausalLM(config)
    live.set_state_dict({name: array.astype("float32") for name, array in in_out(model.tensors).items()})
    early = make_plan(model.manifest(), live)
    live = LoRAModel(live, LoRAConfig(target_modules=[".*[qo]_proj"], r=4, lora_alpha=6, rslora=True, dtype="float32"))
    for name, tensor in live.state_dict().items():
        if name.endswith(("lora_A", "lora_B")):  # with exact products, so that every way to merge gives the same bits
            tensor.set_value(paddle.to_tensor(np.random.default_rng(0).integers(-8, 9, tensor.shape) / 64, "float32"))

    assert len(assert_frozen(check(model, live, model.tensors))) == 4
    assert snapshot.assert_synced(converted(early, live.model), live, model.manifest()).ok
    plan = make_plan(model.manifest(), live, settings=UNMERGED)
    sent = converted(plan, live)
    assert exactly(converted(plan, live.state_dict())) == exactly(sent)
    assert snapshot.assert_synced(sent, live, model.manifest()).ok
    live.disable_lora()
    assert check(model, live, model.tensors).ok
    live.enable_lora()
    live.merge()
    assert snapshot.assert_synced(sent, live, model.manifest()).ok
    assert snapshot.assert_synced(converted(plan, live), live, model.manifest()).ok  # not merged a second time
    with pytest.raises(snapshot.SnapshotError, match="already merged"):
        snapshot.assert_synced(sent, live.state_dict(), model.manifest(), settings={"trainer": {"lora_scaling": 3}})
    plan = make_plan(model.manifest(), live, settings={"trainer": {"lora_merged": True}})
    again = converted(plan, live.state_dict())
    assert snapshot.assert_synced(again, live, model.manifest()).ok
    merged = in_out({name: tensor.numpy() for name, tensor in live.model.state_dict().items()})
    assert check(model, live, merged).ok
    live.unmerge()
    assert check(model, live, merged).ok
    assert snapshot.check(model.manifest(), live, sent, True, trainer_format="auto").ok
    with pytest.raises(snapshot.SnapshotError, match=r"scaling .* is unknown"):
        check(model, live.state_dict(), merged, allow_partial=True)
    assert check(model, live.state_dict(), merged, settings={"trainer": {"lora_scaling": 3, "lora_merged": False}}).ok


@pytest.mark.parametrize("layout", [dict, lambda tensors: fused(in_out(tensors), KV_HEADS)])
def test_pefts_adapter_over_either_base(qwen, layout):
    adapter, merged = peft_adapter(qwen)
    options = {"adapter": qwen.save(adapter, "adapter", adapter_config=PEFT)}
    assert check(qwen, layout(qwen.tensors), merged, **options).ok
    assert len(assert_frozen(check(qwen, layout(qwen.tensors), qwen.tensors, **options))) == 8


@pytest.mark.parametrize(("root", "groups"), [("model", KV_HEADS), ("ernie", 1)])
def test_a_fused_adapter_has_the_order_of_the_layer_that_it_was_trained_on(tmp_path, root, groups):
    model = Published("ernie", tmp_path)
    random, layer = np.random.default_rng(0), "layers.0.self_attn"
    a, merged, parts = random.normal(0, 0.05, (32, 4)), dict(model.tensors), {}
    for name in (f"model.{layer}.{part}_proj.weight" for part in "qkv"):
        parts[name] = random.normal(0, 0.05, (4, len(merged[name])))
        merged[name] = (merged[name].astype("float64") + (a @ parts[name]).T).astype(BFLOAT16)
    (b,) = fused(parts, groups).values()
    adapter = {f"{root}.{layer}.qkv_proj.lora_A": a, f"{root}.{layer}.qkv_proj.lora_B": b}
    published = renamed(fused(in_out(model.tensors), 1), (r"^model\.", "ernie."))
    published["lm_head.weight"] = published["lm_head.weight"].T
    for base in (model.tensors, fused(in_out(model.tensors), KV_HEADS), published):
        assert check(model, base, merged, adapter=adapter, settings={"trainer": {"lora_scaling": 1}}).ok


@pytest.mark.parametrize("outputs", [8, 12])
def test_a_model_without_a_description(outputs):
    random = np.random.default_rng(0)
    shapes = {"weight": (8, outputs), "lora_A": (8, 2), "lora_B": (2, outputs)}
    weight, a, b = (random.normal(size=shape).astype("float32") for shape in shapes.values())
    trainer = dict(zip((f"o_proj.{name}" for name in shapes), (weight, a, b), strict=True))
    manifest = manifest_of(view({"o_proj.weight": Parameter((8, outputs), "float32")}))
    for sent, code in ((weight, 1), (weight + a @ b * 2, 0)):
        report = snapshot.check(
            manifest,
            trainer,
            {"o_proj.weight": sent},
            True,
            settings={"trainer": {"lora_scaling": 2, "lora_merged": False}},
        )
        assert report.exit_code == code


def test_a_traced_loader_is_fed_the_merged_weights():
    manifest = snapshot.load(ROOT / "tests" / "project" / "format_2" / "glm.json")
    base = random_weights(manifest.traces[0].fed)
    adapter, merged = peft_adapter(SimpleNamespace(tensors=base), size=5)
    options = {"adapter": adapter, "settings": {"trainer": {"lora_scaling": 1.5}}}
    assert snapshot.check(manifest, base, converted(make_plan(manifest, merged)), True, **options).ok
    assert_frozen(snapshot.check(manifest, base, converted(make_plan(manifest, base)), True, **options))


def test_overlapping_patterns_count_only_where_peft_kept_their_order(qwen):
    adapter, merged = peft_adapter(qwen, scaling=lambda module: 0.5 if module.endswith("o_proj") else 1.5)

    def check_with(patterns, version):
        config = PEFT | {"alpha_pattern": patterns, "peft_version": version}
        return check(qwen, qwen.tensors, merged, adapter=qwen.save(adapter, "adapter", adapter_config=config))

    assert check_with({"o_proj": 2, "self_attn.o_proj": 16}, "0.22.0").ok
    assert check_with({"self_attn.o_proj": 2, "o_proj": 16}, None).ok
    with pytest.raises(snapshot.SnapshotError, match="alpha_pattern"):
        check_with({"o_proj": 2, "self_attn.o_proj": 16}, "0.18.0")


def test_pefts_patterns_and_rslora(qwen):
    config = PEFT | {"use_rslora": True, "rank_pattern": {"q_proj": 9}, "alpha_pattern": {r"layers\.1\..*o_proj": 10}}
    adapter, merged = peft_adapter(
        qwen,
        rank=lambda module: 9 if module.endswith("q_proj") else 4,
        scaling=lambda module: 2 if module.endswith("q_proj") else 5 if ".1.self_attn.o" in module else 3,
    )
    assert check(qwen, qwen.tensors, merged, adapter=qwen.save(adapter, "adapter", adapter_config=config)).ok


def test_a_live_peft_model_merges_its_active_adapters(qwen):
    adapter, merged = peft_adapter(qwen)
    state = renamed(qwen.tensors, ("^", "base_model.model."), (r"_proj\.", "_proj.base_layer."))
    for name in ("policy", "reference"):
        state |= renamed(adapter, (r"\.weight$", f".{name}.weight"))
    layer = SimpleNamespace(lora_A={}, scaling={"policy": 1.5, "reference": 7}, active_adapters=["policy"])
    layers = [(name.removesuffix(".lora_A.weight"), layer) for name in adapter if "lora_A" in name]
    live = SimpleNamespace(state_dict=lambda: state, named_modules=lambda: layers)
    assert check(qwen, live, merged).ok
    assert_frozen(check(qwen, live, qwen.tensors))
    with pytest.raises(snapshot.SnapshotError, match="which are active"):
        check(qwen, state, merged, settings={"trainer": {"lora_scaling": 1.5}})


def test_a_merge_may_round_at_each_step_and_no_further(qwen):
    adapter = {name: array.astype(BFLOAT16) for name, array in peft_adapter(qwen)[0].items()}
    options = {"adapter": adapter, "settings": {"trainer": {"lora_scaling": 1.5}}}

    def merged_in_bfloat16(scaling):
        merged = dict(qwen.tensors)
        for name in filter(lambda name: "lora_A" in name, adapter):
            product = adapter[name.replace("_A", "_B")].astype("float32") @ adapter[name].astype("float32")
            delta = (product.astype(BFLOAT16).astype("float32") * scaling).astype(BFLOAT16)
            base = name.removeprefix("base_model.model.").replace(".lora_A", "")
            merged[base] = merged[base] + delta
        return merged

    assert check(qwen, qwen.tensors, merged_in_bfloat16(1.5), **options).ok
    assert len(keys_by_rule(check(qwen, qwen.tensors, merged_in_bfloat16(1.53), **options))["values-differ"]) == 8
    for wrong in (np.nan, 1):
        merged = merged_in_bfloat16(1.5)
        merged["model.layers.0.self_attn.o_proj.weight"][3, 5] = wrong
        assert check(qwen, qwen.tensors, merged, **options).exit_code == 1


def test_the_frozen_base_fails_exactly_where_a_merge_would_change_it(qwen):
    """Early in training, an adapter moves few values by a whole step of bfloat16."""
    adapter, merged = peft_adapter(qwen, size=3e-7)
    manifest = qwen.manifest()
    pairs = zip(qwen.sync(manifest), qwen.sync(manifest, merged), strict=True)
    changed = {key for frozen, right in pairs for key in frozen if (frozen[key] != right[key]).any()}
    assert changed
    options = {"adapter": adapter, "settings": {"trainer": {"lora_scaling": 1.5}}}
    assert assert_frozen(check(qwen, qwen.tensors, qwen.tensors, **options)) == changed


def test_an_effect_below_rounding_is_said(qwen):
    options = {"adapter": peft_adapter(qwen, size=0)[0], "settings": {"trainer": {"lora_scaling": 1.5}}}
    report = check(qwen, qwen.tensors, qwen.tensors, **options)
    assert report.ok
    assert any("in 8 tensor(s)" in notice and "below rounding" in notice for notice in report.notices)


def test_an_adapter_over_an_fp8_base_into_an_fp8_model(tmp_path):
    model = Published("qwen3", tmp_path)
    stored, model.tensors = in_fp8(model.tensors, (128, 128))
    adapter, merged = peft_adapter(model)
    options = {"adapter": adapter, "settings": {"trainer": {"lora_scaling": 1.5}}}
    assert check(model, stored, merged, **options).ok
    manifest = model.manifest(quantization="block_wise_fp8")
    for weights, code in ((merged, 0), (model.tensors, 1)):
        sent = converted(make_plan(manifest, weights))
        assert snapshot.check(manifest, stored, sent, True, trainer_format="auto", **options).exit_code == code


Q = "base_model.model.model.layers.0.self_attn.q_proj"
ONES = np.ones((4, 32), "float32")


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        (None, {}, "scaling .* is unknown"),
        ({"r": 4}, {}, "scaling .* is unknown"),
        (PEFT | {"r": 8}, {}, "the rank 8, but its adapter has 4"),
        (PEFT | {"lora_alpha": "6"}, {}, "must be a number"),
        (PEFT | {"rank_pattern": {"(": 4}}, {}, "regular expressions"),
        ([], {}, "must be a JSON object"),
        (PEFT | {"use_dora": True}, {}, "use_dora"),
        (PEFT | {"pissa": True}, {}, "pissa"),
        (PEFT | {"init_lora_weights": "pissa_niter_4"}, {}, "may change the base weights"),
        (PEFT | {"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        (PEFT | {"peft_type": "ADALORA"}, {}, "ADALORA"),
        (PEFT, {f"{Q}.lora_magnitude_vector": ONES[0]}, "DoRA"),
        (PEFT, {"base_model.model.model.embed_tokens.lora_embedding_A": ONES}, "not part of a complete LoRA adapter"),
        (PEFT, {f"{Q}2.weight": ONES}, "no such tensor for it to replace"),
        (PEFT | {"kasa_config": {"beta": 1}}, {}, "kasa_config"),
        (PEFT | {"target_parameters": ["conv1d.kernel"]}, {}, "LoRA on the parameter kernel"),
        (PEFT | {"target_parameters": ["experts.down_proj"], "peft_version": "0.18.1"}, {}, "before 0.19.1"),
        (PEFT | {"target_parameters": ["gate.weight"]}, {}, r"no adapter, such as model.layers.0.mlp.gate.weight"),
        (PEFT, {f"{Q}2.lora_A.weight": ONES}, "not part of a complete LoRA adapter"),
        (PEFT, {f"{Q}2.lora_A.weight": ONES, f"{Q}2.lora_B.weight": ONES.T}, "fits no base tensor"),
        (PEFT, {f"{Q}.lora_B.weight": ONES.T[:16]}, "fits no base tensor"),
        (PEFT, {f"{Q}.lora_B.weight": ONES}, "not the A and B of one adapter"),
    ],
)
def test_what_cannot_be_merged_is_refused(qwen, config, tensors, cause):
    adapter, merged = peft_adapter(qwen)
    folder = qwen.save(adapter | tensors, "adapter", **({} if config is None else {"adapter_config": config}))
    with pytest.raises(snapshot.SnapshotError, match=cause):
        check(qwen, qwen.tensors, merged, adapter=folder, allow_partial=True)


@pytest.mark.parametrize("name", ["prefix_encoder.embedding.weight", "prompt_encoder.default.embedding.weight"])
def test_the_frozen_base_does_not_stand_for_a_tuned_prompt(qwen, name):
    with pytest.raises(snapshot.SnapshotError, match="prefix or prompt tuning"):
        check(qwen, qwen.tensors | {name: ONES}, qwen.tensors, allow_partial=True)


def test_a_saved_module_never_leaves_the_frozen_one_in_place_under_another_name(qwen):
    adapter, merged = peft_adapter(qwen)
    adapter["base_model.model.model.embed_tokens.weight"] = qwen.tensors["model.embed_tokens.weight"] * 2
    paddlefleet = renamed(fused(in_out(qwen.tensors, routers=False), KV_HEADS), ("embed_", "embedding.embed_"))
    with pytest.raises(snapshot.SnapshotError, match="no such tensor for it to replace"):
        check(qwen, paddlefleet, merged, adapter=adapter, settings={"trainer": {"lora_scaling": 1.5}})


def test_half_an_adapter_never_passes_even_when_it_is_declared(qwen):
    settings = {"known": [{"kind": "unused-by-rollout", "keys": "lora_A", "reason": "none"}]}
    trainer = qwen.tensors | {"model.layers.0.self_attn.q_proj.lora_A.weight": ONES}
    assert check(qwen, trainer, qwen.tensors).exit_code == 1
    assert check(qwen, trainer, qwen.tensors, settings=settings, allow_partial=True).exit_code == 2


def test_an_adapter_that_is_given_wrongly_is_not_passed_over(glm, save_of, tmp_path):
    manifest, adapter = glm.predict(), save_of("fused-lora")
    beside_an_index = shutil.copytree(glm.folder / "export", tmp_path / "both")
    shutil.copy(adapter / "lora_model_state.pdparams", beside_an_index)
    for trainer, given, cause in (
        (adapter, None, "only LoRA adapters"),
        (beside_an_index, None, "also contains the adapter"),
        (save_of("fused-lora-both"), adapter, "of its own"),
        (glm.trainer, save_of("fused-native"), "contains no LoRA adapter"),
        (None, adapter, "give them as --trainer"),
    ):
        with pytest.raises(snapshot.SnapshotError, match=cause):
            snapshot.check(manifest, trainer, adapter=given)


def test_gate_and_up_of_an_adapter_that_was_joined_from_ranks_have_no_known_order(glm, save_of, tmp_path):
    folder = shutil.copytree(save_of("fused-lora"), tmp_path / "adapter")
    config = json.loads((folder / "lora_config.json").read_text())
    (folder / "lora_config.json").write_text(json.dumps(config | {"tensor_model_parallel_size": 2}))
    with pytest.raises(snapshot.SnapshotError, match="order of gate and up"):
        make_plan(glm.predict(), glm.trainer, adapter=folder)


def test_load_weights_merges_nothing(qwen):
    adapter, _ = peft_adapter(qwen)
    sent = qwen.tensors | renamed(adapter, (r"^base_model\.model\.", ""))
    report = snapshot.check(
        qwen.manifest(), sent=sent, strategy="load_weights", settings={"trainer": {"lora_scaling": 1}}
    )
    assert report.exit_code == 1


def test_the_commands(qwen, monkeypatch, capsys):
    adapter, _ = peft_adapter(qwen)
    monkeypatch.chdir(qwen.folder)
    qwen.manifest().save("rollout.json")
    base = ["rollout.json", "--trainer", qwen.save(qwen.tensors), "--trainer_format", "auto"]
    both = [*base, "--adapter", qwen.save(adapter, "adapter", adapter_config=PEFT)]

    def run(*arguments):
        return command(monkeypatch, capsys, *arguments)

    assert run("convert", *both, "-o", "merged")[0] == run("convert", *base, "-o", "frozen")[0] == 0
    assert [run("check", *both, "--sent", sent, "--values")[0] for sent in ("merged", "frozen")] == [0, 1]
    plan = json.loads(run("plan", *both, "--format", "json")[1])
    names = {copy["name"] for copy in plan["copies"] if "_proj" in copy["key"]}
    assert names == plan["derived"].keys()
    assert names.isdisjoint(qwen.tensors)


@pytest.mark.parametrize("layout", [dict, lambda tensors: fused(in_out(tensors), KV_HEADS)])
@pytest.mark.parametrize(
    ("targets", "adapted"),
    [
        ({"target_modules": ["q_proj", "v_proj"]}, r"[qv]_proj"),
        ({"target_modules": r"model\.layers\.\d+\.self_attn\.[qo]_proj"}, r"[qo]_proj"),
        ({"target_modules": ["q_proj", "o_proj"], "layers_to_transform": [1]}, r"\.1\..*[qo]_proj"),
        (
            {"target_modules": ["k_proj", "o_proj"], "layers_to_transform": 0, "layers_pattern": "layers"},
            r"\.0\..*[ko]_",
        ),
        ({"target_modules": ["q_proj", "o_proj"], "exclude_modules": ["0.self_attn.o_proj"]}, r"q_proj|\.1\..*o_proj"),
        ({"target_modules": "all-linear", "exclude_modules": ".*mlp.*"}, "self_attn"),
    ],
)
def test_every_module_that_pefts_config_targets_needs_an_adapter(qwen, layout, targets, adapted):
    adapter = {name: array for name, array in peft_adapter(qwen)[0].items() if re.search(adapted, name)}
    manifest, base = qwen.manifest(), layout(qwen.tensors)
    assert make_plan(manifest, base, adapter=qwen.save(adapter, "all", adapter_config=PEFT | targets)).ok
    module = max(adapter).removesuffix(".lora_B.weight")
    fewer = {name: array for name, array in adapter.items() if not name.startswith(module)}
    with pytest.raises(snapshot.SnapshotError, match=r"targets 1 module\(s\) that have no adapter"):
        make_plan(manifest, base, adapter=qwen.save(fewer, "fewer", adapter_config=PEFT | targets))


@pytest.mark.parametrize("base", ["fused-native", "unfused-default"])
@pytest.mark.parametrize("way", ["fused-lora", "unfused-lora"])
def test_paddleformers_adapter_without_its_last_stage(glm, save_of, tmp_path, base, way):
    folder = shutil.copytree(save_of(way), tmp_path / "adapter")
    file = folder / "lora_model_state.pdparams"
    tensors = pickle.loads(file.read_bytes())
    file.write_bytes(pickle.dumps({name: array for name, array in tensors.items() if ".layers.1." not in name}, 4))
    for call in (snapshot.plan, snapshot.check):
        with pytest.raises(snapshot.SnapshotError, match=r"no adapter, such as model\.layers\.1\."):
            call(glm.predict(), save_of(base), adapter=folder)


def test_a_merge_that_forgot_one_part_of_a_fused_key(qwen):
    adapter, merged = peft_adapter(qwen)
    trainer = qwen.tensors | {name: array for name, array in adapter.items() if re.search("[qv]_proj", name)}
    only_q = qwen.tensors | {name: array for name, array in merged.items() if "q_proj" in name}
    settings = {"trainer": {"lora_scaling": 1.5}}
    assert len(assert_frozen(check(qwen, trainer, only_q, settings=settings))) == 2
    with pytest.raises(snapshot.MismatchError, match="frozen base"):
        snapshot.assert_synced(qwen.sync(qwen.manifest(), only_q), trainer, qwen.manifest(), settings=settings)
