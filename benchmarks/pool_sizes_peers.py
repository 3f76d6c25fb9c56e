"""One contender of pool_sizes.py, which runs it. It writes the time of its tasks, less its start, to `seconds`."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

CPUS, NODE_MIB, TASKS = json.loads(sys.argv[2])  # each task is its MiB or its CPUs, and its seconds
HOLD = "import time; data = [b'x' * 2**20 for _ in range({})]; time.sleep({})"


@contextlib.contextmanager
def timed():
    began = time.monotonic()
    yield
    Path("seconds").write_text(str(time.monotonic() - began))


def hold(mib, seconds):
    data = [b"x" * 2**20 for _ in range(mib)]
    time.sleep(seconds)
    return len(data)


def slurmkit(**options):
    from slurmkit import Executor

    with Executor(where="local", **options) as pool, timed():
        assert list(pool.map(hold, *zip(*TASKS))) == [mib for mib, _ in TASKS]


def slurmkit_for_the_largest():
    slurmkit(memory_per_worker=f"{max(mib for mib, _ in TASKS) + 25}M")


def taskvine():
    import ndcctools.taskvine as vine

    manager = vine.Manager(0)
    manager.enable_monitoring(watchdog=True)
    manager.set_category_resources_max("hold", {"cores": 1, "memory": NODE_MIB, "disk": 10})
    manager.set_category_mode("hold", "max throughput")
    folder = Path(sys.executable).parent
    command = [folder / "vine_worker", f"--cores={CPUS}", f"--memory={NODE_MIB}", "127.0.0.1", str(manager.port)]
    worker = subprocess.Popen(command, env={**os.environ, "TMPDIR": os.getcwd()})
    while not manager.stats.workers_connected:
        manager.wait(1)
    with timed():
        for mib, seconds in TASKS:
            manager.submit(vine.Task(f'{sys.executable} -S -c "{HOLD.format(mib, seconds)}"', category="hold"))
        while not manager.empty():
            task = manager.wait(5)
            assert not task or task.successful(), task.result
    worker.terminate()


def slurmkit_cpus():
    from slurmkit import Executor

    with Executor(where="local") as pool, timed():
        for future in [pool.options(cpus=cpus).submit(time.sleep, seconds) for cpus, seconds in TASKS]:
            future.result()


def dask():
    from distributed import Client

    options = {"resources": {"CPU": CPUS}, "host": "127.0.0.1", "dashboard_address": None}
    with Client(n_workers=1, threads_per_worker=CPUS, **options) as client, timed():
        client.gather([client.submit(time.sleep, seconds, resources={"CPU": cpus}) for cpus, seconds in TASKS])


def executorlib():
    from executorlib import SingleNodeExecutor

    with SingleNodeExecutor(max_cores=CPUS, hostname_localhost=True) as pool, timed():
        for future in [pool.submit(time.sleep, it, resource_dict={"threads_per_core": cpus}) for cpus, it in TASKS]:
            future.result()


def hyperqueue():
    from hyperqueue import Job, LocalCluster
    from hyperqueue.cluster import WorkerConfig
    from hyperqueue.ffi.protocol import ResourceRequest

    with LocalCluster(Path.cwd(), WorkerConfig(cores=CPUS)) as cluster:
        client, job = cluster.client(), Job()
        with timed():
            for cpus, seconds in TASKS:
                job.function(time.sleep, args=(seconds,), resources=ResourceRequest(cpus=cpus))
            client.wait_for_jobs([client.submit(job)])


if __name__ == "__main__":
    globals()[sys.argv[1]]()
