"""`assert_synced` on a 2 GB model, beside hashing both sides: time and extra memory, directly and through checksums.

The model is a GLM, held by Paddle as PaddleFormers' fused trainer and as one rollout rank, 2 GB each, in one process.
The floor is SHA-256 of both sides, in blocks of 1 MB, on as many threads as `assert_synced` uses.
Calls after the first are timed, as in a training loop; the first, which makes the plan, is shown too.
`python benchmarks/synced.py 2` has two layers. With `huggingface` after that, every matrix must be transposed.
"""

import hashlib
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import paddle
from glm import CONFIG, trainer_shapes
from measure import call_seconds, megabytes, show

import snapshot
from snapshot.weights.live import wrap
from snapshot.weights.threads import thread_count

BLOCK = 1 << 20


def on_paddle(array: np.ndarray) -> paddle.Tensor:
    return paddle.to_tensor(array.view(np.uint16) if array.itemsize == 2 else array)


def hash_all(tensors: list) -> None:
    data = (wrap(tensor).read().reshape(-1).view(np.uint8) for tensor in tensors)
    blocks = (one[start : start + BLOCK] for one in data for start in range(0, len(one), BLOCK))
    with ThreadPoolExecutor(thread_count()) as pool:
        list(pool.map(lambda block: hashlib.sha256(block).digest(), blocks))


def main(layers: str = "6", form: str = "paddleformers") -> None:
    config = CONFIG | {"num_hidden_layers": int(layers)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        baseline = snapshot.capture_path(folder, "predict")
    random = np.random.default_rng(0)
    # The bits of bfloat16 numbers from 0.008 to 0.03.
    trainer = {
        name: on_paddle(random.integers(0x3C00, 0x3D00, shape, np.uint16))
        for name, shape in trainer_shapes(config, form).items()
    }
    rollout = {key: on_paddle(array) for key, array in snapshot.plan(baseline, trainer).apply(trainer, 0)}
    tensors = [*trainer.values(), *rollout.values()]

    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = megabytes("VmRSS")
    first = call_seconds(lambda: snapshot.assert_synced(rollout, trainer, baseline), repeats=1)
    full = call_seconds(lambda: snapshot.assert_synced(rollout, trainer, baseline))
    extra = megabytes("VmHWM") - before

    def through_checksums() -> None:
        sides = (
            snapshot.checksums(model, baseline, side) for model, side in ((rollout, "rollout"), (trainer, "trainer"))
        )
        snapshot.assert_synced(*sides, baseline)

    carried = call_seconds(through_checksums)
    hashing = call_seconds(lambda: hash_all(tensors))

    size = sum(wrap(tensor).read().nbytes for tensor in trainer.values()) / 1e9
    print(f"{size:.2f} GB: hashing {hashing:.2f} s, first call {first:.2f} s, then {full:.2f} s")
    show("assert_synced / hashing both sides", full / hashing, at_most=1)
    show("checksums of both sides and assert_synced / hashing both sides", carried / hashing, at_most=1)
    show("extra memory, MB", extra, at_most=200)


if __name__ == "__main__":
    main(*sys.argv[1:])
