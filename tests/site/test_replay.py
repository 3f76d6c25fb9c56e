"""Rebuilding past jobs and counting, with no cluster. tests/cluster/test_replay.py does it on real slurmdbd."""

from dataclasses import replace
from datetime import datetime, timedelta
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.twenty_rules import TWENTY_RULES
from slurmkit.errors import SlurmCommandError
from slurmkit.model.defaults import ClusterDefaults
from slurmkit.model.job import Job, Step, parse_display_id
from slurmkit.model.peaks import sampling_of
from slurmkit.model.resources import Partition
from slurmkit.model.shape import Shape
from slurmkit.notation.releases import NEWEST
from slurmkit.notation.sizes import MIB
from slurmkit.site.config.settings import parse_settings
from slurmkit.site.replay import run, would_fail
from slurmkit.site.replay.history import History, PastJob
from slurmkit.site.replay.rebuild import submissions_of
from slurmkit.site.replay.report import Tally
from slurmkit.site.replay.run import Replayer, tallies
from slurmkit.site.replay.trial import Policy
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
    return Replayer(settings, NEWEST, Policy.of(settings, NEWEST), DEFAULTS)


def verdict(when, script=None, keys="", top="", **fields):
    """What a rule with this condition makes of the job."""
    settings = parse_settings(
        f"{top}\ndefault_partition = 'batch'\n[[rules]]\nname = 'r'\nwhen = '''{when} '''\nwarn = 'x'\n{keys}"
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
@pytest.mark.parametrize("top", ["", "enforce = true"])
def test_what_can_be_told_of_a_past_job(when, fields, expected, top):
    assert verdict(when, top=top, **fields) == expected


def report_of(text, *jobs):
    return replayer_of(parse_settings(text)).tally([PastJob([job]) for job in jobs]).finish()


def test_the_controller_knows_the_default_account_and_qos():
    job = {"submit_line": "srun job.sh", "account": "lab", "qos": "low"}
    assert verdict('account == "lab" and qos == "low"', **job) == ["account", "qos"]
    assert verdict('account == "lab" and qos == "low" and not given("qos")', top="enforce = true", **job) is True


@pytest.mark.parametrize("top", ["", "enforce = true"])
@pytest.mark.parametrize(
    ("when", "fields", "refused"),
    [
        ("gpus > 2", {"submit_line": "srun -n4 --gres=gpu:1 job.sh", "gpus": 1}, True),
        ("tasks > 2", {"cpus": 8}, False),
        ("cpus_per_node > 5", {"nodes": 2, "cpus": 8}, False),
        ('given("reboot")', {}, False),
        ('in_group("no-such-group")', {"submit_line": "srun job.sh"}, False),
        ("time_minutes > 5", {"submit_line": "srun job.sh"}, False),  # as the controller did not answer
    ],
)
def test_a_gap_in_the_record_is_not_refused_as_unknown(when, fields, refused, top):
    text = f"{top}\n[[rules]]\nname = 'r'\nwhen = '''{when} '''\nrefuse = 'x'\nunknown = 'refuse'"
    report = report_of(text, record(**fields))
    assert (report.refused, report.rules[0].refused, report.rules[0].could_not_tell) == (refused, refused, not refused)


def test_enforced_rules_that_only_accept_or_log_and_the_rollout():
    text = """enforce = true
    rollout.users = ["ann", "bob"]
    rules = [
      { name = "logs", log = true },
      { name = "staff", when = 'user == "bob"', accept = true },
      { name = "moved", command = "update", refuse = "no" },
      { name = "rest", refuse = "no" },
    ]"""
    report = report_of(text, *(record(user=user, submit_line="srun job.sh") for user in ("ann", "bob", "eve")))
    assert (report.refused, report.outside_rollout) == (1, 1)
    assert [(rule.name, rule.users) for rule in report.rules[:3]] == [("logs", []), ("staff", []), ("rest", ["ann"])]


def test_another_cluster_does_not_get_this_ones_facts(monkeypatch):
    monkeypatch.setattr(run, "connect", lambda *_: SimpleNamespace(is_up=lambda: False))
    settings = replace(parse_settings(""), cluster={"mib_per_cpu": 1}, node_gpus=4)
    assert [run._read_cluster(settings, name)[2].cluster for name in (None, "other")] == [{"mib_per_cpu": 1}, {}]


def completed(line="sbatch job.sh", minutes=90, peaks=(), cpus=1, mib=None, **fields):
    """A job with one step, whose tasks had those peaks in MiB."""
    job = record(cpus=cpus, memory_bytes=(mib or 100 * cpus) * MIB, submit_line=line, state="COMPLETED", nodes=1)
    sizes = {f"{name}_peak_bytes": pick(peaks or [0]) * MIB or None for name, pick in PEAKS.items()}
    steps = [Step("0", nodes=("n1",), tasks=len(peaks) or 1, start=0, end=60, **sizes)]
    ran = {"elapsed": timedelta(minutes=minutes), "granted": job.requested, "nodes": ("n1",), "steps": steps}
    return job.changed(**ran | fields)


def tally_of(monkeypatch, rule, runs, script="#!/bin/sh\nwork", plugin="linux", top="", asked=None):
    """What a rule does to one submission, of which `runs` are the records."""

    def last_runs(self, _):
        (asked if asked is not None else []).append(self.column_names)
        return runs

    monkeypatch.setattr(sacct.Accounting, "last_runs", last_runs)
    job = PastJob(runs[:1], script=script)
    for one in runs:
        job.add(one)
    short = Partition("short", False, timedelta(hours=2), timedelta(minutes=10), default_mib_per_cpu=20)
    replayer = replayer_of(parse_settings(f"{top}\n{rule}"))._replace(
        defaults=replace(DEFAULTS, partitions={**DEFAULTS.partitions, "short": short}),
        sampling=sampling_of(lambda name: f"jobacct_gather/{plugin}" if name == "JobAcctGatherType" else "", NEWEST),
    )
    return replayer.tally([job])


def rule_with(action):
    return f"[[rules]]\nname = 'r'\n{action}"


PEAKS = {"largest": max, "smallest": min, "summed": sum}
SIGNAL = "default = { signal = 'B:USR1@600' }"
NEAR_ITS_END = completed("sbatch -t 95 job.sh", time_limit=timedelta(minutes=95))


@pytest.mark.parametrize("top", ["", "enforce = true"])
@pytest.mark.parametrize(
    ("action", "job", "more", "expected"),
    [
        ("default = { time = 60 }", completed(), {}, True),
        ("default = { time = 90 }", completed(), {}, False),
        ("default = { time = 60 }", completed(state="FAILED"), {}, False),
        ("default = { time = 60 }", completed(line="", is_batch=True), {}, True),
        ("default = { time = 60 }", NEAR_ITS_END, {}, False),
        ("set = { time = 60 }", NEAR_ITS_END, {}, True),
        ("default = { time = 60 }", completed(time_limit=timedelta(hours=3)), {}, would_fail.HAD_ANOTHER),
        ("set = { time = 60 }", NEAR_ITS_END.changed(elapsed=timedelta(hours=3)), {}, would_fail.NOT_HELD),
        ("default = { time-min = 5 }", completed(), {}, would_fail.MAY_BE_CUT),
        ("default = { partition = 'short' }", completed(peaks=[10]), {}, True),
        ("default = { partition = 'short' }", completed(minutes=5, peaks=[10]), {}, False),
        ("default = { partition = 'short' }", completed(minutes=5, peaks=[50]), {}, would_fail.OTHER_SHAPE),
        ("default = { mem = '50M' }", completed(peaks=[80]), {}, True),
        ("default = { mem = '50M' }", completed(peaks=[40]), {}, False),
        ("default = { mem = '50M' }", completed(peaks=[40, 40]), {}, would_fail.ADDS_UP),
        ("default = { mem = '50M' }", completed(peaks=[80]), {"plugin": "cgroup"}, would_fail.HAS_CACHE),
        ("default = { mem = '50M' }", completed(), {}, would_fail.NOT_SAMPLED),
        ("default = { mem = '50M' }", completed(minutes=0.1, peaks=[1]), {}, would_fail.NOT_SAMPLED),
        ("default = { mem = '50M' }", completed(peaks=[80], mib=900), {}, would_fail.HAD_ANOTHER),
        ("default = { mem = '50M' }", completed(peaks=[500]), {}, would_fail.NOT_HELD),
        ("default = { mem = '1G' }", completed(), {}, False),
        ("default = { mem-per-cpu = '50M' }", completed("sbatch -c2 job.sh", cpus=2, peaks=[80]), {}, False),
        ("default = { mem-per-cpu = '50M' }", completed("sbatch -c2 job.sh", cpus=2, peaks=[120]), {}, True),
        ("set = { cpus-per-task = 1 }", completed("sbatch -c2 job.sh", cpus=2), {}, would_fail.OTHER_COUNT),
        (SIGNAL, NEAR_ITS_END, {}, True),
        (SIGNAL, NEAR_ITS_END.changed(submit_line="sbatch -t 95 -J a --wrap work"), {"script": None}, True),
        (SIGNAL, completed(), {}, False),
        (SIGNAL, NEAR_ITS_END, {"script": "#!/bin/sh\ntrap save USR1\nwork"}, False),
        (SIGNAL, NEAR_ITS_END, {"script": "#!/bin/sh\n# trap save USR1\nwork"}, True),
        (SIGNAL, NEAR_ITS_END, {"script": "#!/bin/sh\n. ./setup\nwork"}, would_fail.MAY_CATCH),
        (SIGNAL, NEAR_ITS_END, {"script": "#!/usr/bin/python\nwork()"}, would_fail.MAY_CATCH),
        (SIGNAL, NEAR_ITS_END.changed(elapsed=timedelta(minutes=84.5)), {}, would_fail.MAY_COME_EARLY),
        (SIGNAL.replace("B:", ""), NEAR_ITS_END, {}, would_fail.MAY_CATCH),
        (SIGNAL.replace("USR1", "URG"), NEAR_ITS_END, {}, False),
    ],
)
def test_which_jobs_would_fail(monkeypatch, action, job, more, expected, top):
    tally = tally_of(monkeypatch, rule_with(action), [job], top=top, **more)
    rule, is_unsure = tally.report.rules[0], isinstance(expected, str)
    assert (rule.would_fail, rule.may_fail) == (expected is True, is_unsure)
    assert list(tally.doubts) == ([("r", expected)] if is_unsure else [])


def test_an_array_fails_once_if_any_task_does_and_defaults_count(monkeypatch):
    tasks = [
        completed("sbatch -a1-3 job.sh", minutes, job_id=7 + task, array_job_id=7, array_task_id=task)
        for task, minutes in enumerate([1, 70, 80])
    ]
    report = tally_of(monkeypatch, "[[defaults]]\noptions = { time = 60 }", tasks).report
    (rule,) = (rule for rule in report.rules if rule.would_fail)
    assert (rule.name, rule.would_fail, report.would_fail) == ("defaults", 1, 1)
    assert rule.examples[-1].detail == "it ran for 1:10:00, and its limit would be 1:00:00"


def test_accounting_is_asked_only_for_what_a_rule_puts_at_stake(monkeypatch):
    asked = []
    for action in ("warn = 'x'", "default = { qos = 'a' }", "default = { time = 5 }", "default = { mem = '1M' }"):
        tally_of(monkeypatch, rule_with(action), [completed()], asked=asked)
    assert ["TRESUsageInMax" in columns for columns in asked] == [False, True]


def test_a_run_that_cannot_be_read_is_in_doubt(monkeypatch):
    monkeypatch.setattr(run, "completed_runs", Mock(side_effect=SlurmCommandError("sacct failed")))
    tally = tally_of(monkeypatch, rule_with("default = { time = 5 }"), [completed()])
    assert tally.report.rules[0].may_fail == 1 and "sacct failed" in next(tally.notes_on_doubts())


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
