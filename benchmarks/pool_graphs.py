"""dask graphs for pool_peers.py. Each function returns a graph and its answer.

The lab has two cores for all its nodes, so the slow part of each task is a sleep.
"""

import random
import time
import uuid

import dask
import dask.array as da
import numpy as np

BLOCKS, ROWS, COLUMNS = 16, 2000, 50


def read_block(seed, seconds):
    time.sleep(seconds)
    return np.random.default_rng(seed).normal(size=(ROWS, COLUMNS))


def fit(values):
    time.sleep(30)
    return round(float(values[0]), 3)


def svd():
    """dask.array's singular values of a centred matrix, whose blocks take 4 to 12 s to read, and then a fit of 30 s."""
    blocks = [dask.delayed(read_block)(seed, 4 + seed * 5 % 9) for seed in range(BLOCKS)]
    matrix = da.concatenate([da.from_delayed(block, (ROWS, COLUMNS), float) for block in blocks])
    whole = np.concatenate([read_block(seed, 0) for seed in range(BLOCKS)])
    answer = round(float(np.linalg.svd(whole - whole.mean(axis=0), compute_uv=False)[0]), 3)
    return dask.delayed(fit)(da.linalg.svd(matrix - matrix.mean(axis=0))[1]), answer


def step(seconds, *inputs):
    time.sleep(seconds)
    return sum(inputs) or 1


def stages():
    """A pipeline that narrows and widens twice: 12 tasks, 3 merges, 1 model, 8 analyses and 1 report."""
    lengths = random.Random(0)

    def task(name, median_seconds, *inputs):
        seconds = median_seconds * lengths.lognormvariate(0, 0.5)
        return dask.delayed(step)(seconds, *inputs, dask_key_name=f"{name}-{uuid.uuid4().hex}")

    aligned = [task("align", 8) for _ in range(12)]
    model = task("model", 12, *(task("merge", 6, *aligned[start::3]) for start in range(3)))
    return task("report", 5, *(task("analyse", 8, model) for _ in range(8))), 96
