"""The whole `snapshot check` process, for GLM-4.5-Air against a full-size checkpoint, against `import paddle`.

python benchmarks/check_headers.py

The names and shapes are those of PaddleFormers' model. The files are sparse, so 200 GB takes little disk.
"""

import json
import math
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
from measure import process_cost, show
from paddle.distributed.flex_checkpoint.dcp.metadata import LocalTensorIndex, LocalTensorMetadata, Metadata

import snapshot

MODEL = Path(__file__).resolve().parent.parent / "examples" / "models" / "glm-4.5-air"
SHARDS, RANKS = 47, 8
DTYPES = {"bfloat16": ("BF16", np.dtype("uint16")), "float32": ("F32", np.dtype("float32"))}


class Zeros:
    """Pickles as a numpy array does. Its bytes are never touched, so they take no memory."""

    def __init__(self, shape, dtype):
        self.shape, self.dtype = shape, DTYPES[dtype][1]

    def __reduce__(self):
        constructor, arguments, _ = np.empty(0).__reduce__()
        data = bytes(math.prod(self.shape) * self.dtype.itemsize)
        return constructor, arguments, (1, self.shape, self.dtype, False, data)


class SparseWriter:
    def __init__(self, file):
        self.file = file

    def write(self, data):
        if len(data) > 1 << 17:  # larger than any frame of opcodes, so it is a payload
            self.file.seek(len(data), os.SEEK_CUR)
        else:
            self.file.write(data)


def write_pickle(path, tensors):
    state = {key: Zeros(shape, dtype) for key, (shape, dtype) in tensors.items()}
    state["StructuredToParameterName@@"] = {key: f"linear_{index}.w_0" for index, key in enumerate(tensors)}
    with path.open("wb") as file:
        pickle.dump(state, SparseWriter(file), protocol=4)


def write_pdparams(folder, tensors):
    write_pickle(folder / "model_state.pdparams", tensors)


def write_safetensors(folder, tensors):
    weight_map = {}
    for shard in range(SHARDS):
        name, header, end = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors", {}, 0
        for key, (shape, dtype) in list(tensors.items())[shard::SHARDS]:
            code, stored = DTYPES[dtype]
            start, end = end, end + math.prod(shape) * stored.itemsize
            header[key], weight_map[key] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}, name
        text = json.dumps(header).encode()
        (folder / name).write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(folder / name, 8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_distributed(folder, tensors, pieces=1):
    """Each matrix is cut into `pieces`, and the pieces are dealt out to the ranks."""
    metadata = Metadata({}, {}, {key: (key,) for key in tensors})
    files = {f"{rank}_0.distcp": {} for rank in range(RANKS)}
    for index, (key, (shape, dtype)) in enumerate(tensors.items()):
        count = pieces if len(shape) == 2 else 1
        for piece in range(count):
            local = (shape[0] // count, *shape[1:])
            offset, name = (piece * local[0], *[0] * len(shape[1:])), list(files)[(index + piece) % RANKS]
            metadata.state_dict_metadata.setdefault(key, []).append(LocalTensorMetadata(offset, local, dtype, shape))
            metadata.storage_metadata[LocalTensorIndex(key, offset, local_shape=local)] = name
            files[name][key] = local, dtype
    (folder / "0.metadata").write_bytes(pickle.dumps(metadata, protocol=4))
    for name, held in files.items():
        write_pickle(folder / name, held)


WRITERS = {
    f"safetensors in {SHARDS} shards": write_safetensors,
    ".pdparams": write_pdparams,
    "distributed, whole tensors": write_distributed,
    f"distributed, every matrix in {RANKS} shards": lambda folder, tensors: write_distributed(folder, tensors, RANKS),
}


def main():
    trainer = snapshot.capture_path(MODEL, engine="paddleformers")
    tensors = {key: (parameter.shape, parameter.dtype) for key, parameter in trainer.parameters.items()}
    with tempfile.TemporaryDirectory() as scratch:
        manifest = Path(scratch, "rollout.json")
        snapshot.capture_path(MODEL, engine="predict", tensor_parallel_size=RANKS).save(manifest)
        for what, write in WRITERS.items():
            folder = Path(tempfile.mkdtemp(dir=scratch))
            write(folder, tensors)
            gigabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e9
            paddle = process_cost("-c", "import paddle", repeats=3)
            check = process_cost("-m", "snapshot", "check", manifest, "--trainer", folder, repeats=3)
            print(f"{what}: {len(tensors):,} tensors, {gigabytes:.0f} GB, {check.seconds:.2f} s")
            show("  time, as a share of `import paddle`", check.seconds / paddle.seconds, at_most=1)
            show("  peak memory in MB", check.megabytes, at_most=200)


if __name__ == "__main__":
    main()
