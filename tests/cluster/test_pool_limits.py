"""Limits on a pool's worker jobs: the controller's room, those of accounts and QOS, and time."""

import re

import pytest

from tests.cluster import harness
from tests.cluster.test_pool import TIMEOUT, copy_drivers, together

pytestmark = [pytest.mark.cluster, pytest.mark.releases("22.05"), pytest.mark.slow]
SETUP = r"printf 'MaxJobCount=4\nMinJobAge=2\n' >>/etc/slurm/slurm.conf"
DRIVER = """import logging, os, subprocess, slurmkit

class MakeRoom(logging.Handler):
    def emit(self, record):
        print(record.getMessage())
        subprocess.run(["scancel", "--name=filler"])

logging.getLogger("slurmkit").addHandler(MakeRoom())
with slurmkit.Executor(16, where="jobs") as pool:
    print(sum(pool.map(abs, range(100))))
"""


def run_driver(version, before=""):
    with harness.start(version, "wide", SETUP) as cluster:
        return cluster.run(f"{before}\npython {cluster.write('driver.py', DRIVER)}", timeout=TIMEOUT).stdout


@pytest.mark.parametrize("version", ["20.11", "22.05", "26.05"])
def test_the_pool_makes_do_with_fewer_workers(version):
    assert run_driver(version) == "4950\n"


def test_a_full_queue_is_waited_out():
    """On one release only: the controller makes room just once a minute."""
    fill = "sbatch -Q -J filler --array=0-2 -o /dev/null --wrap 'sleep 900'"
    warning, total = run_driver("24.11", fill).splitlines()
    assert "waiting until Slurm accepts" in warning and "temporarily unable" in warning
    assert total == "4950"


def overlong_tasks(cluster):
    """Time limits are whole minutes, so this takes over a minute."""
    runs = [
        lambda when=when: cluster.run(f"python overlong.py {when}", user="user2", timeout=TIMEOUT).stdout
        for when in ("early", "late")
    ]
    early, late = together(*runs)
    assert re.match(r"1 WorkerLostError\(.* reached its time limit of 0:01:00, .* a longer --time", early), early
    assert late == "2 done\n"


def test_a_task_that_is_longer_than_its_job_fails_at_once_and_one_that_began_late_is_retried():
    """While a slow epilog hides the job's final state. The test of limits has this scene on a newer release."""
    setup = "echo Epilog=/usr/local/bin/epilog >>/etc/slurm/slurm.conf"
    with harness.start(harness.VERSIONS[0], setup=setup, programs={"epilog": "#!/bin/sh\nsleep 30\n"}) as cluster:
        copy_drivers(cluster)
        overlong_tasks(cluster)


ENFORCED = "AccountingStorageEnforce=limits,qos AccountingStorageTRES=gres/gpu"
ACCOUNTING = harness.ACCOUNTING.replace(
    "echo AccountingStorageType", f"printf '%s\\n' {ENFORCED} AccountingStorageType"
)
BY_THE_DRIVER = "and the driver's own job leaves no room.*where='allocation'"
# Each scene has an account and a QOS of its name. By name: who has the limit, the limit, the pool's options, the error.
LASTING = {
    "cpus": ("qos", "MaxTRESPerUser=cpu=2", {"threads_per_worker": 4}, "counts as 4. Lower threads_per_worker"),
    "memory": ("account", "GrpTRES=mem=100M", {"memory_per_worker": "1G"}, "as 1024. Lower memory_per_worker"),
    "gpus": ("qos", "MaxTRESPerAccount=gres/gpu=1", {"gpus_per_worker": 2}, "counts as 2. Lower gpus_per_worker"),
    "cores": ("user", "GrpTRES=cpu=3", {"threads_per_worker": 3}, "on whole cores .* counts as 4"),
    "whole_node": ("qos", "GrpTRES=cpu=8", {"sbatch": ["--exclusive"]}, "Drop --exclusive"),
    "no_jobs": ("user", "MaxJobs=0", {}, "Ask the admins"),
    "no_submissions": ("account", "GrpSubmitJobs=0", {}, "Ask the admins"),
    "no_budget": ("account", "GrpTRESMins=cpu=0", {}, "too little"),
    "spent": ("qos", "GrpTRESMins=cpu=1", {}, "are used up, and this site does not renew them"),
    "driver_runs": ("user", "MaxJobs=1", {}, BY_THE_DRIVER),
    "driver_cpus": ("account", "GrpTRES=cpu=4", {"threads_per_worker": 4}, BY_THE_DRIVER),
    "driver_submitted": ("qos", "MaxSubmitJobsPerUser=1", {}, BY_THE_DRIVER),
}
# Another job fills these, beside the driver's where there is one.
FULL = {
    "full_jobs": ("user", "MaxJobs=1", {}),
    "full_submissions": ("qos", "MaxSubmitJobsPerAccount=1", {}),
    "driver_and_filler": ("qos", "MaxTRESPerUser=cpu=4", {}),
}


