"""The predictor: FastDeploy's layout, computed from a config."""

from snapshot.layouts.parallelism import check_parallelism
from snapshot.layouts.prediction import describe, predict

__all__ = ["check_parallelism", "describe", "predict"]
