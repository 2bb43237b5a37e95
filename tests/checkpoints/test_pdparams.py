"""Pickles that Paddle and numpy wrote."""

import os
import pickle
import subprocess
import sys
from collections import OrderedDict

import ml_dtypes
import numpy as np
import paddle
import pytest
from reading import open_checkpoint, read_array
from saved_tensors import digests_of, every_kind, paddle_digests, random_tensor

from snapshot import SnapshotError
from snapshot.checkpoints import checkpoint_manifest
from support import ROOT, run


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model_state.pdparams"


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_a_state_dict_reads_as_paddle_loads_it(path, protocol):
    tensors = every_kind() | {"empty": paddle.zeros([0, 2])}
    paddle.save(tensors, str(path), protocol=protocol)
    loaded, manifest = paddle.load(str(path)), checkpoint_manifest(path, digests=True)
    assert {key: (list(p.shape), f"paddle.{p.dtype}") for key, p in manifest.parameters.items()} == {
        key: (list(tensor.shape), str(tensor.dtype)) for key, tensor in loaded.items()
    }
    assert digests_of(manifest) == paddle_digests(tensors)
    assert (manifest.provenance.engine, manifest.holds) == ("checkpoint", {"shapes", "ties", "digests"})
    for key, stored in open_checkpoint(path).items():
        np.testing.assert_array_equal(read_array(stored), tensors[key].numpy(), strict=True)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_numpy_arrays_in_every_protocol(path, protocol):
    matrix = np.arange(12, dtype="float32").reshape(3, 4)
    arrays = {
        # In protocol 2, this key and the next array's one byte are the same string.
        "w": matrix,
        "one byte": np.array([ord("w")], "int8"),
        "b": np.array([200], "uint8"),
        "column-major": np.asfortranarray(matrix),
        "big-endian": matrix.astype(">f4"),
        "strided": matrix[:, ::2],
        "read-only": np.frombuffer(matrix.tobytes(), "int32"),
        "bfloat16": matrix.astype(ml_dtypes.bfloat16),
        "several blocks": np.random.default_rng(0).integers(0, 256, 3 << 20, "uint8"),
        "long key " * 100: matrix[0],
    }
    path.write_bytes(pickle.dumps(OrderedDict(arrays), protocol))
    native = {key: array.astype(array.dtype.newbyteorder("=")) for key, array in arrays.items()}
    stored = open_checkpoint(path)
    assert {key: (t.shape, t.dtype, read_array(t).tobytes()) for key, t in stored.items()} == {
        key: (array.shape, array.dtype.name, array.tobytes()) for key, array in native.items()
    }
    manifest = checkpoint_manifest(path, digests=True)
    assert digests_of(manifest)["column-major"] == paddle.to_tensor(matrix)._md5sum()
    assert digests_of(manifest)["several blocks"] == paddle.to_tensor(arrays["several blocks"])._md5sum()
    assert "ties" not in manifest.holds


def test_the_module_names_of_both_numpy_generations(path):
    written = pickle.dumps({"w": np.ones(3, "float16")}, 3).replace(b"numpy._core", b"numpy.core")
    for data in (written, written.replace(b"numpy.core", b"numpy._core")):
        path.write_bytes(data)
        assert open_checkpoint(path)["w"].shape == (3,)


def test_thousands_of_tensors(path):
    paddle.save({f"experts.{index}.w": paddle.full([index % 7 + 1], index) for index in range(3000)}, str(path))
    stored = open_checkpoint(path)
    assert [read_array(stored[f"experts.{i}.w"]).tolist() for i in range(3000)] == [
        [i] * (i % 7 + 1) for i in range(3000)
    ]


def test_ties(path):
    shared = random_tensor((4, 2))
    paddle.save({"lm_head": shared, "embed": shared, "equal copy": shared.clone()}, str(path))
    assert checkpoint_manifest(path).union.ties() == dict.fromkeys(
        ["embed", "lm_head"], frozenset(["embed", "lm_head"])
    )


def test_tensors_that_only_share_a_name_keep_their_own_values(path):
    tensors = {"a": random_tensor((2,), seed=1), "b": random_tensor((2,), seed=2)}
    tensors["b"].name = tensors["a"].name
    paddle.save(tensors, str(path))
    manifest = checkpoint_manifest(path, digests=True)
    assert digests_of(manifest) == paddle_digests(tensors)
    assert not manifest.union.ties()


