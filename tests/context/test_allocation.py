import os
from datetime import datetime, timezone

import slurmkit


def test_allocation():
    assert slurmkit.allocation() is None
    os.environ.update(SLURM_JOB_ID="7", SLURM_JOB_NODELIST="z[09-10],a1", SLURM_JOB_CPUS_PER_NODE="72(x2),36")
    os.environ.update(SLURM_JOB_END_TIME="86400", SLURM_JOB_ID_HET_GROUP_0="3", SLURM_JOB_NODELIST_HET_GROUP_0="old")
    job = slurmkit.allocation()
    assert (job.job_id, job.total_cpus, job.end_time) == (7, 180, datetime(1970, 1, 2, tzinfo=timezone.utc))
    assert list(job.nodes.items()) == [("z09", 72), ("z10", 72), ("a1", 36)]
    os.environ["SLURM_JOB_CPUS_PER_NODE"] = "72,36"
    assert slurmkit.allocation() is None


def test_counts_pair_with_nodes_in_slurms_order():
    os.environ.update(
        SLURM_JOB_ID="7", SLURM_JOB_NODELIST="r[0-1]s[0-1]n[0-1]", SLURM_JOB_CPUS_PER_NODE="1(x2),2(x2),3(x4)"
    )
    nodes = slurmkit.allocation().nodes
    assert (nodes["r1s0n0"], nodes["r0s1n0"]) == (2, 3)
