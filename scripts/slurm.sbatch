#!/usr/bin/env bash
# One fold, all three stages, under SLURM:
#
#   sbatch scripts/slurm.sbatch --fold 1 --data.shards /data/shards
#
# Its arguments go to every stage. A requeued or resubmitted job skips finished stages and resumes the current one.
#SBATCH --job-name=unidense
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=6
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

stage() {
  local status=0
  srun --kill-on-bad-exit=1 unidense-pl "$@" \
    --trainer.strategy ddp --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" ||
    status=$?
  # 143: it was signalled before the time limit, and has saved.
  if ((status == 143)); then scontrol requeue "$SLURM_JOB_ID"; fi
  return "$status"
}

stage fit --config pretrain.yaml "$@"
stage fit --config meta.yaml "$@"
stage test "$@"
