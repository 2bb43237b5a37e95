"""vLLM is imported once. Each case forks its ranks from this process, as the engine's worker does."""

import time

import pytest
from traced.tiny_configs import model_folder

from snapshot.core.manifest import Recipe
from snapshot.engines import vllm
from snapshot.engines.registry import Request


@pytest.fixture(scope="session")
def real_vllm():
    if obstacle := vllm.why_unavailable():
        pytest.skip(f"{obstacle.partition('. ')[0]}; scripts/test_vllm.sh runs this test")
    vllm.import_vllm("cpu")
    from vllm import __version_tuple__

    return __version_tuple__[:2]


@pytest.fixture(scope="session")
def trace(real_vllm, tmp_path_factory):
    """A config's manifest, as the engine's worker gives it."""

    def capture(config, trainer=None, timeout=300, **settings):
        recipe = Recipe(config, {"tensor_parallel_size": 2, **settings})
        folder = model_folder(tmp_path_factory.mktemp("model"), config)
        request = Request("vllm", recipe, folder, timeout, time.monotonic() + timeout, False, trainer)
        return vllm.capture(request).with_provenance(engine="vllm").with_recipe(recipe)

    return capture
