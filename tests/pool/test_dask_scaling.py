"""The decisions of a dask cluster in jobs."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.model.resources import Partition
from slurmkit.pool.dask_cluster.memory import is_default_less
from slurmkit.pool.dask_cluster.scaling import (
    DaskJob,
    Load,
    RecentDemand,
    jobs_for_data,
    jobs_for_tasks,
    jobs_to_retire,
)
from slurmkit.pool.placements.sbatch_options import sets_memory

HOUR = 3600
FRESH, EXPIRING, OVERDUE = 3000, 800, 400  # seconds left


def job(name, seconds_left=FRESH, **fields):
    return DaskJob(name, seconds_left=seconds_left, life_seconds=HOUR, **fields)


@pytest.mark.parametrize(
    ("load", "workers_per_job", "threads", "jobs"),
    [
        (Load(), 1, 1, 0),
        (Load(scatters=3), 1, 1, 1),
        (Load(tasks=14, target_workers=14), 1, 1, 14),
        (Load(tasks=14, target_workers=14), 2, 4, 2),
        (Load(tasks=1000, target_workers=2), 1, 1, 2),
        (Load(tasks=1, target_workers=0), 1, 1, 1),
    ],
)
def test_jobs_for_tasks(load, workers_per_job, threads, jobs):
    assert jobs_for_tasks(load, workers_per_job, threads) == jobs


def test_any_data_needs_a_job_and_much_needs_more():
    sizes = (None, 0, 500, 501)
    assert [jobs_for_data(Load(data_bytes=size), [job("a", memory_bytes=1000)], 0.5) for size in sizes] == [0, 1, 1, 2]
    assert jobs_for_data(Load(data_bytes=10**12), [], 0.5) == 1


def test_demand_is_remembered_for_each_number_of_jobs():
    demand = RecentDemand()
    for now, jobs in enumerate([2, 8, 3, 0, 1]):
        demand.note(jobs, now)
    assert [demand.most_since(since) for since in (0, 2, 3, 5)] == [8, 3, 1, 0]


def test_a_replacement_is_asked_for_sooner_where_jobs_wait_long():
    assert [job("a").notice_seconds(arrival) for arrival in (5, 600, HOUR)] == [900, 1230, 1800]
    assert not DaskJob("unlimited").is_expiring(HOUR) and DaskJob("unlimited").seconds_left == math.inf


@pytest.mark.parametrize(
    ("jobs", "wanted", "kept", "retired"),
    [
        ([job("a", data_bytes=9), job("b", data_bytes=1), job("c", tasks=1)], 1, 2, "b"),
        ([job("a"), job("b")], 0, 2, ""),
        ([job("a", has_actors=True), job("b", data_bytes=9)], 1, 1, "b"),
        ([job("a"), job("b", is_retiring=True), job("c", workers=0)], 1, 1, ""),
        ([job("a", OVERDUE)], 1, 1, ""),
        ([job("a", OVERDUE)], 0, 0, "a"),
        ([job("a", EXPIRING, tasks=1), job("b")], 1, 1, "a"),
        ([job("a", EXPIRING, tasks=1), job("b", EXPIRING, tasks=1), job("c")], 2, 2, "a"),
        ([job("a", EXPIRING, tasks=1), job("b", EXPIRING, tasks=1)], 2, 2, ""),
        ([job("a", OVERDUE + 1, tasks=1), job("b", OVERDUE, tasks=1), job("c", OVERDUE, tasks=1)], 3, 3, "bc"),
    ],
)
def test_jobs_to_retire(jobs, wanted, kept, retired):
    assert "".join(jobs_to_retire(jobs, wanted, kept, arrival_seconds=5)) == retired


STATES = st.fixed_dictionaries(
    {"seconds_left": st.sampled_from([FRESH, EXPIRING, OVERDUE]), "tasks": st.integers(0, 1)}
)


@given(st.lists(STATES, min_size=1, max_size=6), st.integers(1, 6), st.integers(0, 3))
def test_a_job_stays_while_one_is_wanted_and_no_lasting_job_that_is_wanted_goes(states, wanted, spare):
    jobs = [job(str(number), **state) for number, state in enumerate(states)]
    retired = jobs_to_retire(jobs, wanted, wanted + spare, arrival_seconds=5)
    fresh = [each for each in jobs if each.seconds_left == FRESH]
    assert len(retired) < len(jobs)
    assert sum(each.name not in retired for each in fresh) >= min(wanted, len(fresh))
    assert not any(each.tasks and each.name in retired for each in fresh)


def test_memory_is_asked_for_only_where_every_default_is_too_small():
    plain, large = Partition("plain", True, None), Partition("large", False, None, default_mib_per_cpu=4000)
    small = {"defmempercpu": "100"}
    assert is_default_less(512, 1, [plain], small) and is_default_less(512, 8, [plain], {"defmempernode": "300"})
    assert not is_default_less(512, 8, [plain], small)
    assert not is_default_less(512, 1, [plain, large], small)
    assert not is_default_less(512, 1, [plain], {"defmempernode": "UNLIMITED"})
    assert sets_memory(["--mem-per-cpu=1G"], {}) and sets_memory([], {"SBATCH_MEM_PER_NODE": "1G"})
    assert not sets_memory(["--mem-bind=local"], {})
