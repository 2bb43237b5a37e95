"""Which rank of how many this process is, going by its launcher and its frameworks. No other rank is asked."""

from __future__ import annotations

import os
import sys
from typing import Any

from snapshot.core.errors import SnapshotError


def launcher_place() -> tuple[int, int] | None:
    """This process's rank and the world's size, when Paddle's launcher started it."""
    rank, size = os.environ.get("PADDLE_TRAINER_ID", ""), os.environ.get("PADDLE_TRAINERS_NUM", "")
    if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
        return int(rank), int(size)
    return None


def job_place() -> tuple[int, int] | None:
    """This process's rank and the world's size in a training job of torch or Paddle."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return launcher_place() if under_launcher() else None


def under_launcher() -> bool:
    # Cluster schedulers set the rank and the count for a whole node; the endpoint is the launcher's own.
    return launcher_place() is not None and "PADDLE_CURRENT_ENDPOINT" in os.environ


def launcher_size() -> int:
    place = launcher_place()
    return place[1] if place and under_launcher() else 1


def local_rank(model: Any, size: int, remedy: str) -> int:
    """Which rank of a `size`-rank baseline this process is. Nothing is initialised, and no other rank is asked."""
    if size == 1:
        return 0
    # FastDeploy's config comes last: it says rank 0 in every process whose caller did not pass `local_rank`.
    for place in (_vllm_place(), _fleet_place(), launcher_place(), *_configured_places(model)):
        if place is not None and place[1] == size:
            return place[0]
    raise SnapshotError(
        f"the baseline has {size} ranks, but neither vLLM, fleet, the launcher's variables nor the model's fd_config "
        f"make this process one of {size}. {remedy}"
    )


def tensor_parallel_size() -> int:
    """Of Paddle's fleet in this process."""
    return (_fleet_place() or (0, 1))[1]


def stated_places(model: Any) -> dict[str, list[tuple[int, int]]]:
    """The rank and the size that each of those who may know gives for the model in this process, the surest first."""
    vllm, fleet = ([place] if place else [] for place in (_vllm_place(), _fleet_place()))
    return {"vLLM": vllm, "fd_config": _configured_places(model), "fleet": fleet}


def replica_place(model: Any) -> tuple[int, int] | None:
    """Which data-parallel replica of its engine a live model belongs to, and how many the engine has."""
    parallel = getattr(getattr(model, "fd_config", None), "parallel_config", None)
    if type(size := getattr(parallel, "data_parallel_size", None)) is int:
        return getattr(parallel, "data_parallel_rank", 0), size
    for module in model.modules() if hasattr(model, "modules") else ():
        if parallel := getattr(getattr(module, "vllm_config", None), "parallel_config", None):
            # For a dense model vLLM resets the data-parallel size to 1, and only this field keeps the real one.
            kept = 1 if parallel.enable_elastic_ep else getattr(parallel, "elastic_ep_max_dp_size", 1)
            return parallel.data_parallel_index, max(parallel.data_parallel_size, kept)
    group = _vllm_place() and sys.modules["vllm.distributed.parallel_state"].get_dp_group()
    return (group.rank_in_group, group.world_size) if group and group.world_size > 1 else None


def _vllm_place() -> tuple[int, int] | None:
    state = sys.modules.get("vllm.distributed.parallel_state")
    if state is None or not state.model_parallel_is_initialized():
        return None
    tensor, pipeline = state.get_tp_group(), state.get_pp_group()
    return pipeline.rank_in_group * tensor.world_size + tensor.rank_in_group, pipeline.world_size * tensor.world_size


def _fleet_place() -> tuple[int, int] | None:
    fleet = getattr(sys.modules.get("paddle.distributed.fleet"), "fleet", None)
    groups = getattr(fleet, "_hcg", None)
    if groups is None:
        return None
    return groups.get_model_parallel_rank(), groups.get_model_parallel_world_size()


def _configured_places(model: Any) -> list[tuple[int, int]]:
    parallel = getattr(getattr(model, "fd_config", None), "parallel_config", None)
    places = [
        (getattr(parallel, f"{kind}_parallel_rank", None), getattr(parallel, f"{kind}_parallel_size", None))
        for kind in ("tensor", "expert")
    ]
    return [(rank, size) for rank, size in places if isinstance(rank, int) and isinstance(size, int) and rank < size]
