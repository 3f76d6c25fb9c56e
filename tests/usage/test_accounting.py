"""A finished job's totals, and those of many. tests/cluster has the same from real slurmdbd."""

import itertools
import os
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.cli.usage_view import print_group, print_job
from slurmkit.diagnose import usage_report
from slurmkit.host import Host
from slurmkit.host.kernel import keeps_memory_peak
from slurmkit.model.advice import CONDITIONS, REMARKS, UNSEEN_FILES
from slurmkit.model.job import Job, Step, join_runs
from slurmkit.model.peaks import Sampling, fullest_node_bytes, sampling_for, sampling_of, tasks_at_most, tasks_if_even
from slurmkit.model.shape import Shape
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.site.config.settings import parse_settings
from slurmkit.site.filters.render import render
from slurmkit.slurm.conf import ClusterSettings
from slurmkit.slurm.sacct import Accounting
from slurmkit.usage.totals import submission
from slurmkit.usage.totals.accounting import OF_A_JOB, OF_A_STEP, measure
from slurmkit.usage.totals.report import (
    SHELLS_SIGNAL,
    SITES_SIGNAL,
    SRUNS_REQUEST,
    TIME_MIN,
    UNREAD,
    UNREAD_SCRIPT,
    advise,
    summarize,
)
from slurmkit.usage.totals.submission import lead_of_filter, signal_lead, with_memory_request
from tests.model.test_failure_messages import CAUGHT
from tests.replay import write_tree

ACCOUNTING = Accounting(Release("24.11"), OF_A_JOB, OF_A_STEP)
FIELDS = ACCOUNTING.column_names
SAMPLES = Sampling(30, may_count_cache=False)
KERNELS_PEAK = Sampling(None, may_count_cache=True)


def job(job_id=7, cpus=8, nodes=None, **more):
    row = {"JobIDRaw": job_id, "JobID": job_id, "State": "COMPLETED", "ElapsedRaw": 600, "TimelimitRaw": 600}
    row |= {
        "NodeList": "n1",
        "ReqTRES": f"cpu={cpus}" + (f",node={nodes}" if nodes else ""),
        "AllocTRES": "cpu=8,mem=16G,node=1",
        "JobName": "solver",
    } | more
    return [str(row.get(field, "")) for field in FIELDS]


def step(name, mibs, start=0, end=600, job_id=7, **more):
    usage = {f"TRESUsageIn{key}": f"mem={pick(mibs) * MIB}" for key, pick in (("Max", max), ("Min", min), ("Tot", sum))}
    times = {"Start": 1000 + start, "End": 1000 + end, "TotalCPU": "00:05.000"}
    return job(f"{job_id}.{name}", **usage | times | {"NTasks": len(mibs)} | more)


def measured(*rows, sampling=KERNELS_PEAK):
    return [measure(job, sampling) for job in join_runs(ACCOUNTING.parse(rows))]


def totals(*rows, sampling=KERNELS_PEAK):
    (found,) = measured(*rows, sampling=sampling)
    advise(found)
    return found.totals


TWO = {"NodeList": "n[1-2]", "AllocTRES": "cpu=8,mem=32G,node=2"}
PEAKS = {
    "eight tasks": ([job(), step("0", [1800] * 8)], 14400),
    "one large rank": ([job(), step("0", [5000, 100, 100, 100])], 5300),
    "in turn": ([job(), step("0", [3000], end=300), step("1", [2000], start=300)], 3000),
    "side by side": ([job(), step("0", [3000], end=400), step("1", [2000], start=300)], 5000),
    "beside the script": ([job(), step("batch", [500]), step("0", [2000], 100, 200)], 2500),
    "two nodes": ([job(**TWO), step("0", [1000] * 8, **TWO)], 4000),
    "a step on each node": ([job(**TWO), step("0", [3000]), step("1", [2000], NodeList="n2")], 3000),
    "our own probe": ([job(), step("batch", [500]), step("0", [30], JobName="slurmkit-probe")], 500),
}


