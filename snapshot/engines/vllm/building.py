"""vLLM's real model classes on CPU ranks. Apart from `EngineArgs` and the registry, these are vLLM's internals."""

from __future__ import annotations

import gc
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from snapshot.core.manifest import Recipe
from snapshot.engines.vllm.cuda_platform import use_cuda_platform
from snapshot.engines.vllm.quantized import quantization_of

# Without the second row, vLLM sends usage statistics, asks the hub, and probes an outside address for its own.
# Without an empty CUDA_VISIBLE_DEVICES, it turns Triton off, and its x86 platform refuses to start.
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "ERROR",
}


@cache
def import_vllm(platform: str) -> None:
    """On this platform, whatever the wheel was built for and the machine has. The user's own VLLM_ variables are not
    recorded, so they must not shape the layout.
    """
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        del os.environ[name]
    os.environ.update(ENVIRONMENT)
    gc.disable()  # it would walk the import's million objects again and again
    if platform == "cuda":
        del os.environ["VLLM_TARGET_DEVICE"]
        use_cuda_platform()
    else:
        import vllm.platforms
        from vllm.platforms.cpu import CpuPlatform

        vllm.platforms._current_platform = CpuPlatform()  # 0.23 ignores VLLM_TARGET_DEVICE
    import_module("vllm.model_executor.model_loader.utils")
    gc.freeze()
    gc.enable()


def engine_config(recipe: Recipe, folder: str) -> Any:
    from vllm import ModelRegistry
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform

    entry = ModelRegistry.models.get(recipe.architecture)
    if entry is not None:  # else vLLM looks at the class in a process of its own, which imports everything again
        ModelRegistry.register_model(recipe.architecture, entry.load_model_cls())
    if quantization_of(recipe.config) and current_platform.is_cpu():
        _allow_block_fp8()
    settings = {"enable_prefix_caching": False, **recipe.settings}  # it shapes no weight, and some hybrids refuse it
    settings.pop("platform", None)
    arguments = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        load_format="dummy",
        enforce_eager=True,
        distributed_executor_backend="mp",
        **settings,
    )
    return arguments.create_engine_config()


def _allow_block_fp8() -> None:
    """The kernels ask for AMX, though none will run."""
    from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsFp8

    CPUFp8BlockScaledMMKernel.is_supported = classmethod(lambda *_, **__: (True, None))
    CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)


@contextmanager
def rank_model(config: Any, rank: int, scratch: Path, *, weights: bool = False) -> Iterator[Any]:
    """This rank's model, once for each process. Without `weights`, its tensors take no memory."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    sizes = config.parallel_config.tensor_parallel_size, config.parallel_config.pipeline_parallel_size
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        init_distributed_environment(sizes[0] * sizes[1], rank, (scratch / "rendezvous").as_uri(), rank, "gloo")
        initialize_model_parallel(*sizes)
        with nullcontext() if weights else _without_weights(config):
            model = initialize_model(vllm_config=config)
        yield model


def platform_lacks_layer(error: Exception) -> bool:
    """vLLM says so itself, or a layer has looked up a compiled kernel that this platform lacks, or called CUDA."""
    import torch

    lacks_kernel = isinstance(error, AttributeError) and error.obj is torch.ops._C
    raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename).parent
    return isinstance(error, NotImplementedError) or lacks_kernel or raised_in == Path(torch.cuda.__file__).parent


@contextmanager
def _without_weights(config: Any) -> Iterator[None]:
    import torch
    import vllm

    class RealExpertMaps(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        """Older releases read the values of their expert maps, which are all that they make in int32."""

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if function in (torch.full, torch.arange, torch.zeros) and (kwargs or {}).get("dtype") is torch.int32:
                kwargs = {**kwargs, "device": "cpu"}
            return function(*args, **(kwargs or {}))

    reads_maps = config.parallel_config.enable_expert_parallel and vllm.__version_tuple__ < (0, 35)
    with torch.device("meta"), RealExpertMaps() if reads_maps else nullcontext():
        yield
