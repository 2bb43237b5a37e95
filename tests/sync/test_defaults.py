"""Inputs that must never pass or be converted under default settings, through every public way in."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
from sync.tiny_moe import TinyMoe, command
from trainers.published import Published, exactly, fused, in_out

import snapshot

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def qwen(tmp_path):
    return Published("qwen3", tmp_path)


def exit_code(call):
    try:
        return getattr(call(), "exit_code", 0)
    except snapshot.MismatchError:
        return 1
    except snapshot.SnapshotError:
        return 2


@pytest.fixture
def verdicts(qwen, monkeypatch, capsys):
    """The exit codes of check --values, assert_synced, plan.apply and convert."""

    def run(trainer, sent, manifest=None, **files):
        path, output = qwen.folder / "rollout.json", qwen.folder / "converted"
        (manifest or qwen.manifest()).save(path)
        saved = qwen.save(trainer, **files)
        live = SimpleNamespace(state_dict=lambda: trainer, **files)
        convert = "convert", path, "--trainer", saved, "-o", output
        codes = [
            exit_code(lambda: snapshot.check(path, saved, sent, values=True, allow_partial=True)),
            exit_code(lambda: snapshot.assert_synced(sent, live, path, allow_partial=True)),
            exit_code(lambda: [dict(snapshot.plan(path, live).apply(live, rank)) for rank in (0, 1)]),
            exit_code(lambda: SimpleNamespace(exit_code=command(monkeypatch, capsys, *convert)[0])),
        ]
        assert codes[-1] == 0 or not list(output.glob("model_state*"))
        return codes

    return run


def test_what_convert_wrote_passes_with_the_same_arguments_and_no_warning(tmp_path, monkeypatch, capsys):
    model = TinyMoe(tmp_path)
    arguments = model.manifest_file(2), "--trainer", model.checkpoint
    assert command(monkeypatch, capsys, "convert", *arguments, "-o", tmp_path / "sent")[0] == 0
    check = "check", *arguments, "--sent", tmp_path / "sent", "--values", "--fail_on", "warning"
    assert command(monkeypatch, capsys, *check)[0] == 0
    assert snapshot.check(arguments[0], model.checkpoint, tmp_path / "sent", values=True).findings == []


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_one_value_that_is_not_finite(qwen, verdicts, value, dtype):
    trainer = qwen.tensors | {DOWN: qwen.tensors[DOWN].astype(dtype)}
    trainer[DOWN][-1, -1] = value
    assert verdicts(trainer, qwen.sync(qwen.manifest(), trainer)) == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("zeroed", "code"), [("", 2), ("model.layers.1.", 2), (DOWN, 0), ("model.norm.", 0), ("lm_head", 0)]
)
def test_a_model_or_a_layer_of_zeros_is_refused_but_not_one_tensor(qwen, verdicts, zeroed, code):
    trainer = {
        name: (array * 0).astype(array.dtype) if name.startswith(zeroed) else array
        for name, array in qwen.tensors.items()
    }
    assert verdicts(trainer, qwen.sync(qwen.manifest(), trainer)) == [code] * 4


@pytest.mark.parametrize("dtype", ["int32", "int8"])
def test_integer_weights(qwen, verdicts, dtype):
    trainer = qwen.tensors | {DOWN: np.ones(qwen.tensors[DOWN].shape, dtype)}
    if dtype == "int8":
        trainer[f"{DOWN}_scale_inv"] = np.ones((1, 1), "float32")
    assert verdicts(trainer, qwen.sync(qwen.manifest(), trainer)) == [2] * 4
    assert snapshot.check(qwen.manifest(), trainer, trainer_format="auto", allow_partial=True).exit_code == 2


def test_a_rank_that_lacks_a_replicated_key(qwen, verdicts):
    path, sent = qwen.folder / "lacking.json", qwen.sync(qwen.manifest())
    qwen.manifest().save(path)
    stored = json.loads(path.read_text())
    next(entry for entry in stored["entries"] if entry["key"] == "model.norm.weight")["ranks"] = "0"
    path.write_text(json.dumps(stored))
    del sent[1]["model.norm.weight"]
    assert verdicts(qwen.tensors, sent, snapshot.load(path)) == [1, 1, 2, 1]
    [finding] = snapshot.check(path).findings
    assert (finding.rule, finding.keys, finding.ranks) == ("missing-on-rank", ("model.norm.weight",), (1,))


def test_a_strided_view_cannot_go_by_ipc(qwen):
    import paddle

    manifest = qwen.manifest(1, dtype="float32")
    [sent] = qwen.sync(manifest)
    view = paddle.to_tensor(sent[DOWN].T.copy()).T
    for tensor, strategy, code in ((view, "ipc", 1), (paddle.to_tensor(sent[DOWN]), "ipc", 0), (view, "rsync", 0)):
        assert snapshot.check(manifest, sent=[sent | {DOWN: tensor}], strategy=strategy).exit_code == code


def test_a_trainers_config_must_agree_with_the_baselines(qwen, verdicts):
    sent, heads = qwen.sync(qwen.manifest()), qwen.config["num_attention_heads"]
    for change in ({"num_attention_heads": 2 * heads}, {"vocab_size": qwen.config["vocab_size"] + 1}):
        assert verdicts(qwen.tensors, sent, config=qwen.config | change) == [1, 1, 2, 1]
        report = snapshot.plan(qwen.manifest(), qwen.save(qwen.tensors)).report
        assert [finding.keys for finding in report.findings if finding.rule == "config-mismatch"] == [tuple(change)]
    assert verdicts(qwen.tensors, sent, config=qwen.config | {"torch_dtype": "float32"}) == [0] * 4


def test_a_baseline_by_name_brings_its_projects_settings(qwen, tmp_path, tmp_path_factory, monkeypatch):
    manifest, trainer = qwen.manifest(), fused(in_out(qwen.tensors), 1)
    sent = qwen.sync(manifest)
    (tmp_path / "pyproject.toml").write_text(
        '[tool.snapshot]\nbaselines_dir = "store"\ntrainer = { qkv_order = "blocks" }\n'
        'known = [{ kind = "retyped", keys = "**", reason = "either dtype will do" }]\n'
    )
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    snapshot.accept("tiny", manifest, "first")
    assert snapshot.load("tiny") == snapshot.load(tmp_path / "store" / "tiny") == manifest
    assert snapshot.diff("tiny", qwen.manifest(dtype="float16")).ok

    def assert_obeyed(**options):
        plan = snapshot.plan("tiny", trainer, **options)
        assert exactly([dict(plan.apply(trainer, rank)) for rank in (0, 1)]) == exactly(sent)
        assert snapshot.check("tiny", trainer, sent, values=True, **options).ok
        assert snapshot.assert_synced(sent, trainer, "tiny", **options).ok

    assert_obeyed()
    assert_obeyed(settings={"trainer": {"lora_scaling": 2}})
    assert not snapshot.check("tiny", trainer, sent, True, settings={"trainer": {"qkv_order": "grouped"}}).ok
    assert not snapshot.check(manifest, trainer, sent, True).ok  # a manifest belongs to no project
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert_obeyed(baselines_dir=tmp_path / "store")


@pytest.mark.parametrize("from_elsewhere", [False, True])
def test_a_baselines_folder_brings_its_projects_settings(qwen, tmp_path_factory, monkeypatch, capsys, from_elsewhere):
    manifest, trainer = qwen.manifest(), fused(in_out(qwen.tensors), 1)
    sent, folder = qwen.sync(manifest), qwen.folder / "baselines" / "tiny"
    (qwen.folder / "pyproject.toml").write_text('[tool.snapshot.trainer]\nqkv_order = "blocks"')
    snapshot.accept("tiny", manifest, "first", baselines_dir=folder.parent)
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere") if from_elsewhere else qwen.folder)
    for source in (folder, str(folder)):
        plan = snapshot.plan(source, trainer)
        assert exactly([dict(plan.apply(trainer, rank)) for rank in (0, 1)]) == exactly(sent)
    arguments = folder, "--trainer", qwen.save(trainer, metadata="np")
    assert command(monkeypatch, capsys, "convert", *arguments, "-o", "sent")[0] == 0
    assert snapshot.check(manifest, qwen.tensors, "sent", values=True).ok
    assert command(monkeypatch, capsys, "check", *arguments, "--sent", "sent", "--values")[0] == 0


def test_a_rank_that_was_converted_under_other_settings_does_not_stay(qwen, monkeypatch, capsys):
    monkeypatch.chdir(qwen.folder)
    qwen.manifest().save("rollout.json")
    convert = "convert", "rollout.json", "--trainer", qwen.save(fused(in_out(qwen.tensors), 1), metadata="np")
    for rank, order in enumerate(("grouped", "blocks")):
        (qwen.folder / "pyproject.toml").write_text(f'[tool.snapshot.trainer]\nqkv_order = "{order}"')
        assert command(monkeypatch, capsys, *convert, "-o", "sent", "--rank", rank)[0] == 0
    assert [path.name for path in qwen.folder.glob("sent/model_state*")] == ["model_state.tp1.1.pdparams"]


@pytest.mark.parametrize(("zeroed", "code"), [(".experts.", 2), (".experts.0.", 0)])
def test_all_experts_of_a_layer_may_not_be_zeros(tmp_path, zeroed, code):
    moe = Published("qwen3_moe", tmp_path)
    trainer = {name: np.zeros_like(array) if zeroed in name else array for name, array in moe.tensors.items()}
    manifest = moe.manifest()
    assert exit_code(lambda: snapshot.assert_synced(moe.sync(manifest, trainer), trainer, manifest)) == code
    assert exit_code(lambda: dict(snapshot.plan(manifest, trainer).apply(trainer, 0))) == code


def test_settings_under_the_distributions_name_are_not_ignored(qwen):
    (settings := qwen.folder / "pyproject.toml").write_text('[tool.rollout-snapshot.trainer]\nqkv_order = "blocks"')
    with pytest.raises(snapshot.SnapshotError, match=r"\[tool\.snapshot\]"):
        snapshot.plan(qwen.manifest(), qwen.tensors, settings=settings)


@pytest.mark.parametrize("inner", ["model_state", "pytorch_model_fsdp_0"])
def test_the_config_above_a_trainers_subfolder_is_read(qwen, monkeypatch, inner):
    manifest = qwen.manifest()
    monkeypatch.chdir(qwen.save(qwen.tensors, inner))
    (qwen.folder / "config.json").write_text(json.dumps(qwen.config | {"num_attention_heads": 16}))
    for trainer in (".", "..", "model.safetensors"):
        assert [finding.rule for finding in snapshot.plan(manifest, trainer).report.findings] == ["config-mismatch"]


@pytest.mark.parametrize("section", [None, "text_config", "llm_config", "language_config"])
@pytest.mark.parametrize(("fields", "rules"), [({}, []), ({"num_attention_heads": 16}, ["config-mismatch"])])
def test_a_checkpoints_config_is_also_read_through_its_manifest(qwen, monkeypatch, capsys, section, fields, rules):
    saved = qwen.save(qwen.tensors, config={section: qwen.config | fields} if section else qwen.config | fields)
    assert command(monkeypatch, capsys, "capture", "--checkpoint", saved, "-o", qwen.folder / "trainer.json")[0] == 0
    for trainer in (saved, qwen.folder / "trainer.json"):
        assert [finding.rule for finding in snapshot.plan(qwen.manifest(), trainer).report.findings] == rules


@pytest.mark.parametrize(("named", "code"), [("model-00001-of-00001.safetensors", 2), ("model.safetensors", 0)])
def test_an_index_beside_a_whole_model_of_another_step(qwen, named, code):
    folder = qwen.save({name: -array for name, array in qwen.tensors.items()})
    (folder / "model.safetensors").rename(folder / named)
    qwen.save(qwen.tensors, **{"model.safetensors.index": {"weight_map": dict.fromkeys(qwen.tensors, named)}})
    assert exit_code(lambda: snapshot.plan(qwen.manifest(), folder).report) == code


@pytest.mark.parametrize("wrappers", ["_orig_mod", "_orig_mod._checkpoint_wrapped_module"])
def test_layers_that_are_compiled_one_by_one(qwen, verdicts, wrappers):
    trainer = {re.sub(r"(layers\.\d+)", rf"\1.{wrappers}", name): array for name, array in qwen.tensors.items()}
    assert verdicts(trainer, qwen.sync(qwen.manifest(), qwen.tensors)) == [0] * 4


@pytest.mark.parametrize(
    ("zeroed", "code"),
    [
        *((part, 2) for part in ("embed_tokens", r"1\.self_attn\.._proj", r"1\.mlp")),
        ("o_proj|down_proj|norm", 0),  # as in layers that were added to start as the identity
    ],
)
def test_one_part_of_the_trainer_is_all_zeros(qwen, verdicts, zeroed, code):
    trainer = {name: np.zeros_like(one) if re.search(zeroed, name) else one for name, one in qwen.tensors.items()}
    assert verdicts(trainer, qwen.sync(qwen.manifest(), trainer)) == [code] * 4
