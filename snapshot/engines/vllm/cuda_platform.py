"""vLLM's CUDA platform on a machine without a GPU, for the models that its CPU platform cannot build.

The model classes, the choice of kernels and the loaders are vLLM's own Python. No kernel is ever called.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

_COMPILED_LIBRARIES = (
    "vllm._C",
    "vllm._C_stable_libtorch",
    "vllm._moe_C_stable_libtorch",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
)


def use_cuda_platform() -> None:
    """Make this process's vLLM see an H100. Call it before any other import of vLLM."""
    import torch

    sys.modules.update({name: ModuleType(name) for name in _COMPILED_LIBRARIES})  # they need the driver to load
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class H100(NonNvmlCudaPlatform):  # type: ignore[misc]
        device_type, dist_backend, dispatch_key = "meta", "gloo", "CPU"
        get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda *_, **__: "NVIDIA H100")
        get_device_total_memory = classmethod(lambda *_, **__: 80 << 30)
        is_pin_memory_available = classmethod(lambda _: False)
        current_device = staticmethod(lambda: torch.device("meta"))
        use_custom_op_collectives = classmethod(lambda _: False)

        def is_cuda_alike(self) -> bool:
            """Process groups would open a device for each rank."""
            return bool(sys._getframe(1).f_globals["__name__"] != "vllm.distributed.parallel_state")

        @classmethod
        def get_device_communicator_cls(cls) -> str:
            return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    vllm.platforms._current_platform = H100()
    torch.cuda.Stream = torch.cuda.Event = torch.Event = _Idle
    torch.accelerator.current_device_index = torch.cuda.current_device = lambda: 0

    from vllm import _custom_ops as ops
    from vllm.v1.attention.ops import cp_common

    cp_common.symm_mem_available = False  # sparse attention would share a workspace between the ranks' GPUs
    ops.cutlass_scaled_mm_supports_fp8 = ops.cutlass_scaled_mm_supports_block_fp8 = lambda _: True
    ops.cutlass_group_gemm_supported = lambda _: True

    declared: set[str] = set()

    class DeclaredKernels(type(torch.ops._C)):  # type: ignore[misc]
        """Layers look their kernels up as they are built. Each is declared then, with no implementation."""

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("__") and name not in declared:
                declared.add(name)  # first, because defining looks it up again
                torch.library.define(f"_C::{name}", "(Tensor input) -> ()")
            return super().__getattr__(name)

    torch.ops._C.__class__ = DeclaredKernels


class _Idle:
    """A stream or an event, which layers make and use only in their forward pass."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass
