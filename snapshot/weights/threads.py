"""Runs numpy's work on several threads, with a bound on the memory that waits for them."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

Result = TypeVar("Result")

_MOST_THREADS = 16
_WAITING_BYTES = 1 << 26  # with this much waiting for a thread, no more is read
_SMALL_BYTES = 1 << 15  # working on these takes less time than handing them to a thread


@dataclass(slots=True)
class Job(Generic[Result]):
    run: Callable[[], Result]
    work_bytes: int = 0  # that it goes over. With none, it runs in the caller's thread
    kept_bytes: int = 0  # that it keeps in memory until its result is taken


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def in_threads(jobs: Iterable[Job[Result]]) -> Iterator[Result]:
    """The results of jobs, in order.

    `jobs` is run in this thread, and only it may call a framework, whose current device and stream belong to a thread.
    """
    waiting: deque[tuple[Future[Result], int]] = deque()
    kept = 0
    pool = ThreadPoolExecutor(thread_count())
    try:
        for job in jobs:
            if job.work_bytes > _SMALL_BYTES:
                future = pool.submit(job.run)
            else:
                future = Future()
                future.set_result(job.run())
            waiting.append((future, job.kept_bytes))
            kept += job.kept_bytes
            while waiting and (kept > _WAITING_BYTES or waiting[0][0].done()):
                future, released = waiting.popleft()
                kept -= released
                yield future.result()
        yield from (future.result() for future, _ in waiting)
    finally:
        pool.shutdown(cancel_futures=True)
