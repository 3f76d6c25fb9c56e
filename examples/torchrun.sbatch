#!/bin/bash
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=4 --time=10
# For GPUs, add --gpus-per-node=2, and give --nproc-per-node=gpu.
# shellcheck disable=SC2016  # each task's own shell expands these
srun --kill-on-bad-exit slurmkit exec --distributed --check -- sh -c '
  exec torchrun --nnodes="$WORLD_SIZE" --node-rank="$RANK" --nproc-per-node=2 \
    --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" examples/all_reduce.py'
