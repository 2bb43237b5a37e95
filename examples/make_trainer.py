"""Stands in for a trainer of the GLM-4.5 family, with Hugging Face's names and layout. It needs no framework.

python examples/make_trainer.py examples/tiny-moe build/tiny-trainer            a checkpoint of random weights
python examples/make_trainer.py examples/models/glm-4.5-air build/trainer.json  a manifest: only the shapes
"""

import json
import math
import sys
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

import snapshot

MOST_WEIGHTS = 2_000_000_000


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: str = "bfloat16"


def headers(config: dict) -> dict[str, Header]:
    """Every tensor of the model, without its draft layer. A linear is [out, in]."""
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    queries, keys = (config[f"num_{kind}_heads"] * head_dim for kind in ("attention", "key_value"))

    def mlp(prefix: str, width: int) -> dict[str, Header]:
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        return {f"{prefix}.{name}_proj.weight": Header(shape) for name, shape in shapes.items()}

    words = Header((config["vocab_size"], hidden))
    found = {"model.embed_tokens.weight": words, "model.norm.weight": Header((hidden,)), "lm_head.weight": words}
    for index in range(config["num_hidden_layers"]):
        layer = {f"{name}_layernorm.weight": Header((hidden,)) for name in ("input", "post_attention")}
        layer["self_attn.o_proj.weight"] = Header((hidden, queries))
        for name, width in {"q": queries, "k": keys, "v": keys}.items():
            layer[f"self_attn.{name}_proj.weight"] = Header((width, hidden))
            if config["attention_bias"]:
                layer[f"self_attn.{name}_proj.bias"] = Header((width,))
            if config["use_qk_norm"] and name != "v":
                layer[f"self_attn.{name}_norm.weight"] = Header((head_dim,))
        if index < config["first_k_dense_replace"]:
            layer |= mlp("mlp", config["intermediate_size"])
        else:
            experts, width = config["n_routed_experts"], config["moe_intermediate_size"]
            layer["mlp.gate.weight"] = Header((experts, hidden))
            layer["mlp.gate.e_score_correction_bias"] = Header((experts,), "float32")
            layer |= mlp("mlp.shared_experts", width * config["n_shared_experts"])
            for expert in range(experts):
                layer |= mlp(f"mlp.experts.{expert}", width)
        found |= {f"model.layers.{index}.{name}": header for name, header in layer.items()}
    return found


def random_weights(tensors: dict[str, Header]):
    random = np.random.default_rng(0)
    for name, (shape, dtype) in tensors.items():
        yield name, (0.02 * random.standard_normal(shape, np.float32)).astype(getattr(ml_dtypes, dtype, dtype))


def write_checkpoint(tensors: dict[str, Header], path: Path) -> None:
    """Safetensors: the length of a JSON table, the table, and the tensors' bytes."""
    table, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (shape, dtype) in tensors.items():
        code, size = {"bfloat16": ("BF16", 2), "float32": ("F32", 4)}[dtype]
        start, end = end, end + size * math.prod(shape)
        table[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(table).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for _, array in random_weights(tensors):
            file.write(array.tobytes())


def main(model: Path, output: Path) -> None:
    config = json.loads((model / "config.json").read_text())
    if config.get("model_type") != "glm4_moe":
        sys.exit(f"{model} is not a model of the GLM-4.5 family")
    tensors = headers(config)
    if output.suffix == ".json":
        snapshot.capture(tensors).save(output)
    elif sum(math.prod(header.shape) for header in tensors.values()) > MOST_WEIGHTS:
        sys.exit(f"{model} is too large for random weights; name a .json file, which gets only the shapes")
    else:
        write_checkpoint(tensors, output / "model.safetensors")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
