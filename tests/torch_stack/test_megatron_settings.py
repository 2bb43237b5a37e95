"""What Megatron records with a model or a checkpoint. The files are written as it writes them, with torch alone."""

import argparse
import io
import os
import sys
from types import SimpleNamespace

import pytest
from traced.real_load import as_torch
from trainers.published import Published
from trainers.test_megatron_names import gathered, state_dict

import snapshot

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

ZERO_CENTERED = "layernorm_zero_centered_gamma"


class Code:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def model(tmp_path):
    return Published("qwen3", tmp_path)


def save(model, tensors, **others):
    folder = model.folder / "dist_ckpt"
    dcp.save({name: as_torch(array.copy()) for name, array in tensors.items()} | others, checkpoint_id=folder)
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist", "sharded_backend_version": 1}')
    return folder


def check(model, trainer):
    return snapshot.check(model.manifest(), trainer, model.sync(model.manifest()), values=True)


@pytest.mark.parametrize("is_on", [False, True])
@pytest.mark.parametrize(
    ("where", "setting"),
    [
        ("common.pt", "apply_layernorm_1p"),
        ("common.pt", "moe_mlp_glu_interleave_size"),
        ("common_state/shard_0_1", ZERO_CENTERED),
        ("run_config.yaml", ZERO_CENTERED),
        ("../transformer_config.json", ZERO_CENTERED),
    ],
)
def test_a_recorded_setting_that_changes_the_tensors_is_refused(model, where, setting, is_on):
    value = is_on if "size" not in setting else 32 if is_on else None
    args = argparse.Namespace(**{setting: value}, swiglu=True, hook=Code(model.folder / "ran"), dtype=torch.bfloat16)
    common = io.BytesIO()
    torch.save({"given": {setting}, "args": args}, common)  # the second mention is only a reference to the first
    folder = save(model, state_dict(model), **({where: args} if "shard" in where else {}))
    texts = {"yaml": f"model:\n  {setting}: {value}\n", "json": f'{{"{setting}": {value}}}'}
    if "shard" not in where:
        (folder / where).write_bytes(texts.get(where[-4:], "").lower().encode() or common.getvalue())
    if is_on:
        with pytest.raises(snapshot.SnapshotError, match=setting):
            check(model, folder)
    else:
        assert check(model, folder).ok
    assert not (model.folder / "ran").exists()


def test_gathered_tensors_in_a_checkpoint_that_megatron_did_not_write_have_no_known_order(model):
    folder = save(model, gathered(state_dict(model)))
    (folder / "metadata.json").unlink()
    with pytest.raises(snapshot.SnapshotError, match="fused_shards"):
        snapshot.plan(model.manifest(), folder)


def test_a_cut_off_record_of_the_settings_is_named(model):
    (save(model, state_dict(model)) / "common.pt").write_bytes(b"PK")
    with pytest.raises(snapshot.SnapshotError, match=r"common\.pt"):
        check(model, model.folder / "dist_ckpt")


@pytest.mark.parametrize(
    "given",
    [lambda one: {"model0": one}, lambda one: [one], lambda one: SimpleNamespace(module=one, _modules={"module": one})],
)
def test_a_live_models_settings_and_shards_are_found_inside_a_dict_or_a_wrapper(model, monkeypatch, given):
    def entry(name, array):
        place = {"global_shape": array.shape, "global_offset": (0,) * array.ndim, "prepend_axis_num": 0}
        return SimpleNamespace(key=name, data=as_torch(array.copy()), dtype=torch.bfloat16, **place)

    entries = {name: entry(name, array) for name, array in state_dict(model).items()}
    members = {"__module__": "megatron.core.models", "sharded_state_dict": lambda _: entries, "config": {}}
    live = type("GPTModel", (), members)()
    monkeypatch.setitem(sys.modules, "megatron.core", sys.modules.get("megatron.core", SimpleNamespace()))
    assert check(model, given(live)).ok
    manifest = model.manifest()
    of_rollout = [snapshot.checksums(one, manifest, "rollout", rank) for rank, one in enumerate(model.sync(manifest))]
    assert snapshot.assert_synced(of_rollout, given(live), manifest).ok
    live.config = {ZERO_CENTERED: True}
    with pytest.raises(snapshot.SnapshotError, match=ZERO_CENTERED):
        check(model, given(live))
