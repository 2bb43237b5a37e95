"""`plan.load` against a plain loop of `copy_` over the same bytes, and the memory that it takes on top.

    python benchmarks/load.py paddle [LAYERS]    PaddleFormers' fused trainer into FastDeploy's layout
    python benchmarks/load.py torch [LAYERS]     Hugging Face's trainer into vLLM's; use the Python of .venv-vllm

The model is a GLM, of 2 GB with the six layers that are the default. Both sides are in one process, so no tensor
crosses ranks. The loop copies each rollout tensor from one of its own shape: it does not fuse, transpose or check.
Loads after the first are timed, as in a training loop.
"""

import importlib
import json
import re
import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np
from glm import CONFIG
from measure import call_seconds, show

import snapshot


def trainer_shapes(config: dict, *, fused: bool) -> dict[str, tuple[int, ...]]:
    headers = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "make_trainer.py"))["headers"](config)
    shapes: dict[str, tuple[int, ...]] = {}
    for name, (shape, _) in headers.items():
        if not fused or "_proj." not in name:
            shapes[name] = shape
        else:
            name = re.sub(r"\.(gate|up)_proj", ".up_gate_proj", re.sub(r"\.[qkv]_proj", ".qkv_proj", name))
            shapes[name] = shape[1], shape[0] + shapes.get(name, (0, 0))[1]
    return shapes


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def main(framework_name: str, layers: str = "6") -> None:
    is_paddle, config = framework_name == "paddle", CONFIG | {"num_hidden_layers": int(layers)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"model_type": "glm4_moe"}))
        baseline = snapshot.capture_path(folder, "predict" if is_paddle else "vllm")
    framework, random = importlib.import_module(framework_name), np.random.default_rng(0)

    def tensor(shape, dtype="bfloat16"):
        bits = random.integers(0x3C00, 0x3D00, shape, np.uint16)  # bfloat16 numbers from 0.008 to 0.03
        if is_paddle:
            return framework.to_tensor(bits).astype(dtype)
        return framework.from_numpy(bits).view(framework.bfloat16).to(getattr(framework, dtype))

    trainer = {name: tensor(shape) for name, shape in trainer_shapes(config, fused=is_paddle).items()}
    rollout = {key: tensor(one.shape, one.dtype) for key, one in baseline.parameters.items()}
    ready = {key: one.clone() for key, one in rollout.items()}
    blocking = (True,) if is_paddle else ()

    def plain_loop():
        for key, one in rollout.items():
            one.copy_(ready[key], *blocking)

    plan = snapshot.plan(baseline, trainer)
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
