"""Guards FastDeploy's server, without a fork. See docs/how-to/fastdeploy.md.

The two sides meet in a shared folder. Before each update the trainer writes a request there, which names the baseline
and a new, empty subfolder. The workers put their checksums in that subfolder, so an earlier update's are never read.
"""

import json
import os
import shutil
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import contextmanager, suppress
from pathlib import Path

import snapshot


def checksums_after(
    update: Callable[[], object], folder, baseline, workers: int, timeout: float = 120, **options
) -> list[dict]:
    """For the trainer: calls `update`, which makes the server load weights, and returns every worker's checksums.

    The workers pass `options`, such as `settings` or `trainer_degree`, on to `snapshot.checksums`.
    """
    request, answers = Path(folder, "request.json"), Path(folder, uuid.uuid4().hex)
    answers.mkdir(parents=True)
    try:
        _write(request, {"baseline": os.fspath(baseline), "options": options, "answers": answers.name})
        update()
        deadline = time.monotonic() + timeout  # /update_model_weight returns before the checksums are taken
        while len(files := sorted(answers.glob("*.json"))) < workers and time.monotonic() < deadline:
            time.sleep(0.05)
        if len(files) != workers:
            raise snapshot.SnapshotError(
                f"{len(files)} of FastDeploy's workers gave checksums within {timeout} s, and {workers} were expected. "
                "A worker gives none if its update failed, or if it fell back to FastDeploy's own runner: see that "
                f"the plugin is installed, that FD_PLUGINS names snapshot, and that SNAPSHOT_GUARD_DIR is {folder}"
            )
        return [json.loads(file.read_text()) for file in files]
    finally:
        request.unlink(missing_ok=True)
        shutil.rmtree(answers, ignore_errors=True)


def runner_class() -> type:
    """The entry point, which FastDeploy calls in each worker."""
    from fastdeploy.worker.gpu_model_runner import GPUModelRunner

    folder = Path(os.environ["SNAPSHOT_GUARD_DIR"])

    class GuardedRunner(GPUModelRunner):
        def update_weights(self, *args, **kwargs):  # /v1/update_weights
            with _reporting(self, folder):
                return super().update_weights(*args, **kwargs)

        def update_parameters(self, *args, **kwargs):  # /update_model_weight
            with _reporting(self, folder):
                return super().update_parameters(*args, **kwargs)

        def wakeup(self, tags):  # /v1/wakeup
            if "weight" not in tags.split(","):
                return super().wakeup(tags)
            with _reporting(self, folder):
                return super().wakeup(tags)

    return GuardedRunner


@contextmanager
def _reporting(runner, folder: Path):
    """Around an update. The request is read first, so an update that was already running does not answer it."""
    try:
        request = json.loads((folder / "request.json").read_text())
    except FileNotFoundError:
        request = None
    if request is None:  # nobody has asked
        yield
        return
    answer = folder / request["answers"] / f"{socket.gethostname()}-{runner.device_id}.json"
    answer.unlink(missing_ok=True)  # of several updates, the last one counts
    yield
    try:
        checksums = snapshot.checksums(
            _updated_model(runner), request["baseline"], side="rollout", **request["options"]
        )
    except Exception as error:  # it is for the trainer to stop, and not for the server to crash
        checksums = {"error": f"{answer.stem}: {type(error).__name__}: {error}"}
    with suppress(FileNotFoundError):  # the trainer has stopped waiting
        _write(answer, checksums)


def _updated_model(runner):
    """With MTP, an update writes to the draft model's tensors in place of the main model's of the same names."""
    models = getattr(runner.dynamic_weight_manager, "model_list", [runner.model])  # releases without MTP have no list
    if len(models) == 1:
        return runner.model
    return {name: tensor for model in models for name, tensor in model.state_dict().items()}


def _write(path: Path, content: dict) -> None:
    """By renaming, so that the other side never reads half a file."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(content))
    partial.replace(path)
