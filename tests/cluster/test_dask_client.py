"""`dask_client()` when Slurm ends its workers' steps, and in jobs of its own."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.cluster import harness

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11", "26.05")]
PROGRAM = """
import os, subprocess, time, slurmkit
def cancel_steps():
    subprocess.run("scancel $(squeue -hs -o '%i %j' | awk '/slurmkit-workers/ {print $1}')", shell=True, check=True)
def held(number):
    while not os.path.exists("go"):
        time.sleep(0.1)
    return number
with slurmkit.dask_client() as client:
    futures, first = client.map(held, range(8)), set(client.nthreads())
    cancel_steps()
    while first & set(client.nthreads()):
        time.sleep(0.1)
    open("go", "w").close()
    print(sum(client.gather(futures)))
    client.wait_for_workers(len(first))
    print(*sorted(set(client.run(lambda: os.environ["SLURMD_NODENAME"]).values())))
    waiting = client.map(time.sleep, [600, 601, 602])
    open("refuse", "w").close()
    cancel_steps()
    for wait in (lambda: client.gather(waiting), lambda: client.submit(abs, -1).result()):
        try:
            wait()
        except slurmkit.WorkerStartError as error:
            print(error)
    os.remove("refuse")
"""
SRUN = '#!/bin/sh\n[ -e /job/refuse ] && exec /usr/bin/srun --nodelist=nowhere true\nexec /usr/bin/srun "$@"\n'


@pytest.mark.parametrize("version", [harness.VERSIONS[0], harness.VERSIONS[-1]])
def test_cancelled_steps_are_replaced_until_slurm_refuses_and_leave_no_files(version):
    with harness.start(version, programs={"srun": SRUN}) as cluster:
        done = cluster.run(f"salloc -Q -N2 -c1 --mem=1G python {cluster.write('driver.py', PROGRAM)}", timeout=300)
        total, nodes, *errors = done.stdout.splitlines()
        assert (total, nodes, len(errors)) == ("28", "n1 n2", 2)
        assert all("has lost its workers" in error and "cannot be started again" in error for error in errors)
        assert not cluster.run("find /tmp /dev/shm ~/.cache/slurmkit -mindepth 1 -user user1 2>&-", check=False).stdout


SCENES = (
    "outlives_a_time_limit",
    "waits_for_a_replacement",
    "keeps_an_actor",
    "grows_and_shrinks",
    "loses_a_job",
    "cannot_start",
)
SHORT = """sed -i '/^PartitionName=batch/s/Nodes=ALL/Nodes=n[1-2]/' /etc/slurm/slurm.conf
echo PartitionName=single Nodes=n3 >>/etc/slurm/slurm.conf
echo PartitionName=short Nodes=n4 MaxTime=5 >>/etc/slurm/slurm.conf"""
LEFT = "squeue -h; find /tmp /dev/shm ~/.cache/slurmkit -mindepth 1 -user user1 2>&-; pgrep -u user1 -a python"


@pytest.mark.slow
@pytest.mark.releases("26.05")
@pytest.mark.parametrize("version", [harness.VERSIONS[0], harness.VERSIONS[-1]])
def test_a_cluster_in_jobs_keeps_its_data_and_leaves_nothing(version):
    with harness.start(version, setup=SHORT) as cluster, ThreadPoolExecutor(len(SCENES) + 3) as threads:
        shutil.copy(Path(__file__).with_name("pool_drivers") / "dask_jobs.py", cluster.folder)
        programs = [f"dask_jobs.py {scene}" for scene in (*SCENES, "is_killed", "is_killed_with_its_job")]
        programs.append("examples/dask_stages.py")
        runs = threads.map(lambda program: cluster.run(f"python {program}", timeout=200, check=False), programs)
        *scenes, killed, killed_with_job, example = runs
        assert not [f"{done.args}: {done.returncode}\n{done.stderr}" for done in scenes if done.returncode]
        assert [(done.stdout, done.returncode) for done in (killed, killed_with_job)] == [("3\n", 137)] * 2
        assert (example.stdout, example.stderr) == ("the mean is 10.0\n", "")
        wait = f"for _ in {{1..120}}; do [[ $({LEFT}) ]] || exit; sleep 0.5; done; {LEFT}"
        assert not cluster.run(wait, check=False).stdout
