"""What many tests need: small manifests, the command, and the example models."""

import json
import os
import subprocess
import sys
from pathlib import Path

from snapshot.core.manifest import Manifest, Parameter, Provenance, View

ROOT = Path(__file__).resolve().parent.parent


def view(tensors, mapping=None):
    """A rank's view from {key: shape or Parameter}. Without a mapping, each key maps to itself."""
    parameters = {
        key: value if isinstance(value, Parameter) else Parameter(tuple(value), "bfloat16")
        for key, value in tensors.items()
    }
    return View(parameters, {key: key for key in tensors} if mapping is None else mapping)


def manifest_of(*views, holds=("shapes", "mapping", "ties"), engine="live", recipe=None, **provenance):
    return Manifest(views, holds, Provenance(engine, **provenance), recipe)


def run(*arguments, cwd=None, env=None, timeout=120):
    """Run the command in a process of its own, as a user would."""
    return subprocess.run(
        [sys.executable, "-m", "snapshot", *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def example(name):
    return ROOT / "examples" / "models" / name


def edited_example(name, folder, **fields):
    """A model folder whose config is an example's, with some fields changed."""
    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads((example(name) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def changes_of(report):
    """A diff's changes as a set of (kind, old keys, new keys), each side's keys joined by blanks."""
    return {(change.kind, " ".join(change.old_keys), " ".join(change.new_keys)) for change in report.changes}


def keys_by_rule(report):
    found = {}
    for finding in report.findings:
        found.setdefault(finding.rule, set()).update(finding.keys)
    return found
