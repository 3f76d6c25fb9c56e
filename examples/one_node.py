"""A local pool of the right size. Runs on a laptop, or in a job: sbatch examples/one_node.sbatch"""

from concurrent.futures import ProcessPoolExecutor

import slurmkit


def square(item):
    return item * item


if __name__ == "__main__":
    slurmkit.limit_threads(1)  # or each worker's NumPy would start a thread for every CPU
    # Leaving the block joins the workers, and only this process prints, so no line is lost.
    with ProcessPoolExecutor(slurmkit.workers(memory_per_worker="50M")) as pool:
        for item, result in enumerate(pool.map(square, range(256))):
            print(f"item {item}: {result}")