@pytest.mark.parametrize(("rows", "mib"), PEAKS.values(), ids=PEAKS)
def test_the_peak_of_the_fullest_node(rows, mib):
    found = totals(*rows)
    assert (found.peak_memory_bytes, found.memory_bytes) == (mib * MIB, 16384 * MIB)


@st.composite
def layouts(draw):
    """Steps, each with its times and the node and size of each task."""
    tasks = st.lists(st.tuples(st.sampled_from(["n1", "n2", "n3"]), st.integers(1, 100)), min_size=1, max_size=8)
    return draw(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9), tasks), min_size=1, max_size=4))


@given(layouts())
def test_the_bound_holds_however_tasks_were_spread_and_is_exact_on_one_node(layout):
    steps, held = [], Counter()
    for start, length, tasks in layout:
        nodes, sizes = tuple({node for node, _ in tasks}), [size for _, size in tasks]
        peaks = max(sizes), min(sizes), sum(sizes)
        steps.append(
            Step(
                "0",
                nodes=nodes,
                tasks=len(tasks),
                start=start,
                end=start + length,
                **dict(zip(Step._fields[-3:], peaks)),
            )
        )
        for second, (node, size) in itertools.product(range(start, start + length), tasks):
            held[second, node] += size
    estimate, bound = (fullest_node_bytes(steps, count) for count in (tasks_if_even, tasks_at_most))
    assert estimate <= bound >= max(held.values())
    assert any(len(step.nodes) > 1 for step in steps) or estimate == max(held.values())


def test_unknown_is_not_zero():
    found = totals(job(), job("7.batch", TotalCPU="00:00:00", TRESUsageInMax="mem=0"))
    assert (found.cpu_seconds, found.peak_memory_bytes, found.suggest) == (None, None, {"time": "0:15:00"})
    assert totals(job(), sampling=SAMPLES._replace(records_gpus=False)).gpus is None
    assert totals(job(AllocTRES="cpu=8,gres/gpu:a100=2")).gpus == 2


def test_samples_lower_no_memory():
    """They miss /dev/shm with most samplers, and a short peak with all."""
    rows = job(cpus=1), step("batch", [4])
    assert totals(*rows).suggest == {"mem": "100M", "time": "0:15:00"}
    for sampling in (SAMPLES, SAMPLES._replace(may_count_cache=True)):
        found = totals(*rows, sampling=sampling)
        assert (found.peak_memory_bytes, found.suggest) == (4 * MIB, {"time": "0:15:00"}) and "shm" in found.notes[0]
    assert totals(job(ElapsedRaw=20), step("batch", [1], end=20), sampling=SAMPLES).peak_memory_bytes is None


def test_steps_that_took_turns_may_have_left_their_memory_behind():
    found = totals(job(), step("0", [3000], end=300), step("1", [2000], start=300))
    assert (found.peak_memory_bytes, found.suggest["mem"]) == (3000 * MIB, "7G")


@pytest.mark.parametrize(
    ("kernel", "usage", "mem"),
    [("5.15.0-91", "vmem=0", None), ("", "vmem=0", None), ("5.19.0", "vmem=0", "200M"), ("4.18.0", "vmem=9K", "200M")],
    ids=["no memory.peak", "unknown", "memory.peak", "cgroup v1"],
)
def test_the_kernels_peak_counts_only_where_the_node_has_one(tmp_path, kernel, usage, mem):
    site = sampling_of(lambda key: "jobacct_gather/cgroup" * key.endswith("GatherType"), Release("24.11"))
    more = {"TRESUsageInMax": f"mem=20M,{usage}", "TotalCPU": "00:24.000"}
    (found,) = ACCOUNTING.parse([job(cpus=1), *(step(n, [20], 25 * n, 25 * n + 25, **more) for n in range(4))])
    sampling = sampling_for(found, site, lambda _: keeps_memory_peak(kernel, Host(str(tmp_path))))
    assert advise(measure(found, sampling)).options().get("mem") == mem


