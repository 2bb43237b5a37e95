"""The environment in which a launcher or a rank's worker runs."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from snapshot.engines.environment import with_layout
from snapshot.launch.job import Job
from snapshot.launch.meeting import LOOPBACK, Meeting

# What an outer launcher or a cluster scheduler has set. Paddle lets each of these override its own arguments.
_OUTER_JOB = re.compile(
    r"POD_IP|MASTER_(ADDR|PORT)|DISTRIBUTED_TRAINER_ENDPOINTS|FLAGS_FIXED_PORT|PADDLE_(TRAINER|SERVER|ELASTIC_|GLOBAL_"
    r"|LOCAL_|RANK|MASTER|CURRENT_ENDPOINT|NNODES|NPROC|DEVICES|RUN_MODE|LOG_|JOB_ID|IPS|START_PORT|AUTO_|BACKUP_ENV).*"
)


def without_outer_job() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _OUTER_JOB.fullmatch(name)}


def worker_environment(job: Job, meeting: Meeting, store_port: int, folder: Path) -> dict[str, str]:
    environment = without_outer_job() if meeting.size == 1 else _as_rank(meeting.host, store_port)
    environment.pop("FD_ENABLE_V1_UPDATE_WEIGHTS", None)  # without expert parallelism, FastDeploy refuses to start
    (folder / "metrics").mkdir()
    return with_layout(environment, job.recipe.environment) | {
        "FD_LOG_DIR": str(folder / "log"),
        "PROMETHEUS_MULTIPROC_DIR": str(folder / "metrics"),
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
    }


def _as_rank(host: str, store_port: int) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if name not in ("MASTER_ADDR", "MASTER_PORT")}
    environment["PADDLE_MASTER"] = f"{host}:{store_port}"  # the launcher's own port is taken by the meeting
    if host == LOOPBACK:
        for name in environment.keys() & {"PADDLE_CURRENT_ENDPOINT", "PADDLE_TRAINER_ENDPOINTS"}:
            environment[name] = re.sub(r"[^,]+:", f"{LOOPBACK}:", environment[name])
        interface = "lo" if sys.platform == "linux" else "lo0"
        environment |= {f"{library}_SOCKET_IFNAME": interface for library in ("GLOO", "NCCL", "BKCL")}
    return environment
