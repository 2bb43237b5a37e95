"""The shape, dtype and values of live and stored tensors."""

import gc
import os
import pickle
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import digest_all, open_checkpoint, read_array, read_box
from safetensors.numpy import save_file
from saved_tensors import DTYPES, block_of, random_tensor, save_as_ranks

from snapshot import SnapshotError
from snapshot.checkpoints import reading
from snapshot.weights import file_reading
from snapshot.weights.live import wrap
from snapshot.weights.numbers import magnitude_bound


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_paddle_tensor(dtype):
    tensor = random_tensor((2, 3), dtype)
    assert (wrap(tensor).shape, wrap(tensor).dtype) == ((2, 3), dtype)
    np.testing.assert_array_equal(read_array(tensor), tensor.numpy(), strict=True)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [(np.float32, "float32"), (np.dtype(">i2"), "int16"), ("torch.bfloat16", "bfloat16"), ("VarType.FP16", "float16")],
)
def test_dtype_names(dtype, name):
    assert wrap(SimpleNamespace(shape=(), dtype=dtype)).dtype == name


@pytest.mark.parametrize(("shape", "cause"), [([-1, 2], "unknown length"), ([None, 2], "integers")])
def test_shapes_that_are_not_known(shape, cause):
    with pytest.raises(SnapshotError, match=cause):
        wrap(SimpleNamespace(shape=shape, dtype="float32"))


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


def replace_file(path):
    save_file({"w": np.full(1 << 16, 2, "float32")}, path.with_name("next"))
    os.replace(path.with_name("next"), path)


def rewrite_in_place(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"next")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` does


@pytest.mark.parametrize("change", [replace_file, rewrite_in_place, os.remove])
@pytest.mark.parametrize("read", [read_array, lambda w: read_box(w, ((0, 4),)), lambda w: digest_all({"w": w})])
def test_no_values_come_from_another_version_of_the_file(tmp_path, change, read):
    save_file({"w": np.ones(1 << 16, "float32")}, path := tmp_path / "m.safetensors")
    tensor = open_checkpoint(path)["w"]
    held = read_array(tensor)
    change(path)
    with pytest.raises(SnapshotError, match=r"m\.safetensors: the file changed while it was read"):
        read(tensor)
    assert (held == 1).all()


def test_the_headers_of_a_checkpoint_are_of_one_moment(tmp_path, monkeypatch):
    save_file({"w": np.ones(1, "float32")}, tmp_path / "a.safetensors")
    save_file({"v": np.ones(1, "float32")}, tmp_path / "b.safetensors")
    read_header = reading.read_safetensors

    def while_a_job_saves(file):
        if file.path.name == "b.safetensors":
            replace_file(tmp_path / "a.safetensors")
        return read_header(file)

    monkeypatch.setattr(reading, "read_safetensors", while_a_job_saves)
    with pytest.raises(SnapshotError, match=r"a\.safetensors: the file changed"):
        open_checkpoint(tmp_path)


CUBE = np.arange(120, dtype="float32").reshape(4, 5, 6)
MATRIX = CUBE.reshape(12, 10)


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """The same values, held in every way: {name: (tensor, values)}."""
    folder = tmp_path_factory.mktemp("forms")
    save_file({"safetensors": CUBE, "vector": CUBE.ravel(), "scalar": np.array(3.0, "float32")}, folder / "s")
    arrays = {"column-major": np.asfortranarray(CUBE), "big-endian": CUBE.astype(">f4")}
    (folder / "p5").write_bytes(pickle.dumps(arrays, protocol=5))
    (folder / "p2").write_bytes(pickle.dumps({"text": CUBE}, protocol=2))
    slices = {"OriginShape": CUBE.shape, "slices": ["a", "b"]}
    sliced = {"a": CUBE.ravel()[:47], "b": CUBE.ravel()[47:], "UnpackBigParamInfor@@": {"sliced": slices}}
    (folder / "p3").write_bytes(pickle.dumps(sliced, protocol=3))
    whole = paddle.to_tensor(MATRIX)
    states = [
        {
            "columns": block_of(whole, (0, 12), columns),
            "rows": block_of(whole, rows, (0, 10)),
            "flat": dist.ShardedWeight(
                "", whole.flatten()[run].contiguous(), (12, 10), (12, 10), (0, 0), True, flattened_range=run
            ),
        }
        for columns, rows, run in [((0, 3), (7, 12), slice(53, 120)), ((3, 10), (0, 7), slice(0, 53))]
    ]
    save_as_ranks(states, folder / "d")
    tensors = {
        key: tensor for name in ("s", "p5", "p2", "p3", "d") for key, tensor in open_checkpoint(folder / name).items()
    }
    tensors |= {"numpy": CUBE, "paddle": paddle.to_tensor(CUBE)}
    values = {"vector": CUBE.ravel(), "scalar": np.array(3.0, "float32")} | dict.fromkeys(states[0], MATRIX)
    return {key: (tensor, values.get(key, CUBE)) for key, tensor in tensors.items()}


@given(st.data())
def test_a_box_of_any_tensor_is_its_slice(forms, draws):
    boxes = {}
    for name, (tensor, values) in forms.items():
        if values.shape not in boxes:
            ends = [st.lists(st.integers(0, length), min_size=2, max_size=2).map(sorted) for length in values.shape]
            boxes[values.shape] = tuple(map(tuple, draws.draw(st.tuples(*ends))))
        box = boxes[values.shape]
        expected = values[(*(slice(*axis) for axis in box), ...)]
        np.testing.assert_array_equal(read_box(tensor, box), expected, err_msg=name, strict=True)


@pytest.mark.parametrize(
    ("name", "box", "elements"),
    [
        ("safetensors", ((1, 3), (2, 4), (0, 3)), 2 * 2 * 6),
        ("rows", ((6, 8), (0, 10)), 20),
        ("flat", ((5, 6), (0, 10)), 10),
    ],
)
def test_only_the_rows_of_a_box_are_read(forms, monkeypatch, name, box, elements):
    sizes, read_into = [], file_reading.read_into
    monkeypatch.setattr(file_reading, "read_into", lambda *given: sizes.append(len(given[2])) or read_into(*given))
    read_box(forms[name][0], box)
    assert sum(sizes) == 4 * elements


@pytest.mark.parametrize("box", [((0, 4), (0, 5)), ((0, 5), (0, 5), (0, 6)), ((2, 1), (0, 5), (0, 6))])
def test_a_box_outside_the_tensor_is_refused(forms, box):
    with pytest.raises(SnapshotError, match="is outside a tensor of shape"):
        read_box(forms["safetensors"][0], box)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_the_bound_on_magnitudes_holds_for_every_bit_pattern(dtype):
    item = np.dtype(getattr(ml_dtypes, dtype, dtype))
    values = np.arange(256**item.itemsize).astype(f"u{item.itemsize}").view(item)
    with np.errstate(invalid="ignore"):
        expected = np.maximum(np.abs(values.astype(np.float64)), 2)
    np.testing.assert_array_equal([magnitude_bound(value) for value in values.reshape(-1, 1)], expected)