def test_a_vendors_older_kernel_has_the_peak_if_this_machine_shows_so(tmp_path):
    write_tree(tmp_path, {"/proc/sys/kernel/osrelease": "5.14.0-503.el9\n", "/sys/fs/cgroup/a.slice/memory.peak": "1"})
    assert [keeps_memory_peak(f"5.14.0-{build}.el9", Host(str(tmp_path))) for build in (503, 70)] == [True, False]


TWO_DAYS = {"State": "TIMEOUT", "ElapsedRaw": 172820, "TimelimitRaw": 2880, "AllocTRES": "cpu=8,gres/gpu=1,mem=16G"}


@pytest.mark.parametrize(
    ("job_more", "step_more", "time"),
    [
        ({}, {}, None),
        ({}, {"TRESUsageInMax": "gres/gpuutil=0,mem=5G"}, None),
        ({}, {"TRESUsageInMax": "gres/gpuutil=90,mem=5G"}, "4-00:00:00"),
        ({}, {"TotalCPU": "1-00:00:00"}, "4-00:00:00"),
        ({}, {"TRESUsageInMax": "", "TRESUsageInTot": ""}, "4-00:00:00"),
        ({"NodeList": "n[1-2]"}, {}, "4-00:00:00"),
    ],
    ids=["hung", "and its GPU", "on its GPU", "busy", "no samples", "a node was not seen"],
)
def test_an_idle_job_gets_no_more_time(job_more, step_more, time):
    script = step("batch", [5000], end=172821, **{"State": "CANCELLED", "TotalCPU": "02:20.000"} | step_more)
    found = totals(job(**TWO_DAYS | job_more), script, sampling=SAMPLES)
    assert found.suggest.get("time") == time and ("next to no CPU" in found.notes[0]) == (time is None)


@pytest.mark.parametrize(("sample", "percent", "words"), [(0, 0, "0%  0.00 of 4"), (300, 75, "75%  3.00 of 4")])
def test_gpus_by_accountings_samples(capsys, sample, percent, words):
    usage = f"gres/gpumem=0,gres/gpuutil={sample},mem=5G"
    found = totals(job(AllocTRES="cpu=8,gres/gpu=4,mem=16G,node=1"), step("batch", [5000], TRESUsageInMax=usage))
    print_job(found)
    printed = capsys.readouterr().out
    assert found.peak_gpu_utilization_percent == percent and words in printed
    assert ("Slurm cannot read them" in printed) == (not sample)


def test_an_impossible_figure_is_doubted():
    found = totals(job(), step("batch", [100], TotalCPU="2-13:20:00"))  # 4,600% of its CPUs
    assert found.suggest == {} and "The figure is wrong" in found.notes[0]
    found = totals(job(cpus=1), step("batch", [1 << 30]))
    assert (found.peak_memory_bytes, list(found.suggest)) == (None, ["time"]) and "impossible" in found.notes[0]


def test_cpu_time_of_six_digits_of_days():
    wide = {"AllocTRES": "cpu=128000,mem=1000000M,node=1000", "NodeList": "n[1-1000]", "ElapsedRaw": 86400}
    found = totals(job(cpus=128000, **wide), step("0", [1] * 1000, TotalCPU="120000-00:00:00", **wide))
    assert found.busy_cpus == 120000 and "cpus-per-task" not in found.suggest


