#!/bin/bash
# Two minutes of work, one minute at a time. Submit it from this folder, and it requeues itself until it has the answer.
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=2 --time=1
python3 long_sweep.py
