"""The environment variables that change a layout. Only these are ever recorded: others hold secrets."""

from __future__ import annotations

import os
from collections.abc import Mapping

from snapshot.core.errors import SnapshotError

LAYOUT_VARIABLES = (
    "FD_ATTENTION_BACKEND",
    "FD_ENABLE_RL",
    "FD_FOR_TORCH_MODEL_FORMAT",
    "FD_MOE_BACKEND",
    "FD_MOE_MXFP4_BACKEND",
    "FD_NVFP4_LOAD_BLOCKSCALE_LEAVE",
    "FD_USE_BLACKWELL_GEMM",
    "FD_USE_DEEP_GEMM",
    "FD_USE_MACHETE",
    "FLAGS_weight_only_linear_arch",
)


def layout_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in LAYOUT_VARIABLES if name in os.environ}


def with_layout(environment: Mapping[str, str], recorded: Mapping[str, str]) -> dict[str, str]:
    """`environment` with exactly the recorded layout variables."""
    # A recipe is read from a file that a pull request can edit, so it must not set PYTHONPATH or the like.
    if foreign := sorted(recorded.keys() - LAYOUT_VARIABLES):
        raise SnapshotError(
            f"the recipe sets {', '.join(foreign)}, which this release does not know to change a layout; "
            "remove it from the manifest, or upgrade rollout-snapshot"
        )
    return {name: value for name, value in environment.items() if name not in LAYOUT_VARIABLES} | dict(recorded)
