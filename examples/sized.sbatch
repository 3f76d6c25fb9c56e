#!/bin/bash
#SBATCH --nodes=1 --ntasks=1 --cpus-per-task=4 --mem=2G --time=1:00:00
# End the job's output with what it used, and what to ask for next time.
eval "$(slurmkit usage --trap)"
# An unmodified program sees this job's CPUs, and not the node's.
slurmkit exec -- python3 -c 'import os; print(os.cpu_count(), "CPUs")'
sleep "${1:-30}" # stands for the work; a run of under 30 s gets no advice
