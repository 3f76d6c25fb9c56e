import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmkit.host.cgroup_paths import step_of_cgroup


@pytest.mark.parametrize(
    ("membership", "found"),
    [
        (b"3:cpu:/system.slice/slurmd.service\n2:cpuset:/slurm_n1/uid_1000/job_2/step_0\n", ("2", "0")),
        (b"4:memory:/slurm/uid_1/job_2\n2:freezer:/slurm/uid_1/job_2/step_extern\n", ("2", "extern")),
        (b"0::/kube/x/system.slice/slurmstepd.scope/job_13/step_0+1/user/task_0\n", ("13", "0")),
        (b"0::/system.slice/n1_slurmstepd.scope/s0PDMANTJATS00/step_batch/user\n", ("s0PDMANTJATS00", "batch")),
        (b"0::/system.slice/slurmd.service\n", None),
        (b"0::/pbs/job_12/step_0\n", None),
    ],
)
def test_layouts(membership, found):
    assert step_of_cgroup(membership) == found


@given(st.binary(), st.integers(0, 2**32))
def test_damage_on_other_lines_does_not_hide_the_job(noise, job):
    assert step_of_cgroup(noise + b"\n0::/slurmstepd.scope/job_%d/step_3\n" % job) == (str(job), "3")
