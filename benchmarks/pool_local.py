"""Tiny tasks on this machine, beside the standard library: python -m benchmarks.pool_local"""

import concurrent.futures
import multiprocessing
import time

import slurmkit
from benchmarks.spread import spread

MAPPED, SUBMITTED, ROUNDS = 100_000, 10_000, 41


def square(x):
    return x * x


def by_map(pool, items):
    return list(pool.map(square, items))


def by_submit(pool, items):
    return [future.result() for future in [pool.submit(square, item) for item in items]]


def rate(work, pool, items):
    began = time.perf_counter()
    results = work(pool, items)
    elapsed = time.perf_counter() - began
    assert results == list(map(square, items))
    return len(items) / elapsed


def compare(title, work, theirs, ours, items, rounds):
    pairs = [(rate(work, theirs, items), rate(work, ours, items)) for _ in range(rounds + 1)][1:]
    their_rates, our_rates = zip(*pairs)
    print(f"{title}, tasks a second in {rounds} rounds")
    print(f"  {type(theirs).__name__:20}{spread(their_rates, ',.0f')}\n  {'slurmkit':20}{spread(our_rates, ',.0f')}")
    print(f"  {'ratio':20}{spread([our / their for their, our in pairs])}")


def seconds_with_start(make):
    began = time.perf_counter()
    with make() as pool:
        by_map(pool, range(MAPPED))
    return time.perf_counter() - began


def main():
    workers = slurmkit.workers()
    print(f"{workers} workers; each figure is a median, with the quartiles")
    with multiprocessing.Pool(workers) as theirs, slurmkit.Executor(workers, where="local") as ours:
        compare("map over a range", by_map, theirs, ours, range(MAPPED), ROUNDS)
        compare("map over a list", by_map, theirs, ours, list(range(MAPPED)), ROUNDS)
    with concurrent.futures.ProcessPoolExecutor(workers) as theirs:
        theirs.submit(int).result()  # it forks, so before the other has threads
        for retries in (2, 0):
            with slurmkit.Executor(workers, where="local", retries=retries) as ours:
                compare(f"a future for each task, retries={retries}", by_submit, theirs, ours, range(SUBMITTED), 9)
    print("seconds for one map, with starting and stopping the workers")
    pools = {method: multiprocessing.get_context(method).Pool for method in ("fork", "spawn")}
    for name, make in {**pools, "slurmkit": slurmkit.Executor}.items():
        print(f"  {name:20}{spread([seconds_with_start(lambda make=make: make(workers)) for _ in range(9)], '.3f')}")


if __name__ == "__main__":
    main()
