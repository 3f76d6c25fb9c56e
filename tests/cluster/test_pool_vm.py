"""The pool under real cgroups, where Slurm signals only a step's first process and enforces --mem."""

import re

import pytest

from tests.cluster import harness
from tests.cluster.test_pool import copy_drivers
from tests.cluster.test_pool_faults import UNHARMED, in_batch_job
from tests.cluster.test_pool_sizes import LINE, check_lines, check_once, check_skewed, scene

pytestmark = [pytest.mark.cluster, pytest.mark.vm(quick=False)]


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param, harness.VM_KIND[request.param]) as cluster:
        copy_drivers(cluster)
        yield cluster


def test_a_warning_signal_reaches_the_task_that_handles_it(cluster):
    assert in_batch_job(cluster, "-N1 -n4", "exec python signalled.py allocation --signal=USR1")() == UNHARMED


def test_the_workers_that_start_by_default_fit_the_jobs_memory(cluster):
    program = """import time, slurmkit
with slurmkit.Executor(where="allocation") as pool:
    list(pool.map(time.sleep, [1] * 32))
print(pool.summary().tasks, pool.summary().retries)"""
    printed = in_batch_job(cluster, "-N1 -n16 --mem=200", f"python {cluster.write('memory.py', program)}")()
    warning, counts = printed.splitlines()
    assert "memory limits the workers" in warning and counts == "32 0"


def test_three_workers_share_one_file_that_is_charged_to_their_step(cluster):
    program = r"""import os, re, time, slurmkit
from pathlib import Path
def shared_mib():
    cgroups = Path("/proc/self/cgroup").read_text()
    v1 = re.search(r":memory:(.*/step_\d+)", cgroups)
    step = "/memory" + v1[1] if v1 else re.search(r"::(.*/step_\d+)", cgroups)[1]
    stat = Path(f"/sys/fs/cgroup{step}/memory.stat").read_text()
    return int(re.search(r"^total_shmem (\d+)" if v1 else r"^shmem (\d+)", stat, re.M)[1]) >> 20
def look(data):
    assert data.count(1) == 64 << 20
    time.sleep(2)
    return os.getpid(), shared_mib()
data = bytes([1]) * (64 << 20)  # NumPy does not run on the emulated CPU
with slurmkit.Executor(3, where="allocation") as pool:
    pids, sizes = zip(*[future.result() for future in [pool.submit(look, data) for _ in range(12)]])
print(len(set(pids)), min(sizes), max(sizes))"""
    printed = in_batch_job(cluster, "-N1 -n4 --mem=800", f"python {cluster.write('shared.py', program)}")()
    workers, least_mib, most_mib = map(int, printed.split())
    assert workers == 3 and 60 <= least_mib <= most_mib <= 68


@pytest.mark.parametrize(("where", "mib"), [("local", 450), ("allocation", 600)])
def test_a_map_of_skewed_memory_ends_right_with_no_size_given(cluster, where, mib):
    check_skewed(scene(cluster, f"-N1 -n4 --mem={mib}", f"skewed {where}"), mib)


def test_without_retries_no_task_runs_twice_and_the_job_lives(cluster):
    check_once(scene(cluster, "-N1 -n4 --mem=450", "once local"))


def test_lines_that_do_not_fit_together_all_finish(cluster):
    check_lines(cluster)


def test_the_kernels_own_kills_are_told_from_the_cgroup(cluster):
    """The pool is kept from ending any task itself."""
    cluster.write(
        "late/sitecustomize.py", "import slurmkit.pool.agent.memory_watch as it\nit.choose_victim = lambda *_: None"
    )
    file = cluster.write("for_the_kernel", "".join(map(LINE.format, [200, 201, 202])))
    script = f"PYTHONPATH=/job/late python -m slurmkit run --no-progress --summary {file}; echo status $?"
    printed = in_batch_job(cluster, "-N1 -n4 --mem=450", script)()
    assert sorted(re.findall(r"^(?:status )?\d+$", printed, re.M)) == ["200", "201", "202", "status 0"], printed
    assert "retries: 0" not in printed
