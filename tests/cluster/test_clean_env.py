"""Which of srun's variables are the user's own, on each Slurm version."""

import json

import pytest

from slurmkit.context.clean_env import USERS_SRUN_OPTIONS
from slurmkit.notation.srun_variables import variables_of
from tests.cluster import harness

pytestmark = [pytest.mark.cluster, pytest.mark.releases("26.05")]

SHARED = {"SLURM_HINT": "nomultithread", "SLURM_MPI_TYPE": "pmi2", "SLURM_CPU_FREQ_REQ": "High"}
SETTINGS = " ".join(f"{name}={value}" for name, value in SHARED.items())
KEPT = """#!/opt/venv/bin/python
import json, os, slurmkit
print("kept", json.dumps({"before": dict(os.environ), "after": slurmkit.clean_env()}))
"""


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with harness.start(request.param, "wide", programs={"kept": KEPT}) as cluster:
        yield cluster


def environments(printed):
    found = [json.loads(line[5:]) for line in printed.splitlines() if line.startswith("kept ")]
    assert found, printed
    return found


def shared_in(environment):
    return {name: environment[name] for name in SHARED if name in environment}


@pytest.mark.parametrize("submit", ["sbatch -Q -W -o /job/out", "salloc -Q >/job/out"])
def test_settings_from_the_login_shell_are_kept(cluster, submit):
    script = cluster.write("both.sh", "#!/bin/bash\nkept; srun kept")
    found = environments(cluster.run(f"export {SETTINGS}; {submit} {script}; cat /job/out").stdout)
    assert [shared_in(one["after"]) for one in found] == [SHARED, SHARED]


@pytest.mark.parametrize("frequency", ["low", "low-high:ondemand", "2400000"])
def test_a_frequency_is_kept_however_srun_writes_it(cluster, frequency):
    (one,) = environments(cluster.job("sbatch", f"SLURM_CPU_FREQ_REQ={frequency} srun kept"))
    assert one["after"]["SLURM_CPU_FREQ_REQ"].lower() == frequency


def test_settings_from_the_script_or_the_task_are_kept(cluster):
    body = f"srun bash -c 'export {SETTINGS}; kept; true'; export {SETTINGS}; kept; srun kept"
    assert [shared_in(one["after"]) for one in environments(cluster.job("sbatch", body))] == [SHARED] * 3


@pytest.mark.parametrize("command", ["sbatch", "salloc"])
def test_what_the_jobs_options_set_is_dropped(cluster, command):
    for one in environments(cluster.job(f"{command} --hint=nomultithread --cpu-freq=High", "kept; srun kept")):
        assert "SLURM_CPU_FREQ_REQ" in one["before"] and not shared_in(one["after"])


def test_what_the_steps_options_set_is_dropped(cluster):
    (one,) = environments(cluster.job("sbatch", "srun --mpi=pmi2 --cpu-freq=High kept"))
    assert set(shared_in(one["before"])) == {"SLURM_MPI_TYPE", "SLURM_CPU_FREQ_REQ"} and not shared_in(one["after"])


def test_slurm_sets_none_of_the_variables_that_are_always_kept(cluster):
    job = "sbatch -A a -p batch -t 5 --signal=USR1@9 --no-kill --wckey=a"
    step = """--overlap --exact -K -X -u -W9 -T9 -t5 -k --signal=USR1@9 --prolog=true --epilog=true --bcast=/tmp/kept
        --task-prolog=/bin/true --task-epilog=/bin/true --compress=none""".replace("\n", " ")
    found = environments(cluster.job(job, f"kept; srun {step} kept"))
    assert [set(one["before"]) & set(variables_of(*USERS_SRUN_OPTIONS)) for one in found] == [set(), set()]
