"""A site's waste, from made-up records. tests/cluster/test_waste.py has real slurmdbd."""

import random
from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.cli.waste_view import print_waste
from slurmkit.model.defaults import ClusterDefaults
from slurmkit.model.job import Job, Step
from slurmkit.model.resources import Partition
from slurmkit.notation.releases import Release
from slurmkit.slurm.sacct import Accounting, Choice
from slurmkit.usage.totals.accounting import OF_A_STEP, measure
from slurmkit.usage.waste import report
from slurmkit.usage.waste.failing_nodes import NodeFailures
from slurmkit.usage.waste.read import OF_A_JOB, Period
from slurmkit.usage.waste.runs import Capacity, hours_inside, use_of
from slurmkit.usage.waste.site_rules import site_rules
from tests.command import run_slurmkit
from tests.usage.test_accounting import KERNELS_PEAK, SAMPLES

READER = Accounting(Release("24.11"), OF_A_JOB, OF_A_STEP)
START, HOUR = 1_800_000_000, 3600
END = START + 24 * HOUR
PARTITIONS = {
    "batch": Partition("batch", True, None),
    "few_cpus": Partition("few_cpus", False, None, max_cpus_per_node=2),
    "wide": Partition("wide", False, None, min_nodes=4),
}


def at(seconds):
    return datetime.fromtimestamp(seconds, timezone.utc)


def run(cpus=1, gib=1, busy=1, peak_mib=900, hours=1, gpus=0, gpu_percent=None, nodes=1, **more):
    tres = f"cpu={cpus},mem={gib}G,node={nodes}" + (f",gres/gpu={gpus}" if gpus else "")
    seconds = int(hours * HOUR)
    job = {"JobIDRaw": 7, "JobID": 7, "State": "COMPLETED", "User": "ann", "JobName": "fit", "Partition": "batch"}
    job |= {"Start": START, "End": START + seconds, "ElapsedRaw": seconds, "TimelimitRaw": 120}
    job |= {"NodeList": f"n[1-{nodes}]", "ReqTRES": tres, "AllocTRES": tres} | more
    usage = f"cpu={timedelta(seconds=int(busy * seconds))},mem={peak_mib}M".replace(" day, ", "-")
    usage += "" if gpu_percent is None else f",gres/gpuutil={gpu_percent}"
    step = job | {"JobIDRaw": "7.batch", "NTasks": 1} | {f"TRESUsageIn{one}": usage for one in ("Max", "Min", "Tot")}
    (parsed,) = READER.parse([str(row.get(name, "")) for name in READER.column_names] for row in (job, step))
    return parsed


def tally_of(runs, by="user", sampling=KERNELS_PEAK):
    tally = report.Tally(by, records_gpus=True)
    for one in runs:
        nodes = len(one.nodes)
        capacity = Capacity(64 * nodes, 256 * nodes, 4 * nodes, PARTITIONS.get(one.partition)) if nodes < 9 else None
        tally.add(use_of(one, hours_inside(one, START, END), capacity, lambda job: measure(job, sampling)))
    return tally


def waste(*runs, **options):
    return tally_of(runs, **options).finish(at(START), at(END))


def habits(*runs, **options):
    return {finding.kind: finding for row in waste(*runs, **options).groups for finding in row.findings}


WHOLE_NODE = {"AllocTRES": "cpu=64,mem=256G,node=1,gres/gpu=4"}
READS_GPUS = run(gpus=1, gpu_percent=90, User="bo")


@pytest.mark.parametrize(
    ("runs", "kinds"),
    [
        ([run()], ""),
        ([run(cpus=16)], "serial"),
        ([run(cpus=16, State="TIMEOUT")], "serial"),
        ([run(cpus=16, busy=3)], "idle_cpus"),
        ([run(cpus=16, busy=9)], ""),
        ([run(cpus=16), run(cpus=16, busy=15)], ""),
        ([run(cpus=16, hours=0.005)], ""),
        ([run(cpus=16, hours=0.1), *[run(cpus=16, busy=16, JobName="other")] * 3], ""),
        ([run(gib=64)], "too_much_memory"),
        ([run(gib=64), run(gib=64, State="OUT_OF_MEMORY")], ""),
        ([run(gib=64), run(gib=64, peak_mib=50_000, JobName="fit2")], ""),
        ([run(cpus=16, busy=16, gib=64)], ""),
        ([run(TimelimitRaw=2880)], "too_much_time"),
        ([run(TimelimitRaw=2880), run(TimelimitRaw=2880, hours=20, State="FAILED")], ""),
        ([run(cpus=8, busy=8, nodes=4, gib=4)], "scattered"),
        ([run(cpus=8, busy=8, nodes=4, gib=800, peak_mib=190_000)], ""),
        ([run(cpus=8, busy=8, nodes=4, gib=4, ReqTRES="cpu=8,mem=4G,node=1")], ""),
        ([run(cpus=8, busy=8, nodes=4, gib=4, hours=0.001)], ""),
        ([run(cpus=8, busy=8, nodes=4, gib=4, Partition="few_cpus")], ""),
        ([run(cpus=8, busy=8, nodes=4, gib=4, Partition="wide")], ""),
        ([run(cpus=48, busy=48, nodes=2, gib=4, AllocTRES="cpu=96,mem=4G,node=2", hours=0.1)], ""),
        ([run(TimelimitRaw=2880), run(TimelimitRaw=2880, SubmitLine="sbatch --signal=USR1@1800 a")], ""),
        ([run(TimelimitRaw=2880, SubmitLine="sbatch --time-min 600 a")], ""),
        ([run(gib=256, **WHOLE_NODE, gpu_percent=0), READS_GPUS], ""),
        ([run(gpus=1, gpu_percent=0), READS_GPUS], "idle_gpus"),
        ([run(gpus=1, gpu_percent=0)], ""),
        ([run(gpus=1, gpu_percent=0, Partition="amd"), READS_GPUS], ""),
        ([run(gpus=4, gpu_percent=95)], "unused_gpus"),
        ([run(gpus=4, gpu_percent=380, cpus=16)], ""),
        ([run(hours=0.001)] * 100, "tiny_jobs"),
        ([run(hours=0.001)] * 99, ""),
    ],
)
def test_habits(runs, kinds):
    assert list(habits(*runs)) == kinds.split()


