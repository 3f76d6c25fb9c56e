"""What Slurm and a site do to a running pool: signals, suspension, hangs, little memory and a full home."""

import re
import signal
import time

import pytest

from tests.cluster import harness
from tests.cluster.test_pool import TIMEOUT, copy_drivers, nothing_is_left, python, together  # noqa: F401
from tests.pool import behaviour

pytestmark = [pytest.mark.cluster, pytest.mark.releases("22.05"), pytest.mark.slow]
UNHARMED = "[1, 0, 0] 0 1\n"


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param) as cluster:
        copy_drivers(cluster)
        yield cluster


def in_batch_job(cluster, options, body):
    """A function that runs this batch script, waits for it alone, and returns what it printed."""
    submit = f"sbatch -Q --wait -o $out {options} <<'END'\n#!/bin/bash\n{body}\nEND"
    return lambda: cluster.run(f"out=$(mktemp -p /job); {submit}\ncat $out", timeout=TIMEOUT).stdout


def signal_every_way(cluster, timed):
    def in_steps(how, options=""):
        return in_batch_job(cluster, f"-N2 -n4 {options}", f"exec python signalled.py allocation {how}")

    def in_jobs(how):
        return lambda: cluster.run(f"python signalled.py jobs '{how}'", timeout=TIMEOUT).stdout

    printed = together(in_steps("--signal=USR1"), in_jobs("--signal=USR1 --batch"), in_jobs("--signal=USR1"))
    if timed:
        # The controller looks twice a minute, so this is due no sooner than 15 s from the start.
        warning = "--signal=USR1@555"
        printed += together(in_steps(warning, f"{warning} --time=10"), in_jobs(warning))
    assert printed == [UNHARMED] * len(printed)


def trap_in_run(cluster):
    """One line traps the warning, once, and the other sends it and must survive it."""

    def way(where, how):
        name = f"{where}{how}"
        wait = f"for _ in $(seq 100); do [ -e {name}.caught ] || sleep 0.2; done 2>/dev/null"
        echoes = "for _ in 1 2 3 4 5; do sleep 0.4; done 2>/dev/null"
        warn = f"until [ -e {name}.ready ]; do sleep 0.2; done; scancel --signal=USR1 {how} $SLURM_JOB_ID"
        trap = f"trap 'echo caught >>{name}.caught' USR1; touch {name}.ready; {wait}; {echoes}; cat {name}.caught"
        cluster.write(name, f"{trap}\n{warn}; {wait}\n")
        return in_batch_job(cluster, "-n2", f"exec slurmkit run -j2 --retries=0 --where {where} {name}")

    ways = [way("allocation", ""), way("allocation", "--batch"), way("local", "--batch"), way("local", "--full")]
    assert together(*ways) == ["caught\n"] * len(ways)


def test_a_warning_signal_reaches_the_task_that_handles_it_and_harms_nothing(cluster):
    """The lab's proctrack/linuxproc signals every process of a step."""
    signal_every_way(cluster, timed=True)
    trap_in_run(cluster)


def test_the_agent_passes_on_a_signal_that_only_it_gets(cluster):
    """As with the usual proctrack/cgroup, which needs the VM."""
    with harness.start(cluster.version, setup="sed -i s/linuxproc/pgid/ /etc/slurm/slurm.conf") as other:
        copy_drivers(other)
        signal_every_way(other, timed=False)
        trap_in_run(other)


def test_a_long_suspension_restarts_nothing_but_a_hang_is_noticed(cluster):
    def run(submission, where, fault, retries):
        name = f"{submission or where}-{fault}-{retries}"
        command = f"python silent.py {where} {fault} {retries} {name}"
        if submission == "sbatch":
            return in_batch_job(cluster, "-N1", command)
        return lambda: cluster.run(f"{'salloc -Q' if submission else ''} {command}", timeout=TIMEOUT).stdout

    def suspend():
        files = [cluster.folder / f"{name}-suspended-0" for name in ("sbatch", "salloc", "jobs")]
        jobs = ",".join(behaviour.wait_until(lambda file=file: file.exists() and file.read_text()) for file in files)
        cluster.run(f"scontrol suspend {jobs}; sleep 15; scontrol resume {jobs}", user="root")
        time.sleep(3)
        for file in files:
            file.with_name(f"{file.name}.resumed").touch()

    places = [("sbatch", "allocation"), ("salloc", "allocation"), ("", "jobs")]
    assert together(*(run(*place, "suspended", 0) for place in places), suspend)[:3] == ["1 done\n"] * 3
    hung = together(*(run(*place, "hung", retries) for retries in (0, 1) for place in places[1:]))
    assert all(re.match(r"1 the task lost its worker: .* stopped answering", each) for each in hung[:2]), hung
    assert hung[2:] == ["2 done\n"] * 2


