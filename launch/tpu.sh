#!/usr/bin/env bash
# Installs this checkout's last commit on every host of a Cloud TPU VM or pod, and runs one
# experiment. It has not yet run on a TPU. After a preemption, run it again to resume.
#
#   launch/tpu.sh --tpu NAME --zone ZONE --config=configs/fsp.py:strong \
#     --config.data.root=gs://BUCKET/prepared --workdir=gs://BUCKET/runs/strong
#
#   --tpu NAME      an existing TPU VM
#   --zone ZONE
#   --project ID    default: gcloud's own
#   --dry-run       print the commands, and run nothing
#
# Every other flag goes to reid_jax.main. A pod needs a gs:// workdir, which all its hosts share.
set -euo pipefail

tpu='' zone='' project='' dry_run=0 flags=()
while (($#)); do
  case $1 in
    --tpu | --zone | --project) declare "${1#--}=${2:?$1 needs a value}" && shift ;;
    --dry-run) dry_run=1 ;;
    *) flags+=("$1") ;;
  esac
  shift
done
: "${tpu:?give --tpu NAME}" "${zone:?give --zone ZONE}"

run() { if ((dry_run)); then echo "${@@Q}"; else "$@"; fi; }
where=(--zone="$zone" --worker=all ${project:+--project="$project"})

archive=$(mktemp --suffix=.tar)
trap 'rm -f "$archive"' EXIT
run git -C "$(dirname "$0")/.." archive --output="$archive" HEAD
run gcloud compute tpus tpu-vm scp "$archive" "$tpu:reid-jax.tar" "${where[@]}"

# TPU images have an older Python than the project needs, so uv brings that of .python-version.
install="set -e
mkdir -p reid-jax && tar -xf reid-jax.tar -C reid-jax && cd reid-jax
python3 -m pip install --quiet --user uv
python3 -m uv venv --allow-existing .venv
python3 -m uv pip install --python .venv/bin/python --editable '.[gcs]' 'jax[tpu]'"
run gcloud compute tpus tpu-vm ssh "$tpu" "${where[@]}" --command="$install"

job="cd reid-jax && REID_JAX_COORDINATOR=auto .venv/bin/python -m reid_jax.main ${flags[*]@Q}"
run gcloud compute tpus tpu-vm ssh "$tpu" "${where[@]}" --command="$job"
