"""tests/cluster/test_clean_env.py has the cases that need a real job's processes."""

import os

import pytest

import slurmkit


def test_clean_env_keeps_settings_and_drops_the_job():
    kept = dict.fromkeys(["SLURM_CONF", "SLURM_JWT", "SBATCH_ACCOUNT", "OMP_NUM_THREADS", "OMPI_MCA_btl"], "1")
    dropped = "SLURM_JOB_ID SLURM_CPU_BIND SLURM_EXPORT_ENV SLURMD_NODENAME SRUN_CPUS_PER_TASK SLURM_NEW_IN_2030 "
    dropped += "CUDA_VISIBLE_DEVICES PMIX_RANK LOCAL_WORLD_SIZE RANK MASTER_ADDR SLURMKIT_CPUS"
    expected = os.environ | kept
    expected.pop("TMPDIR", None)
    os.environ.update(kept | dict.fromkeys(dropped.split(), "12") | {"TMPDIR": "/scratch/job.12"})
    assert slurmkit.clean_env() == expected
    assert "SLURM_JOB_ID" in os.environ


SHARED = {"SLURM_HINT": "nomultithread", "SLURM_MPI_TYPE": "pmix", "SLURM_CPU_FREQ_REQ": "High"}
BATCH = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "n1"}


@pytest.mark.parametrize(
    ("job", "kept"),
    [({}, set(SHARED)), (BATCH, set(SHARED)), (BATCH | {"SLURM_STEP_ID": "0"}, {"SLURM_HINT"})],
    ids=["no-job", "batch", "step"],
)
def test_the_users_settings_stay_unless_a_step_can_have_set_them(job, kept):
    os.environ.update(SHARED | job | {"SLURM_KILL_BAD_EXIT": "1"})
    assert set(slurmkit.clean_env()) & {*SHARED, *job, "SLURM_KILL_BAD_EXIT"} == {*kept, "SLURM_KILL_BAD_EXIT"}
