"""A job's script, which the controller has for a while and accounting may store."""

from __future__ import annotations

from contextlib import suppress

from slurmkit.errors import SlurmkitError
from slurmkit.model.job import Job
from slurmkit.slurm import sacct
from slurmkit.slurm.commands import cluster_options, run

_ANSWER_SECONDS = 5.0


def batch_script(job: Job, *, may_be_in_queue: bool = True, may_be_stored: bool) -> str:
    """Empty if neither gives it to this user."""
    job_id = str(job.het_job_id or job.job_id)
    with suppress(SlurmkitError):
        argv = ["scontrol", *cluster_options(job.cluster), "write", "batch_script", job_id, "-"]
        if may_be_in_queue and (script := run(argv, timeout=_ANSWER_SECONDS)).startswith("#!"):
            return script
    with suppress(SlurmkitError):
        if may_be_stored:
            return sacct.scripts([job_id], job.cluster).get(job.leading_id, "")
    return ""
