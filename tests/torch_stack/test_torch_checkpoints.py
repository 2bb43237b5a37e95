"""Checkpoints that the real torch saved. The expected values are torch's own, or those of a safetensors file."""

import argparse
import hashlib
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import zipfile
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from reading import open_checkpoint

import snapshot
from snapshot import SnapshotError
from snapshot.checkpoints import checkpoint_manifest
from support import ROOT

torch = pytest.importorskip("torch", reason="torch is not installed; it comes with the extra `vllm`")
dcp = pytest.importorskip("torch.distributed.checkpoint")
load_file = pytest.importorskip("safetensors.torch").load_file
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

WAYS = [
    *("bin", "bin-index", "training.pt"),
    *("dcp", "dcp-app", "dcp-nested", "dcp-beside", "dcp-fsdp2-tp", "dcp-hf", "dcp-hf-consolidated"),
    *("verl-fsdp2", "verl-hsdp", "verl-fsdp2-tp", "verl-fsdp1", "verl-fsdp1-mesh"),
]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """Four ranks divide neither the vocabulary nor the router's six rows, of which the last rank gets none."""
    folder = tmp_path_factory.mktemp("saves")
    config = json.loads((ROOT / "examples/tiny-moe/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 1002, "n_routed_experts": 6}))
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    for command in (
        [ROOT / "examples/make_trainer.py", folder, folder / "safetensors"],
        [Path(__file__).with_name("checkpoint_ranks.py"), folder],
    ):
        result = subprocess.run([sys.executable, *command], env=env, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stderr
    weights = load_file(folder / "safetensors/model.safetensors")
    for name in ("bin", "bin-index"):
        (folder / name).mkdir()
        torch.save(argparse.Namespace(), folder / name / "training_args.bin")
    torch.save(weights, folder / "bin/pytorch_model.bin")
    files = {key: f"pytorch_model-0000{1 + number % 2}-of-00002.bin" for number, key in enumerate(weights)}
    for name in set(files.values()):
        torch.save({key: weights[key] for key in weights if files[key] == name}, folder / "bin-index" / name)
    (folder / "bin-index/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]}
    torch.save({"model_state_dict": weights, "optimizer_state_dict": optimizer, "epoch": 1}, folder / "training.pt")
    return folder


@pytest.fixture(scope="module")
def manifest(saves):
    return snapshot.capture_path(saves, engine="predict", tensor_parallel_size=2)


def with_digests(path):
    return checkpoint_manifest(path, digests=True)


def bits(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_holds(path, state):
    found = {key: (one.shape, one.dtype, one.digest) for key, one in with_digests(path).parameters.items()}
    assert found == {
        key: (tuple(value.shape), str(value.dtype).removeprefix("torch."), hashlib.md5(bits(value)).hexdigest())
        for key, value in state.items()
    }


def converted(manifest, trainer, **options):
    plan = snapshot.plan(manifest, trainer, **options)
    return [{key: value.tobytes() for key, value in dict(plan.apply(trainer, rank)).items()} for rank in range(2)]


def ties(path):
    return {key: one.same_as for key, one in snapshot.load(path).parameters.items() if one.same_as}


@pytest.mark.parametrize("way", WAYS)
def test_every_save_holds_the_weights_and_converts_to_the_same_bytes(saves, manifest, way):
    assert_holds(saves / way, load_file(saves / "safetensors/model.safetensors"))
    assert converted(manifest, saves / way) == converted(manifest, saves / "safetensors")
    if way != "dcp-hf-consolidated":  # torch leaves no mark in these files
        assert snapshot.plan(manifest, saves / way).plan.trainer.origin.framework == "torch"


@pytest.mark.parametrize("way", ["dcp-app", "verl-fsdp2-tp"])
def test_a_right_sync_passes_and_one_wrong_value_fails(saves, manifest, way):
    plan = snapshot.plan(manifest, saves / "safetensors")
    sent = [{key: value.copy() for key, value in dict(plan.apply(saves / "safetensors", r)).items()} for r in range(2)]
    report = snapshot.check(manifest, saves / way, sent, values=True)
    assert report.ok, str(report)
    sent[1]["lm_head.linear.weight"][-1, -1] += 1
    assert snapshot.check(manifest, saves / way, sent, values=True).exit_code == 1


def test_verls_config_is_compared_with_the_baselines(saves, manifest, tmp_path):
    folder = shutil.copytree(saves / "verl-fsdp2", tmp_path / "actor")
    config = folder / "huggingface/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_key_value_heads": 2}))
    assert "config-mismatch" in str(snapshot.check(manifest, folder))


def test_verls_adapter_config_gives_the_scaling(saves, manifest, tmp_path):
    weights, name = load_file(saves / "safetensors/model.safetensors"), "model.layers.0.self_attn.o_proj"
    base = weights.pop(f"{name}.weight")
    a, b = torch.full((2, base.shape[1]), 0.5), torch.full((base.shape[0], 2), 0.25)
    parts = {"base_layer": base, "lora_A.default": a, "lora_B.default": b}
    state = weights | {f"{name}.{part}.weight": value for part, value in parts.items()}
    state = {f"base_model.model.{key}": value for key, value in state.items()}
    torch.save(state, tmp_path / "model_world_size_1_rank_0.pt")
    (tmp_path / "lora_adapter").mkdir()
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 8, "target_modules": [name]}
    (tmp_path / "lora_adapter/adapter_config.json").write_text(json.dumps(config))
    torch.save(weights | {f"{name}.weight": (base.float() + 4 * b @ a).bfloat16()}, tmp_path / "merged.pt")
    settings = {"trainer": {"lora_merged": False}}
    assert converted(manifest, tmp_path, settings=settings) == converted(manifest, tmp_path / "merged.pt")


def test_values_are_read_without_torch(saves):
    script = (
        "import sys; from snapshot.checkpoints import checkpoint_manifest as read; "
        "[read(path, digests=True) for path in sys.argv[1:]]; print('torch' in sys.modules)"
    )
    paths = [saves / way for way in ("bin", "dcp-app", "dcp-hf", "verl-fsdp1")]
    result = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True, timeout=300)
    assert result.stdout == "False\n", result.stderr


