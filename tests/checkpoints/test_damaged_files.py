"""Seeded properties of the readers: they agree with the formats' own loaders, or they raise SnapshotError.

For a long run with fresh seeds, set FUZZ_EXAMPLES, such as to 20000.
"""

import contextlib
import json
import os
import pickle

import numpy as np
import paddle
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from reading import open_checkpoint, read_array
from saved_tensors import block_of, random_tensor, save_as_ranks

from snapshot import SnapshotError
from snapshot.checkpoints import checkpoint_manifest
from snapshot.checkpoints.pickles import walk_pickle
from snapshot.core.shards import coverage_fault
from snapshot.weights.stored import Extent, StoredFile

seeded = settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)),
    derandomize="FUZZ_EXAMPLES" not in os.environ,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
SAMPLES = ["2.pdparams", "3.pdparams", "4.pdparams", "5.pdparams", "nested.pdparams", "m.safetensors", "0.metadata"]

names = st.text(st.characters(codec="utf-8"), min_size=1, max_size=300)
any_array = arrays.arrays(
    st.sampled_from(["float32", "float16", "int8", "int64", "bool"]), arrays.array_shapes(min_dims=0, min_side=0)
)
plain_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | names,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(names | st.integers(), inner),
)
# Where to change a file, how many bytes to drop there, and what to put in their place.
edits = st.lists(st.tuples(st.integers(0, 4095), st.integers(0, 3), st.binary(max_size=3)), min_size=1, max_size=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    state = {"w": random_tensor((2, 4), "bfloat16"), "b": random_tensor((), "int8")}
    for protocol in (2, 3, 4):
        paddle.save(state, str(folder / f"{protocol}.pdparams"), protocol=protocol)
    (folder / "5.pdparams").write_bytes(pickle.dumps({"w": np.ones((2, 3), "float32", order="F")}, 5))
    paddle.save({"model": state, "step": [1, 2.5]}, str(folder / "nested.pdparams"))
    paddle.save(state, str(folder / "m.safetensors"), safetensors=True)
    return save_as_ranks([{"w": block_of(state["w"], (0, 2), span)} for span in [(0, 2), (2, 4)]], folder)


def read_fully_or_refuse(path):
    with contextlib.suppress(SnapshotError):
        checkpoint_manifest(path, digests=True)
        for tensor in open_checkpoint(path).values():
            assert read_array(tensor).shape == tensor.shape


@seeded
@given(value=plain_data, protocol=st.integers(2, 5))
def test_the_walker_gives_what_was_pickled(folder, value, protocol):
    (path := folder / "scratch").write_bytes(pickle.dumps(value, protocol))
    assert repr(walk_pickle(Extent(StoredFile.at(path), 0, path.stat().st_size))) == repr(value)


@seeded
@given(state=st.dictionaries(names, any_array, min_size=1), protocol=st.sampled_from([2, 3, 4, 5, None]))
def test_any_arrays_come_back(folder, state, protocol):
    (path := folder / "scratch").write_bytes(
        pickle.dumps(state, protocol) if protocol else safetensors.numpy.save(state)
    )
    assert {key: (t.shape, t.dtype, read_array(t).tobytes()) for key, t in open_checkpoint(path).items()} == {
        key: (array.shape, array.dtype.name, array.tobytes()) for key, array in state.items()
    }


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_file_cut_off_anywhere_is_called_so(folder, sample):
    data, path = (folder / sample).read_bytes(), folder / "scratch"
    for length in range(1, len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(SnapshotError, match="cut off"):
            open_checkpoint(path)


@pytest.mark.parametrize("sample", SAMPLES)
@seeded
@given(edits=edits)
def test_changed_bytes(folder, sample, edits):
    data = bytearray((folder / sample).read_bytes())
    for position, dropped, inserted in edits:
        data[position % len(data) : position % len(data) + dropped] = inserted
    (path := folder / "scratch").write_bytes(data)
    read_fully_or_refuse(path)


@seeded
@given(field=st.sampled_from(["dtype", "shape", "data_offsets"]), value=plain_data | st.lists(st.integers(-1, 9)))
def test_any_value_in_a_safetensors_header(folder, field, value):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], field: value}}).encode()
    (path := folder / "scratch").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    read_fully_or_refuse(path)


@seeded
@given(data=st.data(), value=plain_data | st.lists(st.integers(-1, 5), max_size=3).map(tuple))
def test_any_value_in_distributed_metadata(folder, data, value):
    metadata = pickle.loads((folder / "0.metadata").read_bytes())
    fields = vars(data.draw(st.sampled_from([metadata, *metadata.state_dict_metadata["w"]])))
    fields[data.draw(st.sampled_from(sorted(fields)))] = value
    (path := folder / "scratch").write_bytes(pickle.dumps(metadata))
    read_fully_or_refuse(path)


spans = st.tuples(st.integers(0, 2), st.integers(1, 3))


@seeded
@given(
    blocks=st.lists(st.tuples(spans, spans), min_size=1, max_size=4, unique=True),
    shape=st.sampled_from([(1, 2), (2, 2), (3, 3)]),
)
def test_coverage_agrees_with_counting(blocks, shape):
    counts, shards = np.zeros((5, 5), int), []
    for (top, height), (left, width) in blocks:
        counts[top : top + height, left : left + width] += 1
        shards.append(((top, top + height), (left, left + width)))
    counts[: shape[0], : shape[1]] -= 1
    assert (coverage_fault(shape, tuple(shards)) is None) == (not counts.any())
