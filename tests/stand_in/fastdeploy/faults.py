"""Faults to plant, and a record of how the stand-in was called.

STAND_IN_FAULT is a list such as `abort@import:1 unstable@mapping`: what happens, where, and optionally on which rank.
STAND_IN_RECORD is a folder in which each rank leaves `EVENT.RANK.json`.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

RANK = os.environ.get("PADDLE_TRAINER_ID", "0")


def planted(fault, stage):
    return bool({f"{fault}@{stage}", f"{fault}@{stage}:{RANK}"} & set(os.environ.get("STAND_IN_FAULT", "").split()))


def record(event, **facts):
    if folder := os.environ.get("STAND_IN_RECORD"):
        draft = Path(folder, f".{event}.{RANK}")
        draft.write_text(json.dumps(facts))
        draft.rename(Path(folder, f"{event}.{RANK}.json"))


def at(stage):
    print(f"stand-in: rank {RANK} reached {stage}")
    if planted("abort", stage):
        os.abort()
    if planted("kill", stage):
        os.kill(os.getpid(), signal.SIGKILL)
    if planted("vanish", stage):
        os._exit(0)
    if planted("raise", stage):
        raise RuntimeError("a planted fault")
    if planted("no-library", stage):
        raise ImportError("libcudart.so.12: cannot open shared object file")
    if planted("no-gpu", stage):
        raise NotImplementedError
    if planted("no-format", stage):
        raise ValueError("the config has neither 'torch_dtype' nor 'dtype'")
    if planted("abort-at-exit", stage):
        atexit.register(os.abort)
    if planted("helper", stage):
        record("helper", pid=subprocess.Popen([sys.executable, "-c", "import time; time.sleep(300)"]).pid)
    if planted("no-device", stage):
        print("Invalid CUDAPlace(1), must inside [0, 1), because GPU number on your machine is 1")
        os._exit(255)
    if planted("collective", stage):
        import paddle

        paddle.distributed.all_reduce(paddle.ones([1]))
    if planted("hang", stage):
        hang()


def hang():
    gpu = os.environ.get("FLAGS_selected_gpus")  # noqa: SIM112 - Paddle's spelling
    record("hanging", pid=os.getpid(), parent=os.getppid(), gpu=gpu)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(300)
