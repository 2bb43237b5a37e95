"""One of two real ranks that use the library as a trainer would. Each case's result goes to `results.RANK.json`."""

import json
import logging
from pathlib import Path

import paddle
from fastdeploy.rl.rollout_config import RolloutModelConfig
from fastdeploy.rl.rollout_model import RolloutModel
from paddle import distributed
from paddle.distributed import fleet

import snapshot

strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2, "pp_degree": 1}
fleet.init(is_collective=True, strategy=strategy)
GROUP = fleet.get_hybrid_communicate_group().get_model_parallel_group()
RANK = GROUP.rank


def rollout(name, **settings):
    return RolloutModel(
        RolloutModelConfig(str(Path(name).absolute()), tensor_parallel_size=2, max_model_len=2048, **settings)
    )


def faulty_on_rank_1():
    model = rollout("qwen2")
    if RANK == 1:
        model.rollout_model.qwen2.norm.weight = paddle.create_parameter([32], "float32")
    return model


def verdict(*arguments, **options):
    try:
        snapshot.assert_matches(*arguments, **options)
    except (AssertionError, snapshot.SnapshotError) as error:
        return [type(error).__name__, str(error)]
    return ["passed", ""]


def global_state():
    return paddle.get_default_dtype(), paddle.get_device(), logging.root.level, list(logging.root.handlers)


def untouched():
    model = rollout("ernie-vl")
    before = global_state()
    snapshot.capture(model, group=GROUP)
    names = model.get_name_mappings_to_training(4)["ernie.layers.0.mlp.text_fused_moe.experts.down_proj_weight"]
    return {
        "experts": [int(name.split(".")[5]) for name in names],
        "allocated": [key for key, tensor in model.state_dict().items() if tensor._is_initialized()],
        "same_state": global_state() == before,
    }


def placements():
    mesh = distributed.ProcessMesh([0, 1], dim_names=["mp"])
    with paddle.LazyGuard():
        layer = fleet.meta_parallel.RowParallelLinear(8, 6)
    tensors = {
        **layer.state_dict(),
        "sharded": distributed.shard_tensor(paddle.zeros([4, 5], "float32"), mesh, [distributed.Shard(1)]),
        "copied": distributed.shard_tensor(paddle.zeros([3]), mesh, [distributed.Replicate()]),
    }
    snapshot.capture(tensors, group=GROUP).save(f"placements.{RANK}.json")


snapshot.capture(rollout("qwen2", quantization="wint8"), group=GROUP).save(f"quantized.{RANK}.json")
baseline = snapshot.capture(rollout("qwen2"), group=GROUP)
baseline.save(f"baseline.{RANK}.json")
placements()
results = {
    "matching": verdict(rollout("qwen2"), baseline, group=GROUP),
    "fault": verdict(faulty_on_rank_1(), baseline, group=GROUP),
    "fault without a group": verdict(faulty_on_rank_1(), baseline),
    "no baseline": verdict(rollout("qwen2"), "missing.json" if RANK else "baseline.0.json", group=GROUP),
    "no model": verdict({} if RANK else {"a": paddle.zeros([1])}, baseline, group=GROUP),
    "untouched": untouched(),
    "next collective": [],
}
distributed.all_gather_object(results["next collective"], RANK, group=GROUP)
Path(f"results.{RANK}.json").write_text(json.dumps(results))
