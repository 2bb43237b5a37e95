"""Ranks as forks of this process, for a framework that is too slow and too large to import in each."""

from __future__ import annotations

import faulthandler
import gc
import json
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from snapshot.core.files import write_atomically
from snapshot.launch.processes import die_with_parent
from snapshot.launch.workers import LOG, OUTCOME, STACK, Worker, outcome_of, watch

T = TypeVar("T")
_RESULT = "result.pickle"


def run_forked(action: Callable[[int, Path], T], size: int, name: str, timeout: float, deadline: float) -> list[T]:
    """Each rank's result. `action` is given its rank, and a folder that all ranks share."""
    with tempfile.TemporaryDirectory(prefix="snapshot-", ignore_cleanup_errors=True) as scratch:
        folders = [Path(scratch, f"rank{rank}") for rank in range(size)]
        forks: list[_Fork] = []
        try:
            for rank, folder in enumerate(folders):
                folder.mkdir()
                forks.append(_Fork(_run_rank, (action, rank, folder, name, os.getpid())))
            watch([Worker(fork, folder) for fork, folder in zip(forks, folders, strict=True)], timeout, deadline)
        finally:
            for fork in forks:
                fork.end()
        return [pickle.loads((folder / _RESULT).read_bytes()) for folder in folders]


def _run_rank(action: Callable[[int, Path], object], rank: int, folder: Path, name: str, parent: int) -> None:
    def work() -> str:
        (folder / _RESULT).write_bytes(pickle.dumps(action(rank, folder.parent)))
        return _RESULT

    die_with_parent(parent)
    gc.freeze()  # collecting would walk, and so copy, all that the parent has imported
    with (folder / LOG).open("w", buffering=1) as log, (folder / STACK).open("w") as stack:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        sys.stdout = sys.stderr = log
        faulthandler.register(signal.SIGUSR1, stack)
        write_atomically(folder / OUTCOME, json.dumps(outcome_of(work, name)))
        while True:  # other ranks may still need this one's connections; the parent ends it
            signal.pause()


class _Fork:
    """As much of `subprocess.Popen` as a `Worker` needs."""

    def __init__(self, target: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        self._process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
        self._process.start()

    def poll(self) -> int | None:
        return self._process.exitcode

    def send_signal(self, number: int) -> None:
        if self._process.pid and self.poll() is None:
            os.kill(self._process.pid, number)

    def end(self) -> None:
        self._process.kill()
        self._process.join()
