"""The value check of a 2 GB model, beside reading both sides and comparing their bytes.

The model is a GLM at tensor-parallel size 2, and the trainer is PaddleFormers' checkpoint and then Hugging Face's.
It needs Paddle and safetensors, to write the files, and 6 GB in the temporary folder.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from glm import CONFIG
from measure import process_cost, show
from safetensors.numpy import save_file

import snapshot

LAYERS, FEWER_LAYERS = 6, 2
RANKS = 2
TRAINERS = {"paddleformers": "trainer.pdparams", "huggingface": "model.safetensors"}

# The least that any value check must do. The two sides lie in different orders, so the answer means nothing.
READ_AND_COMPARE = """
import sys
import numpy as np
chunk = 1 << 24
with open(sys.argv[1], "rb") as trainer:
    for path in sys.argv[2:]:
        with open(path, "rb") as sent:
            while ours := sent.read(chunk):
                theirs = trainer.read(len(ours))
                np.array_equal(np.frombuffer(ours, np.uint8, len(theirs)), np.frombuffer(theirs, np.uint8))
"""


def write_model(folder: Path, layers: int) -> None:
    """The manifest, a random trainer, and what a correct sync sends for it."""
    import paddle

    (folder / "config.json").write_text(json.dumps({**CONFIG, "num_hidden_layers": layers}))
    snapshot.capture_path(folder, "predict", RANKS).save(folder / "rollout.json")
    whole = snapshot.capture_path(folder, "predict")
    random = np.random.default_rng(0)
    trainer, export, sent = {}, {}, [{} for _ in range(RANKS)]
    for key, names in whole.mapping.items():
        shape, dtype = whole.parameters[key][:2]
        if dtype == "float32":
            values = random.random(shape, np.float32)
        else:
            values = random.integers(0x3000, 0x4000, shape, np.uint16)  # bfloat16's bits
        for tensors, share in zip(sent, shares(key, values), strict=True):
            tensors[key] = share
        for name, matrix in [(names, values)] if isinstance(names, str) else zip(names, values, strict=True):
            export |= as_hugging_face(name, matrix)
        if not isinstance(names, str):
            trainer.update(zip(names, values, strict=True))
        elif "qkv" in key:
            groups = [np.split(block, CONFIG["num_key_value_heads"], 1) for block in qkv_blocks(values)]
            trainer[names] = np.hstack([head for group in zip(*groups, strict=True) for head in group])
        else:
            trainer[names] = values.T.copy() if key.endswith(("lm_head.linear.weight", "gate.weight")) else values
    paddle.save(trainer, str(folder / TRAINERS["paddleformers"]))
    save_file(export, folder / TRAINERS["huggingface"], {"format": "pt"})
    for rank, tensors in enumerate(sent):
        paddle.save(tensors, str(folder / "sent" / f"model_state.tp{rank}.{rank}.pdparams"))


def as_hugging_face(name, values):
    """Separate q, k, v, gate and up, and every linear [out, in]."""
    values = values.view(ml_dtypes.bfloat16) if values.dtype == np.uint16 else values
    if "embed" in name or "bias" in name:
        return {name: values}
    parts = {name: values}
    if "qkv" in name:
        parts = {name.replace("qkv", part): block for part, block in zip("qkv", qkv_blocks(values), strict=True)}
    elif "up_gate" in name:
        halves = zip(("gate", "up"), np.split(values, 2, -1), strict=True)
        parts = {name.replace("up_gate", part): half for part, half in halves}
    return {name: part.T.copy() for name, part in parts.items()}


def qkv_blocks(values):
    q, kv = (CONFIG[heads] * CONFIG["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    return np.split(values, [q, q + kv], -1)


def shares(key, values):
    if "qkv" in key or "up_gate" in key or "lm_head" in key:
        blocks = qkv_blocks(values) if "qkv" in key else np.split(values, 2 if "up_gate" in key else 1, -1)
        return [np.concatenate([np.split(block, RANKS, -1)[rank] for block in blocks], -1) for rank in range(RANKS)]
    if "o_proj" in key or "down_proj" in key or "embed" in key:
        return [share.copy() for share in np.split(values, RANKS, -2)]
    return [values] * RANKS


def measure(layers: int):
    """For each trainer, the cost of the check and that of reading."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, __file__, folder, str(layers)], check=True, stderr=subprocess.DEVNULL)
        costs, sent = {}, folder / "sent"
        for form, file in TRAINERS.items():
            trainer = folder / file
            arguments = ("--trainer", trainer, "--trainer_format", "auto", "--sent", sent, "--values")
            check = process_cost("-m", "snapshot", "check", folder / "rollout.json", *arguments, repeats=3)
            plain = process_cost("-c", READ_AND_COMPARE, trainer, *sorted(sent.iterdir()), repeats=3)
            print(
                f"{form}, {trainer.stat().st_size / 1e9:.2f} GB: the check takes {check.seconds:.2f} s and "
                f"{check.megabytes:.0f} MB, reading and comparing {plain.seconds:.2f} s"
            )
            costs[form] = check, plain
        return costs


def main() -> None:
    full, fewer = measure(LAYERS), measure(FEWER_LAYERS)
    largest = CONFIG["n_routed_experts"] * CONFIG["hidden_size"] * 2 * CONFIG["moe_intermediate_size"] * 2 / 2**20
    for form, (check, plain) in full.items():
        growth = check.megabytes / fewer[form][0].megabytes
        show(f"{form}: value check / reading and comparing", check.seconds / plain.seconds, at_most=3)
        show(f"{form}: peak memory, {LAYERS} layers / {FEWER_LAYERS} layers", growth, at_most=1.2)
        show(f"{form}: peak memory / largest tensor ({largest:.0f} MB)", check.megabytes / largest, at_most=3)


if __name__ == "__main__":
    if sys.argv[1:]:
        write_model(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        main()
