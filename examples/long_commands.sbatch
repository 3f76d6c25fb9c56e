#!/bin/bash
# Two minutes of commands, one minute at a time. `slurmkit run --status long_commands.txt` tells how far they have got.
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=2 --time=1
seq -f 'sleep 5 && echo seed %.0f is done' 0 95 >long_commands.txt
slurmkit run --requeue long_commands.txt && echo 'every seed is done'
