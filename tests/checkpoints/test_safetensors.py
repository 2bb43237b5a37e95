"""Files that the safetensors library wrote: alone, with an index, and in folders."""

import json
import os
from itertools import product

import numpy as np
import paddle
import pytest
import safetensors.numpy
import safetensors.paddle
from paddle.distributed.flex_checkpoint.dcp.utils import create_hf_ckpt_metadata
from reading import open_checkpoint
from saved_tensors import digests_of, every_kind, paddle_digests

import snapshot
from snapshot import SnapshotError
from snapshot.checkpoints import checkpoint_manifest

FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"


def save(path, *keys):
    safetensors.numpy.save_file({key: np.ones((2, 3), "float32") for key in keys}, path)


def write_index(folder, weight_map, encoding="utf-8"):
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 72}, "weight_map": weight_map}), encoding)


@pytest.fixture
def sharded(tmp_path):
    save(tmp_path / FIRST, "a", "b")
    save(tmp_path / SECOND, "c")
    write_index(tmp_path, {"a": FIRST, "b": FIRST, "c": SECOND})
    return tmp_path


@pytest.mark.parametrize("name", ["model.safetensors", "model_state.pdparams", "weights"])
def test_one_file_under_any_name(tmp_path, name):
    tensors = every_kind()
    paddle.save(tensors, str(tmp_path / name), safetensors=True)
    assert snapshot.load(tmp_path / name).parameters == snapshot.capture(tensors).parameters
    manifest = checkpoint_manifest(tmp_path / name, digests=True)
    assert digests_of(manifest) == paddle_digests(tensors)
    assert manifest.holds == {"shapes", "digests"}


def test_a_header_whose_length_starts_like_a_pickle_or_json(tmp_path):
    path, first_bytes = tmp_path / "weights", set()
    for length in range(1, 300, 4):
        save(path, "k" * length)
        first_bytes.add(path.read_bytes()[0])
        assert list(open_checkpoint(path)) == ["k" * length]
    assert {0x80, ord(" ")} <= first_bytes


def test_bfloat16_that_went_through_numpy(tmp_path):
    tensor = paddle.ones([2], "bfloat16")
    safetensors.numpy.save_file({"w": tensor.numpy()}, tmp_path / "m.safetensors")
    assert open_checkpoint(tmp_path)["w"].dtype == "bfloat16"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_or_its_folder(sharded, encoding):
    write_index(sharded, {"a": FIRST, "b": FIRST, "c": SECOND}, encoding)
    for source in (sharded, sharded / INDEX):
        manifest = snapshot.load(source)
        assert (list(manifest.parameters), manifest.provenance.notes) == (["a", "b", "c"], ())


def test_shards_without_their_index(sharded):
    (sharded / INDEX).unlink()
    assert list(open_checkpoint(sharded)) == ["a", "b", "c"]


def test_one_shard_says_that_it_is_one(sharded):
    assert "one shard" in snapshot.load(sharded / FIRST).provenance.notes[0]


def test_an_index_of_pdparams(tmp_path):
    paddle.save({"a": paddle.ones([2])}, str(tmp_path / "model_state-00001-of-00001.pdparams"))
    index = {"weight_map": {"a": "model_state-00001-of-00001.pdparams"}}
    (tmp_path / "model_state.pdparams.index.json").write_text(json.dumps(index))
    assert open_checkpoint(tmp_path)["a"].shape == (2,)


def test_the_training_state_beside_a_model_is_left_alone(sharded):
    for name in ("optimizer.safetensors.index.json", "master_weights.safetensors", "pytorch_model.bin.index.json"):
        (sharded / name).write_text("not read")
    assert list(open_checkpoint(sharded)) == ["a", "b", "c"]


def test_the_metadata_that_paddle_leaves_when_it_loads_safetensors_is_no_second_checkpoint(sharded):
    create_hf_ckpt_metadata(str(sharded))
    assert list(sharded.glob("*.metadata"))
    manifest = snapshot.load(sharded)
    assert (list(manifest.parameters), manifest.provenance.notes) == (["a", "b", "c"], ())


