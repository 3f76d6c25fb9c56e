"""The pool under real cgroups, where Slurm signals only a step's first process and enforces --mem."""

import pytest

from tests.cluster import harness
from tests.cluster.test_pool_faults import UNHARMED, copy_drivers, in_batch_job

pytestmark = [pytest.mark.cluster, pytest.mark.vm(quick=False)]


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param, harness.VM_KIND[request.param]) as cluster:
        copy_drivers(cluster)
        yield cluster


def test_a_warning_signal_reaches_the_task_that_handles_it(cluster):
    assert in_batch_job(cluster, "-N1 -n4", "exec python signalled.py allocation --signal=USR1") == UNHARMED


def test_the_workers_that_start_by_default_fit_the_jobs_memory(cluster):
    program = """import time, slurmkit
with slurmkit.Executor(where="allocation") as pool:
    list(pool.map(time.sleep, [1] * 32))
print(pool.summary().tasks, pool.summary().retries)"""
    printed = in_batch_job(cluster, "-N1 -n16 --mem=200", f"python {cluster.write('memory.py', program)}")
    warning, counts = printed.splitlines()
    assert "memory limits the workers" in warning and counts == "32 0"
