#!/usr/bin/env bash
# DLER on two nodes of eight GPUs. The run folder must be on a file system that both nodes see.
#SBATCH --job-name=tersely
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# With --resume, the same script starts the run and continues it after a requeue.
srun --kill-on-bad-exit torchrun \
    --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID" \
    -m tersely train --recipe paper-dler-7b --out runs/dler-7b --resume
