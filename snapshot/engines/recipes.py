"""A capture's settings: the checks that hold for every engine, and how many ranks they ask for."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from snapshot.core.errors import SnapshotError

MAX_RANKS = 1024

_COUNTS = ("tensor_parallel_size", "data_parallel_size", "trainer_degree")
_SWITCHES = (
    *("enable_mm", "enable_speculative_decoding", "enable_expert_parallel", "lm_head_fp32"),
    *("fuse_attention_qkv", "fuse_attention_ffn"),
)


def check_settings(settings: Mapping[str, Any]) -> None:
    """Which names exist is for each engine to say."""
    for name, value in settings.items():
        if name in _COUNTS and not (type(value) is int and 1 <= value <= MAX_RANKS):
            raise SnapshotError(f"{name} must be a whole number from 1 to {MAX_RANKS}, found {value!r}")
        if name in _SWITCHES and type(value) is not bool:
            raise SnapshotError(f"{name} must be true or false, found {value!r}")
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise SnapshotError(f"{name} is recorded in the manifest, so it must be JSON; found {value!r}") from error
    if rank_count(settings) > MAX_RANKS:
        raise SnapshotError(f"these settings ask for {rank_count(settings)} ranks; the limit is {MAX_RANKS}")


def replica_count(settings: Mapping[str, Any]) -> int:
    """Data-parallel replicas hold the same tensors, and count as one, unless experts are spread over them."""
    return int(settings.get("data_parallel_size", 1)) if settings.get("enable_expert_parallel") else 1


def rank_count(settings: Mapping[str, Any]) -> int:
    return int(settings.get("tensor_parallel_size", 1)) * replica_count(settings)
