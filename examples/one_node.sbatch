#!/bin/bash
# A local pool reaches one node, so ask for the CPUs on one.
#SBATCH --nodes=1 --ntasks=1 --cpus-per-task=4 --mem=1G
python3 examples/one_node.py
