"""One contender of pool_sizes.py, which runs it. It writes the time of its tasks, less its start, to `seconds`."""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

CPUS, NODE_MIB, TASKS = json.loads(sys.argv[2])  # each task is its MiB or its CPUs, and its seconds


@contextlib.contextmanager
def timed():
    began = time.monotonic()
    yield
    Path("seconds").write_text(str(time.monotonic() - began))


def hold(mib, seconds):
    data = [b"x" * 2**20 for _ in range(mib)]
    time.sleep(seconds)
    return len(data)


def rest(seconds):
    time.sleep(seconds)


def slurmkit(**options):
    from slurmkit import Executor

    with Executor(where="local", **options) as pool, timed():
        assert list(pool.map(hold, *zip(*TASKS))) == [mib for mib, _ in TASKS]


def slurmkit_for_the_largest():
    slurmkit(memory_per_worker=f"{max(mib for mib, _ in TASKS) + 25}M")


def slurmkit_cpus():
    from slurmkit import Executor

    with Executor(where="local") as pool, timed():
        for future in [pool.options(cpus=cpus).submit(rest, seconds) for cpus, seconds in TASKS]:
            future.result()


def dask():
    from distributed import Client

    options = {"resources": {"CPU": CPUS}, "host": "127.0.0.1", "dashboard_address": None}
    with Client(n_workers=1, threads_per_worker=CPUS, **options) as client, timed():
        client.gather([client.submit(rest, seconds, resources={"CPU": cpus}) for cpus, seconds in TASKS])


def executorlib():
    from executorlib import SingleNodeExecutor

    with SingleNodeExecutor(max_cores=CPUS, hostname_localhost=True) as pool, timed():
        for future in [pool.submit(rest, it, resource_dict={"threads_per_core": cpus}) for cpus, it in TASKS]:
            future.result()


def hyperqueue():
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig
    from hyperqueue.ffi.protocol import ResourceRequest

    with LocalCluster(os.getcwd(), WorkerConfig(cores=CPUS)) as cluster:
        client, job = cluster.client(), Job()
        with timed():
            for cpus, seconds in TASKS:
                job.function(rest, args=(seconds,), resources=ResourceRequest(cpus=cpus))
            client.wait_for_jobs([client.submit(job)])


if __name__ == "__main__":
    globals()[sys.argv[1]]()
