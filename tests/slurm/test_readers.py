"""The readers of scontrol, squeue and sacct, on what each release printed in tests/cluster/test_readers.py."""

from datetime import timedelta

import pytest

from slurmkit.pool.placements import worker_jobs
from slurmkit.slurm import capacity, sacct, scontrol, squeue
from slurmkit.slurm.commands import installed_release
from slurmkit.slurm.records import Node, parse_exit_code
from tests.cluster.harness import VERSIONS
from tests.slurm import captures

# Job 11 runs on two nodes with one step and one srun that waits, 12 is held, 13 has failed, 14 was requeued, 15 has
# a name that imitates scontrol, 16 and 17 are a heterogeneous job, and 18 is an array of which one task runs.
FORGED = "x\n   UserId=root(0) GroupId=root(0)\n   Priority=1\n\nJobId=11 JobName=y"


def check_scontrol():
    back_end = scontrol.CommandBackEnd()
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
    batch, running, waiting = back_end.steps(jobs[11])
    assert (batch.step, running.step, running.nodes, running.cpus, waiting.step) == (
        "batch",
        "0",
        ("n1", "n2"),
        4,
        None,
    )
    assert "mem=2G" in running.tres["TRES"] and waiting.srun_host == "n1" and waiting.srun_pid != running.srun_pid
    assert back_end.nodes()[0] == Node("n1", "n1", "127.0.0.1", frozenset({"MIXED"}), 64, 2, 257847 * 2**20)
    config = scontrol.running_config()
    assert (config["clustername"], config["clifilterplugins"]) == ("lab", "")


def check_squeue():
    own = squeue.own_jobs()
    assert [(own[name].state, own[name].array_job_id) for name in ("18_0", "18_1", "18_2")] == [
        ("RUNNING", "18"),
        ("PENDING", "18"),
        ("PENDING", "18"),
    ]
    assert [worker_jobs.has_ended(own[name]) for name in ("11", "12", "13")] == [False, False, True]
    assert own["18_2"].script == "/job/sleep.sh" and squeue.identities()[15].name == FORGED


def check_sacct():
    release = installed_release()
    first, *_ = sacct.records_of("14", release)
    assert (first.job_id, first.state, first.nodes, first.work_dir) == (14, "REQUEUED", ["n3"], "/job")
    assert first.start <= first.end
    assert [(record.state, record.nodes, record.end) for record in sacct.records_of("11", release)] == [
        ("RUNNING", ["n1", "n2"], None)
    ]
    assert [record.job_id for record in sacct.records_of("18_0", release)] == [19]
    (failed,) = sacct.records_of("13", release)
    assert (failed.state, failed.exit_code, failed.user_id, failed.tres["cpu"]) == ("FAILED", (3, 0), 1000, 2)
    assert [(step.step, step.exit_code) for step in failed.steps] == [("batch", (3, 0))]
    assert sacct.records_of("15", release)[0].job_name.startswith("x")


def check_details():
    back_end = scontrol.CommandBackEnd(local=True)
    (running,), (held,), (failed,), (forged,) = map(back_end.job_details, ("11", "12", "13", "15"))
    assert (running.request.gres_per_node, running.request.mib_per_node, running.request.nodes) == ({"gpu": 1}, 1024, 2)
    assert (held.reason, held.is_held, failed.exit_code("ExitCode"), failed.is_held) == (
        "JobHeldUser",
        True,
        (3, 0),
        False,
    )
    assert (forged.job.name, forged.job.user, forged.fields["WorkDir"]) == (FORGED, "user1", "/job")
    assert [(part.name, part.task_ids) for part in back_end.job_details("18")] == [("18_[1-2]", [1, 2]), ("18_0", [0])]
    assert [part.name for part in back_end.job_details("16")] == ["16+0", "16+1"]
    queue = {job.job_id: job for job in squeue.queue("all", *squeue.QueuedJob._fields[1:])}
    assert (queue["18"].name, queue["15"].job_name, queue["12"].priority) == ("18_[1-2%1]", FORGED, "0")
    assert parse_exit_code(queue["13"].exit_code) == (3, 0)
    node = capacity.nodes()["n1"]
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
