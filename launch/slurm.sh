#!/bin/bash
# Trains on several nodes, one process a GPU, and continues after each pre-emption:
#
#   pdlm prepare --config=ptb        # once, on a node with a network
#   sbatch launch/slurm.sh --config=ptb --workdir=runs/ptb
#
# Submit it with pdlm's environment active. All nodes must see the run folder and the
# cache.
#SBATCH --job-name=pdlm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes' notice of the time limit, which pdlm uses to save a checkpoint.
#SBATCH --signal=TERM@120

# Without this, JAX would train on the CPU of a node whose GPU it cannot use.
export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda}
exec srun --kill-on-bad-exit --wait=60 pdlm train --distributed "$@"
