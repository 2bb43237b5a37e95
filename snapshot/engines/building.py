"""Building a real model in watched worker processes, so that no framework is loaded into ours.

An engine gives a `capture` function of its module, and chooses one of the two ways to run it.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from snapshot.core import progress
from snapshot.core.errors import SnapshotError
from snapshot.core.manifest import Manifest, Recipe
from snapshot.engines.live import join_ranks
from snapshot.engines.recipes import LAYOUT_VARIABLES
from snapshot.engines.registry import Request
from snapshot.formats.manifest_reader import from_json
from snapshot.formats.manifest_writer import to_json
from snapshot.launch.launcher import run_as_rank
from snapshot.launch.places import launcher_size
from snapshot.launch.processes import cleanup_on_sigterm
from snapshot.launch.workers import Job, run_on_ranks

# In a worker, the request's folder is absolute, and has a config.json that the frameworks can read.
Capture = Callable[[Request], Manifest]

_BLAMING_SECONDS = 5
_NO_SUCH_DEVICE = ("Invalid CUDAPlace(", "Invalid XPUPlace(", "Invalid CustomPlace(")  # Paddle logs this, and exits


def build_on_paddle_ranks(request: Request, capture: Capture) -> Manifest:
    """`capture` gives one rank's manifest. The ranks are those of the user's launcher, or we start them."""
    size = request.recipe.ranks
    if request.under_launcher and launcher_size() != size:
        raise SnapshotError(
            f"the launcher started {launcher_size()} rank(s), but the settings ask for {size}. "
            "Leave out --tensor_parallel_size, or leave out the launcher"
        )
    try:
        return _build_in_workers(request, capture, size, request.deadline)
    except SnapshotError as error:
        if any(words in str(error) for words in _NO_SUCH_DEVICE):
            raise SnapshotError(
                f"{size} ranks need {size} devices, and Paddle sees fewer. "
                "Check CUDA_VISIBLE_DEVICES, or lower --tensor_parallel_size (tensor_parallel_size= in Python)"
            ) from error
        raise


def build_in_one_worker(request: Request, capture: Capture) -> Manifest:
    """`capture` starts its own ranks and gives the manifest of all. It has a moment to say which of them is late."""
    if request.under_launcher and launcher_size() > 1:
        raise SnapshotError(f"the {request.engine} engine starts its own ranks; leave out the launcher")
    return _build_in_workers(request, capture, 1, request.deadline + _BLAMING_SECONDS)


def _build_in_workers(request: Request, capture: Capture, count: int, deadline: float) -> Manifest:
    recipe = request.recipe
    progress.notice(f"building {recipe.architecture} with {request.engine} on {recipe.ranks} rank(s)")
    with cleanup_on_sigterm(), tempfile.TemporaryDirectory(prefix="snapshot-", ignore_cleanup_errors=True) as scratch:
        # The ranks work in the scratch folder, where the frameworks may leave what they like.
        portable = replace(recipe, settings={name: _anchored(name, value) for name, value in recipe.settings.items()})
        staged = request._replace(recipe=portable, folder=_model_folder(recipe, request.folder, Path(scratch)))
        job = Job(partial(_in_worker, capture, staged), request.engine, Path(scratch), request.timeout, deadline)
        texts = run_as_rank(job) if request.under_launcher and count > 1 else run_on_ranks(job, count)
    parts = {text: from_json(json.loads(text), Path("the worker's result")) for text in set(texts)}
    return join_ranks([parts[text] for text in texts]).with_provenance(engine=request.engine).with_recipe(recipe)


def _in_worker(capture: Capture, request: Request) -> str:
    for name in LAYOUT_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(request.recipe.environment, DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
    return to_json(capture(request))


def _anchored(name: str, value: Any) -> Any:
    if not (name.endswith("_path") and isinstance(value, str) and value):
        return value
    if not os.path.exists(value):
        raise SnapshotError(f"{name}={value}: no such path; nothing is downloaded")
    return os.path.abspath(value)


def _model_folder(recipe: Recipe, folder: Path | None, scratch: Path) -> Path:
    """The model's own folder, unless there is none or the frameworks could not read its config (a BOM, UTF-16)."""
    with suppress(OSError, ValueError):
        if folder and json.loads((folder / "config.json").read_text(encoding="utf-8")) == recipe.config:
            return folder.absolute()
    staged = scratch / "model"
    staged.mkdir()
    (staged / "config.json").write_text(json.dumps(dict(recipe.config)), encoding="utf-8")
    for path in folder.absolute().iterdir() if folder else ():
        if path.name != "config.json":
            (staged / path.name).symlink_to(path)
    return staged


def start_fleet() -> int:
    """Make the whole world one model-parallel group, and return this process's rank.

    This is needed at size 1 too: FastDeploy's embedding always asks fleet for that group.
    """
    from paddle import device, distributed
    from paddle.distributed import fleet

    if not has_accelerator():
        _leave_ranks_unconnected()
    elif plugins := device.get_all_custom_device_type():  # such as "npu", which only Paddle itself can name
        os.environ.update(PADDLE_DISTRI_BACKEND="xccl", PADDLE_XCCL_BACKEND=plugins[0])
        os.environ.setdefault(f"FLAGS_selected_{plugins[0]}s", os.environ.get("PADDLE_LOCAL_RANK", "0"))
    strategy = fleet.DistributedStrategy()
    size = distributed.get_world_size()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": size, "pp_degree": 1, "sharding_degree": 1}
    fleet.init(is_collective=True, strategy=strategy)
    return int(distributed.get_rank())


def _leave_ranks_unconnected() -> None:
    """Gives this worker process groups that know their ranks, which is all that building a model needs on a CPU.

    Paddle's own would listen on every interface, since its TCPStore takes no address to bind. Its gloo groups also
    share their keys in that store, so with four ranks a later group often reads an earlier one's addresses, and fails.
    """
    core = import_module("paddle.base").core
    os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    core.create_or_get_global_tcp_store = lambda: None
    core.ProcessGroupGloo.create = lambda *_: _UnconnectedGroup()


class _UnconnectedGroup:
    def name(self) -> str:
        return "GLOO"

    def __getattr__(self, collective: str) -> NoReturn:
        raise SnapshotError(
            f"the model calls {collective} while it is built, and CPU ranks of a capture are not connected. "
            "Capture it on GPUs, or call snapshot.capture on the live model"
        )


def has_accelerator() -> bool:
    import paddle

    return not paddle.get_device().startswith("cpu")
