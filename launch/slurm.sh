#!/usr/bin/env bash
# From the checkout, as docs/slurm.md explains:
# sbatch --nodes=2 --gpus-per-node=8 --exclusive launch/slurm.sh CONFIG [key=value ...]
#SBATCH --job-name=xdapo
#SBATCH --ntasks-per-node=1
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -uo pipefail
warned_at=""
trap 'warned_at=$SECONDS' USR1 # the warning of the time limit
multinode="${SLURM_SUBMIT_DIR:?run this with sbatch}/launch/multinode.sh"
: "${1:?name a config}"
job="$SLURM_JOB_ID"
if [ -n "${SLURM_ARRAY_JOB_ID:-}" ]; then # one task's own id also names the whole array
    job="${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
fi
# The port follows the job, so that two jobs can share a node.
export HEAD="$SLURMD_NODENAME:$((20000 + SLURM_JOB_ID % 10000))" WORLD_SIZE="$SLURM_JOB_NUM_NODES"
RAY_AUTH_TOKEN="${RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}"
export RAY_AUTH_TOKEN
if [[ " $*" != *" checkpoint.export_on_stop="* ]]; then # a resume needs no export
    set -- "$@" checkpoint.export_on_stop=false
fi

say() { echo "slurm.sh: $*" >&2; }
is_running() { kill -0 "$launcher" 2>/dev/null; }

# Prints one of the job's times in Unix seconds, or fails if Slurm gives none.
job_time() {
    SLURM_TIME_FORMAT=%s timeout 20 squeue --noheader --jobs="$job" --Format="$1" |
        grep -Ex '[0-9]+ *'
}

requeue() {
    say "requeueing job $job"
    for pause in 0 5 15; do
        sleep "$pause"
        scontrol requeue Incomplete "$job" && return # Incomplete spares a cancelled job
    done
    say "could not requeue: submit the same command again to resume"
}

others=$((WORLD_SIZE - 1))
if [ "$others" -gt 0 ]; then
    NODE_RANK=1 srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" \
        --cpus-per-task="$SLURM_CPUS_ON_NODE" "$multinode" "$@" &
fi
NODE_RANK=0 "$multinode" "$@" &
launcher=$!
while is_running && [ -z "$warned_at" ]; do sleep 1; done

if [ -n "$warned_at" ]; then
    kill -TERM "$launcher" 2>/dev/null # it alone, since it needs the ranks in order to save
    # The warning can be early, and the user can move it, so Slurm is asked how long is left.
    if end="$(job_time EndTime)"; then left=$((end - $(date +%s))); else left=540; fi
    allowed=$((left > 120 ? left - 60 : left / 2))
    deadline=$((SECONDS + allowed))
    say "the time limit is near: the run has $allowed s to stop"
    while is_running && ((SECONDS < deadline)); do sleep 1; done
fi
if is_running; then
    say "killing the launcher, which has not stopped; a resume replays its journal"
    kill -KILL "$launcher" # and no wait, since it may be stuck in the file system
    status=75
else
    wait "$launcher"
    status=$?
fi

is_stopped=false # 0, 1 and 2 are the statuses of a run that has finished or failed by itself
if [ -n "$warned_at" ] && ((status > 2)); then is_stopped=true; fi
# A job that is warned as soon as it starts would go round the queue for ever.
if $is_stopped && ((${SLURM_RESTART_COUNT:-0} == 0 || warned_at >= 120)); then
    requeue
elif ((status != 0)) && job_time PreemptTime >/dev/null; then
    requeue # a preemption's grace time begins by ending the other nodes, which fails the run
elif $is_stopped; then
    say "not requeued: the warning came after only $warned_at s, so raise --time"
fi
exit "$status"