@pytest.mark.parametrize("protocol", [2, 4])
def test_nested_containers(path, protocol):
    layer, moment, dense = paddle.nn.Linear(2, 3), random_tensor((3,)), random_tensor((2, 2))
    state = {"model": layer.state_dict(), "moments": [moment], "dense": dense.value().get_tensor()}
    paddle.save(state | {"epoch": 3, "lr": np.float32(0.1), "big": 1 << 70}, str(path), protocol=protocol)
    manifest = checkpoint_manifest(path, digests=True)
    expected = {"model.weight": layer.weight, "model.bias": layer.bias, "moments.0": moment, "dense": dense}
    assert digests_of(manifest) == paddle_digests(expected)
    assert "not a tensor: epoch, lr, big" in manifest.provenance.notes[0]


@pytest.mark.parametrize("protocol", [2, 3])
def test_a_parameter_that_paddle_splits(path, protocol, monkeypatch):
    # Paddle splits at 1 GB, and finds that limit with int(). This makes it 16 elements.
    monkeypatch.setattr("paddle.framework.io_utils.int", lambda number: min(int(number), 16), raising=False)
    tensors = {"big": random_tensor((7, 9), "bfloat16"), "small": random_tensor((2,))}
    paddle.save(tensors, str(path), protocol=protocol)
    assert b"big@@.3" in path.read_bytes()
    assert digests_of(checkpoint_manifest(path, digests=True)) == paddle_digests(tensors)
    np.testing.assert_array_equal(read_array(open_checkpoint(path)["big"]), tensors["big"].numpy(), strict=True)
    saved = pickle.loads(path.read_bytes())
    del saved["big@@.1"]
    path.write_bytes(pickle.dumps(saved))
    with pytest.raises(SnapshotError, match="slices of the large tensor 'big'"):
        open_checkpoint(path)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("name", ["mkdir", "eval"])
def test_foreign_code_is_named_and_not_run(path, protocol, name):
    trace = str(path.parent / "trace")
    call = Calls(os.mkdir, trace) if name == "mkdir" else Calls(eval, f"open({trace!r}, 'w')")
    path.write_bytes(pickle.dumps({"w": np.ones(2), "x": call}, protocol))
    with pytest.raises(SnapshotError, match=rf"model_state.pdparams, byte \d+: .*foreign code, '\w+\.{name}'"):
        open_checkpoint(path)
    assert not os.path.exists(trace)


def _cycle():
    state = {"w": np.ones(1)}
    state["self"] = state
    return state


def _doubling():
    inner = [0]
    for _ in range(30):
        inner = [inner, inner]
    return {"w": inner}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: np.ones(2), "not a dict"),
        (lambda: {"epoch": 3}, "has no tensors"),
        (lambda: {"w": np.array(["text"])}, "not a tensor"),
        (lambda: {"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "both called 'a.b'"),
        (lambda: {(1, 2): np.ones(1)}, "neither text nor a number"),
        (lambda: {"": np.ones(1)}, "key is empty"),
        (_cycle, "contain themselves"),
        (_doubling, "nested too deeply"),
    ],
)
def test_pickles_that_are_no_state_dict(path, make, cause):
    path.write_bytes(pickle.dumps(make()))
    with pytest.raises(SnapshotError, match=cause):
        open_checkpoint(path)


def test_a_second_pickle_is_not_ignored(path):
    path.write_bytes(pickle.dumps({"w": np.ones(1)}) * 2)
    with pytest.raises(SnapshotError, match="follow the pickle"):
        open_checkpoint(path)


def test_headers_are_read_without_paddle_or_numpy(path):
    paddle.save(every_kind(), str(path))
    script = "import snapshot, sys; snapshot.load(sys.argv[1]); print({'paddle', 'numpy'} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", script, path], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert result.stdout == "set()\n", result.stderr


def test_the_command_exits_with_2_and_the_cause(path):
    path.write_bytes(pickle.dumps({"x": Calls(os.getcwd)}))
    result = run("show", path, cwd=ROOT)
    assert result.returncode == 2
    assert "foreign code" in result.stderr
    assert "Traceback" not in result.stderr
