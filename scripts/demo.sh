#!/usr/bin/env bash
# From a fresh clone to a capture and a diff of GLM-4.5-Air. It predicts, so it needs no Paddle, GPU or weights.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
mkdir -p build

snapshot() {
  printf '\n$ snapshot %s\n' "$*"
  .venv/bin/snapshot "$@"
}
capture=(capture --model_path examples/models/glm-4.5-air --tensor_parallel_size 2 --engine predict)

snapshot "${capture[@]}" -o build/glm.json
snapshot diff glm-4.5-air build/glm.json

# With the draft layer switched on, the same diff must fail.
snapshot "${capture[@]}" --enable_speculative_decoding -o build/glm-mtp.json
status=0
snapshot diff glm-4.5-air build/glm-mtp.json || status=$?
[ "$status" -eq 1 ]
printf '\nThat last diff is meant to fail: it is what a changed model looks like in CI.\n'
