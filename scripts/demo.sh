#!/usr/bin/env bash
# From a fresh clone: accept a baseline, change the model, watch the CI step fail, accept the change, then convert a
# trainer's weights and check their values. It predicts the layouts, so it needs no Paddle, GPU or weights.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
PATH="$PWD/.venv/bin:$PATH"

# The empty pyproject.toml makes build/demo a project of its own.
rm -rf build/demo
mkdir -p build/demo
cp -r examples/tiny-moe build/demo/model
cp examples/make_trainer.py build/demo
cd build/demo
touch pyproject.toml

heading() { printf '\n# %s\n' "$1"; }
shown() {
  printf '\n$ %s\n' "$*"
  "$@"
}

heading "Record what the rollout model expects. The CI step passes."
shown snapshot capture --engine predict --model_path model --tensor_parallel_size 2 -o rollout.json
shown snapshot accept tiny rollout.json --reason First
shown snapshot diff --engine predict

heading "Someone edits the model's config.json. The same step must now fail."
shown sed -i.orig '/"num_hidden_layers"/s/2/4/' model/config.json
status=0
shown snapshot diff --engine predict || status=$?
printf '(exit code %s)\n' "$status"
[ "$status" -eq 1 ]

heading "The change is intended, so accept it."
shown snapshot accept tiny --reason Deeper
shown snapshot diff --engine predict

heading "Convert a trainer's checkpoint into a file for each rank, and check every value."
shown python make_trainer.py model checkpoint
shown snapshot plan tiny --trainer checkpoint
shown snapshot convert tiny --trainer checkpoint -o weights
shown snapshot check tiny --trainer checkpoint --sent weights --values
