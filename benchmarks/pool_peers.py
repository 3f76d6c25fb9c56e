"""One workload on one pool, inside the lab. pool_cluster.py runs it: python pool_peers.py WORKLOAD POOL COMMENT"""

import contextlib
import json
import os
import statistics
import sys
import time

ADDRESS = "127.0.0.1"
PHASES = {
    "tail": [[90] + [10] * 13],
    "phases": [[10] * 8, [45] + [10] * 7],
}
GRAPHS = ("svd", "stages")
GAP_SECONDS, QUEUE_WAIT = 5, "--begin=now+20"
FUTURES, MAPPED, CHUNKS = 4_000, 100_000, 8  # multiprocessing cuts a map into four chunks for each worker


@contextlib.contextmanager
def ours(tuned, workers, options, fixed):
    import slurmkit

    linger = 600 if fixed else 0 if tuned else None
    with slurmkit.Executor(workers, where="jobs", linger=linger, sbatch=options, address=ADDRESS) as pool:
        yield pool


@contextlib.contextmanager
def our_dask(tuned, workers, options, fixed):
    import slurmkit

    sizes = {"max_workers": workers, "memory_per_worker": "1G", "linger": 600 if fixed else None}
    with slurmkit.dask_client(where="jobs", sbatch=options, address=ADDRESS, **sizes) as client:
        if fixed:
            client.wait_for_workers(workers)
        yield client


@contextlib.contextmanager
def dask(tuned, workers, options, fixed):
    from dask_jobqueue import SLURMCluster
    from distributed import Client

    cluster = SLURMCluster(
        cores=1,
        memory="1GB",
        job_extra_directives=options,
        worker_extra_args=["--host", ADDRESS],
        scheduler_options={"host": ADDRESS, "dashboard_address": f"{ADDRESS}:0"},
    )
    with cluster, Client(cluster) as client:
        tuning = {"interval": "100ms", "wait_count": 1, "target_duration": "100ms"} if tuned else {}
        cluster.adapt(minimum=workers * fixed, maximum=workers, **tuning)
        yield client


@contextlib.contextmanager
def parsl(tuned, workers, options, fixed):
    from parsl import Config, HighThroughputExecutor
    from parsl.concurrent import ParslPoolExecutor
    from parsl.providers import SlurmProvider

    provider = SlurmProvider(
        cores_per_node=1,
        exclusive=False,
        init_blocks=workers * fixed,
        min_blocks=workers * fixed,
        max_blocks=workers,
        scheduler_options="\n".join(f"#SBATCH {option}" for option in options),
    )
    prefetch = 100 if tuned and fixed else 0
    engine = HighThroughputExecutor(
        address=ADDRESS, max_workers_per_node=1, prefetch_capacity=prefetch, provider=provider
    )
    tuning = {"strategy": "htex_auto_scale", "max_idletime": 0.1, "strategy_period": 0.1} if tuned else {}
    with ParslPoolExecutor(Config([engine], run_dir=f"runinfo{os.getpid()}", usage_tracking=0, **tuning)) as pool:
        yield pool


def nap(seconds):
    import os
    import time

    time.sleep(seconds)
    return os.environ["SLURM_JOB_ID"], time.time() - seconds, time.time()


def square(x):
    return x * x


def run_phases(pool, phases):
    tasks = []
    for number, phase in enumerate(phases):
        time.sleep(GAP_SECONDS * bool(number))
        tasks += [future.result() for future in [pool.submit(nap, seconds) for seconds in phase]]
    return tasks


def squares(chunk):
    return [x * x for x in chunk]


def by_submit(pool, count):
    return [future.result() for future in [pool.submit(square, x) for x in range(count)]]


def by_map(pool, count):
    return list(pool.map(square, range(count)))


def by_chunks(pool, count):
    """For a peer whose `map` makes a task of each item."""
    chunks = [range(start, start + count // CHUNKS) for start in range(0, count, count // CHUNKS)]
    return [result for chunk in pool.map(squares, chunks) for result in chunk]


def rate(work, pool, count):
    began = time.perf_counter()
    results = work(pool, count)
    seconds = time.perf_counter() - began
    assert results == squares(range(count))
    return count / seconds


def run_tiny(pool, mapping):
    while len({job for job, *_ in pool.map(nap, [0.5] * 4)}) < 2:
        pass
    maps = [rate(mapping, pool, MAPPED) for _ in range(9)]
    return {"map": statistics.median(maps), "futures": rate(by_submit, pool, FUTURES)}


def as_executor(pool):
    return pool.get_executor(pure=False) if hasattr(pool, "get_executor") else pool


if __name__ == "__main__":
    workload, name, comment = sys.argv[1:]
    peer, _, tuned = name.partition("-")
    start = {"dask_client": our_dask, "dask": dask, "parsl": parsl}.get(peer, ours)
    options = [f"--comment={comment}"]
    options += {"phases": [QUEUE_WAIT], "tiny": ["--exclusive"]}.get(workload, [])  # so two workers are on two nodes
    if workload in GRAPHS:
        import cloudpickle
        import pool_graphs

        cloudpickle.register_pickle_by_value(pool_graphs)
        graph, answer = getattr(pool_graphs, workload)()
    began = time.time()
    with start(bool(tuned), 2 if workload == "tiny" else 8, options, fixed=workload == "tiny") as pool:
        if workload == "tiny":
            report = run_tiny(as_executor(pool), by_map if start is ours else by_chunks)
        elif workload in GRAPHS:
            assert graph.compute(scheduler=pool) == answer
            report = {"wall": time.time() - began, "tasks": []}
        else:
            tasks = run_phases(as_executor(pool), PHASES[workload])
            report = {"wall": time.time() - began, "tasks": tasks}
    print(json.dumps(report))
