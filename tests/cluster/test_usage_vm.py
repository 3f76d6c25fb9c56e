"""Jobs of known size on a real kernel: the plugin's report, `usage` in a trap, from the nodes, and from slurmdbd."""

from types import SimpleNamespace

import pytest

from slurmkit.notation.sizes import MIB, parse_slurm_memory
from tests.cluster import monitoring, sized_jobs
from tests.cluster.sized_jobs import (
    JOBS,
    TRAP,
    SizedJob,
    output_of,
    peak_mib,
    plugins_report,
    submit,
    traps_report,
    usage_of,
    wait_for_ends,
)

pytestmark = pytest.mark.cluster
slow = pytest.mark.vm(quick=False)
SITES = [
    pytest.param(("26.05", "cgroup2", False), marks=pytest.mark.vm(quick=True), id="26.05"),
    pytest.param(("24.11", "cgroup2", True), marks=slow, id="24.11-v2"),
    pytest.param(("24.11", "cgroup1", True), marks=slow, id="24.11-v1"),
    pytest.param(("22.05", "cgroup1", False), marks=slow, id="22.05"),
    pytest.param(("20.11", "cgroup1", False), marks=slow, id="20.11"),
]
COMPLETED = {name: job for name, job in JOBS.items() if job.state == "COMPLETED"}
# What the emulator takes to launch and end a job or an srun, which a real node does in milliseconds.
LAUNCH_SECONDS = 10
# The CPU time that it takes to start slurmkit in a trap, which the job's cgroup counts.
TRAP_SECONDS = 5


def run_round(cluster, jobs, first_line="", suggestions=None):
    ids = submit(cluster, jobs, first_line, suggestions)
    ends = wait_for_ends(cluster)
    assert {name: ends[job_id][0] for name, job_id in ids.items()} == {name: job.state for name, job in jobs.items()}
    return {name: SimpleNamespace(id=job_id, seconds=ends[job_id][1]) for name, job_id in ids.items()}


@pytest.fixture(scope="module", params=SITES)
def cluster(request):
    version, kind, has_accounting = request.param
    with sized_jobs.start_vm(version, kind, accounting=has_accounting) as cluster:
        cluster.has_accounting = has_accounting
        yield cluster


@pytest.fixture(scope="module")
def plain(cluster):
    return run_round(cluster, JOBS)


@pytest.fixture(scope="module")
def trapped(cluster):
    return run_round(cluster, JOBS, TRAP)


def assert_is_right(report, name, ran, *, nodes_seen=None):
    job = JOBS[name]
    assert peak_mib(report) == pytest.approx(job.mib, rel=0.1)
    assert report["elapsed_seconds"] == pytest.approx(ran.seconds, rel=0.1, abs=LAUNCH_SECONDS)
    if job.cpu_seconds:
        burnt = job.cpu_seconds * (nodes_seen / job.nodes if nodes_seen else 1)
        overhead = LAUNCH_SECONDS * ("srun" in job.body) + TRAP_SECONDS * (report.get("source") == "cgroup")
        assert 0.9 * burnt <= report["cpu_seconds"] <= 1.1 * burnt + overhead


def assert_is_safe(suggest, name):
    job = JOBS[name]
    if job.state == "OUT_OF_MEMORY":
        assert suggest == {"mem": "400M"}
    elif job.state == "TIMEOUT":
        assert suggest == {"time": "0:05:00"}
    else:
        assert suggest["time"] == "0:05:00"
        assert parse_slurm_memory(suggest.get("mem", "1G")) >= 1.2 * job.mib * MIB


@pytest.mark.parametrize("name", JOBS)
def test_the_plugins_report(cluster, plain, name):
    report, text = plugins_report(cluster, plain[name].id), output_of(cluster, plain[name].id)
    assert_is_right(report, name, plain[name], nodes_seen=1)
    if name == "out of time" and cluster.version < "23.02":
        assert not report["suggest"] and "failed or was stopped" in text
        return
    assert_is_safe(report["suggest"], name)
    if name == "two nodes":
        assert list(report["suggest"]) == ["time"] and "on the first of its 2 nodes" in text
    elif name in COMPLETED:
        assert report["suggest"]["mem"] == "600M"
        assert report["suggest"].get("cpus-per-task") == ("1" if name == "one task" else None)
    assert name != "a large file read" or "of page cache" in text


