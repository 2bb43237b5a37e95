"""RolloutModel: a wrapper round the RL class of the config's architecture."""

import paddle

from fastdeploy import ERA, faults
from fastdeploy.models import CLASSES


class _Wrapper(paddle.nn.Layer):
    def __init__(self, rollout_model_config):
        super().__init__()
        self.fd_config = rollout_model_config.initialize()
        faults.at("build")
        architecture = self.fd_config.model_config.architectures[0]
        if architecture not in CLASSES:
            raise ValueError(f"Model '{architecture}RL' is not registered!")
        with paddle.LazyGuard():
            self.rollout_model = CLASSES[architecture](self.fd_config)

    def state_dict(self):
        return self.rollout_model.state_dict()


class _Old(_Wrapper):
    def get_name_mappings_to_training(self):
        return self.rollout_model.get_name_mappings_to_training()


class _Later(_Wrapper):
    def get_name_mappings_to_training(self, trainer_degree=None):
        return self.rollout_model.get_name_mappings_to_training(trainer_degree)


RolloutModel = _Old if ERA == "old" else _Later
if faults.planted("no-method", "mapping"):
    RolloutModel = _Wrapper
