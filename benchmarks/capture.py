"""What `snapshot.capture` costs on a lazy model of 12,000 keys, against building that model."""

import time
from pathlib import Path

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


def measure(name, build):
    start = time.perf_counter()
    with paddle.LazyGuard():
        model = build()
    building = time.perf_counter() - start
    first = call_seconds(lambda: snapshot.capture(model), repeats=1)
    capturing = call_seconds(lambda: snapshot.capture(model))
    listing = call_seconds(model.state_dict)
    print(
        f"{name}: {len(snapshot.capture(model).parameters)} keys, built in {building:.2f} s, captured in "
        f"{capturing:.3f} s (the first time {first:.3f} s), of which Paddle's state_dict() takes {listing:.3f} s"
    )
    show(f"capturing / building, {name}", capturing / building, at_most=0.05)


if __name__ == "__main__":
    measure("plain layers", Plain)
    measure("PaddleFormers' GLM-4.5-Air", glm)
