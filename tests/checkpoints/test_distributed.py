"""Checkpoints that `paddle.distributed.save_state_dict` wrote."""

import os
import pickle
import shutil

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from reading import open_checkpoint, read_array
from saved_tensors import block_of, digests_of, every_kind, paddle_digests, random_tensor, save_as_ranks

import snapshot
from snapshot import SnapshotError
from snapshot.checkpoints import checkpoint_manifest

WHOLE = {
    "by_column": random_tensor((4, 5), "bfloat16", 1),
    "by_row": random_tensor((12, 2), "float8_e4m3fn", 2),
    "flattened": random_tensor((3, 4), "float32", 3),
    "replicated": random_tensor((3,), "float32", 4),
    "only_on_rank_1": random_tensor((2, 2), "int8", 5),
}


def state_of(rank):
    run = [slice(0, 5), slice(5, 12)][rank]
    flat = WHOLE["flattened"].flatten()[run].contiguous()
    return {
        "by_column": block_of(WHOLE["by_column"], (0, 4), [(0, 3), (3, 5)][rank]),
        "by_row": block_of(WHOLE["by_row"], [(6, 12), (0, 6)][rank], (0, 2)),
        "flattened": dist.ShardedWeight("", flat, (3, 4), (3, 4), (0, 0), is_flattened=True, flattened_range=run),
        "replicated": WHOLE["replicated"],
    } | ({"only_on_rank_1": WHOLE["only_on_rank_1"]} if rank else {})


@pytest.fixture
def folder(tmp_path):
    return save_as_ranks([state_of(0), state_of(1)], tmp_path / "saved")


def assert_whole(path):
    assert snapshot.load(path).parameters == snapshot.capture(WHOLE).parameters
    assert digests_of(checkpoint_manifest(path, digests=True)) == paddle_digests(WHOLE)
    for key, stored in open_checkpoint(path).items():
        np.testing.assert_array_equal(read_array(stored), WHOLE[key].numpy(), strict=True)


def test_one_rank_with_nested_keys(tmp_path):
    tensors = every_kind()
    dist.save_state_dict({"model": tensors}, str(tmp_path))
    expected = snapshot.capture({f"model.{key}": tensor for key, tensor in tensors.items()}, digests=True)
    assert checkpoint_manifest(tmp_path, digests=True).parameters == expected.parameters


@pytest.mark.parametrize("options", [{}, {"safetensors": True}, {"save_replicas": True}], ids=str)
def test_two_ranks_give_global_shapes_and_values(tmp_path, options):
    save_as_ranks([state_of(0), state_of(1)], tmp_path, **options)
    assert_whole(tmp_path)
    assert_whole(tmp_path / "0.metadata")


def test_a_grid_of_blocks(tmp_path):
    whole = random_tensor((4, 6))
    states = [{"w": block_of(whole, rows, columns)} for rows in [(0, 1), (1, 4)] for columns in [(0, 3), (3, 6)]]
    assert digests_of(checkpoint_manifest(save_as_ranks(states, tmp_path), digests=True)) == {"w": whole._md5sum()}


def test_the_latest_of_several_saves(tmp_path):
    for number in (2, 10):
        dist.save_state_dict({"w": paddle.ones([number])}, str(tmp_path), unique_id=number)
    manifest = snapshot.load(tmp_path)
    assert manifest.parameters["w"].shape == (10,)
    assert "latest of 2 saves" in manifest.provenance.notes[0]


def test_older_metadata_without_global_shapes(folder):
    path = folder / "0.metadata"
    metadata = pickle.loads(path.read_bytes())
    for records in metadata.state_dict_metadata.values():
        for record in records:
            del vars(record)["global_shape"]
            vars(record)["local_shape"] = tuple(map(np.int64, record.local_shape))
    path.write_bytes(pickle.dumps(metadata, 2).replace(b"flex_checkpoint.dcp", b"checkpoint"))
    assert_whole(folder)


def test_one_ranks_file_says_that_it_is_a_shard(folder):
    manifest = snapshot.load(folder / "1_0.distcp")
    assert manifest.parameters["by_column"].shape == (4, 2)
    assert "one shard" in manifest.provenance.notes[0]


FAULTS = {
    "missing shard: 1_0.distcp": lambda folder: (folder / "1_0.distcp").unlink(),
    "its .metadata file is missing": lambda folder: (folder / "0.metadata").unlink(),
    "1_0.distcp, byte .*cut off": lambda folder: os.truncate(folder / "1_0.distcp", 300),
    "0.metadata, byte .*cut off": lambda folder: os.truncate(folder / "0.metadata", 300),
    "from different saves": lambda folder: shutil.copy(folder / "0_0.distcp", folder / "1_0.distcp"),
    "1_0.distcp lacks it": lambda folder: paddle.save({"x": paddle.ones([1])}, str(folder / "1_0.distcp")),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_faults_in_the_files(folder, cause):
    FAULTS[cause](folder)
    with pytest.raises(SnapshotError, match=cause):
        snapshot.load(folder)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [([(0, 2), (2, 4)], "only 8 of its 12 elements"), ([(0, 3), (2, 5)], "overlap"), ([(0, 3), (1, 6)], "overlap")],
)
def test_shards_that_do_not_tile_the_tensor(tmp_path, columns, cause):
    whole = random_tensor((2, 6))
    save_as_ranks([{"w": block_of(whole, (0, 2), span)} for span in columns], tmp_path)
    with pytest.raises(SnapshotError, match=cause):
        snapshot.load(tmp_path)


def test_ranks_that_each_call_their_part_the_whole(tmp_path):
    save_as_ranks([{"w": paddle.ones([2, 3])}, {"w": paddle.ones([2, 2])}], tmp_path)
    with pytest.raises(SnapshotError, match="sharded_state_dict"):
        snapshot.load(tmp_path)
