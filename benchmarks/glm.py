"""The GLM whose values the benchmarks compare. With six layers it takes 2 GB."""

import re
import runpy
from pathlib import Path

CONFIG = {
    "architectures": ["Glm4MoeForCausalLM"],
    "torch_dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 32000,
    "attention_bias": False,
    "use_qk_norm": False,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 768,
    "n_routed_experts": 32,
    "n_shared_experts": 1,
}


def trainer_shapes(config: dict, form: str) -> dict[str, tuple[int, ...]]:
    headers = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "make_trainer.py"))["headers"](config)
    shapes: dict[str, tuple[int, ...]] = {}
    for name, (shape, _) in headers.items():
        if form == "huggingface" or "_proj." not in name:
            shapes[name] = shape
        else:
            fused = re.sub(r"\.(gate|up)_proj", ".up_gate_proj", re.sub(r"\.[qkv]_proj", ".qkv_proj", name))
            shapes[fused] = shape[1], shape[0] + shapes.get(fused, (0, 0))[1]
    return shapes
