"""Digests of live CPU tensors and of their checkpoint, against a loop over Paddle's `_md5sum()`.

python benchmarks/digests.py [MEGABYTES]
"""

import ctypes
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
from measure import call_seconds, show

import snapshot
from snapshot.checkpoints import checkpoint_manifest

# Half of the bytes are in the embedding and the head, and the rest in many matrices, as in a small language model.
MATRICES, COLUMNS = 64, 4096


def make_tensors(megabytes):
    random = np.random.default_rng(0)
    rows = megabytes * 2**20 // (2 * COLUMNS) // 2
    lengths = [rows // 2, *[rows // MATRICES] * MATRICES, rows // 2]
    return {
        f"layers.{index}.weight": paddle.to_tensor(random.integers(0, 2**15, (length, COLUMNS), np.uint16))
        for index, length in enumerate(lengths)
    }


def extra_megabytes(function):
    """How far the call raises this process's resident memory. Linux only."""

    def status(field):
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) / 1024

    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS:")
    function()
    return status("VmHWM:") - before


def main(megabytes=1024):
    tensors = make_tensors(megabytes)
    expected = {}
    loop = call_seconds(lambda: expected.update({key: tensor._md5sum() for key, tensor in tensors.items()}))
    print(f"_md5sum() over {len(tensors)} bfloat16 tensors, {megabytes} MB: {loop:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model_state.pdparams")
        paddle.save(tensors, str(path))
        for what, capture in {
            "live tensors": lambda: snapshot.capture(tensors, digests=True),
            "their .pdparams": lambda: checkpoint_manifest(path, digests=True),
        }.items():
            show(f"{what}, extra memory in MB", extra_megabytes(capture), at_most=100)
            if {key: parameter.digest for key, parameter in capture().parameters.items()} != expected:
                raise SystemExit(f"the digests of {what} are not Paddle's")
            show(f"{what}, times as fast as _md5sum()", loop / call_seconds(capture), at_least=3)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
