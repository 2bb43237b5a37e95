"""Capture, review and test the weight contract between an RL trainer and its rollout model."""

from snapshot.version import __version__

TYPE_CHECKING = False  # as typing's, without the time that importing it takes
if TYPE_CHECKING:
    from snapshot.api import (
        accept,
        assert_matches,
        assert_synced,
        capture,
        capture_path,
        check,
        checksums,
        diff,
        load,
        plan,
    )
    from snapshot.core.errors import MismatchError, SnapshotError
    from snapshot.core.manifest import Manifest
else:
    # On first use, so that the command is ready for Ctrl-C before anything slow is imported.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'snapshot' has no attribute {name!r}")
        from snapshot import api

        return getattr(api, name)

    def __dir__():
        return sorted({*globals(), *__all__} - {"TYPE_CHECKING"})


__all__ = [
    "Manifest",
    "MismatchError",
    "SnapshotError",
    "__version__",
    "accept",
    "assert_matches",
    "assert_synced",
    "capture",
    "capture_path",
    "check",
    "checksums",
    "diff",
    "load",
    "plan",
]
