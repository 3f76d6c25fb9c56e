"""A finished job's totals, and those of many. tests/cluster has the same from real slurmdbd."""

import itertools
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.cli.usage_view import print_group, print_job
from slurmkit.model.job import Step, join_runs
from slurmkit.notation.releases import Release
from slurmkit.notation.sizes import MIB, parse_slurm_memory
from slurmkit.slurm.sacct import Accounting
from slurmkit.usage.totals.accounting import (
    OF_A_JOB,
    OF_A_STEP,
    Sampling,
    fullest_node_bytes,
    measure,
    sampling_of,
    tasks_at_most,
    tasks_if_even,
)
from slurmkit.usage.totals.report import advise, summarize

ACCOUNTING = Accounting(Release("24.11"), OF_A_JOB, OF_A_STEP)
FIELDS = ACCOUNTING.column_names
SAMPLES = Sampling(30, may_count_cache=False)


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


def measured(*rows, sampling=SAMPLES):
    return [measure(job, sampling) for job in join_runs(ACCOUNTING.parse(rows))]


def totals(*rows, sampling=SAMPLES):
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


def test_a_step_that_ended_between_samples_stops_advice_on_memory():
    script, brief = step("batch", [100]), step("0", [1], 10, 25)
    assert totals(job(), script, brief).suggest["mem"] == "16G"
    hostname = step("0", [1], 10, 11, TotalCPU="00:00.004")
    assert totals(job(), script, hostname).suggest["mem"] == "200M"
    assert totals(job(), script, brief, sampling=Sampling(None, may_count_cache=True)).suggest["mem"] == "200M"
    assert totals(job(ElapsedRaw=20), step("batch", [1], end=20)).peak_memory_bytes is None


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
        ("24.11", {"Type": "jobacct_gather/cgroup"}, (None, True)),
        ("24.05", {"Type": "jobacct_gather/cgroup", "Frequency": "energy=5,task=10"}, (10, True)),
        ("26.05", {"Type": "jobacct_gather/cgroup", "Params": "no_file_cache", "Frequency": "energy=5"}, (30, False)),
        ("26.05", {"Type": "jobacct_gather/linux", "Frequency": "0"}, (0, False)),
        ("26.05", {}, (30, True)),
    ],
)
def test_how_the_site_measures(release, settings, expected):
    assert (
        sampling_of(lambda key: settings.get(key.removeprefix("JobAcctGather"), ""), Release(release))[:2] == expected
    )


def array(*tasks):
    """Each task is its MiB, its seconds and its state."""
    for number, (mib, seconds, state) in enumerate(tasks, start=10):
        yield job(number, JobID=f"9_{number}", ElapsedRaw=seconds, State=state)
        yield step("batch", [mib], end=seconds, job_id=number)


def test_one_request_for_an_array():
    done = [(1000, 600, "COMPLETED"), (3000, 300, "COMPLETED"), (5, 2, "COMPLETED"), (0, 5, "RUNNING")]
    fitting = {"cpus-per-task": "1", "mem": "4G", "time": "0:15:00"}
    group = summarize(measured(*array(*done)))
    assert group.suggest == fitting and group.spread["peak_memory_bytes"] == (2, 1000 * MIB, 2000 * MIB, 3000 * MIB)
    group = summarize(measured(*array(*done, (16000, 100, "OUT_OF_MEMORY"))))
    assert (group.suggest, group.suggest_for_completed) == ({"mem": "32G", "time": "10:00:00"}, fitting)
    assert summarize(measured(*array((5, 2, "COMPLETED"), (5, 3, "COMPLETED")))).suggest == {}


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
