#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=2 --cpus-per-task=2 --time=10
# For GPUs, add --gpus-per-node=2.
srun --kill-on-bad-exit slurmkit exec --distributed --check -- python examples/all_reduce.py
