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
    assert read_checkpoint(tmp_path).folder == tmp_path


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
    with pytest.raises(SnapshotError, match="nothing says how their parts join"):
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
        ({"tp00": {"a": 1, "b": 1}, "tp01": {"a": 1}}, 2, "not of one save: only one holds b"),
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
    assert (checkpoint.format, checkpoint.containers, checkpoint.folder) == (expected, {"safetensors"}, tmp_path)


def test_a_delivery_tells_pickles_from_safetensors_of_the_same_name(tmp_path):
    save(tmp_path, {"tp0.0": {"a": 1}})
    save_file({"a": np.ones(1, "float32")}, tmp_path / "model_state.tp1.1.pdparams")
    found = [(rank, checkpoint.containers) for rank, checkpoint in open_sent(tmp_path, 2).checkpoints]
    assert found == [(0, {"pickle"}), (1, {"safetensors"})]
