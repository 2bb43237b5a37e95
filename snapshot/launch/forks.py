"""Ranks as forks of this process, for a framework that is too slow and too large to import in each."""

from __future__ import annotations

import gc
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from snapshot.launch.workers import LOG, Worker, run_and_store, watch

T = TypeVar("T")


def run_forked(action: Callable[[int, Path], T], size: int, name: str, timeout: float, deadline: float) -> list[T]:
    """Each rank's result. `action` is given its rank, and a folder that all ranks share."""
    with tempfile.TemporaryDirectory(prefix="snapshot-", ignore_cleanup_errors=True) as scratch, ExitStack() as running:
        workers = []
        for rank in range(size):
            work = partial(action, rank, Path(scratch))
            workers.append(running.enter_context(_fork(work, name, Path(scratch, f"rank{rank}"), timeout)))
        return watch(workers, deadline)


@contextmanager
def _fork(work: Callable[[], object], name: str, folder: Path, timeout: float) -> Iterator[Worker]:
    def main() -> None:
        gc.freeze()  # collecting would walk, and so copy, all that the parent has imported
        sys.stdout = sys.stderr = (folder / LOG).open("w", buffering=1)
        for stream in (1, 2):
            os.dup2(sys.stdout.fileno(), stream)
        run_and_store(work, name, folder)
        if parent := multiprocessing.parent_process():
            parent.join()  # other ranks may still need this one's connections

    folder.mkdir()
    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    assert process.pid is not None
    try:
        yield Worker(process.pid, lambda: process.exitcode, folder, timeout)
    finally:
        process.kill()
        process.join()
