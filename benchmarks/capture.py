"""What `snapshot.capture` costs on a lazy model of 12,000 keys, against building that model."""

import gc
import time
from pathlib import Path
from statistics import median

import paddle
from measure import call_seconds, show
from paddleformers.transformers import AutoConfig, AutoModelForCausalLM

import snapshot

GLM = Path(__file__).resolve().parent.parent / "examples" / "models" / "glm-4.5-air"


class Plain(paddle.nn.Layer):
    """The cheapest model to build, and so the hardest case: a bare layer for each key, and a mapping."""

    def __init__(self, layers=60, experts=200):
        super().__init__()
        self.layers = paddle.nn.LayerList(
            paddle.nn.LayerList(paddle.nn.Linear(4096, 2816, bias_attr=False) for _ in range(experts))
            for _ in range(layers)
        )
        self.names = {f"layers.{i}.{j}.weight": f"model.{i}.{j}.weight" for i in range(layers) for j in range(experts)}

    def get_name_mappings_to_training(self, trainer_degree=None):
        return self.names


def glm():
    config = AutoConfig.from_pretrained(str(GLM), fuse_attention_qkv=True, fuse_attention_ffn=True)
    return AutoModelForCausalLM.from_config(config, dtype="bfloat16")


def one_round(build):
    """The seconds to build the model, to capture it for the first time, and for Paddle's own state_dict()."""
    gc.collect()
    start = time.perf_counter()
    with paddle.LazyGuard():
        model = build()
    building = time.perf_counter() - start
    return building, call_seconds(lambda: snapshot.capture(model), repeats=1), call_seconds(model.state_dict, repeats=1)


def measure(name, build):
    building, capturing, listing = map(median, zip(*(one_round(build) for _ in range(5)), strict=True))
    print(f"{name}: built in {building:.2f} s, captured in {capturing:.3f} s, of which state_dict() is {listing:.3f} s")
    show(f"capturing / building, {name}", capturing / building, at_most=0.05)


if __name__ == "__main__":
    measure("plain layers", Plain)
    measure("PaddleFormers' GLM-4.5-Air", glm)
