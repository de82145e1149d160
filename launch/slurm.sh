#!/usr/bin/env bash
# From the checkout:
# sbatch --nodes=2 --gpus-per-node=8 --exclusive launch/slurm.sh CONFIG [key=value ...]
#SBATCH --job-name=xdapo
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -uo pipefail
multinode="${SLURM_SUBMIT_DIR:?run this with sbatch}/launch/multinode.sh"
# The port follows the job, so that two jobs can share a node.
export HEAD="$SLURMD_NODENAME:$((20000 + SLURM_JOB_ID % 10000))" WORLD_SIZE="$SLURM_JOB_NUM_NODES"
RAY_AUTH_TOKEN="${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}"
export RAY_AUTH_TOKEN

others=$((WORLD_SIZE - 1))
if [ "$others" -gt 0 ]; then
    NODE_RANK=1 srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" \
        --cpus-per-task="$SLURM_CPUS_ON_NODE" "$multinode" "$@" &
fi
NODE_RANK=0 "$multinode" "$@" &
launcher=$!

# USR1 warns of the time limit. Only the launcher hears of it: it needs the ranks in order to save.
warned=""
trap 'warned=yes; kill -TERM "$launcher"' USR1
until wait "$launcher"; status=$?; ! kill -0 "$launcher" 2>/dev/null; do :; done

if [ -n "$warned" ] && [ "$status" = 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
