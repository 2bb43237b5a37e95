"""The writer's files are read by safetensors itself and by the receiver's call."""

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize

from snapshot import SnapshotError
from snapshot.checkpoints.safetensors_writer import writing_safetensors

NUMBERS = np.arange(6).reshape(3, 2).T
TENSORS = {
    "int8": NUMBERS[:1].astype(np.int8),
    "bfloat16": NUMBERS.astype(ml_dtypes.bfloat16),
    "float8_e4m3fn": NUMBERS.astype(ml_dtypes.float8_e4m3fn),
    "float32": np.array(2.5, np.float32),
    "float16": NUMBERS.astype(np.float16),
}


def write(paths, tensors=TENSORS, table=TENSORS):
    table = {key: (array.shape, array.dtype.name) for key, array in table.items()}
    with writing_safetensors(dict.fromkeys(paths, table)) as writers:
        for writer in writers:
            for key, array in tensors.items():
                writer.write(key, array)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_receivers_call_gives_each_dtype(tmp_path):
    import paddle

    write([tmp_path / "a.pdparams"])
    loaded = paddle.load(str(tmp_path / "a.pdparams"), safetensors=True)
    assert {key: str(tensor.dtype) for key, tensor in loaded.items()} == {key: f"paddle.{key}" for key in TENSORS}
    for key, array in TENSORS.items():
        assert loaded[key].astype("float32").tolist() == array.astype(np.float32).tolist()


def test_safetensors_reads_an_empty_tensor_and_an_odd_name(tmp_path):
    tensors = {'层"\n': np.ones(3, bool), "empty": np.zeros((0, 4), np.float32)}
    (tmp_path / "a").write_bytes(b"old")
    write([tmp_path / "a"], tensors, tensors)
    assert list(contents(tmp_path)) == ["a"]
    read = {key: (entry["shape"], bytes(entry["data"])) for key, entry in deserialize((tmp_path / "a").read_bytes())}
    assert read == {'层"\n': ([3], b"\1\1\1"), "empty": ([0, 4], b"")}


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"int8": TENSORS["int8"]}, "bfloat16 is in the header, but was not written"),
        (TENSORS | {"int8": NUMBERS}, "int8 was produced as"),
        (TENSORS | {"other": NUMBERS}, "no place for it"),
    ],
)
def test_tensors_that_do_not_fit_the_header_are_refused(tmp_path, tensors, cause):
    with pytest.raises(SnapshotError, match=cause):
        write([tmp_path / "a", tmp_path / "b"], tensors)
