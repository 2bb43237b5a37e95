#!/usr/bin/env bash
# From a fresh clone: capture, diff and plan GLM-4.5-Air, then convert a tiny model and check the result.
# It predicts the layouts, so it needs no Paddle, GPU or weights.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
mkdir -p build

shown() {
  printf '\n$ %s\n' "$*"
  ".venv/bin/$1" "${@:2}"
}
capture=(snapshot capture --engine predict --model_path examples/models/glm-4.5-air)

shown "${capture[@]}" --tensor_parallel_size 2 -o build/glm.json
shown snapshot diff glm-4.5-air build/glm.json

# With the draft layer switched on, the same diff must fail.
shown "${capture[@]}" --tensor_parallel_size 2 --enable_speculative_decoding -o build/glm-mtp.json
status=0
shown snapshot diff glm-4.5-air build/glm-mtp.json || status=$?
[ "$status" -eq 1 ]
printf '\nThat last diff is meant to fail: it is what a changed model looks like in CI.\n'

# A plan needs only the trainer's shapes.
shown "${capture[@]}" --tensor_parallel_size 8 -o build/glm-8.json
shown python examples/make_trainer.py examples/models/glm-4.5-air build/glm-trainer.json
shown snapshot plan build/glm-8.json --trainer build/glm-trainer.json

shown snapshot capture --engine predict --model_path examples/tiny-moe --tensor_parallel_size 2 -o build/tiny.json
shown python examples/make_trainer.py examples/tiny-moe build/tiny-trainer
shown snapshot convert build/tiny.json --trainer build/tiny-trainer -o build/tiny-sent
shown snapshot check build/tiny.json --trainer build/tiny-trainer --trainer_format auto --sent build/tiny-sent --values
