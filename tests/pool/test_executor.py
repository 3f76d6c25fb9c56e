import concurrent.futures
import gc
import itertools
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import slurmkit
from slurmkit.context import WORKER_VARIABLE, here
from slurmkit.context.allocation import allocation
from slurmkit.context.ranks import describe_worker
from slurmkit.pool.options import choose_placement
from tests.pool.behaviour import CHECKS, count_run, is_gone, wait_until

two_cpus = pytest.mark.skipif(slurmkit.cpus() < 2, reason="needs two CPUs")


def python(program, **options):
    return subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120, check=False, **options
    )


@pytest.fixture(scope="module")
def pool():
    with slurmkit.Executor(2, where="local") as pool:
        yield pool


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_behaviour(pool, check, tmp_path):
    check(pool, tmp_path)


def test_a_worker_killed_while_idle_costs_no_retry():
    with slurmkit.Executor(1, retries=0) as pool:
        pid = pool.submit(os.getpid).result()
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: is_gone(pid) and (not psutil.pid_exists(pid) or psutil.Process(pid).num_threads() == 1))
        assert pool.submit(os.getpid).result() != pid


def test_a_dead_workers_last_words_arrive_and_its_children_die(capfd):
    def crash():
        print(subprocess.Popen(["sleep", "600"]).pid, end="", flush=True)
        os._exit(7)

    with slurmkit.Executor(1, retries=0) as pool, pytest.raises(slurmkit.WorkerLostError, match="status 7"):
        pool.submit(crash).result()
    child = int(capfd.readouterr().out)
    wait_until(lambda: is_gone(child))


def test_a_task_may_have_a_pool_of_its_own(pool):
    def nested():
        with slurmkit.Executor() as inner, multiprocessing.Pool(1) as standard:
            return inner.submit(abs, -1).result() + standard.apply(abs, (-2,))

    assert pool.submit(nested).result() == 3


def test_buffersize_reads_an_endless_iterable(pool):
    assert list(itertools.islice(pool.map(abs, itertools.count(), buffersize=3), 5)) == [0, 1, 2, 3, 4]


def test_shutdown_finishes_or_cancels_what_waits(tmp_path):
    pool = slurmkit.Executor(1)
    running = pool.submit(wait_until, (tmp_path / "go").exists)
    queued, mapped = pool.submit(int), pool.map(abs, [1])
    wait_until(running.running)
    pool.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)
    with pytest.raises(concurrent.futures.CancelledError):
        next(mapped)
    (tmp_path / "go").touch()
    pool.shutdown()
    assert running.result() and queued.cancelled()
    with slurmkit.Executor(1) as pool:
        pool.map(count_run, [tmp_path / "unread"] * 50)
    assert len((tmp_path / "unread").read_text()) == 50


def test_an_exception_in_the_block_stops_running_tasks():
    with pytest.raises(KeyError), slurmkit.Executor(1) as pool:
        pid = pool.submit(os.getpid).result()
        running, queued = pool.submit(time.sleep, 600), pool.submit(int)
        wait_until(running.running)
        raise KeyError
    assert isinstance(running.exception(0), concurrent.futures.CancelledError) and queued.cancelled()
    assert is_gone(pid)


def test_a_forgotten_pool_finishes_its_work_and_ends():
    future = slurmkit.Executor(1).submit(os.getpid)
    gc.collect()
    wait_until(lambda: is_gone(future.result()))
    done = python("import slurmkit; pool = slurmkit.Executor(2); pool.map(lambda n: print(n), range(256))")
    assert (sorted(map(int, done.stdout.split())), done.stderr) == (list(range(256)), "")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=lambda ending: ending.name)
