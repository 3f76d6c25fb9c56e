import pytest
from hypothesis import given
from hypothesis import strategies as st

import slurmkit
from slurmkit.notation.cpulist import format_cpu_list
from slurmkit.notation.job_ids import leading_id, parse_job_id, task_ids_of
from tests.command import run_slurmkit


@pytest.mark.parametrize(
    "job_id", ["", "-1", "--help", 0, -3, True, 1.0, None, "1_", "1,2", "٣", 2**32, 10**5000], ids=type
)
def test_a_bad_job_id_is_refused_before_slurm_sees_it(job_id):
    with pytest.raises(ValueError, match="not a job id"):
        slurmkit.job(job_id)


@given(st.integers(1, 2**31), st.sampled_from(["", "_0", "_12", "+1"]), st.integers(1, 10))
def test_leading_zeros_go(number, part, width):
    assert parse_job_id(f" {number:0{width}}{part}") == f"{number}{part}"
    assert leading_id(f"{number}{part}") == number


def test_why_reads_ids_as_the_other_commands_do():
    log = "[2026-01-01T00:00:00] Requeuing JobId=7\n"
    assert "Job 7 was requeued once" in run_slurmkit("why", "007", "--log=-", input=log).stdout
    assert "'0' is not a job id" in run_slurmkit("why", "0", "--log=-", input=log).stderr


@given(st.sets(st.integers(0, 300), min_size=1))
def test_the_tasks_of_an_array_are_read_back(tasks):
    assert task_ids_of(f"12_[{format_cpu_list(tasks)}%3]") == sorted(tasks)


def test_tasks_with_a_step_and_jobs_with_none():
    assert [task_ids_of(name) for name in ("12_[1-7:3,9]", "12_5", "12", "12+1")] == [[1, 4, 7, 9], [5], [], []]
