import pytest
from hypothesis import given
from hypothesis import strategies as st

import slurmkit
from slurmkit.notation.job_ids import leading_id, parse_job_id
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