def test_the_advice_comes_first_and_only_verbose_has_every_remark(capsys):
    found = totals(job(AllocTRES="cpu=8,gres/gpu=1,mem=16G,node=1"), step("batch", [100]), sampling=SAMPLES)
    print_job(found)
    advice, figures = (part.splitlines() for part in capsys.readouterr().out.split("\n\n"))
    assert advice[1] == "Next time, ask for:"
    conditions = [REMARKS["may_be_bursty"], *CONDITIONS[:-1]]
    assert advice[2 + len(found.suggest) :] == [*(f"  # {note}" for note in conditions), *found.notes[:2]]
    assert [line.split()[0] for line in figures] == ["CPUs", "memory", "time", "GPUs"]
    print_job(found, verbose=True)
    printed = capsys.readouterr().out
    assert len(found.notes) > 2 and all(line in printed for line in (*found.notes, *found.details, "\nMemory: "))


def test_nodes_that_ran_no_step_are_not_taken_for_idle():
    found = totals(job(**TWO), step("batch", [100]), step("extern", [1, 1], **TWO))
    assert list(found.suggest) == ["time"] and "No step ran on 1 of its 2 nodes" in found.notes[0]


def test_the_cpu_time_of_a_killed_script_is_that_of_its_samples():
    killed = step("batch", [1], TotalCPU="00:00.375", TRESUsageInTot="cpu=1-00:00:01,mem=1")
    assert totals(job(State="TIMEOUT"), killed).cpu_seconds == 86401


def test_a_cache_that_filled_the_limit_is_no_memory_kill():
    rows = job(State="FAILED"), step("batch", [16384], State="FAILED")
    assert totals(*rows, sampling=Sampling(None, may_count_cache=True)).suggest == {}


@pytest.mark.parametrize(
    ("rows", "suggest"),
    [
        ([job(), step("batch", [100]), step("0", [100], State="OUT_OF_MEMORY")], {"mem": "32G"}),
        ([job(), step("batch", [100]), step("0", [100], State="FAILED")], {}),
        ([job(State="CANCELLED by 1000"), step("batch", [100])], {}),
        ([job(State="REQUEUED"), job(), step("batch", [100])], {}),
        ([job(State="RESIZING"), job(), step("batch", [100])], {}),
        ([job(State="RUNNING")], {}),
        ([job(), step("batch", [100]), step("0", [100], end=300, State="CANCELLED")], {}),
        ([job(), step("batch", [100]), step("0", [100], State="CANCELLED")], {}),
        ([job(), step("batch", [100]), step("0", [100], AllocTRES="cpu=8,mem=1G")], {"time": "0:15:00"}),
        ([job(**TWO, nodes=1), step("0", [100] * 2, **TWO)], {"time": "0:15:00"}),
    ],
)
def test_nothing_is_lowered_unless_all_the_work_was_seen(rows, suggest):
    assert totals(*rows).suggest == suggest


def test_cpus_are_not_advised_where_tasks_would_multiply_them():
    three_busy = {"TotalCPU": "30:00.000"}
    found = totals(job(cpus=16), step("batch", [100], **three_busy))
    assert "cpus-per-task" not in found.suggest and "About 4 CPUs" in found.notes[0]
    assert totals(job(), step("0", [100] * 2, TotalCPU="20:00.000")).suggest["cpus-per-task"] == "1"


@pytest.mark.parametrize(
    ("release", "settings", "expected"),
    [
        ("24.11", {"Type": "jobacct_gather/cgroup"}, (30, True, True)),
        ("23.02", {"Type": "jobacct_gather/cgroup"}, (30, False, False)),
        ("24.05", {"Type": "jobacct_gather/cgroup", "Frequency": "energy=5,task=10"}, (10, True, False)),
        (
            "26.05",
            {"Type": "jobacct_gather/cgroup", "Params": "no_file_cache", "Frequency": "energy=5"},
            (30, False, False),
        ),
        ("26.05", {"Type": "jobacct_gather/linux", "Frequency": "0"}, (0, False, False)),
        ("26.05", {}, (30, True, False)),
    ],
)
def test_how_the_site_measures(release, settings, expected):
    site = sampling_of(lambda key: settings.get(key.removeprefix("JobAcctGather"), ""), Release(release))
    assert (site.interval_seconds, site.may_count_cache, site.prefers_peak) == expected