def test_the_request_fits_the_neediest_of_similar_jobs():
    asked = {"cpus": 16, "gib": 128, "TimelimitRaw": 240}
    found = habits(run(**asked), run(**asked, peak_mib=6000, hours=0.5, JobName="fit12"))
    assert found["too_much_memory"].suggest == {"cpus-per-task": "1", "mem": "8G", "time": "3:00:00"}
    assert "2 jobs, such as 7 (fit)," in found["serial"].message and "22 CPU hours unused" in found["serial"].message


def test_a_request_says_that_some_of_the_jobs_were_not_measured():
    running = run(cpus=8, Start=END - HOUR, End="Unknown", State="RUNNING").changed(steps=())
    assert "no whole figures of 1 of these" in habits(run(cpus=8), running)["serial"].conditions[-1]


LAX = ClusterDefaults(
    partitions={"batch": Partition("batch", True, timedelta(days=2))}, node_sizes_mib=frozenset([256 << 10])
)
BY_DEFAULT = {"TimelimitRaw": 2880, "gib": 256, "ReqMem": "256G"}
ANN, BO = run(**BY_DEFAULT), run(**BY_DEFAULT, User="bo", hours=2)


@pytest.mark.parametrize(
    ("runs", "defaults"),
    [
        ([ANN, BO], ['time = "3:00:00"', 'mem-per-cpu = "4G"']),
        ([ANN, BO, run(**BY_DEFAULT, User="cy", hours=20, peak_mib=16_000)], ['mem-per-cpu = "20G"']),
        ([ANN, BO, run(**BY_DEFAULT, User="cy", State="OUT_OF_MEMORY")], ['time = "3:00:00"']),
        ([ANN, BO, run(**BY_DEFAULT, User="cy", SubmitLine="sbatch --time-min=600 a")], ['mem-per-cpu = "4G"']),
        (
            [ANN, BO, run(TimelimitRaw=1500, gib=200, hours=24, peak_mib=190_000)],
            ['time = "3:00:00"', 'mem-per-cpu = "4G"'],
        ),
        ([ANN, ANN], []),
        ([run(TimelimitRaw=2000, gib=200, User=user) for user in ("ann", "bo")], []),
    ],
)
def test_a_lower_default_is_proposed_if_it_helps_two_users_and_fits_every_job_that_took_the_old_one(runs, defaults):
    rules = site_rules(tally_of(runs).similar, LAX)
    assert [rule.toml.partition("{ ")[2].removesuffix(" }\n") for rule in rules] == defaults


def test_samples_show_too_much_memory_but_lower_none():
    finding = habits(run(cpus=8, gib=64, hours=0.1), sampling=SAMPLES)["too_much_memory"]
    assert (finding.kind, finding.suggest) == ("too_much_memory", {}) and "usage --trap" in finding.fix


def test_a_request_says_what_accounting_cannot_know():
    conditions = " ".join(habits(run(cpus=8, hours=0.1))["serial"].conditions)
    assert all(option in conditions for option in ("--ntasks", "--signal", "--time-min"))
    assert "time" not in habits(run(cpus=8, hours=0.1, SubmitLine="sbatch --signal=USR1 a"))["serial"].suggest


def test_memory_on_unknown_nodes_is_measured_but_not_judged():
    (row,) = waste(run(cpus=9, busy=9, nodes=9, gib=900)).groups
    assert (row.memory_gb_hours_measured, row.memory_gb_hours_wasted, row.findings) == (900, None, [])


def test_a_node_that_slurm_keeps_losing_is_marked_and_its_neighbour_is_not():
    lost = {"State": "NODE_FAIL", "FailedNode": "n2", "nodes": 2, "cpus": 2}
    n2, n1 = waste(*(run(hours=hours, **lost) for hours in (1, 3, 5)), by="node").groups
    assert (n2.key, n2.failed, len(n2.findings), n1.failed, n1.findings) == ("n2", 3, 1, 0, [])
    assert not habits(*[run(**lost)] * 30, by="node")  # one outage