def test_views_of_one_storage(tmp_path):
    base = torch.arange(120.0).reshape(4, 5, 6)
    state = {
        "whole": base,
        "tied": base.detach(),
        "parameter": torch.nn.Parameter(base[1]),
        "offset": base[2:],
        "transposed": base[0].T,
        "permuted": base.permute(1, 2, 0),
        "stepped": base[1::2, :, 1:5:3],
        "expanded": base[3, 1].expand(3, 6),
        "square": base[0, :, :5],
        "square_transposed": base[0, :, :5].T,
        "scalar": base[1, 2, 3],
        "empty": base[4:],
    }
    state["parameter"].is_expert = state["offset"].is_expert = True  # attributes change how a tensor is pickled
    torch.save(state, path := tmp_path / "model.pt")
    assert_holds(path, state)
    assert ties(path) == {"whole": "tied"}
    for key, tensor in open_checkpoint(path).items():
        for box in product(*[[(0, 1), (1, length)] for length in tensor.shape if key != "empty"]):
            assert key == "empty" or tensor.read(box).tolist() == state[key][tuple(slice(*s) for s in box)].tolist()


@pytest.mark.parametrize("protocol", [2, 4])
def test_every_dtype(tmp_path, protocol):
    names = (
        "bfloat16 float16 float32 float64 float8_e4m3fn float8_e5m2 float8_e8m0fnu bool uint8 int8 int16 int32 int64"
    )
    state = {name: torch.arange(1, 7).to(getattr(torch, name))[2:] for name in [*names.split(), "uint32", "complex64"]}
    torch.save(state, tmp_path / "model.pt", pickle_protocol=protocol)
    assert_holds(tmp_path / "model.pt", state)
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    assert_holds(tmp_path / "dcp", state)


def test_a_tensor_beyond_4_gib_in_a_zip64_archive(tmp_path):
    """torch leaves a hole in place of the data, so the file takes no room."""
    path, value = tmp_path / "model.pt", torch.tensor([1.5, 2.5])
    with torch.serialization.skip_data():
        torch.save({"large": torch.empty(5 << 30, dtype=torch.uint8), "last": value}, path)
    with path.open("r+b") as file:
        file.seek(torch._C.PyTorchFileReader(str(path)).get_record_offset("data/1"))
        file.write(bits(value))
    tensors = open_checkpoint(path)
    assert (tensors["large"].shape, tensors["last"].read().tolist()) == ((5 << 30,), [1.5, 2.5])


