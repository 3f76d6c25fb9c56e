"""What a pool's options must do in every placement. Each check takes a function that makes pools, and a folder.

pytest runs them locally. On a cluster, which has no pytest: python pipelines.py WHERE
"""

import functools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import BrokenExecutor
from pathlib import Path

import numpy as np

import slurmkit

if __package__:
    from tests.pool.behaviour import count_run, is_gone, raised, wait_until
else:
    from behaviour import count_run, is_gone, raised, wait_until


def on_every_worker(pool, folder, function):
    """The tasks wait for each other, so no worker can take two."""
    meeting, count = Path(tempfile.mkdtemp(dir=folder)), pool.max_workers

    def meet():
        tempfile.mkdtemp(dir=meeting)
        wait_until(lambda: len(os.listdir(meeting)) >= count)
        return function()

    return [future.result() for future in [pool.submit(meet) for _ in range(count)]]


def mapped_file(array):
    """The inode of the file in memory in which an array lies, or 0."""
    for start, end, inode in re.findall(r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+)", Path("/proc/self/maps").read_text(), re.M):
        if int(start, 16) <= array.ctypes.data < int(end, 16):
            return int(inode)
    raise AssertionError("it lies nowhere")


def check_each_process_is_initialized_once_and_replaced_after_its_tasks(make, folder):
    def initialize(table):
        sys.runs = [*getattr(sys, "runs", ()), (int(table.sum()), os.environ["SLURMKIT_WORKER_INDEX"])]

    table = np.ones(300_000)
    with make(2, initializer=initialize, initargs=(table,), max_tasks_per_child=3) as pool:
        table[:] = 0  # too late
        seen = list(pool.map(lambda _: (os.getpid(), *sys.runs), range(14)))
        seen += [future.result() for future in [pool.submit(lambda: (os.getpid(), *sys.runs)) for _ in range(10)]]
        assert max(Counter(pid for pid, _ in seen).values()) == 3
        assert {run for _, run in seen} <= {(300_000, "0"), (300_000, "1")}
        assert len(set(pool.map(lambda _: os.getpid(), range(5), chunksize=5))) == 1  # a chunk is one task


def check_an_initializer_that_raises_breaks_the_pool(make, folder):
    def open_the_model():
        raise KeyError("é")

    with make(2, initializer=open_the_model) as pool:
        error = raised(lambda: list(pool.map(count_run, [folder / "runs"] * 50)))
        for each in (error, raised(lambda: pool.submit(int))):
            assert isinstance(each, slurmkit.WorkerStartError) and isinstance(each, BrokenExecutor)
            assert str(each).endswith("the initializer failed with KeyError: 'é'")
            assert "in open_the_model" in str(each.__cause__)
    assert not (folder / "runs").exists()


def check_a_task_that_times_out_ends_with_its_programs_and_alone(make, folder):
    def stuck():
        count_run(folder / "stuck")
        script = "trap '' TERM; setsid sleep 600 & echo $! >>pids; sh -c 'env -i sleep 600 & echo $! >>pids'"
        subprocess.run(["sh", "-c", script], cwd=folder, check=True)
        re.match("(a+)+b", "a" * 99)  # this holds the GIL

    def item(number):
        return stuck() if number == 150 else count_run(folder / f"item{number}")

    with make(2, task_timeout=2) as pool:
        assert set(pool.map(item, range(1000, 1100))) == {1}
        futures = [pool.submit(item, number) for number in range(300)]
        error = futures.pop(150).exception()
        assert isinstance(error, slurmkit.TaskTimeoutError) and isinstance(error, TimeoutError)
        assert {future.result() for future in futures} == {1} and count_run(folder / "stuck") == 2
        wait_until(lambda: all(is_gone(int(pid)) for pid in (folder / "pids").read_text().split()), 10)
        # The limit is for each task, and not for its batch.
        results = pool.map(lambda seconds: time.sleep(seconds) or seconds, [0.8, 0.8, 0.8, 600, 0], chunksize=5)
        assert [next(results) for _ in range(3)] == [0.8] * 3
        assert isinstance(raised(lambda: next(results)), slurmkit.TaskTimeoutError)
        # Tasks that waited for each other would time out while the new process starts.
        wait_until(lambda: len(set(pool.map(lambda _: time.sleep(0.2) or os.getpid(), range(4), chunksize=1))) == 2)
    assert pool.summary().retries == 0


def check_a_large_array_is_shared_but_each_task_has_its_own_view(make, folder):
    def spoil(array):
        seen = float(array.sum())
        array += 1
        return seen, mapped_file(array), os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURMD_NODENAME")

    array = np.ones(1_000_000)
    with make(2) as pool:
        seen = [future.result() for future in [pool.submit(spoil, array) for _ in range(8)]]
        seen += [*pool.map(spoil, [array] * 8), pool.submit(lambda: spoil(array)).result()]
        assert {row[0] for row in seen} == {1e6} and all(row[1] for row in seen)
        assert len({row[1] for row in seen}) == len({row[2:] for row in seen})  # one file for each agent
        for place in (0, 500_000, -1):
            array[place] += 1
            assert pool.submit(np.sum, array).result() == array.sum()
            assert list(pool.map(lambda _: array.sum(), range(3))) == [array.sum()] * 3
        others = [np.asfortranarray(array.reshape(1000, -1)), array[::2], array.tobytes(), list(range(400_000))]
        for other in others * 2:
            assert np.array_equal(pool.submit(lambda value: value, other).result(), other)


def check_joblib_and_dask_use_every_worker(make, folder):
    import dask
    import joblib

    def nested(meeting):
        tempfile.mkdtemp(dir=meeting)
        wait_until(lambda: len(os.listdir(meeting)) >= 3)
        inner = joblib.Parallel(n_jobs=-1)(joblib.delayed(os.getpid)() for _ in range(3))
        return os.getpid(), set(inner) == {os.getpid()}, joblib.effective_n_jobs(-1), joblib.effective_n_jobs(16)

    def meet(meeting, _):
        tempfile.mkdtemp(dir=meeting)
        return wait_until(lambda: len(os.listdir(meeting)) >= 3) and os.getpid()

    with make(3) as pool:
        with pool.as_joblib_backend():
            meeting = tempfile.mkdtemp(dir=folder)
            seen = joblib.Parallel(n_jobs=-1)(joblib.delayed(nested)(meeting) for _ in range(3))
            assert len({row[0] for row in seen}) == 3 and {row[1:] for row in seen} == {(True, 1, 1)}
            failing = (joblib.delayed(divmod)(1, number) for number in range(-50, 50))
            assert isinstance(raised(lambda: joblib.Parallel()(failing)), ZeroDivisionError)
            assert joblib.Parallel()(joblib.delayed(abs)(-number) for number in range(500)) == list(range(500))
        meeting = tempfile.mkdtemp(dir=folder)
        assert len(set(dask.compute(*(dask.delayed(meet)(meeting, n) for n in range(3)), scheduler=pool))) == 3


CHECKS = [value for name, value in list(globals().items()) if name.startswith("check_")]

if __name__ == "__main__":
    for check in CHECKS:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            check(functools.partial(slurmkit.Executor, where=sys.argv[1], linger=600), Path(folder).resolve())
        print("passed", check.__name__)
