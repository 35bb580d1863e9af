#!/bin/bash
# One training run on the nodes of a Slurm job: sbatch deploy/slurm.sbatch CONFIG [key=value ...]
# Submit it from a folder that all nodes share, in an environment that has Baton.
# Baton chooses no layout on a cluster, so set rollout.replicas and trainer.ranks; a dry run names ones that fit.
#SBATCH --job-name=baton
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
# The run saves a checkpoint ten minutes before its time is up, and a requeued job resumes from it.
#SBATCH --signal=B:TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
# The job outlives a lost node, and the login node's low memlock limit stays there.
#SBATCH --no-kill
#SBATCH --propagate=NONE
set -euo pipefail

config=${1:?name a config, as in: sbatch deploy/slurm.sbatch experts_two_nodes}
shift
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=${RAY_PORT:-6379}
address=${nodes[0]}:$port  # This script runs on the first node.

# Whoever reaches Ray can run code, and other users share the cluster's network.
RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(python -c 'import secrets; print(secrets.token_hex(32))')}
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

start_ray() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --cpu-bind=none ray start --block --disable-usage-stats "${@:2}" &
}

wait_for_nodes() {
    timeout 600 python - "$address" "$1" <<'PYTHON' || { echo "Ray did not get $1 nodes; their errors are above" >&2; exit 1; }
import sys
import time

import ray

while not ray.is_initialized():
    try:
        ray.init(address=sys.argv[1], logging_level="error")
    except ConnectionError:
        time.sleep(2)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
PYTHON
}

start_ray "${nodes[0]}" --head --port="$port" --include-dashboard=false
wait_for_nodes 1
for node in "${nodes[@]:1}"; do
    start_ray "$node" --address="$address"
done
wait_for_nodes "${#nodes[@]}"

# It takes this shell's place, and so gets Slurm's signal. When it ends, Slurm ends the job's Ray.
exec baton train "$config" "ray.address=$address" "run_dir=runs/$SLURM_JOB_NAME-$SLURM_JOB_ID" "$@"
