#!/bin/bash
# From a folder that every node sees:  sbatch examples/train/llama3-70b.slurm DATA OUT [options]
# Submitting it again, or a requeue, resumes the run. This script has not been run on a cluster.
#
# Download the weights first, into an HF_HOME that every node sees:
#     hf download meta-llama/Meta-Llama-3-70B --exclude 'original/*'
#
#SBATCH --job-name=llama3-70b
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

data=${1:?name the data} out=${2:?name the folder of the run}
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

export HF_HUB_OFFLINE=1 OMP_NUM_THREADS=8
# SIGTERM comes 15 minutes before the time limit. By default torchrun would kill the ranks 30 s later, while they save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=840

srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$head:29400" --rdzv-id "$SLURM_JOB_ID" \
    -m twinshard train examples/train/llama3-70b.yaml --data "$data" --out "$out" "${@:3}"
