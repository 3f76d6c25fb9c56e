"""The edges of each finding. tests/cluster has them fire on real jobs."""

from dataclasses import replace
from datetime import datetime, timezone

import pytest

from slurmkit.host.nvml import GpuUse
from slurmkit.model.job import NodeLayout
from slurmkit.usage.live.measurements import ActiveThread, Memory
from slurmkit.usage.live.report import build_report
from tests.usage.machines import job, process, usage, working

OWN, ALL = [0, 1, 8, 9], list(range(16))
LATER = datetime(2022, 1, 1, tzinfo=timezone.utc)


def kinds(*used, jobs=None):
    rows = build_report({"n1": usage(*used)}, jobs or [job()]).jobs
    return [[finding.kind for finding in row.findings] for row in rows]


CASES = {
    "one CPU of four": ({}, []),
    "asleep": ({"busy_cpus": 0.01, "runnable_threads": 0}, ["idle"]),
    "starved": ({"busy_cpus": 0.0}, []),
    "hidden": ({"busy_cpus": None, "runnable_threads": None, "has_hidden": True}, []),
    "new": ({"busy_cpus": 0.0, "runnable_threads": 0, "steady": False}, []),
    "one thread too many": ({"runnable_threads": 5}, []),
    "half as many again": ({"runnable_threads": 6}, ["oversubscribed"]),
    "unconfined and greedy": ({"busy_cpus": 9.0}, ["oversubscribed"]),
    "all bound to one CPU": ({"runnable_threads": 4, "active": [ActiveThread(50, 0, [0])] * 4}, ["oversubscribed"]),
    "each bound to its own": ({"runnable_threads": 4, "active": [ActiveThread(50, c, [c]) for c in OWN]}, []),
    "roams where nothing is bound": ({"active": [ActiveThread(50, 5, ALL)], "task_affinities": [ALL]}, []),
    "undid its binding": ({"active": [ActiveThread(50, 5, ALL)], "task_affinities": [OWN]}, ["stray"]),
    "pinned elsewhere": ({"active": [ActiveThread(50, 2, [2])], "task_affinities": [ALL]}, ["stray"]),
    "just moved in": ({"active": [ActiveThread(50, 5, OWN)], "cpuset": OWN}, []),
}


@pytest.mark.parametrize(("facts", "expected"), CASES.values(), ids=CASES)
def test_one_job(facts, expected):
    assert kinds(working(**facts)) == [expected]


@pytest.mark.parametrize(("name", "expected"), [("solver", ["single_node"]), ("srun", []), ("mpirun", []), ("ssh", [])])
def test_single_node_from_the_batch_host_alone(name, expected):
    assert kinds(working(processes=[process(name=name)]), jobs=[job(nodes=("n1", "n2"))]) == [expected]


def test_a_node_that_was_not_measured_is_not_taken_for_unused():
    assert kinds(working(processes=[process(step="0")]), jobs=[job(nodes=("n1", "n2"))]) == [[]]


def test_jobs_that_began_or_ended_during_the_window():
    assert kinds() == [["idle"]]
    assert kinds(jobs=[job(start_time=LATER)]) == [[]]
    assert kinds(working(), jobs=[job(state="COMPLETED", end_time=LATER)]) == []


def test_slurms_ids_are_not_translated_for_hardware_that_is_not_there():
    (row,) = build_report({"n1": usage(working(task_affinities=[ALL]))}, [job(slurm_ids=[0, 1, 62, 63])]).jobs
    assert (row.cpus, row.cpus_from) == (ALL, "affinity")


GIB = 1 << 30
WASTE = {
    "a tenth of a CPU": ({"busy_cpus": 0.1}, [50, 50], ["underused"]),
    "a quarter of its CPUs": ({"busy_cpus": 4.0}, [50, 50], []),
    "waiting for CPUs": ({"busy_cpus": 0.1, "runnable_threads": 16}, [50, 50], []),
    "asleep": ({"busy_cpus": 0.0, "runnable_threads": 0}, [0, 0], ["idle", "idle_gpu"]),
    "just begun": ({"busy_cpus": 0.1, "steady": False}, [0, 0], []),
    "one GPU of two": ({}, [90, 0], ["idle_gpu"]),
    "GPUs that NVML cannot measure": ({}, [None, None], []),
    "little memory": ({"memory": Memory(GIB, 0, 0, GIB), "age_seconds": 700}, [50, 50], ["underused"]),
    "little memory so far": ({"memory": Memory(GIB, 0, 0, GIB), "age_seconds": 60}, [50, 50], []),
    "a peak behind the cache": ({"memory": Memory(GIB, 0, 99 * GIB, 100 * GIB), "age_seconds": 700}, [50, 50], []),
}


@pytest.mark.parametrize(("facts", "percents", "expected"), WASTE.values(), ids=WASTE)
def test_waste_in_a_large_job(facts, percents, expected):
    large = replace(job(), layout={"n1": NodeLayout(tuple(ALL), 200 * GIB, "gpu:2(IDX:0-1)")})
    gpus = [GpuUse(minor, None, None, percent, 0, GIB, []) for minor, percent in enumerate(percents)]
    node = usage(working(**{"busy_cpus": 15.0} | facts))._replace(gpus=gpus)
    (row,) = build_report({"n1": node}, [large], slurms_gpus={"n1": 2}).jobs
    assert [finding.kind for finding in row.findings] == expected
