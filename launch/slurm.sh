#!/bin/bash
# Trains on several nodes, and goes on after each pre-emption and each time limit:
#
#   pdlm prepare --config=ptb        # once, on a node with a network
#   sbatch launch/slurm.sh --config=ptb --workdir=runs/ptb
#
# Submit it with pdlm's environment active. All nodes must see the run folder and the
# cache. A node's tasks share its GPUs equally.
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
# A task that has stopped gives the others a minute. Killing them at once would hide the status.
srun --kill-on-bad-exit=0 --wait=60 pdlm train --distributed "$@"
status=$?

# 143 is a stop on SIGTERM. The notice goes to the tasks alone, while scancel ends this script too.
if [ $status -eq 143 ]; then
  echo "The time limit is near, so job $SLURM_JOB_ID goes back in the queue." >&2
  scontrol requeue "$SLURM_JOB_ID" || echo "Slurm refused that. Submit the job again." >&2
fi
exit $status