def test_hours_are_those_inside_the_period_and_unmeasured_ones_are_not_called_unused():
    half_inside = run(cpus=4, hours=2, Start=START - HOUR, End=START + HOUR)
    running = run(cpus=2, Start=END - HOUR, End="Unknown", State="RUNNING", User="bo")
    ann, bo = waste(running, half_inside).groups
    assert (ann.cpu_hours, ann.cpu_hours_measured, ann.cpu_hours_used, ann.cpu_hours_wasted) == (4, 4, 1, 3)
    assert (bo.cpu_hours, bo.cpu_hours_measured, bo.cpu_hours_used, bo.memory_gb_hours_used) == (2, 0, None, None)


def test_the_ranking_leaves_out_what_came_with_a_whole_node():
    groups = waste(run(User="whole", **WHOLE_NODE), run(User="some", cpus=4), run(User="most", cpus=8)).groups
    assert [(row.key, row.cpu_hours_wasted) for row in groups] == [("most", 7), ("some", 3), ("whole", 0)]


def test_endless_names_are_added_up_and_printed_as_text(monkeypatch, capsys):
    monkeypatch.setattr(report, "MOST_GROUPS", 2)
    found = waste(*(run(cpus=8, JobName=f"\x1b[2J{letter}\n") for letter in "abcde"), by="name")
    assert (found.groups[0].key, found.groups[0].jobs) == ("(others)", 3)
    print_waste(found, show_all=False)
    assert "\x1b" not in capsys.readouterr().out


def test_endless_requests_still_count_in_the_hours(monkeypatch):
    monkeypatch.setattr(report, "MOST_REQUESTS", 2)
    (row,) = waste(*(run(cpus=cpus) for cpus in (4, 5, 6, 4))).groups
    assert (row.cpu_hours, row.findings[0].jobs) == (19, 3)


def failing(fails, jobs=3000, nodes=50, seed=0):
    draw, failures = random.Random(seed), NodeFailures()
    for number in range(jobs):
        user, node = draw.choice("abc"), draw.randrange(nodes)
        node = node % 3 if user == "c" else node
        state = "FAILED" if draw.random() < fails(user, node) else "COMPLETED"
        failures.add(Job(number, user=user, nodes=(f"n{node}",), state=state))
    return dict(failures.findings())


@pytest.mark.parametrize("seed", range(5))
def test_a_node_is_judged_by_how_its_users_do_elsewhere(seed):
    assert not failing(lambda user, _: {"a": 0.02, "b": 0.3, "c": 0.95}[user], seed=seed)
    found = failing(lambda user, node: 0.6 if node == 7 or user == "c" else 0.05, seed=seed)
    assert list(found) == ["n7"] and found["n7"].user is None
    found = failing(lambda user, node: (user, node) == ("a", 9), seed=seed)
    assert "the cause may be in those jobs" in found["n9"].message


class Records:
    """Answers as sacct does, under a MaxQueryTimeRange."""

    def __init__(self, runs, longest):
        self.runs, self.longest = runs, timedelta(seconds=longest)

    def runs_from(self, start, end, _):
        until = min(end, start + self.longest).replace(microsecond=0)
        return until, (
            one.changed(steps=[step for step in one.steps if start <= at(step.start) < until])
            for one in self.runs
            if one.submit_time < until and (one.end_time or until) >= start
        )

    def runs_of(self, job_ids, _):
        return (one for one in self.runs * 2 if one.job_id in job_ids)


MOMENTS = st.integers(-2, 14).map(lambda n: START + 300 * n) | st.integers(START - 600, START + 4200)


@given(st.lists(st.tuples(st.lists(MOMENTS, min_size=3, max_size=3), st.booleans())), st.sampled_from([300, 450, HOUR]))
def test_each_run_of_a_period_comes_once(drawn, longest):
    runs = []
    for number, (moments, has_ended) in enumerate(drawn):
        submit, start, end = map(at, sorted(moments))
        times = {"submit_time": submit, "start_time": start, "end_time": end if has_ended else None}
        steps = [Step(name, start=int(moment.timestamp())) for name, moment in (("0", start), ("1", end))]
        runs.append(Job(number, nodes=("n1",), steps=steps, **times))
    first, last = at(START), at(START + HOUR)
    found = list(Period(Records(runs, longest), Choice(), first, last))
    wanted = [r for r in runs if r.start_time < last and (r.start_time >= first or (r.end_time or last) > first)]
    assert sorted(one.job_id for one in found) == [one.job_id for one in wanted]
    assert all(len(one.steps) == 2 for one in found)


@pytest.mark.parametrize("words", ["--all-users 12", "--all-users --user root", "--account a", "--by user --account="])
def test_options_that_do_not_fit_are_refused(words):
    done = run_slurmkit("usage", *words.split())
    assert (done.returncode, done.stdout) == (2, "") and "--" in done.stderr.splitlines()[-1]
