"""The tiny models, as PaddleFormers' Trainer really saves them. Each group of saves is made once, when it is needed."""

import os
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path

from rules.values.tiny_models import tiny_model


def saved(tmp_path_factory, name, way):
    """The folder that the Trainer wrote, or the file of that name."""
    models = tiny_model(tmp_path_factory, name).folder.parent
    path = _saves(models, way[:2] if way.startswith(("tp-", "pp-")) else None) / name / way
    return path / "checkpoint-1" if (path / "checkpoint-1").exists() else path


@cache
def _saves(models, parallelism):
    out = models.with_name("real-saves")
    out.mkdir(exist_ok=True)
    command = [sys.executable, Path(__file__).with_name("saving_worker.py"), models, out]
    logs, processes = [], []
    try:
        for rank, variables in enumerate(_two_ranks(parallelism) if parallelism else [{}]):
            logs.append(out / f"{parallelism}.{rank}.log")
            with logs[-1].open("w") as log:
                processes.append(subprocess.Popen(command, cwd=out, env=os.environ | variables, stdout=log, stderr=log))
        for process, log in zip(processes, logs, strict=True):
            assert process.wait(timeout=200) == 0, log.read_text()[-3000:]
    finally:
        for process in processes:
            process.kill()
    return out


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _two_ranks(parallelism):
    master, *endpoints = (f"127.0.0.1:{_free_port()}" for _ in range(3))
    shared = {
        "SAVE_AS": parallelism,
        "PADDLE_TRAINERS_NUM": "2",
        "PADDLE_MASTER": master,
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        "PADDLE_DISTRI_BACKEND": "gloo",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    return [
        shared | {"PADDLE_TRAINER_ID": str(rank), "PADDLE_RANK_IN_NODE": str(rank), "PADDLE_CURRENT_ENDPOINT": endpoint}
        for rank, endpoint in enumerate(endpoints)
    ]
