#!/usr/bin/env bash
# Runs one experiment as several processes on this machine, with one GPU each if there are GPUs.
#
#   launch/local.sh --processes 2 --config=configs/fsp.py --workdir=runs/demo
#
# Every other flag goes to reid_jax.main. PYTHON names the interpreter (default: python).
set -euo pipefail

python=${PYTHON:-python} processes=2 flags=()
while (($#)); do
  case $1 in
    --processes) processes=${2:?--processes needs a number} && shift ;;
    *) flags+=("$1") ;;
  esac
  shift
done

port=$("$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
export REID_JAX_COORDINATOR=127.0.0.1:$port REID_JAX_PROCESSES=$processes
for ((id = 0; id < processes; id++)); do
  REID_JAX_PROCESS_ID=$id REID_JAX_LOCAL_DEVICES=$id "$python" -m reid_jax.main "${flags[@]}" &
done

signal_all() { jobs -pr | xargs -r kill "-$1" 2>/dev/null || true; }
trap 'signal_all TERM' TERM INT # They save a checkpoint, and stop.

status=0
while [[ -n $(jobs -p) ]]; do
  code=0
  wait -n || code=$?
  ((code == 127)) && break
  ((status)) || status=$code
  if ((code && code != 130 && code != 143)); then
    # The others end by themselves, unless this one failed before it had joined them.
    for _ in {1..50}; do [[ -z $(jobs -pr) ]] || sleep 0.1; done
    signal_all KILL
  fi
done
exit "$status"
