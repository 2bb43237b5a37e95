"""A serving worker: `worker_process.py MODEL_FOLDER QUEUE_FOLDER FIRST_DEVICE [SPECULATIVE_METHOD]`.

Files stand for the engine's queues. Request `N.json` names a method of the runner, and `N.RANK.json` is the response.
"""

import itertools
import json
import os
import sys
import time
from importlib.metadata import entry_points
from pathlib import Path

from paddle import distributed
from paddle.distributed import fleet

from fastdeploy.rl.rollout_config import RolloutModelConfig

try:
    allowed = os.environ["FD_PLUGINS"].split(",")
    [plugin] = [plugin for plugin in entry_points(group="fastdeploy.model_runner_plugins") if plugin.name in allowed]
    ModelRunner = plugin.load()()
except BaseException:  # FastDeploy's is a bare `except`, and as silent
    from fastdeploy.worker.gpu_model_runner import GPUModelRunner as ModelRunner


def main(model, queue, first_device, speculative_method=None):
    size, rank = distributed.get_world_size(), distributed.get_rank()
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": size, "pp_degree": 1}
    fleet.init(is_collective=True, strategy=strategy)
    given = {"tensor_parallel_size": size, "local_rank": rank, "speculative_method": speculative_method}
    fd_config = RolloutModelConfig(model, max_model_len=2048, **given).initialize()
    runner = ModelRunner(fd_config=fd_config, device_id=int(first_device) + rank)
    runner.load_model()
    for number in itertools.count():
        while not (request := Path(queue, f"{number}.json")).exists():
            time.sleep(0.02)
        method, arguments = json.loads(request.read_text())
        try:
            response = [200, getattr(runner, method)(**arguments)]
        except Exception as error:
            response = [500, repr(error)]
        Path(queue, f"{rank}.partial").write_text(json.dumps(response))
        Path(queue, f"{rank}.partial").replace(Path(queue, f"{number}.{rank}.json"))


if __name__ == "__main__":
    main(*sys.argv[1:])
