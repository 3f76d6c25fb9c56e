"""A bootstrap over one large array, which travels to each node once and is in memory there once.

sbatch --nodes=2 --ntasks-per-node=1 --cpus-per-task=2 --mem=1G --wrap 'python examples/shared_array.py'
"""

import numpy as np

import slurmkit


def resampled_mean(readings, seed):
    return np.random.default_rng(seed).choice(readings, 100_000).mean()


readings = np.random.default_rng(0).normal(100, 15, 5_000_000)
with slurmkit.Executor() as pool:
    futures = [pool.submit(resampled_mean, readings, seed) for seed in range(100)]
    means = [future.result() for future in futures]
print(f"the mean is {np.mean(means):.0f}, give or take {np.std(means):.2f}")
