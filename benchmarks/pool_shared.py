"""Sixteen tasks that share a 100 MB array, beside joblib on this machine: python -m benchmarks.pool_shared"""

import statistics
import subprocess
import sys
import threading
import time
from contextlib import nullcontext, suppress

import joblib
import numpy as np
import psutil

import slurmkit
from benchmarks.goals import report
from benchmarks.spread import spread

TASKS, ITEMS, ROUNDS = 16, 12_500_000, 9


def total(array, offset):
    return float(array.sum()) + offset


def with_joblib(array, _=None):
    return joblib.Parallel(slurmkit.workers())(joblib.delayed(total)(array, offset) for offset in range(TASKS))


def with_submit(array, pool):
    return [future.result() for future in [pool.submit(total, array, offset) for offset in range(TASKS)]]


def with_closure(array, pool):
    return list(pool.map(lambda offset: total(array, offset), range(TASKS)))


def with_backend(array, pool):
    with pool.as_joblib_backend():
        return with_joblib(array)


WAYS = {way.__name__: way for way in (with_joblib, with_submit, with_closure, with_backend)}


def memory_in_use(shared_before):
    """What the processes have to themselves, and the machine's files in memory, whether they are mapped or not."""
    private = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error, OSError, IndexError), open(f"/proc/{process.pid}/smaps_rollup") as file:
            private += int(file.read().split("Pss_Anon:")[1].split()[0]) << 10
    return private + psutil.virtual_memory().shared - shared_before


def one_round(name, what):
    """In a new process, so that each way starts its workers. Watching the memory takes time, so it is done apart."""
    array, samples, shared_before = np.ones(ITEMS), [], psutil.virtual_memory().shared

    def watch():
        while True:
            samples.append(memory_in_use(shared_before))
            time.sleep(0.01)

    if what == "MB":
        threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    with nullcontext() if name == "with_joblib" else slurmkit.Executor(where="local") as pool:
        if what == "warm seconds":
            WAYS[name](array * 2, pool)
            began = time.perf_counter()
        results = WAYS[name](array, pool)
        ended = time.perf_counter()
    seconds = (ended if what == "warm seconds" else time.perf_counter()) - began
    assert results == [ITEMS + offset for offset in range(TASKS)]
    print(max(samples) / 1e6 if samples else seconds)


def main():
    goals = []
    for what, most in (("seconds", 1.3), ("warm seconds", 1.3), ("MB", 1.5)):
        figures = {name: [] for name in WAYS}
        for _ in range(ROUNDS):
            for name, values in figures.items():
                command = [sys.executable, "-m", __spec__.name, name, what]
                values.append(float(subprocess.check_output(command, timeout=600)))
        for name, values in figures.items():
            ratios = [ours / theirs for ours, theirs in zip(values, figures["with_joblib"])]
            print(f"{name:14}{spread(values)} {what}, {spread(ratios)} times joblib's")
            if name != "with_joblib":
                goals.append((f"times joblib's {what}, {name}", statistics.median(ratios), most))
    return report(*goals)


if __name__ == "__main__":
    sys.exit(one_round(*sys.argv[1:]) if sys.argv[1:] else main())
