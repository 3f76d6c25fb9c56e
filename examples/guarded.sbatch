#!/bin/bash
# A copy of the job that Slurm has abandoned stops before it writes anything.
#SBATCH --ntasks=1 --requeue --open-mode=append
slurmkit guard || exit 0
echo "working, after ${SLURM_RESTART_COUNT:-0} restarts"
