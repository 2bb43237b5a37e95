"""`snapshot convert` to two ranks, against copying the same bytes and against a plain numpy sender.

Usage: python benchmarks/convert.py [GIGABYTES]. The trainer is in the page cache, and every output is synced to disk.
"""

import json
import math
import os
import runpy
import sys
import tempfile
from pathlib import Path

from measure import process_cost, show

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
# GLM-4.5-Air's layers, with few experts and a small vocabulary. There are as many layers as the size asks for.
CHANGES = {"first_k_dense_replace": 0, "n_routed_experts": 4, "num_experts_per_tok": 2, "vocab_size": 8192}
# Hugging Face holds every linear the other way round than FastDeploy does, except with FastDeploy's older loader.
LAYOUTS = {"every matrix transposed": {}, "linears as they are": {"load_choices": "default"}}


def copy_bytes(trainer: Path, output: Path) -> None:
    block = bytearray(1 << 20)
    with trainer.open("rb", buffering=0) as source, (output / "copy").open("wb", buffering=0) as target:
        while count := source.readinto(block):
            target.write(memoryview(block)[:count])
        os.fsync(target.fileno())


def plain_sender(trainer: Path, output: Path) -> None:
    """What one would write by hand: load all, then slice, fuse, transpose, stack and save for each rank."""
    import ml_dtypes  # noqa: F401  safetensors needs it for bfloat16
    import numpy as np
    from safetensors.numpy import load_file, save_file

    tensors = load_file(trainer)
    for rank in range(2):
        fused, sent = {}, {}
        for name, array in tensors.items():
            if "norm" not in name and ".gate." not in name:
                array = np.split(array, 2, axis=int("o_proj" in name or "down_proj" in name))[rank]
            for part in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
                name = name.replace(part, "fused")
            fused.setdefault(name, []).append(array if "embed" in name else array.T)
        for name, parts in fused.items():
            key = ".".join(part for place, part in enumerate(name.split(".")) if place != 5 or not part.isdigit())
            sent.setdefault(key, []).append(np.concatenate(parts, axis=-1) if len(parts) > 1 else parts[0])
        stacked = {key: np.ascontiguousarray(np.stack(one) if len(one) > 1 else one[0]) for key, one in sent.items()}
        save_file(stacked, output / f"rank{rank}")
        with (output / f"rank{rank}").open("rb") as file:
            os.fsync(file.fileno())


def make_model(folder: Path, gigabytes: float) -> float:
    """Writes the config and the trainer, and returns the megabytes of the largest tensor."""
    example = runpy.run_path(str(EXAMPLES / "make_trainer.py"))
    config = json.loads((EXAMPLES / "models" / "glm-4.5-air" / "config.json").read_text()) | CHANGES

    def sizes(layers: int) -> list[int]:
        config["num_hidden_layers"] = layers
        return [2 * math.prod(header.shape) for header in example["headers"](config).values()]

    largest = max(next(found for layers in range(1, 1000) if sum(found := sizes(layers)) >= gigabytes * 1e9))
    (folder / "config.json").write_text(json.dumps(config))
    example["write_checkpoint"](example["headers"](config), folder / "model.safetensors")
    return largest / 2**20


def main(gigabytes: float = 2) -> None:
    import snapshot

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        largest, trainer = make_model(folder, gigabytes), folder / "model.safetensors"
        print(f"{trainer.stat().st_size / 1e9:.2f} GB, of which the largest tensor has {largest:.0f} MB")

        def cost(*arguments: object):
            """The best of three runs, each into an empty folder, which is the last argument."""
            costs = []
            for _ in range(3):
                with tempfile.TemporaryDirectory(dir=folder) as output:
                    costs.append(process_cost(*arguments, output, repeats=1))
            return min(costs)

        os.sync()
        copying, plain = (cost(__file__, rival.__name__, trainer) for rival in (copy_bytes, plain_sender))
        for layout, settings in LAYOUTS.items():
            snapshot.capture_path(folder, "predict", 2, **settings).save(folder / "rollout.json")
            ours = cost("-m", "snapshot", "convert", folder / "rollout.json", "--trainer", trainer, "-o")
            show(f"{layout}, time / reading and writing the bytes", ours.seconds / copying.seconds, at_most=3)
            show(f"{layout}, peak memory / largest tensor", ours.megabytes / largest, at_most=4)
            if not settings:
                show(f"{layout}, time / plain sender", ours.seconds / plain.seconds, at_most=1)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        {"copy_bytes": copy_bytes, "plain_sender": plain_sender}[sys.argv[1]](*map(Path, sys.argv[2:]))
    else:
        main(*map(float, sys.argv[1:]))