def add_holders(name, holder, limit):
    limits = dict.fromkeys(("qos", "account", "user"), "") | {holder: limit}
    return [
        f"add qos {name} {limits['qos']} Flags=NoDecay",
        f"add account {name} qos={name} {limits['account']}",
        f"add user user1 account={name} {limits['user']}",
    ]


def run_limited(cluster, name, options):
    place = [f"--account={name}", f"--qos={name}"]
    sbatch = f"sbatch {' '.join(place)}"
    options = options | {"sbatch": [*place, *options.get("sbatch", ())]}
    filler = f"$({sbatch} --parsable -o /dev/null --wrap 'sleep 900')" if name in FULL else ""
    if name.startswith("spent"):
        # The controller adds a job's use to the budget when the job ends.
        cluster.run(f"srun {' '.join(place)} --cpus-per-task=64 sleep 3", timeout=TIMEOUT)
        filler = "" if name in LASTING else "-"
    script = cluster.write(f"{name}.sh", f'#!/bin/sh\nexec python limited.py "{options}" $1\n')
    command = f"{script} {filler}"
    if name.startswith("driver"):
        command = f"{sbatch} -Q --wait -o {name}.out {command}; cat {name}.out"
    return cluster.run(f"exec 2>&1; {command}", timeout=TIMEOUT).stdout.strip()


def test_a_limit_that_never_lifts_is_an_error_and_one_that_is_full_is_waited_for():
    scenes = LASTING | FULL | {"spent_for_now": ("account", "GrpTRESMins=cpu=1", {})}
    commands = [command for name, scene in scenes.items() for command in add_holders(name, *scene[:2])]
    commands += ["add account plain", "add user user2 account=plain", "exit\n"]
    with harness.start(harness.WITH_ACCOUNTING) as cluster:
        copy_drivers(cluster)
        cluster.run(ACCOUNTING, user="root", timeout=600)
        cluster.run(f"sacctmgr -i <{cluster.write('accounts', chr(10).join(commands))}", user="root")
        runs = [lambda name=name: run_limited(cluster, name, scenes[name][2]) for name in scenes]
        printed = dict(zip(scenes, together(*runs, lambda: overlong_tasks(cluster))))
    for name, (holder, limit, _, error) in LASTING.items():
        owner = {"qos": f"QOS {name}", "account": f"account {name}", "user": f"user user1 in account {name}"}[holder]
        assert re.search(f"WorkerStartError.*{owner} has {limit}.*{error}", printed[name]), printed[name]
    assert [printed[name].splitlines()[-1] for name in FULL] == ["ran [None]"] * len(FULL)
    decays = printed["spent_for_now"]
    assert "room in the budget GrpTRESMins" in decays and "waits [None]" in decays


@pytest.mark.parametrize("version", harness.VERSIONS)
def test_a_loss_has_the_kind_that_slurm_gives_it(version):
    settings = "JobAcctGatherType=jobacct_gather/linux JobAcctGatherFrequency=2 JobAcctGatherParams=OverMemoryKill"
    expected = {
        ("jobs", "cancelled"): "CANCELLED\n",
        ("jobs", "killed"): "EXITED\n",
        ("jobs", "memory"): "OUT_OF_MEMORY\n",
        ("allocation", "cancelled"): "CANCELLED\n",
        ("allocation", "killed"): "KILLED\n",
        ("allocation", "memory"): "OUT_OF_MEMORY\n",
    }
    with harness.start(version, setup=f"printf '%s\\n' {settings} >>/etc/slurm/slurm.conf") as cluster:
        copy_drivers(cluster)

        def lose(where, fault):
            salloc = "salloc -Q --mem=300" if where == "allocation" else ""
            return lambda: cluster.run(f"{salloc} python lost.py {where} {fault}", timeout=TIMEOUT, check=False)

        runs = dict(zip(expected, together(*(lose(*scene) for scene in expected))))
    errors = "".join(f"\n{scene} exited with {run.returncode}:\n{run.stderr}" for scene, run in runs.items())
    assert {scene: run.stdout for scene, run in runs.items()} == expected, errors