def test_a_tie_is_kept_in_rank_files(saves):
    tensors = open_checkpoint(saves / "tied")
    assert tensors["embed.weight"].identity == tensors["head.weight"].identity


def test_an_unknown_dict_beside_the_model_is_not_dropped(tmp_path):
    state = {"model": {"w": torch.ones(1)}, "lora": {"w": torch.zeros(1)}, "optimizer": {"m": torch.ones(1)}}
    torch.save(state, tmp_path / "model.pt")
    dcp.save(state, checkpoint_id=tmp_path / "dcp")
    for name in ("model.pt", "dcp"):
        assert_holds(tmp_path / name, {"w": torch.ones(1), "lora.w": torch.zeros(1)})


def test_metadata_with_save_plans_and_extra_state_as_megatron_writes_it(tmp_path):
    state = {"decoder.layers.mlp.weight": torch.ones(2, 3), "decoder.layers.mlp._extra_state/shard_0_2": b"state"}
    dcp.save(state, checkpoint_id=tmp_path)
    planner = dcp.DefaultSavePlanner()
    planner.set_up_planner(state)
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    metadata.all_local_plans = [planner.create_local_plan()]
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    torch.save({"args": argparse.Namespace()}, tmp_path / "common.pt")
    assert_holds(tmp_path, {"decoder.layers.mlp.weight": torch.ones(2, 3)})


@pytest.mark.parametrize(
    ("way", "name"),
    [
        ("bin-index", "pytorch_model-00002-of-00002.bin"),
        ("dcp", "__3_0.distcp"),
        ("dcp", ".metadata"),
        ("dcp-hf", "shard-00002-model-*"),
        ("verl-fsdp2", "model_world_size_4_rank_3.pt"),
        ("verl-hsdp", "model_world_size_4_rank_0.pt"),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "cut off"])
def test_a_missing_or_truncated_file_is_named(saves, tmp_path, way, name, fault):
    folder = shutil.copytree(saves / way, tmp_path / "copy")
    for path in folder.glob(name):
        path.unlink() if fault == "missing" else os.truncate(path, path.stat().st_size - 30)
    with pytest.raises(SnapshotError, match=fault) as error:
        snapshot.load(folder)
    assert name.rstrip("*") in str(error.value)


def test_sharded_safetensors_without_their_last_rank_do_not_pass(saves, manifest, tmp_path):
    shutil.copytree(saves / "dcp-hf", tmp_path / "copy", ignore=shutil.ignore_patterns("shard-00004-*"))
    report = snapshot.check(manifest, tmp_path / "copy")
    assert report.exit_code != 0
    assert "3 rank(s)" in str(report)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("dcp/__0_0.distcp", "give its folder"),
        ("dcp-hf/shard-00001-model-00001-of-00002.safetensors", "give its folder"),
        ("verl-fsdp2/model_world_size_4_rank_0.pt", "give its folder"),
        ("partial", "'w': it has the placement Partial"),
        ("drifted", "'w'.*replicas have drifted apart"),
    ],
)
def test_what_is_not_one_full_model_is_refused(saves, path, cause):
    with pytest.raises(SnapshotError, match=cause):
        with_digests(saves / path)


@pytest.mark.parametrize(
    "path",
    [
        "verl-fsdp1/model_world_size_4_rank_0.pt",
        "verl-fsdp2/model_world_size_4_rank_0.pt",
        "dcp-hf/shard-00002-model-00001-of-00002.safetensors",
    ],
)
def test_a_renamed_rank_file_is_not_taken_for_the_model(saves, tmp_path, path):
    with pytest.raises(SnapshotError, match="a shard is missing"):
        snapshot.load(shutil.copy(saves / path, tmp_path / "model.bin"))


def test_a_chunk_of_another_save_is_refused(tmp_path):
    dcp.save({"w": torch.ones(2, 3)}, checkpoint_id=tmp_path / "one")
    dcp.save({"w": torch.ones(3, 2)}, checkpoint_id=tmp_path / "other")
    shutil.copy(tmp_path / "other/__0_0.distcp", tmp_path / "one")
    with pytest.raises(SnapshotError, match="different saves"):
        with_digests(tmp_path / "one")