@pytest.mark.parametrize("other", ["tf_model.h5", "flax_model.msgpack"])
@pytest.mark.parametrize("read", ["model.safetensors", INDEX])
def test_a_published_models_tensorflow_and_flax_indexes_are_no_second_checkpoint(tmp_path, read, other):
    add_checkpoint(tmp_path, read)
    (tmp_path / f"{other}.index.json").write_text(json.dumps({"weight_map": {"w": "not downloaded"}}))
    assert list(open_checkpoint(tmp_path)) == [read]


def add_checkpoint(folder, name):
    """Its one tensor is called `name`. Formats are told by content, so safetensors can stand in for them all."""
    if name.endswith(".index.json"):
        stem, suffix, *_ = name.split(".")
        save(folder / (shard := f"{stem}-00001-of-00001.{suffix}"), name)
        (folder / name).write_text(json.dumps({"weight_map": {name: shard}}))
    elif name == "model_state":
        paddle.distributed.save_state_dict({name: paddle.ones([2])}, str(folder / name))
    elif name == "0.metadata":
        paddle.distributed.save_state_dict({name: paddle.ones([2])}, str(folder))
    else:
        save(folder / name, name)


@pytest.mark.parametrize(
    ("read", "left"),
    [
        *product(["model.safetensors", INDEX], ["pytorch_model.bin", "pytorch_model.bin.index.json", "model.pt"]),
        (INDEX, FIRST),
        (INDEX, "model_state.pdparams"),
        ("pytorch_model.bin.index.json", "value_head.safetensors"),
        ("model_state.pdparams", "model.pth"),
        ("0.metadata", "model.pt"),
    ],
)
def test_a_second_checkpoint_that_is_not_read_is_named(tmp_path, read, left):
    for name in (read, left):
        add_checkpoint(tmp_path, name)
    manifest = snapshot.load(tmp_path)
    assert list(manifest.parameters) == [read]
    assert left in manifest.provenance.notes[0].partition(", and not ")[2]
    assert list(open_checkpoint(tmp_path / left)) == [left]


@pytest.mark.parametrize(
    "names",
    [
        *product(
            ["model.safetensors", INDEX, "pytorch_model.bin", "model_state.pdparams"], ["0.metadata", "model_state"]
        ),
        ("model.safetensors", INDEX),
        ("model.safetensors", "model_state.pdparams"),
        ("pytorch_model.bin", "pytorch_model.bin.index.json"),
        ("pytorch_model.bin", "value_head.safetensors"),
        ("model.bin", "model.pt"),
    ],
    ids=str,
)
def test_two_checkpoints_between_which_nothing_decides_are_refused(tmp_path, names):
    for name in names:
        add_checkpoint(tmp_path, name)
    with pytest.raises(SnapshotError, match="more than one checkpoint") as error:
        snapshot.load(tmp_path)
    assert all(name in str(error.value) for name in names)


