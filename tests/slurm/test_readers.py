"""The readers of scontrol, squeue and sacct, on what each release printed in tests/cluster/test_readers.py."""

from datetime import timedelta

import pytest

from slurmkit.pool.placements import worker_jobs
from slurmkit.slurm import sacct, scontrol, squeue
from slurmkit.slurm.commands import installed_release
from tests.cluster.harness import VERSIONS
from tests.slurm import captures

# Job 11 runs on two nodes with one step and one srun that waits, 12 is held, 13 has failed, 14 was requeued, 15 has
# a name that imitates scontrol, 16 and 17 are a heterogeneous job, and 18 is an array of which one task runs.
FORGED = "x\n   UserId=root(0) GroupId=root(0)\n   Priority=1\n\nJobId=11 JobName=y"


def check_scontrol():
    back_end = scontrol.Controller()
    jobs = {job.job_id: job for job in back_end.jobs()}
    states = "RUNNING PENDING FAILED PENDING RUNNING RUNNING RUNNING PENDING RUNNING".split()
    assert {job_id: job.state for job_id, job in jobs.items()} == dict(enumerate(states, start=11))
    assert (jobs[11].nodes, jobs[11].total_cpus, jobs[11].time_limit) == (("n1", "n2"), 4, timedelta(hours=25.5))
    assert [(len(one.slurm_cpu_ids), one.memory_bytes, one.gres) for one in jobs[11].layout.values()] == [
        (2, 2**30, "gpu:1(IDX:0)")
    ] * 2
    assert (jobs[12].reason, jobs[14].restarts, jobs[14].output_path) == ("JobHeldUser", 1, "/job/out 14")
    assert (jobs[15].name, jobs[15].user) == (FORGED, "user1")
    assert (jobs[17].het_job_id, jobs[17].het_job_offset, jobs[19].array_job_id, jobs[19].array_task_id) == (
        16,
        1,
        18,
        0,
    )
    assert back_end.jobs("99999") == []
    batch, running, waiting = back_end.steps(jobs[11], details=True)
    assert (batch.step, running.step, running.nodes, running.cpus, waiting.step) == (
        "batch",
        "0",
        ("n1", "n2"),
        4,
        None,
    )
    assert running.granted.tres["mem"] == 2048 and waiting.srun_host == "n1" and waiting.srun_pid != running.srun_pid
    node = back_end.nodes()[0]
    assert (node.name, node.hostname, node.address, node.states) == ("n1", "n1", "127.0.0.1", {"MIXED"})
    assert (node.cpus, node.cpus_per_core, node.installed_mib) == (64, 2, 257847)
    config = back_end.config()
    assert (config["clustername"], config["clifilterplugins"]) == ("lab", "")


def check_squeue():
    own = squeue.own_jobs("state", "script_path")
    assert [(own[name].state, own[name].array_job_id) for name in ("18_0", "18_1", "18_2")] == [
        ("RUNNING", 18),
        ("PENDING", 18),
        ("PENDING", 18),
    ]
    assert [worker_jobs.has_ended(own[name]) for name in ("11", "12", "13")] == [False, False, True]
    assert own["18_2"].script_path == "/job/sleep.sh"


def check_sacct():
    accounting = sacct.Accounting(installed_release(), sacct.JOB_COLUMNS, sacct.STEP_COLUMNS)
    (requeued,) = accounting.jobs(["14"])
    first = requeued.runs[0]
    assert (first.job_id, first.state, first.nodes, first.directory) == (14, "REQUEUED", ("n3",), "/job")
    assert first.start_time <= first.end_time
    assert [(job.state, job.nodes, job.end_time) for job in accounting.jobs(["11"])] == [
        ("RUNNING", ("n1", "n2"), None)
    ]
    assert [job.job_id for job in accounting.jobs(["18_0"])] == [19]
    assert [job.display_id for job in accounting.jobs(["16"])] == ["16+0", "16+1"]
    (failed,) = accounting.jobs(["13"])
    assert (failed.state, failed.exit_code, failed.user_id, failed.granted.cpus) == ("FAILED", (3, 0), 1000, 2)
    assert [(step.step, step.exit_code) for step in failed.steps] == [("batch", (3, 0))]
    assert accounting.jobs(["15"])[0].name.startswith("x")


def check_details():
    def details(job_id):
        return scontrol.Controller().jobs(job_id, layouts=False, details=True)

    (running,), (held,), (failed,), (forged,) = map(details, ("11", "12", "13", "15"))
    request = running.requested
    assert (request.gres_per_node, request.mib_per_node, request.nodes) == ({"gpu": 1}, 1024, 2)
    assert (held.reason, held.is_held, failed.exit_code, failed.is_held) == ("JobHeldUser", True, (3, 0), False)
    assert (forged.name, forged.user, forged.directory) == (FORGED, "user1", "/job")
    assert [(part.display_id, part.task_ids) for part in details("18")] == [("18_[1-2]", [1, 2]), ("18_0", [0])]
    assert [part.display_id for part in details("16")] == ["16+0", "16+1"]
    queue = {job.job_id: job for job in squeue.jobs(*squeue.COLUMNS)}
    assert (queue[18].display_id, queue[18].array_throttle, queue[17].display_id) == ("18_[1-2]", 1, "16+1")
    assert (queue[15].name, queue[12].priority, queue[13].exit_code) == (FORGED, 0, (3, 0))
    shared = "name user user_id state reason partition submit_time time_limit is_batch directory".split()
    for job in (running, held, failed, forged):
        assert [getattr(job, name) for name in shared] == [getattr(queue[job.job_id], name) for name in shared]
    node = scontrol.Controller().nodes(used_gres=True)[0]
    assert (node.cpus, node.used_mib, node.gres, node.used_gres["gpu"], node.trouble) == (
        64,
        1024,
        {"gpu": 2},
        1,
        set(),
    )


CHECKS = (check_scontrol, check_squeue, check_sacct, check_details)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("version", VERSIONS)
def test_what_was_printed_is_read_right(monkeypatch, version, check):
    printed = captures.load(version, "commands")
    captures.answer_commands(monkeypatch, printed.__getitem__)
    check()
