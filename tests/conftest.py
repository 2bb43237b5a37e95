import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from one_verdict import one_verdict  # noqa: F401 - a fixture for every test

# Seeded, so that CI runs the same examples each time. `--hypothesis-profile fuzz` searches far longer, at random.
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("fuzz", settings.get_profile("seeded"), derandomize=False, max_examples=20_000)
settings.load_profile("seeded")

# Tests fork ranks from this process, and a fork hangs if torch has already started OpenMP's threads.
os.environ["OMP_NUM_THREADS"] = "1"

# A shell's background job ignores Ctrl-C, and so would the processes to which the tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _outside_github(monkeypatch):
    """When the tests themselves run in GitHub Actions, their reports must stay out of its job summary."""
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