def test_a_tensor_that_the_index_forgets_is_included_and_said(sharded):
    write_index(sharded, {"a": FIRST, "c": SECOND})
    manifest = snapshot.load(sharded)
    assert list(manifest.parameters) == ["a", "b", "c"]
    assert "does not list b" in manifest.provenance.notes[0]


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
FAULTS = {
    f"missing shard: {SECOND}": lambda folder: (folder / SECOND).unlink(),
    "missing shard: number 2 of the 2": lambda folder: [(folder / name).unlink() for name in (SECOND, INDEX)],
    f"{SECOND}: a Git LFS pointer": lambda folder: (folder / SECOND).write_text(LFS),
    f"{INDEX}: a Git LFS pointer": lambda folder: (folder / INDEX).write_text(LFS),
    f"{SECOND}: the file is cut off": lambda folder: os.truncate(folder / SECOND, 80),
    f"{SECOND}: the file is empty": lambda folder: os.truncate(folder / SECOND, 0),
    f"{INDEX}, line 1.*cut off": lambda folder: os.truncate(folder / INDEX, 60),
    f"{SECOND}: not a checkpoint": lambda folder: (folder / SECOND).write_text("<html>404 Not Found</html>"),
    "a zip archive": lambda folder: (folder / SECOND).write_bytes(b"PK\3\4" + bytes(40)),
    "not a regular file": lambda folder: [(folder / SECOND).unlink(), os.mkfifo(folder / SECOND)],
    "puts 'c' in .*, which does not contain it": lambda folder: write_index(folder, {"c": FIRST}),
    "outside the checkpoint's folder": lambda folder: write_index(folder, {"c": f"../{FIRST}"}),
    "file name is not text": lambda folder: write_index(folder, {"c": [FIRST]}),
    "named as a shard, but it is JSON": lambda folder: write_index(folder, {"c": INDEX}),
    'no "weight_map"': lambda folder: (folder / INDEX).write_text('{"metadata": {}}'),
    "has no tensors": lambda folder: write_index(folder, {}),
    "more than one checkpoint": lambda folder: (folder / "other.safetensors.index.json").write_text("{}"),
    "both contain 'c'": lambda folder: [(folder / INDEX).unlink(), save(folder / "other.safetensors", "c")],
    "no checkpoint here": lambda folder: [path.unlink() for path in list(folder.iterdir())],
}


@pytest.mark.parametrize("cause", FAULTS)
def test_faults_in_a_folder(sharded, cause):
    FAULTS[cause](sharded)
    with pytest.raises(SnapshotError, match=cause):
        snapshot.load(sharded)


def write_raw(path, header, data_bytes):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(data_bytes))
    return path


def entry(start=0, end=8, dtype="F32", shape=(2,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("header", "data_bytes", "cause"),
    [
        ({"a": entry(), "b": entry(4, 12)}, 12, "'b' overlaps"),
        ({"a": entry(), "b": entry(12, 20)}, 20, "'b' follows a gap"),
        ({"a": entry()}, 9, r"1 byte\(s\) follow"),
        ({"a": entry(shape=[3])}, 8, r"do not fit float32 \[3\]"),
        ({"a": entry(shape=[-1, -2])}, 8, "no valid shape"),
        ({"a": entry(8, 0)}, 8, "no valid data_offsets"),
        ({"a": entry(dtype=4)}, 8, r"\['a'\].dtype: Expected `str`"),
        ({"a": 1}, 0, r"\['a'\]: Expected `object`"),
        (b'{"\xff": 1}', 0, "not UTF-8"),
    ],
)
def test_headers_that_the_library_refuses_too(tmp_path, header, data_bytes, cause):
    path = write_raw(tmp_path / "m.safetensors", header, data_bytes)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.numpy.load_file(path)
    with pytest.raises(SnapshotError, match=cause):
        open_checkpoint(path)


def test_a_huge_header_is_not_read(tmp_path):
    (path := tmp_path / "m.safetensors").write_bytes((1 << 31).to_bytes(8, "little") + b"{")
    with pytest.raises(SnapshotError, match="limit of 100 MB"):
        open_checkpoint(path)


@pytest.mark.parametrize(
    ("code", "length", "dtype"),
    [
        ("F8_E8M0", 2, "float8_e8m0fnu"),
        ("F8_E4M3FNUZ", 2, "float8_e4m3fnuz"),
        ("F8_E5M2FNUZ", 2, "float8_e5m2fnuz"),
        ("F4", 1, "float4_e2m1fn_x2"),
    ],
)
def test_the_narrow_floats_have_torchs_names_and_shapes(tmp_path, code, length, dtype):
    path = write_raw(tmp_path / "m.safetensors", {"a": entry(0, length, code)}, length)
    assert checkpoint_manifest(path).parameters["a"][:2] == ((length,), dtype)


def test_a_new_dtype_has_a_shape_but_no_digest(tmp_path):
    path = write_raw(tmp_path / "m.safetensors", {"a": entry(0, 1, "I4")}, 1)
    assert checkpoint_manifest(path).parameters["a"][:2] == ((2,), "i4")
    with pytest.raises(SnapshotError, match="dtype i4 cannot be read"):
        checkpoint_manifest(path, digests=True)
