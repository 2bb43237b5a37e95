"""The process that loads a framework and builds one rank's model. It stores its outcome in the working directory."""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

from snapshot.core.errors import SnapshotError
from snapshot.core.files import write_atomically
from snapshot.formats.manifest_writer import to_json
from snapshot.launch.group import explain
from snapshot.launch.job import Job
from snapshot.launch.processes import stop_with_parent

JOB, LOG, OUTCOME, STACK = "job.json", "worker.log", "outcome.json", "stack.txt"


def main(parent: str) -> NoReturn:
    stop_with_parent(signal.SIGKILL, int(parent))
    folder = Path.cwd()
    with (folder / STACK).open("w") as stack:
        faulthandler.register(signal.SIGUSR1, stack)
        write_atomically(folder / OUTCOME, json.dumps(_outcome(Job.load(folder / JOB))))
        sys.stdin.read()  # other ranks may still need this one's connections; the parent ends it
    os._exit(0)


def _outcome(job: Job) -> dict[str, Any]:
    if job.engine == "fastdeploy":
        from snapshot.engines.fastdeploy.engine import capture_rank
    else:
        from snapshot.engines.paddleformers import capture_rank
    try:
        return {"manifest": to_json(capture_rank(job.recipe, job.folder))}
    except SnapshotError as error:
        return {"error": str(error)}
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}"
        cause = f"{job.engine} could not build the model: {explain(error).strip():.1500} (at {place})"
        return {"error": cause, "unexpected": True}
