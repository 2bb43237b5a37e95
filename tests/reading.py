"""Reads tensors through the product's readers, as the bits that Paddle's `numpy()` gives."""

from pathlib import Path

from snapshot.checkpoints import read_checkpoint
from snapshot.weights import digests
from snapshot.weights.live import local_weights, wrap


def open_checkpoint(path):
    return read_checkpoint(Path(path)).tensors


def read_box(tensor, box):
    values = wrap(tensor).local.read(box)
    name = values.dtype.name
    return values.view("uint16" if name == "bfloat16" else "int8" if name.startswith("float8") else name)


def read_array(tensor):
    return read_box(tensor, None)


def digest_all(tensors):
    return digests.digest_all(local_weights(tensors, "the model"))
