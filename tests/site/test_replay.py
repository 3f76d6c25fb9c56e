"""Rebuilding past jobs and counting, with no cluster. tests/cluster/test_replay.py does it on real slurmdbd."""

from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.twenty_rules import TWENTY_RULES
from slurmkit.model.job import Job, parse_display_id
from slurmkit.model.resources import Partition
from slurmkit.model.shape import Shape
from slurmkit.notation.releases import NEWEST
from slurmkit.notation.sizes import MIB
from slurmkit.site.cli_filter.render import render
from slurmkit.site.config.settings import parse_settings
from slurmkit.site.replay.history import History, PastJob
from slurmkit.site.replay.rebuild import ClusterDefaults, submissions_of
from slurmkit.site.replay.report import Tally
from slurmkit.site.replay.run import Replayer, tallies
from slurmkit.slurm import sacct, squeue
from slurmkit.slurm.scontrol_resources import parse_partitions

DEFAULTS = ClusterDefaults("batch", {"batch": Partition("batch", True, timedelta(days=1))}, 100, records_gpus=True)
WRAPPED = "#!/bin/sh\n# This script was created by sbatch --wrap.\n\n"


def record(nodes=1, cpus=1, memory_bytes=100 * MIB, gpus=0, gpu_types=(), **fields):
    tres = {"node": nodes, "cpu": cpus, "mem": memory_bytes // MIB, "gres/gpu": gpus}
    requested = Shape.of_tres(tres | {f"gres/gpu:{name}": gpus for name in gpu_types})
    job = Job(7, "job.sh", "ann", partition="batch", time_limit=timedelta(days=1), qos="normal", directory="/w")
    return job.changed(requested=requested, **fields)


def replayer_of(settings):
    return Replayer(settings, NEWEST, render(settings, NEWEST).encode(), DEFAULTS)


def verdict(when, script=None, keys="", **fields):
    """What a rule with this condition makes of the job."""
    settings = parse_settings(
        f"default_partition = 'batch'\n[[rules]]\nname = 'r'\nwhen = '''{when} '''\nwarn = 'x'\n{keys}"
    )
    report = replayer_of(settings).tally([PastJob([record(**fields)], script=script)]).finish()
    return sorted(report.rules[0].unknown) or bool(report.rules[0].warned)


@pytest.mark.parametrize(
    ("when", "fields", "expected"),
    [
        ('given("time") or given("mem") or given("partition")', {}, False),
        (
            "time_minutes == 5 and memory_gb == 2",
            {"time_limit": timedelta(minutes=5), "memory_bytes": 2048 * MIB},
            True,
        ),
        ('given("mem-per-cpu")', {"memory_bytes": 2048 * MIB}, ["--mem-per-cpu"]),
        ("cpus_per_node == 8", {"cpus": 8}, True),
        ("tasks == 8", {"cpus": 8}, ["tasks"]),
        ("tasks == 2", {"cpus": 8, "submit_line": "sbatch -c4 job.sh"}, True),
        ("gpus == 4 and gpus_per_node == 2", {"nodes": 2, "cpus": 2, "gpus": 4}, ["gpus_per_node"]),
        ('gpu_type == "a100"', {"gpus": 1, "gpu_types": ("a100",)}, True),
        ("interactive", {}, ["command", "interactive"]),
        ("interactive", {"is_batch": True}, False),
        ('given("reboot")', {"submit_line": "sbatch job.sh"}, ["--reboot"]),
        ('given("reboot")', {"submit_line": "sbatch job.sh", "script": "#!/bin/sh"}, False),
        ("gpus == 0", {"submit_line": "sbatch --wrap true", "gpus": 1}, False),
        (
            "nodes == 2",
            {"submit_line": "sbatch job.sh", "script": "#!/bin/sh\n#PBS -l nodes=2", "nodes": 2, "cpus": 2},
            True,
        ),
        ("nodes == 2", {"submit_line": "sbatch --wrap mpirun -N 2 a"}, False),
        ("nodes == 2", {"submit_line": "sbatch --wrap a -t 1 -N 2", "script": f"{WRAPPED}a -t 1\n\n"}, True),
        ('partition == "b"', {"submit_line": "srun -J x -p a -p b x", "name": "x -p a"}, True),
        ('partition == "b"', {"submit_line": "srun --comment a job -p b job.sh", "partition": "b"}, True),
    ],
)
def test_what_can_be_told_of_a_past_job(when, fields, expected):
    assert verdict(when, **fields) == expected


def test_a_rule_for_one_command_is_left_open_if_the_command_is_not_recorded():
    assert verdict("true", keys="command = 'sbatch'") == ["command"]


WORDS = [
    "sbatch",
    "srun",
    "--wrap",
    "--wrap=",
    "-J",
    "--comment",
    "-D",
    "x",
    ":",
    "--",
    "",
    "-n",
    "0",
    "--mem",
    "\n",
    "é",
    "\\1",
]
lines = st.lists(st.sampled_from(WORDS), max_size=7).map(" ".join)


@given(st.sampled_from(["sbatch ", "srun ", "salloc ", ""]), lines, lines, st.none() | lines.map(WRAPPED.__add__))
def test_any_submit_line_gives_a_submission(command, line, name, script):
    job = PastJob([record(submit_line=command + line, name=name)], script=script)
    assert all(one.user.name == "ann" for one in submissions_of(job, DEFAULTS, NEWEST))
    assert verdict('user == "ann"', script, submit_line=command + line, name=name) is True


cells = st.text("0123456789:,=-+_[]GMN/agpures(l) \n", max_size=12)


@given(st.lists(cells, min_size=10, max_size=23))
def test_any_cells_give_a_request(row):
    for request in (sacct.JOB_COLUMNS["requested"].parse(tuple(row[:2])), squeue.COLUMNS["requested"].parse(row[:10])):
        assert request.nodes >= 1 and request.cpus >= 1 and request.gpus >= 0
    assert all(one.name == "p" for one in parse_partitions(f"PartitionName=p {' MaxTime='.join(row)}"))


def heading(job_id):
    return f"Batch Script for {job_id}\n{'-' * 80}\n"


def test_stored_scripts_go_by_the_whole_jobs_id_and_cannot_be_faked():
    printed = f"{heading('3_1')}#!a{heading('4+0')}#!b\n{heading('4+1')}#!rest\n{heading(5)}NONE\n"
    printed += f"{heading(6)}#!c\n{heading(7)}#!fake\n{heading(7)}#!real"
    assert sacct.parse_scripts(printed) == {3: "#!a", 4: "#!b\n", 6: "#!c\n"}


def test_each_job_comes_once_and_a_long_history_takes_few_queries(monkeypatch):
    now, asked = datetime.now(), []

    # One that runs all the time, and an array with a task in each window.
    def last_runs_between(self, start, end):
        asked.append((start, end))
        return [record(submit_time=now, **parse_display_id(name)) for name in ("7", f"8_{len(asked)}")]

    monkeypatch.setattr(sacct.Accounting, "last_runs_between", last_runs_between)
    history = History(now - timedelta(days=3650), NEWEST, None, controller_answers=False)
    jobs = list(history.jobs())
    assert [(job.job_id, len(job.array_tasks)) for job in jobs] == [(7, 0), (8, len(asked))] and len(asked) <= 20
    assert [start for start, _ in asked[:-1]] == [end for _, end in asked[1:]]


def test_a_job_whose_end_came_before_its_request_is_left_out(monkeypatch):
    now = datetime.now()
    records = [record(submit_time=now), Job(8, "allocation", "root", state="COMPLETED", submit_time=now)]
    monkeypatch.setattr(sacct.Accounting, "last_runs_between", lambda *_: records)
    history = History(now - timedelta(hours=1), NEWEST, None, controller_answers=False)
    assert [job.job_id for job in history.jobs()] == [7]
    assert history.notes == ["Records left out, since slurmdbd has their end but not their request: 1."]


def test_several_processes_give_the_report_of_one(monkeypatch):
    monkeypatch.setenv("SLURMKIT_CPUS", "2")
    settings = parse_settings(TWENTY_RULES)
    lines = ["srun --pty -t 300 job.sh", "sbatch -G1 --wrap true", "sbatch job.sh", "salloc -N3 -t 5000", ""]
    jobs = [
        PastJob([record(job_id=7919 * n % 3511 + 1, user=f"u{n % 7}", submit_line=lines[n % 5])]) for n in range(3500)
    ]
    total = Tally(settings, NEWEST)
    for tally in tallies(replayer_of(settings), iter(jobs)):
        total.merge(tally)
    report = total.finish()
    assert report == replayer_of(settings).tally(jobs).finish()
    assert report.jobs == 3500 and report.refused == 1400 and report.changed and report.warned
