#!/bin/bash
# Runs vmc_heisenberg.py under Slurm, and saves a checkpoint before the time limit. Submit it from
# the top of the checkout, with mpijax's environment active. Submit it again to continue the run:
#
#     sbatch examples/vmc_heisenberg.sbatch --checkpoints run --steps 100000
#
#SBATCH --job-name=heisenberg
#SBATCH --ntasks=2
#SBATCH --cpus-per-task=1
#SBATCH --time=1:00:00
#
# Send SIGTERM to the ranks five minutes before the limit. They then save a checkpoint and exit.
#SBATCH --signal=TERM@300
#
# Wait for the earlier jobs of the same name, so that several submissions form a chain.
#SBATCH --dependency=singleton

export MPIJAX_TIMEOUT=10m   # A hang must not use up the allocation.
export TQDM_MININTERVAL=60  # The progress bar goes to a file.

# The plugin is pmi2 for MPICH, and pmix for Open MPI. Some versions of srun do not inherit
# --cpus-per-task from the job. Without --kill-on-bad-exit, ranks may outlive one that has crashed.
# Without --unbuffered, Slurm holds the progress bar back until its line ends.
srun --mpi="${SLURM_MPI_TYPE:-pmi2}" --cpus-per-task="$SLURM_CPUS_PER_TASK" --cpu-bind=cores \
  --kill-on-bad-exit --unbuffered python examples/vmc_heisenberg.py "$@"
