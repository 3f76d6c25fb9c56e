"""A local pool on each node of a job, with the items split by each node's CPUs: sbatch examples/every_node.sbatch"""

import os
from concurrent.futures import ProcessPoolExecutor

import slurmkit


def square(item):
    return item * item


if __name__ == "__main__":
    job, this_node = slurmkit.allocation(), os.environ.get("SLURMD_NODENAME")
    if not job or not this_node:
        raise SystemExit("Run this with: sbatch examples/every_node.sbatch")
    owners = [node for node, cpus in job.nodes.items() for _ in range(cpus)]
    items = [item for item in range(256) if owners[item % len(owners)] == this_node]
    with ProcessPoolExecutor(slurmkit.workers()) as pool:
        for item, result in zip(items, pool.map(square, items)):
            print(f"{this_node} item {item}: {result}")
