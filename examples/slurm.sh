#!/usr/bin/env bash
# Two nodes of eight GPUs:  sbatch examples/slurm.sh CONFIG.yaml output=/shared/runs/NAME
# Submitting it again resumes the run. This script has not been run on a Slurm cluster.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
set -euo pipefail

# --exclusive gives the job every core of a node, but only --mem=0 gives it all the memory, which offload needs.
# Where the nodes have several networks, or the first node's name leads to its loopback, name the interface:
# export GLOO_SOCKET_IFNAME=ib0 NCCL_SOCKET_IFNAME=ib0

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)  # not head, whose early exit would fail the pipe
# max_minutes is under the job's limit by enough to write a checkpoint.
srun --kill-on-bad-exit torchrun \
    --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_PER_NODE" \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m rlhf grpo train.max_minutes=225 "$@"
