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
    from snapshot.core.changes import Change
    from snapshot.core.copies import Copy
    from snapshot.core.errors import MismatchError, SnapshotError
    from snapshot.core.findings import Finding
    from snapshot.core.manifest import Manifest
    from snapshot.report.reports import CheckReport, DiffReport
    from snapshot.workflows.plan import SyncPlan
else:
    _MODULE_OF_TYPE = {
        "Change": "core.changes",
        "CheckReport": "report.reports",
        "Copy": "core.copies",
        "DiffReport": "report.reports",
        "Finding": "core.findings",
        "SyncPlan": "workflows.plan",
    }

    # On first use, so that the command is ready for Ctrl-C before anything slow is imported.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'snapshot' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"snapshot.{_MODULE_OF_TYPE.get(name, 'api')}"), name)

    def __dir__():
        return sorted({*globals(), *__all__} - {"TYPE_CHECKING"})


__all__ = [
    "Change",
    "CheckReport",
    "Copy",
    "DiffReport",
    "Finding",
    "Manifest",
    "MismatchError",
    "SnapshotError",
    "SyncPlan",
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
