"""From what Slurm says of a job or step that has ended to the cause of its workers' loss."""

from __future__ import annotations

import re
from datetime import timedelta

from slurmkit.escaping import printable
from slurmkit.model.job import Job
from slurmkit.notation.times import format_duration
from slurmkit.pool.causes import OUT_OF_MEMORY, Cause, Kind

# By the job's state.
ENDINGS = {
    "BOOT_FAIL": Cause(Kind.NODE_FAILED, "could not boot its node"),
    "CANCELLED": Cause(Kind.CANCELLED, "was cancelled"),
    "COMPLETED": Cause(Kind.EXITED, "ended"),
    "DEADLINE": Cause(Kind.TIME_LIMIT, "missed its deadline"),
    "FAILED": Cause(Kind.EXITED, "failed"),
    "NODE_FAIL": Cause(Kind.NODE_FAILED, "lost its node"),
    "OUT_OF_MEMORY": OUT_OF_MEMORY,
    "PREEMPTED": Cause(Kind.PREEMPTED, "was preempted"),
    "TIMEOUT": Cause(Kind.TIME_LIMIT, "reached its time limit"),
    "": Cause(Kind.EXITED, "has left the queue"),
}
# What slurmstepd and srun write, the most telling first. What tasks print never reaches that log.
_IN_A_LOG = {
    Kind.TIME_LIMIT: r"DUE TO TIME LIMIT",
    Kind.PREEMPTED: r"DUE TO PREEMPTION",
    Kind.NODE_FAILED: r"DUE TO NODE FAILURE|Node failure on",
    Kind.OUT_OF_MEMORY: r"oom[-_]kill event|: Out Of Memory|[Ee]xceeded (job |step )?(virtual )?memory limit",
    Kind.CANCELLED: r"\*\*\* (JOB|STEP) .* CANCELLED AT",
}
_VAGUE_KINDS = (Kind.EXITED, Kind.KILLED, Kind.UNRESPONSIVE, Kind.CANCELLED)  # OverMemoryKill cancels a job
# A batch that began within either of these from its job's start has had all the time that such a job gives.
EARLY_SECONDS = 5.0
EARLY_SHARE = 0.02
LAUNCH_SECONDS = 30.0  # of a job's time that may pass before its agent starts


def of_job(job: Job) -> Cause:
    """The cause for a job that has ended."""
    kind, text = ENDINGS[job.state]
    words = ", ".join(printable(word) for word in (job.state, job.reason and job.why.text) if word)
    return Cause(kind, f"{text} ({words})" if words else text)


def of_working_job(job: Job, time_limit: timedelta | None, late_seconds: float, life_seconds: float) -> Cause:
    """Return the cause for a job that ended while it worked.

    As `of_job`, for one that lived `life_seconds`, and began its last batch `late_seconds` after it was ready.
    `time_limit` is what a fresh job would get. This one's may have been cut short.
    """
    began_early = late_seconds <= max(EARLY_SECONDS, EARLY_SHARE * life_seconds)
    had = timedelta(seconds=life_seconds + LAUNCH_SECONDS)
    if job.state == "TIMEOUT" and began_early and time_limit and had >= time_limit:
        return Cause(
            Kind.TOO_LONG,
            f"reached its time limit of {format_duration(time_limit)}, although the task had all of that time. "
            "Give the workers' jobs a longer --time among the sbatch options, or split the task",
        )
    return of_job(job)


def with_log(cause: Cause, end_of_log: str) -> Cause:
    """Append the end of the job's or step's log, which may also tell the kind more exactly."""
    told = [kind for kind, pattern in _IN_A_LOG.items() if re.search(pattern, end_of_log)]
    return Cause(told[0] if told and cause.kind in _VAGUE_KINDS else cause.kind, cause.text + end_of_log)
