#!/usr/bin/env bash
# Makes .venv, and installs this checkout there with the extras given, such as `test,lint`.
# With extras, every package gets the version in the lock file.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/python -m pip install --quiet --disable-pip-version-check --editable ".${1:+[$1]}" \
  ${1:+--constraint requirements/dev.txt}
