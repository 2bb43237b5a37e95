"""What the recorded environment variables do to a layout."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from snapshot.core.errors import SnapshotError
from snapshot.core.roles import Role

# These choose kernels, pack values, or act only without dynamic loading or on methods that are refused anyway.
_INERT = (
    "FD_ATTENTION_BACKEND",
    "FD_ENABLE_RL",
    "FD_MOE_MXFP4_BACKEND",
    "FD_NVFP4_LOAD_BLOCKSCALE_LEAVE",
    "FD_USE_DEEP_GEMM",
    "FD_USE_MACHETE",
    "FLAGS_weight_only_linear_arch",
)
_TORCH_FORMAT, _MOE_BACKEND, _BLACKWELL = "FD_FOR_TORCH_MODEL_FORMAT", "FD_MOE_BACKEND", "FD_USE_BLACKWELL_GEMM"


def forces_torch_format(environment: Mapping[str, str]) -> bool:
    return _is_on(environment, _TORCH_FORMAT)


def forces_old_loader(environment: Mapping[str, str]) -> bool:
    return _moe_backend(environment) == "marlin"


def refuse_other_layouts(environment: Mapping[str, str], roles: Collection[Role]) -> None:
    """Refuse a variable that would give this model a layout that is not modelled."""
    if _moe_backend(environment) != "cutlass" and any(role.experts and role.quantization for role in roles):
        raise _refusal(environment, _MOE_BACKEND, "quantized experts")
    if _is_on(environment, _BLACKWELL) and any(role.block for role in roles):
        raise _refusal(environment, _BLACKWELL, "FP8 scales")


def refuse_unknown_variables(environment: Mapping[str, str]) -> None:
    if unknown := sorted(environment.keys() - {*_INERT, _TORCH_FORMAT, _MOE_BACKEND, _BLACKWELL}):
        raise SnapshotError(f"the recipe sets {', '.join(unknown)}, whose effect on a layout cannot be predicted")


def _moe_backend(environment: Mapping[str, str]) -> str:
    return environment.get(_MOE_BACKEND, "cutlass").lower()


def _is_on(environment: Mapping[str, str], name: str) -> bool:
    try:
        return int(environment.get(name, "0")) != 0
    except ValueError:
        raise SnapshotError(f"environment variable {name} is {environment[name]!r}, but must be 0 or 1") from None


def _refusal(environment: Mapping[str, str], name: str, what: str) -> SnapshotError:
    return SnapshotError(
        f"environment variable {name}={environment[name]} changes how {what} are stored, in a way that is not "
        "predicted. Unset it, or capture with --engine fastdeploy"
    )
