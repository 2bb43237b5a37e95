"""The serving worker's model runner, with the three ways to new weights. Each reads `rank<N>.npz` from one folder."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle

from fastdeploy.layers import holder, norm
from fastdeploy.models import CLASSES


class DynamicWeightManager:
    def __init__(self, fd_config, models):
        self.model_list = models
        self.state_dict = {name: tensor for model in models for name, tensor in model.state_dict().items()}
        self.file = Path(fd_config.model_config.model, f"rank{fd_config.parallel_config.tensor_parallel_rank}.npz")

    def load(self):
        """Like FastDeploy, it says nothing of a tensor that the file lacks."""
        for name, array in np.load(self.file).items():
            paddle.to_tensor(array)._share_buffer_to(self.state_dict[name])

    def clear(self):
        for tensor in self.state_dict.values():
            tensor._clear_data()


class GPUModelRunner:
    def __init__(self, fd_config, device_id):
        self.fd_config, self.device_id = fd_config, device_id
        self.is_weight_sleeping = self.is_kvcache_sleeping = False

    def load_model(self):
        with paddle.LazyGuard():
            self.model = CLASSES[self.fd_config.model_config.architectures[0]](self.fd_config)
            self.model.fd_config, models = self.fd_config, [self.model]
            if self.fd_config.speculative_config.method == "mtp":  # one tensor stands for the draft's layer
                draft = holder(model=holder(norm=norm(self.fd_config.model_config.hidden_size)))
                self.proposer = SimpleNamespace(model=draft)
                models.append(draft)
        self.dynamic_weight_manager = DynamicWeightManager(self.fd_config, models)
        self.dynamic_weight_manager.load()

    def update_weights(self, version=None, verify_checksum=False):
        self.dynamic_weight_manager.load()
        return {"version": version}

    def update_parameters(self, pid):
        self.dynamic_weight_manager.load()

    def sleep(self, tags):
        if "weight" in tags.split(","):
            self.dynamic_weight_manager.clear()
            self.is_weight_sleeping = True
        self.is_kvcache_sleeping |= "kv_cache" in tags.split(",")

    def wakeup(self, tags):
        if "kv_cache" in tags.split(","):
            if not self.is_kvcache_sleeping:
                return  # as in FastDeploy, even if the weights were asked for too
            self.is_kvcache_sleeping = False
        if "weight" in tags.split(",") and self.is_weight_sleeping:
            self.dynamic_weight_manager.load()
            self.is_weight_sleeping = False
