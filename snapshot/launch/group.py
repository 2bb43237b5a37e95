"""Ranks that act together, and a rank's place among them."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, TypeVar

from snapshot.core.errors import SnapshotError
from snapshot.core.patterns import format_ids

Result = TypeVar("Result")


def on_every_rank(action: Callable[[], Result], group: Any) -> list[Result]:
    """Each rank's result, in rank order. A failure on any rank is the same SnapshotError on all, so none hangs."""
    size = _size_of(group)
    cause = None
    try:
        outcome: bytes | str = pickle.dumps(action())
    except Exception as error:
        cause, outcome = error, explain(error)
    outcomes = [outcome] if size == 1 else _gather(outcome, group)
    failures = {rank: outcome for rank, outcome in enumerate(outcomes) if isinstance(outcome, str)}
    if failures:
        raise SnapshotError(by_rank(failures)) from cause
    return [pickle.loads(outcome) for outcome in outcomes if isinstance(outcome, bytes)]


def explain(error: BaseException) -> str:
    return str(error) if isinstance(error, SnapshotError) else f"{type(error).__name__}: {error}"


def by_rank(messages: Mapping[int, str]) -> str:
    """Each distinct message once, after the ranks that gave it."""
    ranks_by_message: dict[str, list[int]] = {}
    for rank, message in sorted(messages.items()):
        ranks_by_message.setdefault(message, []).append(rank)
    return "\n".join(f"{name_ranks(ranks)}: {message}" for message, ranks in ranks_by_message.items())


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {format_ids(ranks)}"


def rank_in(group: Any) -> int:
    rank = group.rank() if _is_torchs(group) else getattr(group, "rank", None)
    return max(rank, 0) if isinstance(rank, int) else 0


def _is_torchs(group: Any) -> bool:
    return isinstance(group, getattr(sys.modules.get("torch.distributed"), "ProcessGroup", ()))


def _size_of(group: Any) -> int:
    if _is_torchs(group):
        return int(group.size())
    size, rank = getattr(group, "nranks", None), getattr(group, "rank", None)
    if not (isinstance(size, int) and isinstance(rank, int)):
        raise SnapshotError(
            f"group must be a Paddle process group or one of torch, found {type(group).__name__}; "
            "fleet.get_hybrid_communicate_group().get_model_parallel_group() gives the tensor-parallel one, "
            "and vllm.distributed.get_world_group().cpu_group that of vLLM's ranks"
        )
    if rank >= 0:
        return size
    from paddle import distributed

    if distributed.get_world_size() == 1:  # then fleet's groups say that they have no members
        return 1
    raise SnapshotError("this process is not a member of the group that it was given")


def _gather(outcome: bytes | str, group: Any) -> list[bytes | str]:
    outcomes: list[bytes | str] = []
    if _is_torchs(group):
        distributed, outcomes = sys.modules["torch.distributed"], [""] * group.size()
    else:
        distributed = import_module("paddle").distributed
    try:
        distributed.all_gather_object(outcomes, outcome, group=group)
    except Exception as error:
        raise SnapshotError(f"the ranks' results could not be gathered; has a rank died? {explain(error)}") from error
    return outcomes


def launcher_place() -> tuple[int, int] | None:
    """This process's rank and the world's size, when Paddle's launcher started it."""
    rank, size = os.environ.get("PADDLE_TRAINER_ID", ""), os.environ.get("PADDLE_TRAINERS_NUM", "")
    if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
        return int(rank), int(size)
    return None


def under_launcher() -> bool:
    # Cluster schedulers set the rank and the count for a whole node; the endpoint is the launcher's own.
    return launcher_place() is not None and "PADDLE_CURRENT_ENDPOINT" in os.environ


def launcher_size() -> int:
    place = launcher_place()
    return place[1] if place and under_launcher() else 1


def local_rank(model: Any, size: int) -> int:
    """Which rank of a `size`-rank baseline this process is. Nothing is initialised, and no other rank is asked."""
    if size == 1:
        return 0
    # FastDeploy's config comes last: it says rank 0 in every process whose caller did not pass `local_rank`.
    for place in (_vllm_place(), _fleet_place(), launcher_place(), *_configured_places(model)):
        if place is not None and place[1] == size:
            return place[0]
    raise SnapshotError(
        f"the baseline holds {size} ranks, and this process is not one of {size}, going by vLLM, fleet, the launcher's "
        "variables and the model's fd_config. Run at the baseline's size, or choose its part with baseline.rank(N)"
    )


def stated_places(model: Any) -> dict[str, list[tuple[int, int]]]:
    """The rank and the size that each of those who may know gives for the model in this process, the surest first."""
    vllm, fleet = ([place] if place else [] for place in (_vllm_place(), _fleet_place()))
    return {"vLLM": vllm, "fd_config": _configured_places(model), "fleet": fleet}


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