def test_verls_ranks_must_be_at_one_step(saves, tmp_path):
    folder = shutil.copytree(saves / "verl-fsdp2", tmp_path / "actor")
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5])  # its state has a Counter, which is foreign code

    def save_extra_state(rank):
        rng = {"cpu": torch.get_rng_state(), "numpy": np.random.get_state(), "random": random.getstate()}
        state = {"lr_scheduler": scheduler.state_dict(), "rng": rng}
        torch.save(state, folder / f"extra_state_world_size_4_rank_{rank}.pt")

    for rank in range(4):
        save_extra_state(rank)
    assert snapshot.load(folder).provenance.notes == ()
    optimizer.step()
    scheduler.step()
    save_extra_state(2)
    with pytest.raises(SnapshotError, match=r"different saves: .*rank_0.pt is from step 0, .*rank_2.pt is from step 1"):
        snapshot.load(folder)


@pytest.mark.parametrize(("way", "name"), [("bin", "pytorch_model.bin"), ("bin-index", "pytorch_model.bin.index.json")])
def test_safetensors_are_read_as_transformers_reads_them_and_the_other_save_is_named(
    saves, manifest, tmp_path, way, name
):
    shutil.copytree(saves / way, tmp_path, dirs_exist_ok=True)
    shutil.copy(saves / "safetensors/model.safetensors", tmp_path)
    report = snapshot.check(manifest, tmp_path, trainer_format="auto")
    assert report.ok
    assert any("read model.safetensors, and not" in notice and name in notice for notice in report.notices)


@pytest.mark.parametrize("way", ["dcp", "dcp-hf", "verl-fsdp2"])
def test_a_distributed_save_beside_indexed_safetensors_is_refused(saves, tmp_path, way):
    for source in (way, "dcp-hf-consolidated"):
        shutil.copytree(saves / source, tmp_path, dirs_exist_ok=True)
    with pytest.raises(SnapshotError, match="more than one checkpoint"):
        snapshot.load(tmp_path)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (MakesFolder, r"foreign code, '\w+\.mkdir'"),
        (lambda _: argparse.Namespace(), "argparse.Namespace"),
        (lambda _: torch.eye(2).to_sparse(), "_rebuild_sparse_tensor"),
        (lambda _: torch.ones(2, device="meta"), "_rebuild_meta_tensor_no_storage"),
        (lambda _: torch.ones(2, dtype=torch.complex64).conj(), "'x': it is a conjugated"),
    ],
)
def test_what_is_not_plain_data_is_named_and_not_run(tmp_path, make, cause):
    torch.save({"w": torch.ones(1), "x": make(tmp_path / "trace")}, tmp_path / "model.pt")
    with pytest.raises(SnapshotError, match=cause):
        snapshot.load(tmp_path / "model.pt")
    assert not (tmp_path / "trace").exists()


def test_the_format_before_torch_1_6_is_refused(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "model.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(SnapshotError, match=r"before 1\.6"):
        snapshot.load(tmp_path / "model.pt")


def test_fastdeploy_is_not_sent_torchs_files(manifest, tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "model_state.tp0.0.pdparams")
    with pytest.raises(SnapshotError, match="FastDeploy cannot open"):
        snapshot.check(manifest, sent=tmp_path)


@pytest.mark.parametrize("name", ["tied/model_world_size_4_rank_1.pt", "dcp/.metadata", "dcp/__0_0.distcp"])
def test_a_changed_byte_gives_tensors_or_a_clear_error(saves, tmp_path, name):
    shutil.copytree(saves / "tied", tmp_path / "tied")
    dcp.save({"model": {"w": torch.ones(2, 3).T}, "step": 1}, checkpoint_id=tmp_path / "dcp")
    path, chance = tmp_path / name, random.Random(0)
    data = path.read_bytes()
    end = zipfile.ZipFile(path).infolist()[1].header_offset if name.endswith(".pt") else len(data)
    refused = 0
    for _ in range(int(os.environ.get("FUZZ_EXAMPLES", 100))):
        at = chance.randrange(end)
        path.write_bytes(data[:at] + chance.randbytes(1) + data[at + 1 :])
        refused += 1
        with suppress(SnapshotError):
            with_digests(path.parent)
            refused -= 1
    assert refused