@slow
@pytest.mark.parametrize("name", JOBS)
def test_a_trap(cluster, trapped, name):
    report, seconds = traps_report(cluster, trapped[name].id), trapped[name].seconds
    assert report["source"] == "cgroup"
    if name == "two nodes":  # its srun has ended, and the second node's counters with it
        assert peak_mib(report) == pytest.approx(JOBS[name].mib, rel=0.1) and report["cpu_seconds"] is None
    else:
        # The job's time includes that of the trap, which is long in the emulator.
        assert 0.5 * seconds < report["elapsed_seconds"] <= seconds + 30
        assert_is_right(report, name, SimpleNamespace(seconds=report["elapsed_seconds"]))
    assert_is_safe(report["suggest"], name)


@slow
@pytest.mark.parametrize("name", JOBS)
def test_accounting(cluster, plain, name):
    if not cluster.has_accounting:
        pytest.skip("this site has no slurmdbd")
    report = usage_of(cluster, plain[name].id)
    assert report["source"] == "accounting" and report["state"] == JOBS[name].state
    assert_is_safe(report["suggest"], name)
    if name == "a large file read":
        assert peak_mib(report) >= 0.9 * JOBS[name].mib and "page cache" in report["measured"]["memory"]
    elif name != "killed for memory":  # that one is dead before the first sample
        assert_is_right(report, name, plain[name])


@slow
def test_what_completed_completes_as_it_was_advised(cluster, plain, trapped):
    advice = [
        {name: plugins_report(cluster, plain[name].id)["suggest"] for name in COMPLETED},
        {name: traps_report(cluster, trapped[name].id)["suggest"] for name in COMPLETED},
    ]
    if cluster.has_accounting:
        advice.append({name: usage_of(cluster, plain[name].id)["suggest"] for name in COMPLETED})
    for suggestions in advice:
        assert sum("mem" in suggestion for suggestion in suggestions.values()) >= 2
        run_round(cluster, COMPLETED, suggestions=suggestions)


@slow
def test_steps_that_divide_memory_by_the_cpu_keep_their_shares(cluster):
    body = "for _ in 1 2; do srun --exact -n1 -c$SLURM_CPUS_PER_TASK known_size 250 0 40 & done; wait -n && wait -n"
    jobs = {"halves": SizedJob("-N1 -n2 -c4 --mem-per-cpu=100 -t30", f"{TRAP}\n{body}", 500)}
    job_id = run_round(cluster, jobs)["halves"].id
    trap, plugin = traps_report(cluster, job_id)["suggest"], plugins_report(cluster, job_id)["suggest"]
    assert trap == {"cpus-per-task": "1", "mem-per-cpu": "400M", "time": "0:05:00"}
    # The plugin sees the launch as a burst, so it may keep more of the CPUs.
    assert plugin in (trap, {"cpus-per-task": "2", "mem-per-cpu": "200M", "time": "0:05:00"}, {"time": "0:05:00"})
    for suggest in (trap, plugin):
        run_round(cluster, jobs, suggestions={"halves": suggest})


@slow
def test_a_running_job_from_another_machine(cluster):
    body = "srun sh -c 'exec known_size $((200 + 100 * SLURM_NODEID)) 0 900'"
    job_id = monitoring.submit(cluster, "-N2 --ntasks-per-node=2 --mem=1000 -t30", body)
    monitoring.wait_for_processes(cluster, "known_size", 4)
    monitoring.until(lambda: not cluster.run("pgrep -r R,D -x known_size", check=False).stdout)
    try:
        report = monitoring.report(cluster, f"afar user1 slurmkit usage {job_id}", user="root")
    finally:
        cluster.run(f"scancel {job_id}")
    assert (report["source"], report["cpus"], report["memory_bytes"]) == ("nodes", 4, 1000 * MIB)
    assert [peak_mib(node) for node in report["by_node"]] == pytest.approx([400, 600], rel=0.1)
    assert peak_mib(report) == pytest.approx(600, rel=0.1) and report["cpu_seconds"] > 0 and not report["suggest"]


@slow
def test_a_job_sees_its_own_gpu_where_devices_are_confined(cluster):
    cluster.write("gpus", "0 11 100 0 0\n1 77 200 0 0\n")
    first = monitoring.submit(cluster, "-w n1 --gres=gpu:1 --mem=100", "sleep 900")
    try:
        printed = cluster.job("sbatch -w n1 --gres=gpu:1 --mem=300", f"slurmkit usage; scancel {first}", timeout=300)
    finally:
        (cluster.folder / "gpus").unlink()
    assert "77%" in printed and "11%" not in printed
