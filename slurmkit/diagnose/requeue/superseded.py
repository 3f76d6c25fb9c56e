"""Whether Slurm has abandoned the copy of the job that this process belongs to."""

from __future__ import annotations

from dataclasses import dataclass

from slurmkit.context import BATCH, NONE, SALLOC, Place, Variables, here, job_id_in, launch_environment
from slurmkit.errors import SlurmCommandError
from slurmkit.model.job import Job, main_part
from slurmkit.slurm.controller import connect

_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT")


@dataclass(frozen=True)
class JobCopy:
    """What this process knows of itself. None where it does not."""

    job_id: int
    sluid: str | None = None
    batch_host: str | None = None
    restarts: int | None = None


def this_copy(place: Place) -> JobCopy | None:
    job_id = job_id_in(place.job)
    if not job_id or place.context in (NONE, SALLOC):
        return None
    # Only the batch script is told the restart count, and only when it is above 0. So that a count which was unset
    # or changed since cannot stop a healthy job, take the variables that the script started with.
    launched = Variables(launch_environment(place.host, place.job) if place.context == BATCH else {})
    if job_id_in(launched) != job_id:
        # A step of a heterogeneous job has its component's SLUID, and salloc in a job leaves that job's.
        own_sluid = place.context != BATCH and "SLURM_HET_SIZE" not in place.job.environ
        sluid = place.job.text("SLURM_JOB_SLUID") if own_sluid else ""
        return JobCopy(job_id, sluid or None)
    restarts = launched.number("SLURM_RESTART_COUNT", least=0) if "SLURM_RESTART_COUNT" in launched.environ else 0
    return JobCopy(job_id, launched.text("SLURM_JOB_SLUID") or None, launched.text("SLURMD_NODENAME") or None, restarts)


def compare(ours: JobCopy, now: Job) -> tuple[bool | None, str]:
    if now.state in _WAITING:
        return True, "the job is waiting in the queue again"
    if now.restarts:
        if ours.sluid and now.sluid and ours.sluid != now.sluid:
            return True, f"the job now runs as {now.sluid}"
        if ours.batch_host and now.batch_host and ours.batch_host != now.batch_host:
            return True, f"the job's script now runs on {now.batch_host}"
        # A count inherited from a parent job can only be too high, so it can hide a requeue but not invent one.
        if ours.restarts is not None and ours.restarts < now.restarts:
            return True, "the job has been restarted since this copy began"
    if now.state not in ("RUNNING", "SUSPENDED", "CONFIGURING"):
        return None, f"the job is {now.state}"
    if not now.restarts or ours.restarts == now.restarts or (ours.sluid and ours.sluid == now.sluid):
        return False, "this is the job's current run"
    return None, "the job has been restarted, and this process cannot tell which run it belongs to"


def check(timeout: float = 10) -> tuple[bool | None, str]:
    """The answer and its reason."""
    if not (ours := this_copy(here())):
        return None, "this process is not in a job"
    try:
        now = main_part(connect(timeout=timeout).jobs(str(ours.job_id), layouts=False), str(ours.job_id))
    except SlurmCommandError as error:
        return None, str(error)
    return compare(ours, now) if now else (None, "the controller does not have the job")


def superseded() -> bool | None:
    """Whether Slurm has abandoned this copy of the job: True only on positive evidence, None if that cannot be told.

    It makes one call to the controller, of at most 10 seconds. It is a check, not a lock: the job can be requeued
    right after it.
    """
    return check()[0]
