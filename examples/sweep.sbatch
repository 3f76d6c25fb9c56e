#!/bin/bash
# A sweep over 20 seeds. Submit it again after a failure or the time limit, and only what is left runs.
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=2 --time=10
seq -f 'python3 -c "import random; print(random.Random(%.0f).random())"' 20 >sweep.txt
slurmkit run --resume --timeout 120 --halt-after 5 --logs sweep-logs sweep.txt
