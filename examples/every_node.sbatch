#!/bin/bash
# Slurm may split these 20 CPUs unevenly. One task on each node gets all of that node's part.
#SBATCH --nodes=2 --ntasks=20
srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none python3 examples/every_node.py
