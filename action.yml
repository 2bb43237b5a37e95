name: rollout-snapshot
description: Capture every stored or declared baseline again from its config.json, and fail when the rollout model's weight contract has changed.

inputs:
  name:
    description: One baseline's name, or a pattern such as glm-*. Every stored or declared baseline if empty.
    default: ""
  engine:
    description: auto needs FastDeploy on the runner. predict needs nothing, and cannot catch a change in FastDeploy; a baseline that is declared as a prediction needs it too.
    default: auto
  fail_on:
    description: any or breaking.
    default: any
  allow_partial:
    description: true to succeed even though part of a baseline could not be compared.
    default: "false"
  baselines_dir:
    description: Where the baselines are stored, from the repository's root. If empty, as in [tool.snapshot], or baselines.
    default: ""
  python:
    description: The Python that has FastDeploy.
    default: python3
  install:
    description: false if that Python has rollout-snapshot already.
    default: "true"
  artifact_name:
    description: The name of the artifact that holds the captures that differ, or were never accepted.
    default: baselines-pending

outputs:
  exit_code:
    description: 0 for no failing change, 1 for changes that fail, 2 when it could not tell.
    value: ${{ steps.diff.outputs.exit_code }}

runs:
  using: composite
  steps:
    # No step uses `python -m`, which would prefer the repository's own pip.py, snapshot.py or fastdeploy/ folder.
    - name: Install rollout-snapshot
      if: inputs.install == 'true'
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
      run: |
        pip='import sys; sys.path[:] = filter(None, sys.path); import runpy; runpy.run_module("pip", run_name="__main__")'
        "$PYTHON" -c "$pip" install --quiet "$GITHUB_ACTION_PATH"

    # Inputs reach the script as variables, so that none can be read as shell code.
    - name: Compare with the baselines
      id: diff
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
        NAME: ${{ inputs.name }}
        ENGINE: ${{ inputs.engine }}
        FAIL_ON: ${{ inputs.fail_on }}
        ALLOW_PARTIAL: ${{ inputs.allow_partial }}
        BASELINES_DIR: ${{ inputs.baselines_dir }}
      run: |
        arguments=(--format github --engine "$ENGINE" --fail_on "$FAIL_ON")
        if [ -n "$BASELINES_DIR" ]; then arguments+=(--baselines_dir "$BASELINES_DIR"); fi
        if [ "$ALLOW_PARTIAL" = true ]; then arguments+=(--allow_partial); fi
        if [ -n "$NAME" ]; then arguments+=(-- "$NAME"); fi
        isolated='import sys; sys.path[:] = filter(None, sys.path)'
        snapshot="$isolated; from snapshot.cli import main; main()"
        store="$isolated; from snapshot.core.settings import find_settings; print(find_settings().baselines_dir)"
        status=0
        if [[ $("$PYTHON" -c "$snapshot" --version) == "rollout-snapshot "* ]]; then
          "$PYTHON" -c "$snapshot" diff "${arguments[@]}" || status=$?
        else
          echo "::error::This Python cannot run rollout-snapshot: it is not installed, or PYTHONPATH hides it."
          status=2
        fi
        echo "exit_code=$status" >> "$GITHUB_OUTPUT"
        # If the settings cannot be read, diff has said why, and has left nothing to upload.
        if folder=${BASELINES_DIR:-$("$PYTHON" -c "$store" 2> /dev/null)}; then
          echo "pending=${folder%/}-pending" >> "$GITHUB_OUTPUT"
        fi
        exit "$status"

    - name: Upload the captures that differ
      if: ${{ !cancelled() && steps.diff.outputs.pending != '' }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact_name }}
        path: ${{ steps.diff.outputs.pending }}/*.json
        if-no-files-found: ignore
