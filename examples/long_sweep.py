"""A sweep that takes several of its job's time limits. examples/long_sweep.sbatch submits it."""

import random
import time

import slurmkit


def simulate(seed):
    time.sleep(5)  # stands for the real work
    print(f"seed {seed} is done")
    return random.Random(seed).random()


with slurmkit.Executor(journal="long_sweep.journal", requeue=True, progress=True) as pool:
    results = list(pool.map(simulate, range(96)))
print(f"the mean of {len(results)} seeds is {sum(results) / len(results):.6f}")
