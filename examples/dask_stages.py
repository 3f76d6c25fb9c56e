"""A pipeline of three stages on dask, in jobs that come and go with the work. Run it on a login node.

python examples/dask_stages.py
"""

import random
import statistics

import slurmkit


def simulate(seed):
    generator = random.Random(seed)
    return [generator.gauss(10, 2) for _ in range(100_000)]


def summarize(sample):
    return statistics.fmean(sample)


def combine(means):
    return round(statistics.fmean(means), 1)


with slurmkit.dask_client(where="jobs", max_workers=2, memory_per_worker="1G", sbatch=["--time=60"]) as client:
    samples = client.map(simulate, range(8))
    means = client.map(summarize, samples)  # each starts when its sample is ready, which stays on the workers
    print(f"the mean is {client.submit(combine, means).result()}")
