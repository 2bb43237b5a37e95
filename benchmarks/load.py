"""`plan.load` against a plain loop of `copy_` over the same bytes, and the memory that it takes on top.

    python benchmarks/load.py paddle [LAYERS]    PaddleFormers' fused trainer into FastDeploy's layout
    python benchmarks/load.py torch [LAYERS]     Hugging Face's trainer into FastDeploy's [out, in] layout

The model is a GLM, of 2 GB with the six layers that are the default. Both sides are in one process, so no tensor
crosses ranks. The loop copies each rollout tensor from one of its own shape: it does not fuse, stack or look for NaN.
Neither transposes a large matrix. Loads after the first are timed, as in a training loop.
"""

import importlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from glm import CONFIG, trainer_shapes
from measure import call_seconds, megabytes, show

import snapshot


def main(framework_name: str, layers: str = "6") -> None:
    is_paddle, config = framework_name == "paddle", CONFIG | {"num_hidden_layers": int(layers)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        baseline = snapshot.capture_path(folder, "predict", **({} if is_paddle else {"load_choices": "default"}))
    framework, random = importlib.import_module(framework_name), np.random.default_rng(0)

    def tensor(shape, dtype="bfloat16"):
        bits = random.integers(0x3C00, 0x3D00, shape, np.uint16)  # bfloat16 numbers from 0.008 to 0.03
        if is_paddle:
            return framework.to_tensor(bits).astype(dtype)
        return framework.from_numpy(bits).view(framework.bfloat16).to(getattr(framework, dtype))

    shapes = trainer_shapes(config, "paddleformers" if is_paddle else "huggingface")
    shapes["lm_head.weight"] = baseline.parameters["lm_head.linear.weight"].shape
    trainer = {name: tensor(shape) for name, shape in shapes.items()}
    rollout = {key: tensor(one.shape, one.dtype) for key, one in baseline.parameters.items()}
    ready = {key: one.clone() for key, one in rollout.items()}
    blocking = (True,) if is_paddle else ()

    def plain_loop():
        for key, one in rollout.items():
            one.copy_(ready[key], *blocking)

    plan = snapshot.plan(baseline, trainer, settings={"trainer": {"head_orientation": "in_out"}})
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    first = call_seconds(lambda: plan.load(rollout, trainer, 0), repeats=1)
    extra = megabytes("VmHWM") - before
    loading, copying = call_seconds(lambda: plan.load(rollout, trainer, 0), 5), call_seconds(plain_loop, 5)
    sizes = [np.prod(one.shape) * one.element_size() / 2**20 for one in rollout.values()]
    print(f"{sum(sizes):.0f} MB: load {loading:.3f} s (the first {first:.3f} s), the plain loop {copying:.3f} s")
    show("plan.load / a plain loop of copy_", loading / copying, at_most=2)
    show("extra memory in MB, against the largest tensor", extra, at_most=round(max(sizes)))


if __name__ == "__main__":
    if sys.argv[1:2] not in (["paddle"], ["torch"]):
        sys.exit(__doc__)
    main(*sys.argv[1:])
