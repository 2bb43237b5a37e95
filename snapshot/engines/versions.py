"""The versions of the frameworks that this process has loaded. Nothing is imported to learn them."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path

from snapshot.version import __version__

_LABELS = {"fastdeploy version": "fastdeploy", "fastdeploy GIT COMMIT ID": "fastdeploy_commit"}


def loaded_versions() -> dict[str, str]:
    versions = {"snapshot": __version__}
    for name in ("fastdeploy", "paddle", "paddleformers", "torch", "vllm", "transformers"):
        # Not getattr: FastDeploy prints a line for each attribute that it lacks.
        attributes = getattr(sys.modules.get(name), "__dict__", {})
        version = attributes.get("__version__")
        if isinstance(version, str) and version != "Unknown":
            versions[name] = str(version)  # torch's is a subclass
        elif attributes:
            versions[name] = _installed_version(name)
        if name == "fastdeploy" and attributes.get("__file__"):
            versions.update(_build_record(Path(attributes["__file__"]).with_name("version.txt")))
    return versions


def _installed_version(package: str) -> str:
    from importlib import metadata

    hardware = ("gpu", "xpu", "rocm", "npu", "gcu", "iluvatar-gpu", "metax-gpu", "intel-hpu", "cpu")
    for distribution in [f"{package}-{kind}" for kind in hardware] if package == "fastdeploy" else [package]:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(distribution)
    return "unknown"


def _build_record(path: Path) -> dict[str, str]:
    try:
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return {}
    record = {label.strip(): value.strip() for label, _, value in (line.partition(":") for line in lines)}
    return {name: record[label] for label, name in _LABELS.items() if record.get(label)}
