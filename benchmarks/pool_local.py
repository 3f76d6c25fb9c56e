"""`map` of tiny tasks on this machine, beside multiprocessing: python benchmarks/pool_local.py"""

import multiprocessing
import statistics
import subprocess
import sys
import time

import slurmkit

TASKS, ROUNDS = 100_000, 41
# Prints by how many KiB the driver's peak grew, on Linux.
MEMORY = """import resource, slurmkit
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
with slurmkit.Executor(where="local") as pool:
    list(pool.map(abs, range(100)))
    before = peak()
    results = list({map}(lambda x: x * x, iter(range({tasks}))))
    print(peak() - before)"""


def square(x):
    return x * x


def seconds(pool, items):
    began = time.perf_counter()
    results = list(pool.map(square, items))
    elapsed = time.perf_counter() - began
    assert results == list(map(square, range(TASKS)))
    return elapsed


def seconds_with_start(make):
    began = time.perf_counter()
    with make() as pool:
        list(pool.map(square, range(TASKS)))
    return time.perf_counter() - began


def grown_mib(map_name, tasks):
    # Through a shell's fork, as a process inherits its parent's peak.
    argv = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", MEMORY.format(map=map_name, tasks=tasks)]
    return int(subprocess.check_output(argv, timeout=600)) / 1024


def main():
    workers = slurmkit.workers()
    with multiprocessing.Pool(workers) as theirs, slurmkit.Executor(workers, where="local") as ours:
        for items in (range(TASKS), list(range(TASKS))):
            rounds = [(seconds(theirs, items), seconds(ours, items)) for _ in range(ROUNDS + 1)][1:]
            for name, times in zip(("multiprocessing.Pool.map", "slurmkit"), zip(*rounds)):
                print(f"{name:26}{TASKS / statistics.median(times):12,.0f} tasks/s on {workers} started workers")
            ratio = statistics.median(their_seconds / our_seconds for their_seconds, our_seconds in rounds)
            print(f"over a {type(items).__name__}, the median ratio of {ROUNDS} rounds is {ratio:.2f}")

    pools = {method: multiprocessing.get_context(method).Pool for method in ("fork", "spawn")}
    for name, make in {**pools, "slurmkit": slurmkit.Executor}.items():
        median = statistics.median(seconds_with_start(lambda make=make: make(workers)) for _ in range(5))
        print(f"{name:26}{median:12.3f} s with starting and stopping the workers")

    for tasks in (TASKS, 10 * TASKS):
        ours, plain = grown_mib("pool.map", tasks), grown_mib("map", tasks)
        print(f"{tasks:9,} tasks: the driver grew {ours:.1f} MiB; the results alone take {plain:.1f} MiB")


if __name__ == "__main__":
    main()
