#!/usr/bin/env bash
# Installs what the tests need, Paddle for the CPU included, and runs them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test

# The tests start hundreds of processes, each of which would compile the package again.
unset PYTHONDONTWRITEBYTECODE
exec .venv/bin/python -m pytest --quiet --numprocesses 2 --dist loadfile "$@"
