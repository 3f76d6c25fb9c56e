"""The pool beside the standard library's, on this machine: python -m benchmarks.pool_local [WORD...]

With words, only the workloads whose names have one of them. Exits 1 if a goal is missed.
"""

import compileall
import concurrent.futures
import dataclasses
import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import time

import numpy as np
import pandas as pd

import slurmkit
from benchmarks.goals import report
from benchmarks.spread import spread

ROUNDS, LEAST_SECONDS = 9, 3
TABLE = {f"key{number}": number for number in range(300_000)}
MATRIX = np.ones((2000, 2000))
START = """import time
began = time.perf_counter()
{imports}
imported = time.perf_counter()
if __name__ == "__main__":
    with {pool} as pool:
        assert list(pool.map(abs, range(-99, 1))) == list(range(99, -1, -1))
    print(time.perf_counter() - imported, time.perf_counter() - began)"""


@dataclasses.dataclass
class Reading:
    station: str
    day: int
    value: float


def square(x):
    return x * x


def work(x):
    return sum(step * x for step in range(2000))


def scaled(reading):
    return Reading(reading.station, reading.day, reading.value * 2)


def as_record(x):
    return {"id": x, "scores": [x, x + 1], "name": f"run{x}"}


def described(frame):
    return frame.sum()


def looked_up(x):
    return TABLE[f"key{x}"]


def looked_up_often(x):
    return sum(TABLE[f"key{x + step}"] for step in range(2000))


def looked_up_in(table, x):
    return table[f"key{x}"]


def row_sum(row):
    return float(MATRIX[row].sum())


def same(one, other):
    return (
        one.equals(other)
        if hasattr(one, "equals")
        else np.array_equal(one, other)
        if hasattr(one, "shape")
        else one == other
    )


def readings(count):
    return [Reading(f"s{number % 50}", number, number / 7) for number in range(count)]


def frames(count):
    return [pd.DataFrame({"a": np.arange(20) + number, "b": np.ones(20)}) for number in range(count)]


# Each has a function, what makes its items, and the most that it may take of multiprocessing.Pool.map's time.
MAPS = {
    "1,000 numbers": (square, lambda: list(range(1000)), 1.25),
    "1,000,000 numbers": (square, lambda: list(range(1_000_000)), 1.25),
    "a range of 1,000,000": (square, lambda: range(1_000_000), 1.25),
    "5,000 tasks of 0.1 ms": (work, lambda: range(5000), 1.25),
    "200,000 strings": (str.upper, lambda: [f"sample {number}" for number in range(200_000)], 1.25),
    "200,000 tuples": (sum, lambda: [(number, 1, 2) for number in range(200_000)], 1.25),
    "50,000 nested results": (as_record, lambda: range(50_000), 1.25),
    "500 dataclasses": (scaled, lambda: readings(500), 1.25),
    "50,000 dataclasses": (scaled, lambda: readings(50_000), 1.25),
    "2,000 small DataFrames": (described, lambda: frames(2000), 1.25),
    "20,000 arrays of 800 bytes": (np.negative, lambda: [np.full(100, n / 3) for n in range(20_000)], 1.25),
    "40 arrays of 8 MB": (np.sum, lambda: [np.full(1_000_000, n / 3) for n in range(40)], 0.5),
    "40 arrays of 8 MB, both ways": (np.negative, lambda: [np.full(1_000_000, n / 3) for n in range(40)], 0.5),
    "a global table, 2,000 tasks of 0.5 ms": (looked_up_often, lambda: range(0, 200_000, 100), 1.25),
    "a global table, 200,000 lookups": (looked_up, lambda: range(200_000), 1.25),
    "a table in a partial, 200,000 lookups": (functools.partial(looked_up_in, TABLE), lambda: range(200_000), 1.25),
    "a global array of 32 MB, 20,000 rows": (row_sum, lambda: [row % 2000 for row in range(20_000)], 1.25),
}


def by_map(pool, function, items):
    return list(pool.map(function, items))


def by_submit(pool, function, items):
    return [future.result() for future in [pool.submit(function, item) for item in items]]


def one_at_a_time(pool, function, items):
    return [pool.submit(function, item).result() for item in items]


# Likewise beside ProcessPoolExecutor.
FUTURES = {
    "5,000 futures": (by_submit, square, lambda: range(5000), 1 / 3),
    "5,000 futures with dataclasses": (by_submit, scaled, lambda: readings(5000), 1.25),
    "100 futures with a global table": (by_submit, looked_up_often, lambda: range(100), 1.25),
    "1,000 round trips": (one_at_a_time, square, lambda: range(1000), 1.25),
}
# From making a pool in a new process to closing it: multiprocessing's start method, and whether imports count.
STARTS = {
    "start-up, beside spawn": ("spawn", False),
    "start-up with imports, beside spawn": ("spawn", True),
    "start-up, beside fork": ("fork", False),
}


def compare(name, theirs, ours, most):
    """Each is a function that returns its seconds. They take turns, and the first round is not counted."""
    pairs = [(theirs(), ours())]
    while len(pairs) <= ROUNDS or (sum(map(sum, pairs)) < LEAST_SECONDS and len(pairs) < 200):
        pairs.append((theirs(), ours()))
    their_times, our_times = (statistics.median(times) * 1000 for times in zip(*pairs[1:]))
    ratios = [our / their for their, our in pairs[1:]]
    print(f"| {name} | {their_times:.1f} | {our_times:.1f} | {spread(ratios)} |", flush=True)
    return f"times the peer's time: {name}", statistics.median(ratios), round(most, 2)


def timer(way, pool, function, items):
    expected = list(map(function, items))

    def seconds():
        began = time.perf_counter()
        results = way(pool, function, items)
        elapsed = time.perf_counter() - began
        assert len(results) == len(expected) and all(map(same, results[::97], expected[::97]))
        return elapsed

    return seconds


def starter(imports, pool):
    program = START.format(imports=imports, pool=pool)
    return lambda imports_count: float(subprocess.check_output([sys.executable, "-c", program]).split()[imports_count])


def main(words):
    def chosen(table):
        return {name: row for name, row in table.items() if not words or any(word in name for word in words)}.items()

    workers, goals = slurmkit.workers(), []
    print(f"{workers} workers\n| Workload | The peer, ms | slurmkit, ms | Ratio |\n|---|---|---|---|")
    fork = multiprocessing.get_context("fork")
    with fork.Pool(workers) as standard, concurrent.futures.ProcessPoolExecutor(workers, fork) as executor:
        executor.submit(int).result()  # it forks, so before ours has threads
        with slurmkit.Executor(workers, where="local") as ours:
            rows = [(name, standard, by_map, *row) for name, row in chosen(MAPS)]
            for name, theirs, way, function, make, most in rows + [(n, executor, *row) for n, row in chosen(FUTURES)]:
                items = make()
                goals.append(compare(name, *(timer(way, pool, function, items) for pool in (theirs, ours)), most))
    compileall.compile_dir(os.path.dirname(slurmkit.__file__), quiet=1)  # as an install does
    for name, (method, imports_count) in chosen(STARTS):
        theirs = starter("import multiprocessing.pool", f"multiprocessing.get_context({method!r}).Pool({workers})")
        ours = starter("from slurmkit import Executor", f"Executor({workers})")
        goals.append(compare(name, *(functools.partial(each, imports_count) for each in (theirs, ours)), 1.25))
    return report(*goals)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
