"""The folders of PaddleFormers' Trainer, as they stand."""

import json

import numpy as np
import paddle
import pytest
from reading import open_checkpoint, read_array
from safetensors.numpy import save_file

import snapshot
from snapshot import SnapshotError
from snapshot.checkpoints import read_checkpoint
from snapshot.checkpoints.delivery import open_sent


def save(folder, files):
    """`files` is {the middle of a file's name: {key: the value that fills it}}."""
    for name, values in files.items():
        tensors = {key: paddle.full([2, 3], float(value)) for key, value in values.items()}
        paddle.save(tensors, str(folder / f"model_state.{name}.pdparams"))
    return folder


def test_a_checkpoint_folder_with_model_state_inside(tmp_path):
    paddle.distributed.save_state_dict({"w": paddle.ones([2, 3])}, str(tmp_path / "model_state"))
    paddle.distributed.save_state_dict({"w.moment1": paddle.ones([2, 3])}, str(tmp_path / "optimizer_state"))
    (tmp_path / "trainer_state.json").write_text("{}")
    assert {key: tensor.shape for key, tensor in open_checkpoint(tmp_path).items()} == {"w": (2, 3)}


def test_pipeline_stages_join(tmp_path):
    tensors = open_checkpoint(save(tmp_path, {"pp00": {"layers.0.w": 1}, "pp01": {"layers.1.w": 2}}))
    assert {key: read_array(tensor)[0, 0] for key, tensor in tensors.items()} == {"layers.0.w": 1, "layers.1.w": 2}


@pytest.mark.parametrize(
    "files",
    [
        {"tp00": {"a": 1, "b": 3}, "tp01": {"a": 2, "b": 4}},
        {"tp00_pp00": {"a": 1}, "tp01_pp00": {"a": 2}, "tp00_pp01": {"b": 3}, "tp01_pp01": {"b": 4}},
    ],
)
def test_tensor_parallel_files_give_parts_by_rank_and_never_whole_tensors(tmp_path, files):
    parts = read_checkpoint(save(tmp_path, files)).tensors
    assert {key: [read_array(part)[0, 0] for part in one.parts] for key, one in parts.items()} == {
        "a": [1, 2],
        "b": [3, 4],
    }
    assert [list(view.parameters) for view in snapshot.load(tmp_path).views] == [["a", "b"], ["a", "b"]]
    with pytest.raises(SnapshotError, match="along an unknown axis"):
        read_array(parts["a"])
    with pytest.raises(SnapshotError, match="files of several ranks"):
        open_sent([tmp_path], 1)


@pytest.mark.parametrize(
    ("files", "degree", "cause"),
    [
        ({"tp00": {"a": 1}, "tp02": {"a": 1}}, 1, "missing .* rank 1,"),
        ({"tp00": {"a": 1}}, 2, "missing .* rank 1,"),
        ({"pp01": {"a": 1}}, 1, "missing .* stage 0"),
        (
            {"tp00_pp00": {"a": 1}, "tp01_pp00": {"a": 1}, "tp00_pp01": {"b": 1}},
            2,
            "missing .* rank 1, pipeline stage 1",
        ),
        ({"tp00": {"a": 1, "b": 1}, "tp01": {"a": 1}}, 2, "from different saves: only one has b"),
        ({"moe00": {"a": 1}, "moe02": {"a": 1}}, 1, "missing .* expert-parallel rank 1"),
        ({"tp00_moe00": {"a": 1}, "tp01_moe00": {"a": 1}, "tp00_moe01": {"a": 1}}, 2, "rank 1, .*parallel rank 1"),
        (
            {f"tp0{rank % 2}_moe_sharding0{rank}": {"a": 1} for rank in range(3)},
            2,
            "missing .* tensor-parallel rank 1, .* expert-parallel rank 3",
        ),
        ({"moe00": {"a": 1, "b": 1}, "moe01": {"a": 1}}, 1, "expert-parallel ranks 0 and 1 .* only one has b"),
        ({"moe00": {"experts.0.w": 1}, "moe01": {"experts.0.w": 2}}, 1, "both have 'experts.0.w'"),
        (
            {f"tp0{rank}_moe_sharding0{rank}": {"mlp.grouped_gemm_experts.weight1": rank} for rank in range(2)},
            2,
            "do not say which experts each has",
        ),
        ({"moe00": {"a": 1}, "moe_sharding01": {"a": 1}}, 1, "more than one checkpoint"),
        ({"tp00": {"a": 1}, "tp00_pp01": {"b": 1}}, 1, "more than one checkpoint"),
    ],
)
def test_ranks_that_do_not_make_up_one_save_are_refused(tmp_path, files, degree, cause):
    (tmp_path / "config.json").write_text(json.dumps({"tensor_model_parallel_size": degree}))
    with pytest.raises(SnapshotError, match=cause):
        read_checkpoint(save(tmp_path, files))


@pytest.mark.parametrize(("marks", "expected"), [(("pt", "pt"), "pt"), (("np", "np"), "np"), (("pt", "np"), None)])
def test_a_checkpoint_tells_what_its_files_are_marked_as(tmp_path, marks, expected):
    for key, mark in zip("ab", marks, strict=True):
        save_file({key: np.ones(1, "float32")}, tmp_path / f"{key}.safetensors", {"format": mark})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {key: f"{key}.safetensors" for key in "ab"}}))
    checkpoint = read_checkpoint(index)
    assert (checkpoint.format, checkpoint.containers) == (expected, {"safetensors"})


def test_a_delivery_tells_pickles_from_safetensors_of_the_same_name(tmp_path):
    save(tmp_path, {"tp0.0": {"a": 1}})
    save_file({"a": np.ones(1, "float32")}, tmp_path / "model_state.tp1.1.pdparams")
    found = [(rank, checkpoint.containers) for rank, checkpoint in open_sent(tmp_path, 2).checkpoints]
    assert found == [(0, {"pickle"}), (1, {"safetensors"})]


def test_a_dense_tensor_that_differs_between_expert_parallel_ranks_is_not_read(tmp_path):
    tensors = open_checkpoint(save(tmp_path, {f"moe0{rank}": {"mlp.shared_experts.w": rank} for rank in range(2)}))
    with pytest.raises(SnapshotError, match="replicas have drifted apart"):
        read_array(tensors["mlp.shared_experts.w"])