def test_an_item_that_takes_its_step_down_fails_alone(cluster):
    program = f"""def work(item):
    if item == 5000:
        os.kill(os.getppid(), {signal.SIGKILL:d})
        time.sleep(300)
    return item
results = []
with slurmkit.Executor(retries=1) as pool:
    error = raised(lambda: results.extend(pool.map(work, range(6000))))
print(type(error).__name__, results == list(range(5000)), pool.summary().failed)"""
    assert python(cluster, program, "salloc -Q -N2 -n4 --mem=400").stdout == "WorkerLostError True 1\n"


def test_workers_end_as_programs_do_when_they_are_released_and_when_the_pool_closes(cluster):
    program = """import atexit
def work(name):
    global file
    file = open(name, "w")
    file.write("flushed")
    atexit.register(print, "ended")
with slurmkit.Executor(1, where=where, linger=linger) as pool:
    name = f"{where}-{linger}"
    pool.submit(work, name).result()
    if linger == 0:
        wait_until(Path(name).read_text, 30)
print(Path(name).read_text())"""
    ways = [("allocation", 600, "salloc -Q"), ("jobs", 600, ""), ("jobs", 0, "")]
    runs = [lambda way=way: python(cluster, f"where, linger = {way[:2]}\n{program}", way[2]).stdout for way in ways]
    assert together(*runs) == ["ended\nflushed\n"] * len(ways)


def test_no_more_workers_start_than_memory_holds(cluster):
    program = cluster.write(
        "memory.py",
        """import collections, contextlib, os, time, psutil, slurmkit
with slurmkit.Executor() as pool:
    list(pool.map(time.sleep, [0.2] * 64))
    used = collections.Counter()
    for process in psutil.process_iter(["username"]):
        # The lab waits for this job with a loop of squeue and sleep, as the same user.
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            if process.info["username"] == "user1" and (node := process.environ().get("SLURMD_NODENAME")):
                used[node] += process.memory_full_info().pss >> 20
print(*used.values())""",
    )
    printed = cluster.job("sbatch -N2 -n64 --mem 250", f"python {program}", timeout=TIMEOUT)
    print(printed)  # which pytest shows whole on a failure
    warning, used = printed.splitlines()
    assert re.search(r"memory limits the workers to \d+ of \d+: there are 250 MiB.*--mem", warning)
    assert len(used.split()) == 2 and 150 < max(map(int, used.split())) <= 250


def test_a_full_home_is_named_or_avoided(cluster):
    fill = "mount -t tmpfs -o size=4k,mode=777 tmpfs ~user2 && head -c 4096 /dev/zero >~user2/filler"
    cluster.run(fill, user="root")
    command = "echo 'echo ran' | slurmkit run --where jobs -"
    refused = cluster.run(f"cd; {command}", user="user2", check=False)
    assert refused.returncode == 2 and "No space left on device. Make room there" in refused.stderr
    assert cluster.run(command, user="user2", timeout=TIMEOUT).stdout == "ran\n"


def test_the_driver_loads_no_dask_and_a_users_own_is_left_alone(cluster):
    program = """import logging, sys
with slurmkit.Executor(1) as pool:
    print(pool.submit(lambda: (os.environ["HOME"], os.environ["DASK_ANY"])).result())
    print([name for name in ("dask", "distributed", "tornado") if name in sys.modules], logging.root.handlers)
    import dask
    print(dask.config.get("any"), pool.submit(lambda: dask.config.get("any")).result())"""
    printed = python(cluster, program, "DASK_ANY=mine salloc -Q").stdout
    assert printed.splitlines() == ["('/home/user1', 'mine')", "[] []", "mine mine"]
