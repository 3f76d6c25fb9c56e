"""`release_nodes=True` on real Slurm. Each test has a cluster of its own, since most of it is waiting."""

import json
import shutil

import pytest

from tests.cluster import harness
from tests.cluster.test_pool import TIMEOUT, together
from tests.pool import behaviour

pytestmark = [pytest.mark.cluster, pytest.mark.releases("24.11", "26.05")]
LINGER = 2
NO_SHRINKING = "sed -i 's/^SchedulerParameters=/&disable_job_shrink,/' /etc/slurm/slurm.conf"
PRELUDE = """import json, os, subprocess, time, slurmkit
from pathlib import Path
from behaviour import count_run, wait_until
def nodes():
    return slurmkit.job(os.environ["SLURM_JOB_ID"]).nodes
def srun():
    return sorted(subprocess.getoutput("srun printenv SLURMD_NODENAME").split())
def node_after(seconds):
    time.sleep(seconds)
    return os.environ["SLURMD_NODENAME"]
"""
ONE_LONG_TASK = f"""
def task(number):
    count_run("runs")
    Path("begun").touch()
    if number == 0:
        wait_until(lambda: len(list(Path().glob("other-*"))) == 3)
    return node_after(1)
with slurmkit.Executor(release_nodes=True, linger={LINGER}) as pool:
    long, *short = [pool.submit(task, number) for number in range(24)]
    used = sorted({{future.result() for future in short}})
    idle_since = time.monotonic()
    while len(nodes()) > 1:
        time.sleep(0.5)
    seconds = time.monotonic() - idle_since
    report = dict(used=used, long=long.result(), later=pool.submit(node_after, 0).result())
with slurmkit.Executor(where="allocation") as later_pool:
    report["later pool"] = later_pool.max_workers, *set(later_pool.map(node_after, [0.1] * 4))
report |= dict(runs=count_run("runs") - 1, size=pool.max_workers, nodes=slurmkit.allocation().nodes, srun=srun())
print(json.dumps([seconds, report]))"""


def in_a_job(version, options, program, setup="", beside="", after=""):
    with harness.start(version, "wide", setup) as cluster:
        shutil.copy(behaviour.__file__, cluster.folder)
        script = cluster.write("driver.py", PRELUDE + program)
        body = f'[ "$SLURM_ARRAY_TASK_ID" != 3 ] || exit 0\npython {script} 2>&1\n{after}'
        output, _ = together(
            lambda: cluster.job(f"sbatch {options}", body, timeout=TIMEOUT),
            lambda: cluster.run(beside or "true", user="user2", timeout=TIMEOUT),
        )
        assert not cluster.run("find . -name '*resize*'").stdout
        return output


@pytest.mark.parametrize(("version", "options"), [("24.11", "-N4 -n8 --array=3-4%1"), ("26.05", "-N4 -n8")])
def test_idle_nodes_go_to_another_users_job_while_one_long_task_runs(version, options):
    others = """until [ -e begun ]; do sleep 0.2; done
sbatch -Q -N3 --exclusive -o /dev/null --wrap 'srun sh -c "touch other-\\$SLURMD_NODENAME"'"""
    after = """srun -N1 -n1 printenv SLURMD_NODENAME 2>&1
python -c 'import os, slurmkit; print(*slurmkit.Executor().map(os.getenv, ["SLURMD_NODENAME"] * 4), sep="\\n")'"""
    said, *later = in_a_job(version, options, ONE_LONG_TASK, beside=others, after=after).splitlines()
    seconds, report = json.loads(said)
    print(f"the nodes left after {seconds:.1f} s")
    assert seconds < LINGER + 15 and later == ["n1"] * 5
    assert report == {
        "used": ["n1", "n2", "n3", "n4"],
        "long": "n1",
        "later": "n1",
        "later pool": [2, "n1"],
        "runs": 24,
        "size": 2,
        "nodes": {"n1": 2},
        "srun": ["n1", "n1"],
    }


def test_work_fills_the_first_nodes_and_a_node_with_another_step_stays():
    program = """
waiting = "touch up; until [ -e end ]; do sleep 0.2; done"
own = subprocess.Popen(["srun", "-N1", "-n1", "-wn3", "--gres=none", "sh", "-c", waiting])
wait_until(Path("up").exists)
with slurmkit.Executor(gpus_per_worker=1, release_nodes=True, linger=1) as pool:
    def hold():
        wait_until(Path("end").exists)
        return node_after(0)
    futures = [pool.submit(hold) for _ in range(3)]
    while len(nodes()) == 4:
        time.sleep(0.5)
    Path("end").touch()
    print(*sorted(future.result() for future in futures), "|", *nodes(), own.wait())
with slurmkit.Executor(gpus_per_worker=1) as pool:
    print(*sorted(pool.map(node_after, [1] * 6)))
print(*srun())"""
    output = in_a_job("26.05", "-N4 -c2 --gpus=8", program)
    assert output == "n1 n1 n2 | n1 n2 n3 0\nn1 n1 n2 n2 n3 n3\nn1 n2 n3\n"


@pytest.mark.parametrize(
    ("version", "options", "setup", "cause"),
    [
        ("20.11", "-N2", "", "can crash the controller of Slurm 20.11"),
        ("22.05", "-N2", "", "can crash the controller of Slurm 22.05"),
        ("24.11", "-N2", NO_SHRINKING, "scontrol failed"),
        ("26.05", "-N2 --stepmgr", "echo PrologFlags=contain >>/etc/slurm/slurm.conf", "step manager"),
        ("26.05", "-w n1 : -w n2", "", "heterogeneous"),
    ],
)
def test_a_refusal_is_one_warning_and_the_pool_keeps_its_nodes(version, options, setup, cause):
    program = """
with slurmkit.Executor(release_nodes=True, linger=0.5) as pool:
    pool.submit(time.sleep, 5).result()
    wait_until(lambda: set(pool.map(node_after, [0.5] * 8)) == {"n1", "n2"})
print(*sorted(subprocess.getoutput("sinfo -hN -p batch -t mixed,alloc -o %N").split()), *slurmkit.allocation().nodes)"""
    warning, kept = in_a_job(version, options, program, setup).splitlines()
    assert warning.startswith("release_nodes is off") and cause in warning and kept == "n1 n2 n1 n2"


def test_the_example_and_the_command_end_on_the_batch_host():
    def run(version, body):
        with harness.start(version, "wide") as cluster:
            return cluster.job("sbatch -N4", body, timeout=TIMEOUT)

    line = "until [ $(squeue -h -j $SLURM_JOB_ID -o %N) = n1 ]; do sleep 1; done; echo shrunk"
    assert together(
        lambda: run("26.05", "python examples/long_tail.py"),
        lambda: run("24.11", f"echo '{line}' | slurmkit run --release-nodes --linger 1 --timeout 120 -"),
    ) == ["before: n1 n2 n3 n4\nafter: n1\n", "shrunk\n"]
