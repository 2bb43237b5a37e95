#!/usr/bin/env bash
# Rewrites the lock files in requirements/ from pyproject.toml. Versions stay as they are unless you pass --upgrade.
# Paddle's and vLLM's environments need different versions of numpy and transformers, so each has a file.
set -euo pipefail
cd "$(dirname "$0")/.."

compile=(uv pip compile pyproject.toml --quiet --no-annotate --custom-compile-command scripts/lock.sh)
compile+=(--python-version 3.11 --python-platform x86_64-manylinux_2_36 "$@")
"${compile[@]}" --extra test --extra lint --output-file requirements/dev.txt
"${compile[@]}" --extra test-vllm --output-file requirements/vllm.txt