def array(*tasks):
    """Each task is its MiB, its seconds and its state."""
    for number, (mib, seconds, state) in enumerate(tasks, start=10):
        yield job(number, JobID=f"9_{number}", ElapsedRaw=seconds, State=state)
        yield step("batch", [mib], end=seconds, job_id=number)


def test_one_request_for_an_array():
    done = [(1000, 600, "COMPLETED"), (3000, 300, "COMPLETED"), (5, 2, "COMPLETED"), (0, 5, "RUNNING")]
    fitting = {"cpus-per-task": "1", "mem": "4G", "time": "0:15:00"}
    group = summarize(measured(*array(*done)))
    assert group.suggest == fitting and group.spread["peak_memory_bytes"] == (3, 5 * MIB, 1000 * MIB, 3000 * MIB)
    group = summarize(measured(*array(*done, (16000, 100, "OUT_OF_MEMORY"))))
    assert (group.suggest, group.suggest_for_completed) == ({"mem": "32G", "time": "10:00:00"}, fitting)
    assert summarize(measured(*array((5, 2, "COMPLETED"), (5, 3, "COMPLETED")))).suggest == {}


def test_one_request_shows_its_conditions(capsys):
    print_group(summarize(measured(*array((1000, 600, "COMPLETED"), (1000, 600, "FAILED")))), show_all=False)
    assert sorted(re.findall("^  # (.*)", capsys.readouterr().out, re.M)) == sorted(
        [*CONDITIONS, REMARKS["may_be_bursty"]]
    )


def test_less_memory_comes_with_the_files_that_the_cgroup_may_have_missed():
    rows = job(cpus=1), step("batch", [4])
    assert UNSEEN_FILES in totals(*rows).notes and UNSEEN_FILES not in totals(*rows, sampling=SAMPLES).notes


@pytest.mark.parametrize(
    ("settings", "own_filter", "lead"),
    [
        ("", "", 0),
        ('[[defaults]]\ncommand = ["sbatch"]\noptions = { signal = "B:USR1@600" }', "", 600),
        ('[[rules]]\nname = "a"\nwhen = "true"\nset = { signal = "USR1@300" }', "", 300),
        ('[[rules]]\nname = "a"\nwhen = "true"\nset = { signal = "USR1@{tasks * 9}" }', "", None),
        ("", "options['signal'] = 'B:TERM@90'", 90),
        ("", "require('rules')", None),
    ],
)
def test_the_lead_that_a_filter_can_add(settings, own_filter, lead):
    assert lead_of_filter(render(parse_settings(settings), Release("24.11"), own_filter.encode())) == lead


@pytest.fixture
def report_at_site(tmp_path, monkeypatch):
    def report(body="work", conf="", rows=None, line="sbatch job.sh"):
        (tmp_path / "slurm.conf").write_text(conf)
        monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
        monkeypatch.delenv("SBATCH_SIGNAL", raising=False)
        monkeypatch.setattr(submission, "settings_of", ClusterSettings)
        monkeypatch.setattr(submission, "installed_release", lambda: Release("24.11"))
        monkeypatch.setattr(submission, "_submit_line", lambda *_: line)
        monkeypatch.setattr(submission, "_in_controller", lambda *_: {})
        monkeypatch.setattr(submission, "batch_script", lambda *_, **__: body and f"#!/bin/sh\n{body}\n")
        more = {"directory": str(tmp_path), "user_id": os.geteuid()}
        jobs = measured(*(rows or (job(), step("batch", [100]))))
        return usage_report.report_on(
            [one._replace(recorded=one.recorded.changed(**more)) for one in jobs], is_one_id=True
        )

    return report


TWO_TASKS = list(array((100, 600, "COMPLETED"), (100, 600, "COMPLETED")))


