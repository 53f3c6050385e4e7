#!/usr/bin/env bash
# Two nodes of eight GPUs:  sbatch examples/slurm.sh CONFIG.yaml output=/shared/runs/NAME
# Submitting it again resumes the run. This script has not been run on a Slurm cluster.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# max_minutes is under the job's limit by enough to write a checkpoint.
srun --kill-on-bad-exit torchrun \
    --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_PER_NODE" \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m rlhf grpo train.max_minutes=225 "$@"
