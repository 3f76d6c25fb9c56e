"""slurmkit steps on sruns that really wait. Each piece of advice is then taken, and must work."""

import pytest

from tests.cluster import harness, monitoring
from tests.cluster.monitoring import report, submit

pytestmark = [pytest.mark.cluster, pytest.mark.releases("20.11", "26.05")]

STARTED = "until squeue -hs -j $SLURM_JOB_ID | grep -q sleep; do sleep 0.2; done"
# The job, the step that runs, the step that waits, and what it is short of.
HANGS = {
    "cpus": ("-n2 --mem=1G", "--mem=100M", "--mem=100M", ["cpus"]),
    "memory": ("-n4 --mem=1G", "--exact -n2", "--exact -n 2", ["memory"]),
    "gpus": ("-n4 --mem=1G --gres=gpu:1", "--exact -n2 --mem=100M", "--exact -n2 --mem 100", ["gpus"]),
    "optional-value": ("-n2 --mem=1G", "--mem=100M", "--compress -n 2 --mem=100M", ["cpus"]),
    "one-node": ("-w n[1-2] -N2 -n4 --ntasks-per-node=2", "-N1 -n2 -w n2 --mem=0", "-lN1 -n2 -wn2 --mem=0", ["cpus"]),
}


@pytest.fixture(scope="module", params=harness.VERSIONS)
def lab(request):
    with monitoring.start(request.param) as cluster:
        yield cluster


@pytest.fixture
def cluster(lab):
    yield lab
    monitoring.clear(lab)


def two_steps(cluster, job, first, second):
    return submit(cluster, job, f"srun {first} sleep 900 &\n{STARTED}\nsrun {second} sleep 901")


def test_the_cause_is_named_and_its_flags_free_the_step(cluster):
    hung = {name: two_steps(cluster, *hang[:3]) for name, hang in HANGS.items()}
    for name, (job, first, second, short_of) in HANGS.items():
        monitoring.wait_for_steps(cluster, hung[name], running=1, waiting=1)
        (waiting,) = report(cluster, f"slurmkit steps {hung[name]}")["waiting"]
        assert (name, waiting["short_of"], waiting["held_by"]) == (name, short_of, ["0"])
        cluster.run(f"scancel {hung[name]}")
        freed = two_steps(cluster, job, first, " ".join([second, *waiting["flags"]]))
        monitoring.wait_for_steps(cluster, freed, running=2)
        cluster.run(f"scancel {freed}" * (name != "one-node"))
    steps = report(cluster, f"slurmkit steps {freed}")
    assert (steps["status"], steps["waiting"]) == (0, [])
    assert [(step["step"], step["overlap"]) for step in steps["steps"]] == [("batch", None), ("0", False), ("1", True)]


def test_two_servers_in_a_job_of_one_gpu(cluster):
    job_id = monitoring.hang_two_servers(cluster)
    monitoring.assert_explains_two_servers(cluster, report(cluster, f"slurmkit steps {job_id}"))
    # From another machine, the owner reads the sruns through a step. Nobody else can.
    monitoring.assert_explains_two_servers(cluster, report(cluster, f"afar user1 slurmkit steps {job_id}", "root"))
    (unknown,) = report(cluster, f"afar user2 slurmkit steps {job_id}", "root")["waiting"]
    assert unknown["cause"].startswith("unknown") and unknown["srun_pid"] and not unknown["flags"]

    printed = cluster.run(f"SLURM_JOB_ID={job_id} slurmkit steps", check=False).stdout
    assert f"{job_id}.0" in printed and "GPUs that it needs" in printed and f"PID {unknown['srun_pid']} on" in printed
    assert printed.split("\n")[0].split() == "STEP NAME NODES TASKS CPUS MEMORY GPUS OVERLAP SRUN".split()

    (waiting,) = report(cluster, f"slurmkit steps {job_id}")["waiting"]
    unset = "env -u SLURM_GPUS_PER_NODE -u SLURM_CPUS_PER_GPU -u SLURM_MEM_PER_GPU" * ("variables" in waiting["fix"])
    helper = " ".join([unset, *waiting["command"][:-2], *waiting["flags"]])
    freed = submit(cluster, monitoring.ONE_GPU, f"srun sleep 900 &\n{STARTED}\n{helper} sleep 901")
    monitoring.wait_for_steps(cluster, freed, running=2)
