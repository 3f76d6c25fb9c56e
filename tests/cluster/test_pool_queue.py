"""What the pool makes of the controller's refusals and reasons, and that it keeps to its own cluster."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster import harness
from tests.cluster.test_pool import TIMEOUT

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11")]
SETUP = """cat >>/etc/slurm/slurm.conf <<CONF
PartitionName=long Nodes=n2 MaxTime=60
PartitionName=short Nodes=n1 MaxTime=5
PartitionName=brief Nodes=n1 MaxTime=10
PartitionName=down Nodes=n3 State=DOWN
PartitionName=small Nodes=n3 MaxMemPerNode=50
CONF"""
LIMITS = """set -e
sacctmgr -i add account lab
sacctmgr -i add user user1 account=lab
sacctmgr -i add qos cpus MaxTRESPerAccount=cpu=2 Flags=DenyOnLimit
sacctmgr -i add qos jobs MaxSubmitJobsPerAccount=1
sacctmgr -i modify user user1 set qos=normal,cpus,jobs
printf '%s\\n' AccountingStorageEnforce=limits,qos 'PartitionName=theirs Nodes=n3 DenyAccounts=lab' \\
  >>/etc/slurm/slurm.conf
scontrol shutdown slurmctld
while pgrep -x slurmctld >/dev/null; do sleep 0.2; done
slurmctld
until [[ $(sinfo -h -p batch -o '%t %D') == 'idle 4' ]]; do sleep 0.5; done
"""
# The lab has no other cluster, so every command that heeds this fails.
ELSEWHERE = "SLURM_CLUSTERS=other SBATCH_CLUSTERS=other"
FILL_LONG = "sbatch -Q -J filler -p long -t 20 --exclusive -o /dev/null --wrap 'sleep 900'"
PRELUDE = """import json, os, subprocess, time, slurmkit
from pathlib import Path
from slurmkit.errors import SlurmCommandError
from slurmkit.pool.placements import worker_jobs
from slurmkit.slurm import squeue
def submit(*options):
    options = ["-N1", "--mem=100", "-t30", *options]
    try:
        return worker_jobs.submit(Path("/job/idle.sh"), 2, Path("/tmp"), options, os.environ, "/tmp") + "_1"
    except SlurmCommandError as error:
        return worker_jobs.classify_refusal(error, 1)
"""


def start(version):
    return harness.start(version, "wide", SETUP + "\nprintf '#!/bin/sh\\nsleep 900\\n' >idle.sh")


@pytest.fixture(scope="module", params=harness.VERSIONS)
def cluster(request):
    with start(request.param) as cluster:
        yield cluster


@pytest.fixture
def emptied(cluster):
    yield cluster
    cluster.run("scancel -u $USER; while [[ $(squeue -h --me) ]]; do sleep 0.2; done", timeout=30)


def python(cluster, program, before="", **options):
    return cluster.run(f"{before} python - <<'END'\n{PRELUDE}{program}\nEND", timeout=TIMEOUT, **options).stdout


def stuck_among(cluster, partitions):
    """Those in which a job counts as stuck at any of six looks after all have a reason, which comes and goes."""
    program = f"""jobs = {{submit("-p", name): name for name in {partitions}}}
stuck, unexplained = set(), set(jobs)
while unexplained:
    unexplained -= {{job for job, entry in squeue.own_jobs().items() if entry.reason != "None"}}
    time.sleep(0.2)
for _ in range(6):
    time.sleep(0.5)
    stuck |= {{jobs[job] for job in jobs if worker_jobs.is_stuck(worker_jobs.read_queue([job])[job])}}
print(json.dumps(sorted(stuck)))"""
    return json.loads(python(cluster, program, ELSEWHERE))


def test_a_job_is_stuck_only_if_it_fits_none_of_its_partitions(emptied):
    emptied.run(FILL_LONG)
    stuck = ["short", "short,brief", "small"]
    assert stuck_among(emptied, [*stuck, "long,short", "short,long", "small,long", "down", "down,short"]) == stuck


def test_a_missing_munged_is_no_refusal(cluster):
    cluster.run("mv /run/munge /run/munge.away", user="root")
    try:
        assert python(cluster, "print(submit())") == "unanswered\n"
    finally:
        cluster.run("mv /run/munge.away /run/munge", user="root")


def test_jobs_and_nodes_are_found_on_our_own_cluster(emptied):
    program = """from slurmkit.slurm import controller, sbatch
job = submit("--hold")
sbatch.cancel(worker_jobs.running_script(Path("/job/idle.sh")))
print(worker_jobs.running_script(Path("/job/idle.sh")), job[-2:])
print(len(controller.connect().nodes()))"""
    assert python(emptied, program, ELSEWHERE) == "[] _1\n4\n"
    assert not emptied.run("squeue -h --me").stdout


def test_a_pool_says_why_it_waits_for_a_partition_that_is_down(emptied):
    program = """import logging, queue
from logging.handlers import QueueHandler
from slurmkit.pool.placements import job_set
job_set.SILENT_WAIT_SECONDS, warnings = 1, queue.Queue()
logging.getLogger("slurmkit").addHandler(QueueHandler(warnings))
with slurmkit.Executor(1, where="jobs", sbatch=["--partition=down"]) as pool:
    future = pool.submit(int)
    print(warnings.get(timeout=120).getMessage(), future.cancel())"""
    assert re.search(r"Slurm's reason is PartitionDown.*slurmkit why \d+.* True$", python(emptied, program))


def test_pools_wait_for_the_partition_that_fits_and_leave_nothing_behind(emptied):
    waits = """read_queue, polls = worker_jobs.read_queue, []
worker_jobs.read_queue = lambda names: polls.append(read_queue(names)) or polls[-1]
with slurmkit.Executor(1, where="jobs", sbatch=["--partition=long,short", "--time=30"]) as pool:
    future = pool.submit(os.getenv, "SLURM_JOB_PARTITION")
    while len(polls) < 3 and not future.done():
        time.sleep(0.2)
    subprocess.run(["env", "-u", "SLURM_CLUSTERS", "scancel", "--name=filler"])
    print(future.result())"""
    gives_up = """with slurmkit.Executor(1, where="jobs", sbatch=["--partition=brief,short", "--time=30"]) as pool:
    print(pool.submit(int).exception())"""
    is_killed = """pool = slurmkit.Executor(1, where="jobs", sbatch=["--hold", "--job-name=held"])
pool.submit(int)
while not subprocess.getoutput("env -u SLURM_CLUSTERS squeue -h --name=held"):
    time.sleep(0.2)
print("submitted", flush=True)
os.kill(os.getpid(), 9)"""
    emptied.run(FILL_LONG)
    with ThreadPoolExecutor(3) as threads:
        waited, gave_up, killed = threads.map(
            lambda program: python(emptied, program, ELSEWHERE, check=False), (waits, gives_up, is_killed)
        )
    assert (waited, killed) == ("long\n", "submitted\n") and "will never start" in gave_up
    emptied.run("while [[ $(squeue -h --me) ]]; do sleep 0.2; done", timeout=30)


@pytest.mark.parametrize("version", ["20.11", "24.11"])  # which word a denied account's reason differently
def test_an_accounts_limits(version):
    with start(version) as cluster:
        cluster.run(harness.ACCOUNTING, user="root")
        cluster.run(LIMITS, user="root")
        assert python(cluster, 'print(submit("--qos=cpus", "-c4"), submit("--qos=jobs"))') == "wrong limit\n"
        cluster.run(FILL_LONG)
        assert stuck_among(cluster, ["theirs", "theirs,long", "short,brief"]) == ["short,brief", "theirs"]
