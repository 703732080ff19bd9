#!/usr/bin/env bash
# Submits one experiment to Slurm. Before its time limit the job saves, requeues and resumes.
#
#   launch/slurm.sh --nodes 2 --gpus 4 --time 60 --sbatch --partition=gpu \
#     --config=configs/fsp.py:strong --config.data.root=DIR --workdir=DIR
#
#   --nodes N       default 1
#   --gpus N        on each node, with a process for each; 0 runs one process on CPUs (default 1)
#   --cpus N        for each process (default 4)
#   --time LIMIT    as sbatch takes it (default 60 minutes)
#   --warn SECONDS  how long before the limit to save (default 120)
#   --sbatch FLAG   another flag for sbatch; may be repeated
#   --dry-run       print the command, and submit nothing
#
# Every other flag goes to reid_jax.main. PYTHON names the interpreter (default: python). Every
# node must see the interpreter, the data and the workdir.
set -euo pipefail

python=${PYTHON:-python}

if [[ ${1:-} == --in-task ]]; then
  shift
  export REID_JAX_PROCESSES=$SLURM_NTASKS REID_JAX_PROCESS_ID=$SLURM_PROCID
  export REID_JAX_LOCAL_DEVICES=$SLURM_LOCALID
  exec "$python" -m reid_jax.main "$@"
fi

if [[ ${1:-} == --in-job ]]; then
  shift
  if ((SLURM_NTASKS > 1)); then
    host=127.0.0.1
    ((SLURM_JOB_NUM_NODES == 1)) || host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
    export REID_JAX_COORDINATOR=$host:$((20000 + SLURM_JOB_ID % 10000))
  fi
  # Slurm's copy of this script is on the first node alone, so the tasks are given its text.
  srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" bash -c "$(<"$0")" task --in-task "$@" &
  step=$! out_of_time=0
  # Through scancel, because srun would turn SIGTERM into SIGKILL.
  trap 'out_of_time=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
  trap : TERM # On preemption Slurm signals the tasks, and requeues the job, itself.
  while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
  status=0
  wait "$step" || status=$?
  if ((out_of_time && status)); then scontrol requeue "$SLURM_JOB_ID"; fi
  exit "$status"
fi

nodes=1 gpus=1 cpus=4 time=60 warn=120 dry_run=0 extra=() flags=()
while (($#)); do
  case $1 in
    --nodes | --gpus | --cpus | --time | --warn) declare "${1#--}=${2:?$1 needs a value}" && shift ;;
    --sbatch) extra+=("${2:?--sbatch needs a flag}") && shift ;;
    --dry-run) dry_run=1 ;;
    *) flags+=("$1") ;;
  esac
  shift
done

tasks=$((gpus ? gpus : 1))
if ((gpus)); then extra+=(--gpus-per-node="$gpus"); fi
command=(
  sbatch --job-name=reid-jax --nodes="$nodes" --ntasks="$((nodes * tasks))"
  --ntasks-per-node="$tasks" --cpus-per-task="$cpus" --time="$time"
  --requeue --open-mode=append --signal="B:USR1@$warn" "${extra[@]}" "$0" --in-job "${flags[@]}"
)
if ((dry_run)); then echo "${command[@]@Q}"; else exec "${command[@]}"; fi