@pytest.mark.parametrize(
    ("conf", "is_unsure"),
    [
        ("", False),
        ("JobSubmitPlugins=lua,job_submit/require_timelimit\nCliFilterPlugins=syslog", False),
        ("JobSubmitPlugins=lua,checkpoint", True),
        ("CliFilterPlugins=user_defaults", True),
    ],
)
@pytest.mark.parametrize(("body", "time"), [("work", "0:15:00"), ("#SBATCH --signal=USR1@1800\nwork", "0:50:00")])
def test_a_plugin_that_may_add_a_signal_is_told_with_the_time(report_at_site, capsys, conf, is_unsure, body, time):
    print_job(found := report_at_site(body, conf))
    assert found.suggest["time"] == time and (f"  # {SITES_SIGNAL}" in capsys.readouterr().out) == is_unsure
    assert (SITES_SIGNAL in report_at_site(body, conf, TWO_TASKS).notes) == is_unsure


@pytest.mark.parametrize(
    ("body", "line", "conditions"),
    [
        ("work", "sbatch job.sh", {SHELLS_SIGNAL}),
        ("#SBATCH --signal=USR1@60\nwork", "sbatch job.sh", {SHELLS_SIGNAL}),
        ("work", "sbatch --signal=USR1@60 job.sh", set()),
        ("", "sbatch job.sh", {UNREAD_SCRIPT, REMARKS["unknown_signal"]}),
        ("", "sbatch --signal=USR1@60 job.sh", {UNREAD_SCRIPT}),
        ("", "srun work", {SHELLS_SIGNAL}),
        ("#SBATCH --time-min=60\nwork", "sbatch job.sh", {SHELLS_SIGNAL, TIME_MIN}),
    ],
)
def test_a_lower_time_says_what_is_not_known_of_the_submission(report_at_site, capsys, body, line, conditions):
    possible = {SHELLS_SIGNAL, TIME_MIN, UNREAD_SCRIPT, REMARKS["unknown_signal"]}
    print_job(report_at_site(body, line=line))
    printed = capsys.readouterr().out
    assert {note for note in possible if f"  # {note}" in printed} == conditions
    assert possible & {*report_at_site(body, rows=TWO_TASKS, line=line).notes} == conditions


@pytest.mark.parametrize(("export", "is_told"), [("ALL", False), ("NONE", True)])
def test_a_trap_sees_the_variables_that_were_exported_to_its_job(report_at_site, monkeypatch, export, is_told):
    monkeypatch.setenv("SLURM_EXPORT_ENV", export)
    monkeypatch.setattr(submission, "CGROUP", report_at_site().source)
    assert (SHELLS_SIGNAL in report_at_site().notes) == is_told


def test_the_risk_of_fewer_cpus_is_never_hidden_behind_other_remarks(report_at_site, capsys):
    print_job(found := report_at_site())
    assert found.suggest["cpus-per-task"] == "1" and f"  # {REMARKS['may_be_bursty']}" in capsys.readouterr().out


def test_the_sites_lead_counts_although_the_jobs_own_is_not_known(report_at_site, tmp_path):
    (tmp_path / "cli_filter.lua").write_text("options['signal'] = 'USR1@1800'")
    for rows in (None, TWO_TASKS):
        found = report_at_site("", "CliFilterPlugins=lua", rows)
        assert found.suggest["time"] == "0:50:00" and found.notes.count(REMARKS["unknown_signal"]) == 1


@pytest.mark.parametrize("body", ["work &\nsleep 600", "trap 'rm x' EXIT\nfirst &\nsecond", "sh leaves.sh"])
def test_a_script_that_left_work_in_the_background_lowers_nothing(report_at_site, tmp_path, body):
    (tmp_path / "leaves.sh").write_text("first &\nsecond\n")
    found = report_at_site(body, line="sbatch --wrap ...")
    assert found.suggest == {} and re.search("does not wait for it.*Nothing is lowered", found.notes[0])
    group = report_at_site(body, rows=TWO_TASKS)
    assert (group.suggest, group.suggest_for_completed) == ({"mem": "16G", "time": "10:00:00"}, {})


