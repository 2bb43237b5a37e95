"""The predictor: FastDeploy's layout, computed from a config."""

from snapshot.engines.fastdeploy.predictor.families import (
    check_families,
    family_of,
    has_family,
    is_draft,
    known_twins,
    loader_of,
)
from snapshot.engines.fastdeploy.predictor.families.usual import describe_usual
from snapshot.engines.fastdeploy.predictor.layout import Loader, loads_torch_layout
from snapshot.engines.fastdeploy.predictor.prediction import describe, predict, training_names
from snapshot.engines.fastdeploy.predictor.refusals import check_buildable, check_format

__all__ = [
    "Loader",
    "check_buildable",
    "check_families",
    "check_format",
    "describe",
    "describe_usual",
    "family_of",
    "has_family",
    "is_draft",
    "known_twins",
    "loader_of",
    "loads_torch_layout",
    "predict",
    "training_names",
]
