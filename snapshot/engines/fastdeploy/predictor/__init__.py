"""The predictor: FastDeploy's layout, computed from a config."""

from snapshot.engines.fastdeploy.predictor.families import is_draft, known_twins
from snapshot.engines.fastdeploy.predictor.parallelism import check_parallelism
from snapshot.engines.fastdeploy.predictor.prediction import describe, predict, training_names

__all__ = ["check_parallelism", "describe", "is_draft", "known_twins", "predict", "training_names"]
