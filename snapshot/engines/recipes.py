"""What a recipe may hold, whatever the engine. Which settings exist is for each engine to say."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import Annotated

from msgspec import Meta

from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import MAX_RANKS, Recipe
from snapshot.core.validation import checked

# The environment variables that change a layout. Only these are ever recorded: others hold secrets.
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

Count = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
_COUNTS = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "trainer_degree")
_SWITCHES = (
    *("enable_mm", "enable_speculative_decoding", "enable_expert_parallel", "lm_head_fp32"),
    *("fuse_attention_qkv", "fuse_attention_ffn"),
)


def layout_environment() -> dict[str, str]:
    return {name: os.environ[name] for name in LAYOUT_VARIABLES if name in os.environ}


def check_recipe(recipe: Recipe) -> None:
    for name, value in recipe.settings.items():
        if name in _COUNTS or name in _SWITCHES:
            checked(value, Count if name in _COUNTS else bool, name)
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise SnapshotError(f"{name} is recorded in the manifest, so it must be JSON; found {value!r}") from error
    if recipe.ranks > MAX_RANKS:
        raise SnapshotError(f"these settings ask for {recipe.ranks} ranks; the limit is {MAX_RANKS}")
    # A recipe is read from a file that a pull request can edit, so it must not set PYTHONPATH or the like.
    if foreign := sorted(recipe.environment.keys() - LAYOUT_VARIABLES):
        raise SnapshotError(
            f"the manifest's environment sets {', '.join(foreign)}, which this release does not recognize; remove it "
            "from the manifest, or upgrade rollout-snapshot"
        )


def refuse_unknown_settings(names: Iterable[str], known: Collection[str], whose: str) -> None:
    for name in names:
        if name not in known:
            close = get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(known)}"
            raise SnapshotError(f"{whose} has no setting {name!r}; {hint}")
