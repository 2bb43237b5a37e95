#!/usr/bin/env bash
# Makes .venv-vllm (9 GB), runs the tests that need vLLM or torch there, and captures the vLLM baselines again.
# VLLM_RELEASE=0.23.0 runs the tests against another release, in an environment of its own. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

pinned=0.35.0 # the release that the baselines were captured with
release=${VLLM_RELEASE:-$pinned}
venv=.venv-vllm${VLLM_RELEASE:+-$VLLM_RELEASE}
unset VLLM_RELEASE
locked=()
[ "$release" != "$pinned" ] || locked=(--constraint requirements/vllm.txt)

if ! command -v uv >/dev/null; then
  scripts/setup.sh
  .venv/bin/python -m pip install --quiet --disable-pip-version-check uv
  PATH="$PATH:$PWD/.venv/bin"
fi
[ -x "$venv/bin/python" ] || uv venv --quiet --python "${PYTHON:-python3}" "$venv"
uv pip install --quiet --python "$venv/bin/python" --editable '.[test-vllm]' "vllm==$release" "${locked[@]}"
uv pip install --quiet --python "$venv/bin/python" --no-deps megatron-core==0.16.1 # its dependencies need a GPU

# The first import then compiles the part of vLLM that is used, which halves every later one.
unset PYTHONDONTWRITEBYTECODE
"$venv/bin/python" -m pytest --quiet --numprocesses 2 --dist loadfile tests/traced tests/torch_stack "$@"
[ "$release" != "$pinned" ] || "$venv/bin/snapshot" diff --engine vllm
