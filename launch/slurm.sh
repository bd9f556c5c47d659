#!/usr/bin/env bash
# Runs a medvlfm command with one Slurm task for each GPU. Activate the environment first.
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 --time 4:00:00 \
#     launch/slurm.sh train pclmed --data SHARDS --out RUN
# Training saves shortly before the job's time is up, and queues itself again until it has finished.
#SBATCH --job-name=medvlfm
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@180
set -euo pipefail

# Since Slurm 22.05, srun may not take this from sbatch.
srun --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+--cpus-per-task "$SLURM_CPUS_PER_TASK"} medvlfm "$@"

[[ "$1" == train ]] || exit 0
while (($#)); do
  case "$1" in
    --out) run=$2 ;;
    --out=*) run=${1#--out=} ;;
  esac
  shift
done
# Slurm requeues a pre-empted job by itself. A job that its user stopped stays stopped.
if grep -qE '"reason": "(SIGUSR1|time limit)"' "$run/status.json"; then
  scontrol requeue "$SLURM_JOB_ID"
fi
