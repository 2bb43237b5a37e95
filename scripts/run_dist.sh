#!/usr/bin/env bash
# `snapshot capture` under Paddle's launcher, on chosen GPUs or on several nodes.
set -euo pipefail

usage() {
    cat <<'END'
Usage: run_dist.sh (--gpus LIST | --ranks N) [NODE OPTIONS] [capture] CAPTURE_OPTIONS...

  --gpus LIST         One rank on each of these devices, such as 0,1.
  --ranks N           N ranks on this node: on its first N devices, or on the CPU.

For several nodes, run the same command on each:
  --nnodes N          The number of nodes.
  --master HOST:PORT  The first node, where the verdict is printed.
  --node_rank N       This node's place, from 0. [default: chosen by the launcher]
  --host IP           This node's address. [default: that of its host name]

PYTHON names the interpreter that has Paddle and rollout-snapshot. [default: python3]
END
}

fail() {
    echo "run_dist.sh: $1" >&2
    exit 2
}

gpus='' ranks='' nnodes=1 master='' node_rank='' host=''
while (($#)); do
    option=${1%%=*}
    case $option in
    -h | --help) usage && exit 0 ;;
    --gpus | --ranks | --nnodes | --master | --node_rank | --node-rank | --host)
        if [[ $1 == *=* ]]; then value=${1#*=}; else shift && value=${1-}; fi
        [[ -n $value ]] || fail "$option needs a value"
        option=${option#--}
        printf -v "${option//-/_}" %s "$value"
        shift
        ;;
    *) break ;;
    esac
done
[[ ${1-} != capture ]] || shift

[[ $gpus$ranks && ! ($gpus && $ranks) ]] || fail "give one of --gpus LIST and --ranks N; see --help"
[[ -z $gpus || $gpus =~ ^[0-9]+(,[0-9]+)*$ ]] || fail "--gpus takes a list such as 0,1"
[[ ${ranks:-1} =~ ^[1-9][0-9]*$ && $nnodes =~ ^[1-9][0-9]*$ ]] || fail "--ranks and --nnodes take a number from 1"
((nnodes == 1)) || [[ $master == *:* ]] || fail "several nodes need --master HOST:PORT"
(($#)) || fail "give the options of snapshot capture, such as --model_path DIR"

python=${PYTHON:-python3}
# Not `python -m`, which would prefer a snapshot.py, or a paddle/ or fastdeploy/ folder, in the working directory.
installed='import sys; sys.path[:] = filter(None, sys.path)'
snapshot=("$python" -c "$installed; from snapshot.cli import main; main()")
launch=("$python" -c "$installed; import runpy; runpy.run_module('paddle.distributed.launch', run_name='__main__')")
[[ $("${snapshot[@]}" --version) == "rollout-snapshot "* ]] ||
    fail "$python cannot run snapshot; set PYTHON to one that can"

# The launcher's logs hold the whole environment, so they are private, and each rank removes them as it starts.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

options=(--log_dir "$scratch/log" --nnodes "$nnodes")
if [[ $gpus ]]; then options+=(--gpus "$gpus"); else options+=(--nproc_per_node "$ranks"); fi
if ((nnodes == 1)); then
    options+=(--host 127.0.0.1)
    unset POD_IP
else
    options+=(--master "$master" ${node_rank:+--rank "$node_rank"} ${host:+--host "$host"})
fi

# The launcher mixes rank 0's output with its own and drops the end of a long one, and its own failure is exit 1.
# So each rank notes that it has started, and writes to pipes that lead to our own streams.
mkfifo "$scratch/out" "$scratch/err"
cat "$scratch/out" &
relays=($!)
cat "$scratch/err" >&2 &
relays+=($!)
exec 3>"$scratch/out" 4>"$scratch/err"

# shellcheck disable=SC2016 # expanded in the rank
rank='rm -f "$0"/log/envlog.* "$0"/log/backup_env.* "$0"/log/*.log; unset PADDLE_BACKUP_ENV_PATH
exec >"$0/out" 2>"$0/err"; touch "$0/started"; exec "$@"'
"${launch[@]}" "${options[@]}" \
    sh -c "$rank" "$scratch" "${snapshot[@]}" capture "$@" >"$scratch/launcher.log" 2>&1 &
launcher=$!
trap 'kill "$launcher" 2>/dev/null; wait "$launcher" || true; exit 2' INT TERM
code=0
wait "$launcher" || code=$?
exec 3>&- 4>&-
wait "${relays[@]}" || true

if [[ ! -e $scratch/started ]] || ((code > 2)); then
    tail -n 12 "$scratch/launcher.log" >&2
    fail "Paddle's launcher exited with code $code, without a verdict"
fi
exit "$code"
