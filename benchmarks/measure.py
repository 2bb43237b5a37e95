"""Timing whole processes, for ratios taken within one run."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

# A child's peak memory starts at its parent's, so a small process stands between the benchmark and the command.
_RELAY = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(os.waitstatus_to_exitcode(status), time.perf_counter() - start, usage.ru_maxrss / 1024)
"""

# An installed package has its bytecode cached, as Paddle and typer have here.
_WITH_BYTECODE = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def process_cost(*arguments: object, repeats: int = 5, exit_code: int = 0) -> Cost:
    """The best wall time and the peak memory of `python ARGUMENTS`. Any other exit code stops the benchmark."""
    costs = []
    for _ in range(repeats):
        command = [sys.executable, "-S", "-c", _RELAY, sys.executable, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, check=True, env=_WITH_BYTECODE)
        code, seconds, megabytes = result.stdout.split()
        if int(code) != exit_code:
            raise SystemExit(f"{arguments} exited with {code}:\n{result.stderr}")
        costs.append(Cost(float(seconds), float(megabytes)))
    return Cost(min(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))


def call_seconds(function, repeats: int = 3) -> float:
    """The best wall time of a call in this process."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def show(what: str, value: float, *, at_most: float | None = None, at_least: float | None = None) -> None:
    met = (at_most is None or value <= at_most) and (at_least is None or value >= at_least)
    target = f"at most {at_most}" if at_most is not None else f"at least {at_least}"
    print(f"{what}: {value:.3g} (target: {target}, {'met' if met else 'MISSED'}; {os.cpu_count()} cores)")
