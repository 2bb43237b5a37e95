"""Capture, review and test the weight contract between an RL trainer and its rollout model."""

from snapshot.api import accept, assert_matches, capture, capture_path, check, diff, load
from snapshot.core.errors import MismatchError, SnapshotError
from snapshot.core.manifest import Manifest
from snapshot.version import __version__

__all__ = [
    "Manifest",
    "MismatchError",
    "SnapshotError",
    "__version__",
    "accept",
    "assert_matches",
    "capture",
    "capture_path",
    "check",
    "diff",
    "load",
]