def test_workers_end_with_the_driver(ending):
    program = """import os, signal, slurmkit, time
signal.signal(signal.SIGINT, signal.default_int_handler)
with slurmkit.Executor(1) as pool:
    pool.submit(lambda: print(os.getpid()) or time.sleep(600))"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as driver:
        worker = int(driver.stdout.readline())
        driver.send_signal(ending)
        assert driver.wait(120) == -ending
    wait_until(lambda: is_gone(worker))


def test_workers_that_cannot_start_break_the_pool(monkeypatch):
    monkeypatch.setattr(sys, "path", ["/nowhere"])
    with slurmkit.Executor(1) as pool:
        with pytest.raises(slurmkit.WorkerStartError, match="as it started"):
            list(pool.map(abs, range(1000)))
        with pytest.raises(concurrent.futures.BrokenExecutor):
            pool.submit(int)


def test_many_threads_may_submit_and_cancel(pool):
    futures = []

    def submit():
        for n in range(200):
            futures.append((n, future := pool.submit(abs, n)))
            if n % 3 == 0:
                future.cancel()

    threads = [threading.Thread(target=submit) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert not concurrent.futures.wait([future for _, future in futures], timeout=120).not_done
    assert all((future.cancelled() and n % 3 == 0) or future.result() == n for n, future in futures)


def test_the_summary_counts_tasks_and_cpu_time():
    def burn(_):
        began = time.process_time()
        while time.process_time() < began + 0.1:
            pass

    with slurmkit.Executor(1) as pool:
        list(pool.map(burn, range(3)))
        pool.submit(int, "x")
    summary = pool.summary()
    assert (summary.tasks, summary.failed, summary.retries) == (4, 1, 0)
    assert summary.cpu_seconds_held > summary.cpu_seconds_used >= 0.3
    assert str(summary).startswith("tasks: 4, failed: 1, retries: 0; CPU time:")


@two_cpus
def test_a_workers_share_overrides_the_drivers_settings(monkeypatch):
    def look():
        import numpy  # noqa: F401
        import threadpoolctl

        threads = {library["num_threads"] for library in threadpoolctl.threadpool_info()}
        return slurmkit.cpus(), threads - {2}, slurmkit.memory(), slurmkit.workers(memory_per_worker="200M")

    monkeypatch.setenv("SLURMKIT_CPUS", "64")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with slurmkit.Executor(1, threads_per_worker=2, memory_per_worker="300M") as pool:
        assert pool.submit(look).result() == (2, set(), 300 << 20, 1)


@two_cpus
def test_a_share_binds_no_other_job_or_step_and_is_split_by_ranks(monkeypatch):
    whole = slurmkit.cpus()
    monkeypatch.setenv(WORKER_VARIABLE, describe_worker(here(), 1, 1000))
    assert (slurmkit.cpus(), slurmkit.memory()) == (1, 1000)
    assert WORKER_VARIABLE not in slurmkit.clean_env()
    for name in ("SLURM_STEP_ID", "SLURMD_NODENAME"):
        with monkeypatch.context() as elsewhere:
            elsewhere.setenv(name, "3")
            assert slurmkit.cpus() == whole and slurmkit.memory() > 1000
    monkeypatch.setenv(WORKER_VARIABLE, describe_worker(here(), 8, 1000))
    monkeypatch.setenv("MPI_LOCALNRANKS", "4")
    assert [source.value for source in slurmkit.explain().sources if source.name == "worker"] == [2, 1000]


@two_cpus
@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs GCC's OpenMP")
def test_workers_do_not_inherit_openmps_pinning():
    program = """import ctypes, os, slurmkit
ctypes.CDLL("libgomp.so.1")
look = lambda: (ctypes.CDLL("libgomp.so.1"), len(os.sched_getaffinity(0)))[1]
with slurmkit.Executor() as pool:
    print(look(), pool.submit(look).result())"""
    done = python(program, env={**os.environ, "OMP_PROC_BIND": "true"})
    assert done.stdout.split() == ["1", str(len(os.sched_getaffinity(0)))], done.stderr


TWO_NODES = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "x[1-2]", "SLURM_JOB_CPUS_PER_NODE": "4,2"}
ONE_NODE = {**TWO_NODES, "SLURM_JOB_NODELIST": "x1", "SLURM_JOB_CPUS_PER_NODE": "4"}
ON_NODE = {"SLURMD_NODENAME": "x1", "SLURM_CPUS_ON_NODE": "4"}


@pytest.mark.parametrize(
    ("variables", "where"),
    [
        ({}, "local"),
        (TWO_NODES | ON_NODE, "allocation"),
        (ONE_NODE | ON_NODE, "local"),
        (ONE_NODE, "allocation"),
        (TWO_NODES | ON_NODE | {"SLURM_STEP_ID": "0"}, "local"),
        (TWO_NODES | ON_NODE | {"MPI_LOCALNRANKS": "2"}, "local"),
        (TWO_NODES | ON_NODE | {WORKER_VARIABLE: "1,1,1,7..x1"}, "local"),
    ],
)
def test_auto(monkeypatch, variables, where):
    os.environ.update(variables)
    assert choose_placement("auto", here(), allocation()) == where


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_workers": 0}, "max_workers=0"),
        ({"where": "cloud"}, "local, allocation, jobs"),
        ({"where": "allocation"}, "sbatch or salloc"),
        ({"memory_per_worker": 2}, "no unit"),
        ({"linger": float("nan")}, "linger=nan"),
        ({"retries": -1}, "retries=-1"),
        ({"sbatch": "-p short"}, "list of options"),
        ({"where": "jobs", "sbatch": ["-p short"]}, "two words"),
        ({"where": "jobs", "sbatch": ["--time=5", "short"]}, "not an option"),
        ({"where": "jobs", "sbatch": ["--array=1-9"]}, "max_workers"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(slurmkit.SlurmkitError, match=message):
        slurmkit.Executor(**arguments)


def test_without_the_cluster_extra_local_works_and_jobs_say_how_to_install_it():
    done = python("""import sys; sys.modules["distributed"] = None
import slurmkit
print(slurmkit.Executor().submit(abs, -1).result())
slurmkit.Executor(where="jobs")""")
    assert done.stdout == "1\n"
    assert "WorkerStartError" in done.stderr and "slurmkit-hpc[cluster]" in done.stderr
