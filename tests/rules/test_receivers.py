"""`--strategy`: each of FastDeploy's receivers has rules of its own."""

import json

import numpy as np
import paddle
import pytest
from rules.values.reference_sync import sync
from rules.values.tiny_models import compared
from safetensors import SafetensorError
from safetensors.numpy import save_file

import snapshot
from snapshot.core.manifest import Parameter
from support import keys_by_rule, manifest_of, run, view

ROLLOUT = manifest_of(view({"w": Parameter((2,), "float32")}))
O_PROJ = "model.layers.0.self_attn.o_proj.weight"


@pytest.mark.parametrize(
    ("file", "safetensors", "without_strategy", "with_ipc_snapshot"),
    [
        ("model/model_state.tp0.0.pdparams", True, None, None),
        ("model/model_state.tp0.0.part0.pdparams", True, None, None),
        ("model/model_state.tp0.0.pdparams", False, "warning", "error"),
        ("model/model_state.tp00.pdparams", False, "warning", "error"),
        ("model/model_state.tp0.0.part0.pdparams", False, "error", "error"),
        ("shared_ipc_meta/model_state.tp0.0.pdparams", False, None, None),
        ("shared_ipc_meta/model_state.tp0.0.part0.pdparams", False, "error", "error"),
        ("shared_ipc_meta/model_state.tp0.0.pdparams", True, "warning", "error"),
        ("model/weights", True, None, "error"),
    ],
)
def test_which_files_the_receiver_opens(tmp_path, file, safetensors, without_strategy, with_ipc_snapshot):
    (path := tmp_path / file).parent.mkdir()
    paddle.save({"w": paddle.ones([2])}, str(path), safetensors=safetensors)
    for strategy, level in {None: without_strategy, "ipc_snapshot": with_ipc_snapshot, "ipc": None}.items():
        report = snapshot.check(ROLLOUT, sent=path, strategy=strategy)
        expected = [("unreadable-by-receiver", level, ("w",))] if level else []
        assert [(finding.rule, finding.level, finding.keys) for finding in report.findings] == expected
        assert report.ok == (level != "error")


@pytest.mark.parametrize(
    ("name", "safetensors", "opens"),
    [("tp00", False, True), ("tp00", True, False), ("tp0.0", False, False), ("tp0.0", True, False)],
)
def test_a_notice_says_when_the_receiver_of_2025_cannot_open_the_files(tmp_path, name, safetensors, opens):
    paddle.save({"w": paddle.ones([2])}, str(tmp_path / f"model_state.{name}.pdparams"), safetensors=safetensors)
    assert ("2025 releases cannot open" not in str(snapshot.check(ROLLOUT, sent=tmp_path))) == opens
    assert "2025" not in str(snapshot.check(ROLLOUT, sent=tmp_path, strategy="ipc"))


def test_the_receivers_own_call_fails_on_a_pickle_and_so_does_the_command(tmp_path):
    paddle.save({"w": paddle.ones([2])}, path := str(tmp_path / "model_state.tp0.0.pdparams"))
    with pytest.raises(SafetensorError):
        paddle.load(path, safetensors=True)
    ROLLOUT.save(tmp_path / "rollout.json")
    result = run("check", "rollout.json", "--sent", ".", "--strategy", "ipc_snapshot", "--format", "json", cwd=tmp_path)
    assert result.returncode == 1, result.stderr
    assert [finding["rule"] for finding in json.loads(result.stdout)["findings"]] == ["unreadable-by-receiver"]


def test_rsync_excuses_no_second_name():
    tied = manifest_of(view({"a": Parameter((2,), "float32"), "b": Parameter((2,), "float32", same_as="a")}))
    tensor = np.ones(2, np.float32)
    for sent, fault in (
        ({"a": tensor}, {"never-sent": {"b"}}),
        (dict.fromkeys("abc", tensor), {"unknown-to-rollout": {"c"}}),
    ):
        assert snapshot.check(tied, sent=sent, strategy="ipc").findings == []
        assert keys_by_rule(snapshot.check(tied, sent=sent, strategy="rsync")) == fault
    assert snapshot.check(tied, sent=dict.fromkeys("ab", tensor), strategy="rsync").ok


def loaded(model, sent, **options):
    return snapshot.check(model.predict(2), sent=sent, strategy="load_weights", **options)


def test_load_weights_takes_a_hugging_face_checkpoint(glm, tmp_path):
    save_file(glm.export, tmp_path / "model.safetensors")
    report = loaded(glm, tmp_path, trainer=glm.trainer, values=True)
    assert (report.ok, report.findings) == (True, []), str(report)
    assert compared(report) == len(glm.predict().parameters)


def test_load_weights_takes_neither_a_ranks_tensors_nor_the_trainers_own(glm):
    assert loaded(glm, sync(glm, 2)[0]).exit_code == 1
    assert loaded(glm, glm.trainer).exit_code == 1
    declared = {"trainer": {"orientation": "in_out", "format": "paddleformers"}}
    assert loaded(glm, glm.trainer, settings=declared).exit_code == 1


def test_faults_in_what_goes_to_load_weights(glm):
    lacking = {name: array for name, array in glm.export.items() if "layers.0.self_attn.k_proj.weight" not in name}
    assert keys_by_rule(loaded(glm, lacking)) == {"missing-in-trainer": {"model.layers.0.self_attn.qkv_proj.weight"}}
    extra = glm.export | {"model.layers.0.mlp.extra.weight": glm.export[O_PROJ].copy()}
    assert keys_by_rule(loaded(glm, extra)) == {"left-behind": {"model.layers.0.mlp.extra.weight"}}
    turned = glm.export | {O_PROJ: glm.export[O_PROJ].T}
    assert keys_by_rule(loaded(glm, turned, trainer=glm.trainer, values=True)) == {"transposed": {O_PROJ}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"strategy": "ipc"}, "give --sent too"), ({"strategy": "gdr", "sent": {}}, "must be one of ipc, ipc_snapshot")],
)
def test_a_strategy_that_cannot_apply(options, cause):
    with pytest.raises(snapshot.SnapshotError, match=cause):
        snapshot.check(ROLLOUT, **options)
