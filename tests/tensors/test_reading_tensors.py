"""The shape, dtype and values of live and stored tensors."""

import gc
import os
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file
from saved_tensors import DTYPES, random_tensor

from snapshot import SnapshotError
from snapshot.checkpoints import open_checkpoint
from snapshot.tensors.data import read_array
from snapshot.tensors.metadata import dtype_of, shape_of


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_paddle_tensor(dtype):
    tensor = random_tensor((2, 3), dtype)
    assert (shape_of(tensor), dtype_of(tensor)) == ((2, 3), dtype)
    np.testing.assert_array_equal(read_array(tensor), tensor.numpy(), strict=True)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [(np.float32, "float32"), (np.dtype(">i2"), "int16"), ("torch.bfloat16", "bfloat16"), ("VarType.FP16", "float16")],
)
def test_dtype_names(dtype, name):
    assert dtype_of(SimpleNamespace(dtype=dtype)) == name


@pytest.mark.parametrize(("shape", "cause"), [([-1, 2], "unknown length"), ([None, 2], "whole numbers")])
def test_shapes_that_are_not_known(shape, cause):
    with pytest.raises(SnapshotError, match=cause):
        shape_of(SimpleNamespace(shape=shape))


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_cpu_memory_is_borrowed_read_only_and_outlives_a_clear(order):
    tensor = paddle.full([256, 1024], 7.0).transpose(order)
    strides = tensor.strides
    array = read_array(tensor)
    assert tensor.strides == strides
    assert array.ctypes.data == tensor.data_ptr()
    assert not array.flags.writeable
    tensor._clear_data()
    del tensor
    gc.collect()
    paddle.full([1 << 18], 1.0)
    assert (array == 7).all()


def test_holding_many_stored_arrays_takes_few_descriptors(tmp_path):
    save_file({str(index): np.full(1 << 16, index % 100, "int8") for index in range(400)}, tmp_path / "m.safetensors")
    before = len(os.listdir("/dev/fd"))
    arrays = {key: read_array(tensor) for key, tensor in open_checkpoint(tmp_path).items()}
    assert len(os.listdir("/dev/fd")) - before < 200
    assert all((array == int(key) % 100).all() for key, array in arrays.items())


def test_a_file_that_shrinks_after_its_header_was_read(tmp_path):
    save_file({"w": np.ones(1 << 16, "float32")}, path := tmp_path / "m.safetensors")
    tensor = open_checkpoint(path)["w"]
    os.truncate(path, 1000)
    with pytest.raises(SnapshotError, match="cut off"):
        read_array(tensor)