@pytest.mark.parametrize("body", ["work &\nwait", "nvidia-smi -l 5 &\nwork", "trap 'kill $!' EXIT\nhelper &\nwork"])
def test_a_script_that_left_no_work_is_lowered(report_at_site, body):
    assert report_at_site(body).suggest["time"] == "0:15:00"


@pytest.mark.parametrize(
    ("body", "is_told"), [("srun work", False), ("srun \\\n --mem=8G work", True), ("srun -c8 a", True), ("", True)]
)
def test_an_srun_that_less_memory_would_fail_is_always_told(report_at_site, capsys, body, is_told):
    print_job(report_at_site(body, rows=(job(), step("batch", [4]), step("0", [100]))))
    assert (f"  # {SRUNS_REQUEST}" in capsys.readouterr().out) == is_told


@pytest.fixture
def report_with_outputs(tmp_path, monkeypatch):
    """The report on five tasks, of which the one of middling length crashed."""
    monkeypatch.setattr(usage_report, "with_submissions", list)

    def report(pattern, crash="Segmentation fault (core dumped)\n"):
        (tmp_path / pattern.replace("%a", "12")).write_text(f"{crash}done\n")
        rows = array(*((100, seconds, "COMPLETED") for seconds in range(100, 600, 100)))
        more = {"directory": str(tmp_path), "output_path": pattern, "user_id": os.geteuid()}
        jobs = [one._replace(recorded=one.recorded.changed(**more)) for one in measured(*rows)]
        return usage_report.report_on(jobs, is_one_id=True)

    return report


def test_a_crash_in_any_task_lowers_nothing_for_the_array(report_with_outputs):
    group = report_with_outputs("9_%a.out")
    assert group.suggest == {"mem": "16G", "time": "10:00:00"} and "1 of them, such as 9_12" in group.notes[0]
    assert [bool(one.suggest) for one in group.jobs] == [True, True, False, True, True]


def test_a_task_that_resumed_lowers_nothing_for_the_array(report_with_outputs):
    group = report_with_outputs("9_%a.out", "Resuming from epoch 90\n")
    assert group.suggest == group.suggest_for_completed == {"mem": "16G", "time": "10:00:00"}
    assert "only a part of their work, such as 9_12" in group.notes[0]
    assert group.jobs[2].suggest == {} and '"Resuming from epoch 90"' in group.jobs[2].notes[1]


def test_a_traceback_that_a_task_logged_lowers_nothing(report_with_outputs):
    group = report_with_outputs("9_%a.out", "ERROR:root:Training failed\n" + CAUGHT.format("ZeroDivisionError"))
    assert [bool(one.suggest) for one in group.jobs] == [True, True, False, True, True]


def test_a_crash_in_a_shared_output_may_be_any_tasks(report_with_outputs):
    group = report_with_outputs("all.out")
    assert (group.suggest, group.suggest_for_completed) == ({"mem": "16G", "time": "10:00:00"}, {})


def test_outputs_that_were_not_read_are_named(report_with_outputs, monkeypatch):
    monkeypatch.setattr(usage_report, "MOST_OUTPUTS", 2)
    assert {UNREAD, REMARKS["unseen_crash"]} <= set(report_with_outputs("9_%a.out").notes)


@pytest.mark.parametrize(
    ("asked", "memory"),
    [
        (Shape(tasks=4, mib_per_cpu=2048), {"mem-per-cpu": "4G"}),
        (Shape(tasks=4, mib_per_node=16384), {}),
        (Shape(tasks=4), {"mem": "16G"}),
    ],
    ids=["by the CPU", "by the node", "not known"],
)
def test_memory_is_advised_in_the_form_in_which_it_was_asked_for(asked, memory):
    (found,) = measured(job(), step("0", [100] * 4), sampling=SAMPLES)
    advise(found._replace(run=with_memory_request(found.run, Job(7, requested=asked))))
    assert found.totals.suggest == {"cpus-per-task": "1", **memory, "time": "0:15:00"}
    assert (REMARKS["replaces_mem_per_cpu"] in found.totals.notes) == ("mem" in memory)


