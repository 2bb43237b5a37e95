"""A trainer that checks its rollout model against a baseline before the first step. It needs only Paddle.

    python examples/trainer.py baseline.json --record     # once; commit the file
    python examples/trainer.py baseline.json              # passes, and trains
    python examples/trainer.py baseline.json --width 48   # stops, with the report

On several ranks, put `-m paddle.distributed.launch --nproc_per_node 2` after `python`, for the recording too.
"""

import argparse

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear

import snapshot


class RolloutModel(paddle.nn.Layer):
    """In a real job, this is FastDeploy's class of the same name."""

    def __init__(self, hidden, width):
        super().__init__()
        self.up_gate_proj = ColumnParallelLinear(hidden, 2 * width, has_bias=False)
        self.down_proj = RowParallelLinear(width, hidden, has_bias=False)

    def get_name_mappings_to_training(self, trainer_degree=None):
        return {"up_gate_proj.weight": "gate_up_fused_proj.weight", "down_proj.weight": "down_proj.weight"}


def tensor_parallel_group():
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": paddle.distributed.get_world_size(), "pp_degree": 1}
    fleet.init(is_collective=True, strategy=strategy)
    return fleet.get_hybrid_communicate_group().get_model_parallel_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", help="a manifest, an upstream baseline.txt, or a stored baseline's name")
    parser.add_argument("--record", action="store_true", help="write the baseline instead of checking it")
    parser.add_argument("--width", type=int, default=32, help="the width of the rollout model's MLP")
    arguments = parser.parse_args()

    group = tensor_parallel_group()
    with paddle.LazyGuard():
        rollout = RolloutModel(hidden=16, width=arguments.width)

    if arguments.record:
        manifest = snapshot.capture(rollout, group=group)  # a collective, so every rank calls it
        if paddle.distributed.get_rank() == 0:
            manifest.save(arguments.baseline)
        return

    # Every rank passes or every rank raises, so none is left waiting in the first step's collectives.
    snapshot.assert_matches(rollout, arguments.baseline, group=group)
    print("the rollout model matches its baseline; training starts here")


if __name__ == "__main__":
    main()
