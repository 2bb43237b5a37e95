#!/usr/bin/env bash
# Installs what the tests need, Paddle for the CPU included, and runs all but the slow ones.
# With --all it runs those too. Other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh test

selection="not slow"
if [ "${1:-}" = --all ]; then
  selection=""
  shift
fi

# The tests start hundreds of processes, each of which would compile the package again.
unset PYTHONDONTWRITEBYTECODE
exec .venv/bin/python -m pytest --quiet --numprocesses 2 --dist loadfile -m "$selection" "$@"