@pytest.mark.parametrize(
    ("line", "script", "variable", "lead"),
    [
        ("sbatch --signal B:USR1@600 job.sh", "", "", 600),
        ("sbatch job.sh", "#!/bin/sh", "USR1@300", 300),
        ("sbatch job.sh --sigma=3", "#!/bin/sh", "", 0),
        ("sbatch --wrap true", "", "", 0),
        ("/usr/bin/srun true", "", "", 0),
        ("sbatch job.sh", "", "", None),
        ("", "#!/bin/sh", "", None),
    ],
)
def test_a_job_has_no_signal_only_if_its_line_and_its_script_say_so(line, script, variable, lead):
    assert signal_lead(line, script, variable, Release("24.11")) == lead


def test_one_request_is_never_less_than_a_task_has_shown():
    assert summarize(measured(*array((9, 600, "COMPLETED"), (20000, 600, "COMPLETED")))).suggest["mem"] == "25G"
    assert summarize(measured(*array((9, 600, "COMPLETED"), (0, 7200, "RUNNING")))).suggest["time"] == "3:00:00"


def test_a_heterogeneous_job_and_waiting_tasks_leave_the_others_their_request():
    others = job(3, JobID="3+0"), job(4, JobID="9_[20-25%2]", State="PENDING", NodeList="None assigned")
    group = summarize(measured(*array((1000, 600, "COMPLETED")), *others))
    assert group.suggest["mem"] == "1300M" and "such as 3+0" in group.notes[0]
    assert group.states == {"PENDING": 6, "COMPLETED": 2}


@given(st.lists(st.tuples(st.integers(1, 16000), st.integers(1, 36000), st.sampled_from(["COMPLETED", "FAILED"]))))
def test_the_request_fits_every_task(tasks):
    suggest = summarize(measured(*array(*tasks), sampling=Sampling(None, may_count_cache=True))).suggest
    for mib, _, state in tasks if suggest else ():
        assert parse_slurm_memory(suggest["mem"]) >= (mib if state == "COMPLETED" else 16384) * MIB


cell = st.text(max_size=6) | st.sampled_from(["7", "7.0", "7.batch", "0", "9" * 18, "n[1-2]", "mem=5K", "1-02:03:04"])


@given(st.lists(st.tuples(st.sampled_from([job(), step("0", [5, 6])]), st.dictionaries(st.integers(0, 17), cell))))
def test_damaged_rows_are_shown_as_text(capsys, damaged):
    rows = [[changes.get(at, value) if at != 7 else value for at, value in enumerate(row)] for row, changes in damaged]
    jobs = measured(*rows)
    print_group(summarize(jobs), show_all=False)
    for one in jobs:
        print_job(one.totals)
    assert not re.search(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", capsys.readouterr().out)


def test_a_long_table_shows_the_jobs_that_stand_out(capsys):
    tasks = [(100, 100, "COMPLETED")] * 97 + [(9000, 100, "COMPLETED"), (100, 9000, "COMPLETED"), (1, 50, "FAILED")]
    for show_all, count in ((False, 20), (True, 100)):
        print_group(summarize(measured(*array(*tasks))), show_all)
        listed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith("9_")]
        assert len(listed) == count and listed[-3:] == ["9_107", "9_108", "9_109"]


def test_a_task_that_ran_is_not_counted_again_in_a_cancelled_range():
    ran, stale = measured(*TWO_TASKS)
    stale.totals.display_id, stale.totals.state = "9_[10-12]", "CANCELLED"
    assert summarize([ran, stale._replace(run=None)]).states == {"CANCELLED": 2, "COMPLETED": 1}
