"""Following the advice never makes things worse, on real cgroups and with each of accounting's samplers."""

import re

import pytest

from slurmkit.model.advice import UNSEEN_FILES
from tests.cluster import advised_jobs, monitoring
from tests.cluster.advised_jobs import SITES, SOURCES, savings
from tests.cluster.sized_jobs import SizedJob, output_of, plugins_report, submit, traps_report, usage_of, wait_for_ends

pytestmark = [pytest.mark.cluster, pytest.mark.vm(quick=False)]
JOBS = advised_jobs.generated()
RAN_OUT = {name for name, job in JOBS.items() if job.state != "COMPLETED"}
CRASHED = {"crashed srun", "crashed command"}


@pytest.fixture(scope="module", params=SITES, ids=lambda site: "-".join(site[:3]))
def cluster(request):
    with advised_jobs.start(*request.param[:3]) as cluster:
        cluster.sampler, cluster.keeps_peak = request.param[2:]
        yield cluster


@pytest.fixture(scope="module")
def followed(cluster):
    followed = advised_jobs.follow(cluster, JOBS, with_trap=cluster.keeps_peak)
    for source, states in followed.again.items():  # for docs/figures.md
        print(source, len(states), "jobs; saved {:.0%} of memory and {:.0%} of time".format(*savings(followed, source)))
    assert {name for name, state in followed.first.items() if state != "COMPLETED"} == RAN_OUT
    return followed


@pytest.fixture
def source(request, followed):
    if request.param not in followed.advice:
        pytest.skip("traps are tried at one site of each kind of cgroup")
    return request.param


@pytest.mark.parametrize("source", SOURCES, indirect=True)
def test_every_job_completes_with_its_advice(cluster, followed, source):
    assert set(followed.again[source].values()) == {"COMPLETED"}, followed.advice[source]
    # Before 23.02 the plugin does not know the limit. A trap is missing if the kernel killed the script.
    is_told = RAN_OUT - ({"out of time"} if source == "plugin" and cluster.version < "23.02" else set())
    assert is_told & set(followed.advice[source]) <= set(followed.again[source])


@pytest.mark.parametrize("source", SOURCES[:3], indirect=True)
def test_a_crash_behind_exit_0_lowers_nothing(followed, source):
    assert {name: followed.advice[source][name] for name in CRASHED} == {name: {} for name in CRASHED}


@pytest.mark.parametrize("source", SOURCES[:3], indirect=True)
def test_the_advice_saves_time_and_the_memory_that_was_measured(cluster, followed, source):
    memory, _ = savings(followed, source)
    assert memory >= 0.4 if source != "accounting" or cluster.keeps_peak else memory == 0
    # How much time it saves depends on the emulator's speed.
    assert all("time" in followed.advice[source][name] for name in set(JOBS) - RAN_OUT - CRASHED)


def test_only_cgroup_v2_records_no_virtual_size(cluster, followed):
    """That is how `usage` knows cgroup v1, whose kernel always keeps a peak."""
    if cluster.sampler != "linux" and cluster.version > "23.11":
        recorded = cluster.run("sacct -n -P -o TRESUsageInMax").stdout
        assert bool(re.search(",vmem=[1-9]", recorded)) == (cluster.kind == "cgroup1")


def test_the_plugin_sees_a_frozen_job_and_a_hung_one(cluster):
    hung = monitoring.submit(cluster, "-o %j.out --mem=100 -t1", "sleep 900")
    frozen = monitoring.submit(cluster, "-o %j.out --mem=100 -t5", "until [ -e thawed ]; do sleep 2; done")
    monitoring.wait_for_processes(cluster, "sleep", 2)
    cluster.run(f"sleep 5; scontrol suspend {frozen}; sleep 40; scontrol resume {frozen}; touch thawed", user="root")
    ends = wait_for_ends(cluster)
    assert plugins_report(cluster, frozen)["elapsed_seconds"] == pytest.approx(ends[frozen][1], abs=10)
    assert ends[hung][0] == "TIMEOUT" and plugins_report(cluster, hung)["suggest"] == {}, output_of(cluster, hung)
    assert cluster.version < "23.02" or "next to no CPU" in output_of(cluster, hung)


def test_a_file_that_the_node_had_cached_counts_only_in_the_plugin_and_usage_says_so(cluster):
    """Once the cache is gone, a job that only maps the file reads it again, and one that locks it is killed."""
    if (cluster.kind, cluster.keeps_peak) != ("cgroup2", True):
        pytest.skip("it is tried at one site where accounting lowers memory")
    cluster.run("truncate -s 300M cached")
    holder = monitoring.submit(cluster, "-o %j.out --mem=700 -t30", "known_size 300 0 900 cached")
    # The kernel's count of a process's pages lags by a few.
    monitoring.until(lambda: int(cluster.run("ps -o rss= -C known_size || echo 0").stdout) > 295 << 10)
    bodies = {"locks": "known_size 300 0 32 cached", "maps": "known_size 300 0 32 cached read"}
    jobs = {name: SizedJob("--mem=700 -t30", body, 300) for name, body in bodies.items()}
    ids = submit(cluster, jobs, advised_jobs.TRAP)
    monitoring.until(lambda: cluster.run("sleep 4; squeue -h -o %A").stdout.split() == [str(holder)], 400)
    cluster.run(f"scancel {holder}")
    wait_for_ends(cluster)
    reports = [report for one in ids.values() for report in (usage_of(cluster, one), traps_report(cluster, one))]
    assert all(report["suggest"]["mem"] in ("100M", "200M") and UNSEEN_FILES in report["notes"] for report in reports)
    trials = {
        ("maps", "100M"): "COMPLETED",
        ("locks", "100M"): "OUT_OF_MEMORY",
        ("locks", "400M"): "COMPLETED",
        ("locks", plugins_report(cluster, ids["locks"])["suggest"]["mem"]): "COMPLETED",
    }
    cold = {name: f"truncate -s 300M $$.dat; {body.replace('32 cached', '0 $$.dat')}" for name, body in bodies.items()}
    ids = submit(cluster, {f"{name} {mem}": SizedJob(f"--mem={mem} -t5", cold[name], 300) for name, mem in trials})
    ends = wait_for_ends(cluster)
    assert [ends[one][0] for one in ids.values()] == list(trials.values())
