"""Scenes of `dask_client(where="jobs")`, which can play side by side: python dask_jobs.py SCENE"""

import faulthandler
import logging
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path

import psutil

import slurmkit
from slurmkit.pool.dask_cluster import launch

SCENE = sys.argv[1]
FOLDER = Path(SCENE).resolve()
WARNINGS = []


class Keep(logging.Handler):
    def emit(self, record):
        WARNINGS.append(record.getMessage())


class Counter:
    count = 0

    def add(self):
        self.count += 1
        return self.count


def start(*options, **arguments):
    return slurmkit.dask_client(where="jobs", sbatch=["-J", SCENE, *options], **arguments)


def queued():
    return set(subprocess.check_output(["squeue", "-hr", "-n", SCENE, "-o", "%i"], text=True).split())


def until(condition):
    while not condition():
        time.sleep(0.5)


def warned(words):
    return any(words in warning for warning in WARNINGS)


def error_of(call, kind=slurmkit.WorkerStartError):
    try:
        call()
    except kind as error:
        return str(error)
    raise AssertionError(f"{call} did not raise")


def own_job():
    return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"


def meet(name, count):
    """Note this run, and wait until there have been `count`."""
    (FOLDER / f"{name}-{own_job()}").touch()
    until(lambda: len(list(FOLDER.iterdir())) >= count)
    return own_job()


def grows_and_shrinks():
    with start(max_workers=3) as client:
        assert not queued()
        scattered = client.scatter(b"scattered")
        met = client.map(meet, range(3), count=3)
        assert len(set(client.gather(met))) == 3
        until(lambda: len(queued()) == 1)
        assert len(set(client.gather(met))) == len(list(FOLDER.iterdir())) == 3
        assert client.submit(len, scattered).result() == 9 and not WARNINGS
        nowhere = client.submit(int, resources={"GPU": 1})
        del scattered, met
        until(lambda: not queued())
        assert warned("asks for resources") and not nowhere.done()
        assert "larger max_workers" in error_of(lambda: client.wait_for_workers(4), ValueError)
        assert set(client.run(own_job).values()) == queued() != set()


def loses_a_job():
    with start(max_workers=1) as client:
        scattered, computed = client.scatter(b"scattered"), client.submit(own_job)
        first = computed.result()
        waiting = client.submit(lambda _: time.sleep(600), scattered)
        subprocess.run(["scancel", first], check=True)
        until(lambda: warned(f"job {first} was cancelled"))
        assert computed.result() != first
        for lost in (scattered, waiting):
            error_of(lost.result, CancelledError)


def outlives_a_time_limit():
    with start("--time=1", max_workers=1) as client:
        scattered, computed = client.scatter(b"scattered"), client.submit(own_job)
        first = computed.result()
        running = client.submit(meet, "running", 2)
        until(lambda: len(client.nthreads()) == 2)
        assert client.submit(meet, "next", 2).result() != first
        until(lambda: first not in queued())
        assert client.gather([scattered, computed, running]) == [b"scattered", first, first]
        assert not warned("a lost worker")


def waits_for_a_replacement():
    """The next job can start only when the first has ended."""
    os.environ["SLURMKIT_POOL_DIR"] = str(FOLDER)
    with start("--time=1", "--dependency=singleton", max_workers=1) as client:
        scattered, derived = client.scatter(b"scattered"), client.submit(len, client.scatter(b"dropped"))
        first = (computed := client.submit(own_job)).result()
        until(lambda: len(list(FOLDER.glob("*/*.data"))) >= 3)
        time.sleep(1)  # for the scheduler to hear of the files
        subprocess.run(["scancel", first], check=True)  # as Slurm would, but only at its next look at the limits
        until(lambda: warned(f"job {first} "))
        later = client.scatter(b"later")
        assert client.gather([scattered, derived, computed]) == [b"scattered", 7, first]
        assert client.submit(len, scattered).result() == 9
        time.sleep(3)  # a few heartbeats
        assert later.result() == b"later"
        del scattered, derived, computed, later
        until(lambda: not list(FOLDER.glob("*/*.data")))


def keeps_an_actor():
    with start("--time=1", max_workers=1) as client:
        counter, scattered = client.submit(Counter, actor=True).result(), client.scatter(b"scattered")
        (first,) = client.nthreads()
        until(lambda: first not in client.who_has([scattered])[scattered.key])
        assert (scattered.result(), counter.add().result()) == (b"scattered", 1) and warned("its actors will end")


def cannot_start():
    with start("--partition=none") as client:
        calls = lambda: client.scatter(1), lambda: client.submit(int).result(), lambda: client.wait_for_workers(1)
        assert all("nvalid partition" in error_of(call) for call in calls)
    with start("--partition=short", "--time=30") as client:
        assert "will never start" in error_of(client.submit(int).result)
    jobs = launch.Jobs
    launch.Jobs = lambda *given: jobs(*given[:-1], given[-1]._replace(port=1, connect_seconds=1))
    with start() as client:
        assert "Cannot reach the driver" in error_of(lambda: client.run(int))


def is_killed(partition="short", with_its_children=False):
    client = start("--exclusive", "--mem=1G", f"--partition={partition}", max_workers=2)
    futures = client.map(meet, range(3), count=9)
    until(lambda: any(FOLDER.iterdir()) and len(queued()) == 2)
    print(len(futures), flush=True)
    for child in psutil.Process().children() if with_its_children else ():
        with suppress(psutil.NoSuchProcess):
            child.kill()
    os.kill(os.getpid(), 9)


def is_killed_with_its_job():
    """The clean-up process dies too, so the running worker must cancel the pending one."""
    is_killed("single", with_its_children=True)


if __name__ == "__main__":
    FOLDER.mkdir()
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)  # to show where a scene was stuck
    logging.getLogger("slurmkit").addHandler(Keep())
    try:
        globals()[SCENE]()
    finally:
        print(*WARNINGS, sep="\n", file=sys.stderr)
