"""`slurmkit exec` in real jobs, on each of the lab's four Pythons, at a site that does not bind tasks."""

import pytest

from tests.cluster import harness
from tests.cluster.test_spank import INSTALL, SIXTEEN_CPUS

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11", "26.05")]
UNMODIFIED = """import multiprocessing, os, sys, joblib
if __name__ == "__main__":
    with multiprocessing.Pool() as pool:
        workers = len(multiprocessing.active_children())
    # Debian's own sitecustomize must be the one that was imported.
    print(os.cpu_count(), workers, joblib.cpu_count(), "slurmkit" in sys.modules["sitecustomize"].__file__)
"""
SHOW = "printenv SLURMKIT_TASK_CPUS PYTHON_CPU_COUNT LOKY_MAX_CPU_COUNT"


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param, "wide", f"{harness.VM_HARDWARE}\n{SIXTEEN_CPUS}") as cluster:
        yield cluster


def test_an_unmodified_program_fits_the_script_and_each_task(cluster):
    program = f"slurmkit exec -- python {cluster.write('unmodified.py', UNMODIFIED)}"
    printed = cluster.job("sbatch -N1 -n2 -c3", f"{program}; srun -c3 {program}")
    assert printed.splitlines() == ["6 6 6 False", "3 3 3 False", "3 3 3 False"]


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_line_of_run_has_its_workers_count(cluster, nodes):
    show = "echo $PYTHON_CPU_COUNT $LOKY_MAX_CPU_COUNT $GOMAXPROCS $RAYON_NUM_THREADS $GNUMAKEFLAGS"
    cluster.write("lines", f"{show}\n{show} # slurmkit: cpus=3\n{show} \n")
    run = "slurmkit run --journal /dev/null lines 2>/dev/null | sort"
    printed = cluster.job(f"sbatch -N{nodes} --ntasks-per-node=4", f"{run}; slurmkit exec --runtime=make -- {run}")
    assert printed.splitlines() == ["2 1 1 1", "2 1 1 1", "3 3 3 3", "2 1 1 1 -j1", "2 1 1 1 -j1", "3 3 3 3 -j3"]


def test_it_gives_what_the_plugin_gives(cluster):
    body = "{0}; srun -n1 -c1 --exact {0}; srun -n1 -c4 --exact {0}"
    by_exec = cluster.job("sbatch -n1 -c8", body.format(f"slurmkit exec -- {SHOW}"))
    cluster.run(INSTALL, user="root")
    assert by_exec == cluster.job("sbatch -n1 -c8", body.format(SHOW))
    assert by_exec.split()[::3] in (["8", "1", "4"], ["8", "2", "4"])


def test_the_example(cluster):
    printed = cluster.job("sbatch -n1 -c4 --mem=2G", "bash examples/sized.sbatch 0")
    assert (
        printed.startswith("4 CPUs\n\nslurmkit: Job ") and "too short to tell" in printed and "RUNNING" not in printed
    )
