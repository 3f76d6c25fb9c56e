#!/bin/bash
# A helper beside a GPU step, on any Slurm version. `sleep` stands for a server such as tensorboard.
#SBATCH --nodes=1 --ntasks=1 --gpus-per-node=1 --cpus-per-gpu=6
slurmkit side -- sleep 600 &
srun slurmkit gpus
kill $!
