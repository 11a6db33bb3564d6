#!/bin/bash
# Shares one sweep among the tasks of an array, each with one GPU:
#
#   pdlm prepare --config=ptb        # once, on a node with a network
#   sbatch --array=1-8 launch/slurm_array.sh --config=ptb --study=table2 --workdir=runs/table2
#
# Submit it with pdlm's environment active. All nodes must see the sweep's folder and the
# cache. A task goes on after each pre-emption and each time limit.
#SBATCH --job-name=pdlm-sweep
#SBATCH --gpus=1
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Two minutes' notice of the time limit, which pdlm uses to save a checkpoint.
#SBATCH --signal=TERM@120

# Without this, JAX would train on the CPU of a node whose GPU it cannot use.
export JAX_PLATFORMS=${JAX_PLATFORMS:-cuda}
# So that the first task does not take all runs into its population.
export PDLM_WORKERS=${SLURM_ARRAY_TASK_COUNT:-1}
srun pdlm sweep "$@"
status=$?

# 143 is a stop on SIGTERM. The notice goes to the task alone, while scancel ends this script too.
if [ $status -eq 143 ]; then
  # One task's SLURM_JOB_ID names the whole array.
  job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
  echo "The time limit is near, so job $job goes back in the queue." >&2
  scontrol requeue "$job" || echo "Slurm refused that. Submit the job again." >&2
fi
exit $status
