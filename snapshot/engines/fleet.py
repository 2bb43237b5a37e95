"""Paddle's distributed state, set up in a worker of ours."""

from __future__ import annotations

import os


def start_fleet() -> int:
    """Make the whole world one model-parallel group, and return this process's rank.

    This is needed at size 1 too: FastDeploy's embedding always asks fleet for that group.
    """
    from paddle import distributed
    from paddle.distributed import fleet

    if not has_accelerator():
        os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"  # a launcher that was given --gpus leaves it unset
    strategy = fleet.DistributedStrategy()
    size = distributed.get_world_size()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": size, "pp_degree": 1, "sharding_degree": 1}
    fleet.init(is_collective=True, strategy=strategy)
    return int(distributed.get_rank())


def has_accelerator() -> bool:
    import paddle

    return not paddle.get_device().startswith("cpu")
