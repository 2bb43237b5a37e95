"""A script, since a process has one vLLM platform: captures on the CUDA platform, with what vLLM then really loads.

Usage: python -m traced.cuda_models FOLDER
"""

import pickle
import sys
import time
from pathlib import Path

import numpy as np
from traced import tiny_configs as tiny
from traced.real_load import as_numpy, as_torch, on_live_ranks, random_weights

from snapshot.core.manifest import Recipe
from snapshot.engines import vllm
from snapshot.engines.registry import Request


def capture(folder, config, size):
    recipe = Recipe(config, {"tensor_parallel_size": size, "platform": "cuda"})
    request = Request("vllm", recipe, tiny.model_folder(folder, config), 600, time.monotonic() + 600, False)
    return vllm.capture(request).with_provenance(engine="vllm").with_recipe(recipe)


def really_loaded(manifest):
    """Random weights, and each rank's state dict after `load_weights`."""
    import torch
    from vllm.platforms import current_platform

    weights = random_weights(manifest.traces[0].fed)
    for seed, (name, array) in enumerate(weights.items()):
        if "int" in array.dtype.name or "e8m0" in array.dtype.name:
            weights[name] = np.random.default_rng(seed).integers(1, 100, array.shape).astype(array.dtype)

    def load(model, rank):
        for tensor in model.state_dict().values():
            tensor.reshape(-1).view(torch.uint8).zero_()  # the loader does not write the experts' padding
        model.load_weights((name, as_torch(array)) for name, array in weights.items())
        return {key: as_numpy(tensor) for key, tensor in model.state_dict().items()}

    current_platform.device_type, current_platform.current_device = "cpu", lambda: torch.device("cpu")  # with values
    try:
        return weights, on_live_ranks(manifest.recipe, load)
    finally:
        del current_platform.device_type, current_platform.current_device


def main(folder):
    for name, size in [("NEMOTRON_H", 1), ("KIMI_K25", 1), ("DEEPSEEK_V4", 1), ("GLM_DSA", 1), ("GPT_OSS_MXFP4", 2)]:
        manifest = capture(folder / name, getattr(tiny, name), size)
        manifest.save(folder / f"{name}.json")
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(really_loaded(manifest)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
