"""What vLLM really loads, with no tracer in the way, and what the traced copies give when numpy makes them."""

import tempfile
import time
import zlib
from pathlib import Path

import ml_dtypes  # noqa: F401 (it gives numpy bfloat16 and float8)
import numpy as np
from traced.tiny_configs import model_folder

from snapshot.core.copies import box_shape, slices
from snapshot.engines.vllm.building import engine_config, rank_model
from snapshot.launch.forks import run_forked

UNTOUCHED = 3.0  # what a tensor holds before it is loaded


def random_weights(tensors):
    return {
        name: np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, tensor.shape).astype(tensor.dtype)
        for name, tensor in tensors.items()
    }


def as_torch(array):
    import torch

    return torch.frombuffer(bytearray(array.tobytes()), dtype=getattr(torch, array.dtype.name)).reshape(array.shape)


def as_numpy(tensor):
    import torch

    data = tensor.detach().reshape(-1).view(torch.uint8).numpy()
    return data.view(str(tensor.dtype).removeprefix("torch.")).reshape(tuple(tensor.shape)).copy()


def on_live_ranks(recipe, action):
    """`action(model, rank)` on each rank, whose model has real tensors."""
    with tempfile.TemporaryDirectory() as folder:
        config = engine_config(recipe, str(model_folder(Path(folder), dict(recipe.config))))

        def run(rank, scratch):
            with rank_model(config, rank, scratch, weights=True) as model:
                for tensor in model.state_dict().values():
                    if tensor.is_floating_point():
                        tensor.fill_(UNTOUCHED)
                return action(model, rank)

        return run_forked(run, recipe.ranks, "vllm", 300, time.monotonic() + 300)


def really_loaded(recipe, weights):
    def load(model, rank):
        model.load_weights((name, as_torch(array)) for name, array in weights.items())
        return {key: as_numpy(tensor) for key, tensor in model.state_dict().items() if tensor.is_floating_point()}

    return on_live_ranks(recipe, load)


def replayed(manifest, rank, weights):
    view = manifest.views[rank]
    tensors = {}
    for key, parameter in view.parameters.items():
        if "float" in parameter.dtype:
            tensor = tensors.setdefault(parameter.same_as or key, np.full(parameter.shape, UNTOUCHED, parameter.dtype))
            tensors[key] = tensor
            for box in view.trace.zeroed.get(key, ()):
                tensor[slices(box)] = 0
            for copy in view.trace.copies(rank, key):
                piece = weights[copy.name][slices(copy.source)]
                piece = piece.swapaxes(-1, -2) if copy.transpose else piece
                tensor[slices(copy.target)] = piece.reshape(box_shape(copy.target)).astype("float32")
    return tensors


def differing(manifest, weights):
    """The (rank, key) pairs whose replay is not the real load, bit for bit."""
    found = []
    for rank, real in enumerate(really_loaded(manifest.recipe, weights)):
        ours = replayed(manifest, rank, weights)
        assert ours.keys() == real.keys()
        found += [(rank, key) for key in real if ours[key].tobytes() != real[key].tobytes()]
    return found
