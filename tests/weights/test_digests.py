"""Digests against Paddle's own `Tensor._md5sum()`."""

import hashlib
import threading
import tracemalloc
import weakref
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import paddle
import pytest
from reading import digest_all
from saved_tensors import DTYPES, digests_of, paddle_digests, random_tensor

import snapshot

VIEWS = {
    "transposed": lambda tensor: tensor.transpose([2, 0, 1]),
    "later rows": lambda tensor: tensor[2:],
    "columns": lambda tensor: tensor[:, 1:4],
    "every other": lambda tensor: tensor[::2, :, 1::3],
    "backwards": lambda tensor: tensor[::-1],
    "one element": lambda tensor: tensor[1, 2, 3],
    "one line": lambda tensor: tensor[:, 2, 3],
}


class OnGpu:
    """As Paddle's GPU tensor: its pointer is no host address, and `numpy()` copies, in the caller's device context."""

    place = SimpleNamespace(is_cpu_place=lambda: False)

    def __init__(self, tensor, copies=None):
        self._tensor, self.shape, self.dtype = tensor, tensor.shape, tensor.dtype
        self.copies = [] if copies is None else copies
        self.copies_alive = 0

    def __getattr__(self, name):
        if name in ("_is_initialized", "is_dist", "is_dense", "is_contiguous", "strides"):
            return getattr(self._tensor, name)
        raise AttributeError(name)

    def data_ptr(self):
        raise AssertionError("a device pointer was about to be read on the host")

    def numpy(self):
        assert threading.current_thread() is threading.main_thread()
        self.copies_alive = sum(copy() is not None for copy in self.copies)
        array = self._tensor.numpy()
        self.copies.append(weakref.ref(array))
        return array


@pytest.mark.parametrize("dtype", [*DTYPES, "complex64"])
def test_every_dtype_and_size(dtype):
    tensors = {str(shape): random_tensor(shape, dtype) for shape in [(), (1,), (3, 5), (2, 3, 4), (300, 301)]}
    assert digests_of(snapshot.capture(tensors, digests=True)) == paddle_digests(tensors)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int8"])
def test_views(dtype):
    whole = random_tensor((5, 6, 7), dtype)
    views = {name: make(whole) for name, make in VIEWS.items()}
    assert sum(not view.is_contiguous() for view in views.values()) >= 3
    assert digest_all(views) == paddle_digests(views)


def test_large_views_are_hashed_in_blocks():
    wide = random_tensor((2048, 4096))
    views = {"whole": wide, "transposed": wide.T, "two long rows": wide.reshape([-1, 2]).T}
    tracemalloc.start()
    digests = digest_all(views)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert digests == paddle_digests(views)
    assert peak < 16 << 20  # half of one tensor


def test_parameters_gradients_and_a_loss():
    layer = paddle.nn.Linear(4, 3)
    loss = layer(random_tensor((2, 4))).sum()
    loss.backward()
    tensors = {"loss": loss, "weight": layer.weight, "weight.grad": layer.weight.grad}
    assert digest_all(tensors) == paddle_digests(tensors)


def test_a_dist_tensor_on_a_mesh_of_one():
    tensor = random_tensor((4, 3))
    placed = paddle.distributed.shard_tensor(tensor, paddle.distributed.ProcessMesh([0]), [paddle.distributed.Shard(0)])
    assert placed.is_dist()
    assert digest_all({"w": placed}) == {"w": tensor._md5sum()}


def test_a_tensor_without_elements_is_not_lazy():
    empty = paddle.zeros([0, 3])
    assert digest_all({"empty": empty}) == {"empty": hashlib.md5(b"").hexdigest()}


def test_a_lazy_tensor_is_an_error_though_paddle_hashes_it():
    with paddle.LazyGuard():
        layer = paddle.nn.Linear(4, 3)
    assert layer.weight._md5sum() == hashlib.md5(b"").hexdigest()
    with pytest.raises(snapshot.SnapshotError, match=r"'weight'.*no values.*lazy"):
        snapshot.capture(layer, digests=True)


def test_a_cleared_tensor_is_an_error():
    tensor = random_tensor((2, 2))
    tensor._clear_data()
    with pytest.raises(snapshot.SnapshotError, match=r"'w'.*cleared"):
        digest_all({"w": tensor})


def test_tensors_that_are_not_on_the_cpu():
    tensors = {dtype: random_tensor((200, 201), dtype) for dtype in DTYPES}
    tensors |= {"scalar": random_tensor(()), "view": random_tensor((3, 4)).T}
    assert digest_all({key: OnGpu(tensor) for key, tensor in tensors.items()}) == paddle_digests(tensors)


def test_few_copies_from_a_device_are_held_at_once():
    source, copies = paddle.zeros([1 << 22]), []  # 16 MB
    tensors = {str(index): OnGpu(source, copies) for index in range(16)}
    assert set(digest_all(tensors).values()) == {source._md5sum()}
    assert max(tensor.copies_alive for tensor in tensors.values()) <= 6


def test_a_tensor_with_two_keys_is_read_once():
    tensor = OnGpu(source := random_tensor((3, 3)))
    assert digest_all({"a": tensor, "b": tensor}) == dict.fromkeys("ab", source._md5sum())
    assert len(tensor.copies) == 1


def test_numpy_arrays_hash_as_their_tensors_do():
    tensor = random_tensor((4, 6))
    array, half = tensor.numpy(), tensor.astype("bfloat16")
    pairs = {
        "plain": (array, tensor),
        "column-major": (np.asfortranarray(array), tensor),
        "big-endian": (array.astype(">f4"), tensor),
        "strided": (array[::2, ::-1], tensor[::2, ::-1]),
        "numpy scalar": (array[1, 2], tensor[1, 2]),
        "bfloat16 as bits": (half.numpy(), half),
        "bfloat16": (half.numpy().view(ml_dtypes.bfloat16), half),
    }
    digests = digest_all({key: pair[0] for key, pair in pairs.items()})
    assert digests == paddle_digests({key: pair[1] for key, pair in pairs.items()})


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (SimpleNamespace(shape=(2,), dtype="float32"), "no values"),
        (np.array([object()]), "dtype object cannot be read"),
        (SimpleNamespace(shape=(2,), dtype="float32", numpy=lambda: np.zeros(3, "float32")), r"its values are.*\[3\]"),
        (0.25, "not a tensor"),
    ],
)
def test_what_has_no_values_is_an_error(value, cause):
    with pytest.raises(snapshot.SnapshotError, match=f"'loss'.*{cause}"):
        digest_all({"loss": value})


def test_a_sparse_tensor_is_an_error():
    with pytest.raises(snapshot.SnapshotError, match="sparse"):
        digest_all({"w": paddle.eye(3).to_sparse_coo(2)})
