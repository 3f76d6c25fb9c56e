"""The sentences that all verdicts on pending jobs share."""

from __future__ import annotations

import re
import shlex
from datetime import datetime, timedelta

from slurmkit.diagnose import words
from slurmkit.diagnose.verdict import Verdict
from slurmkit.notation import whole_number
from slurmkit.notation.times import format_duration, from_epoch
from slurmkit.slurm.job_details import JobDetails
from slurmkit.slurm.squeue import QueuedJob

NEVER = "Waiting will not help."
BY_ITSELF = "It will start by itself."
BY_HOPE = (False, None, True)  # the values of never_starts, the most hopeful first
_FOR_EVER = timedelta(days=300)  # Slurm takes a job with no time limit to end in a year


def waits(job: JobDetails, kind: str, because: str, never_starts: bool | None, outlook: str = "") -> Verdict:
    """`outlook` says whether waiting helps. It is needed only where `never_starts` cannot."""
    outlook = outlook or {True: NEVER, False: BY_ITSELF, None: "Whether waiting helps is not known."}[never_starts]
    return Verdict(kind, f"Job {job.name} waits because {because}. {outlook}", never_starts=never_starts)


def is_foreseeable(time: datetime, now: datetime) -> bool:
    return time - now < _FOR_EVER


def estimate(job: JobDetails, now: datetime) -> str:
    start = job.job.start_time
    if start and start > now and is_foreseeable(start, now):
        return f"Slurm expects it to start at {words.moment(start, now)}."
    return "It will start by itself, but Slurm has no estimate of when."


def release(name: str) -> str:
    return f"`scontrol release {shlex.quote(name)}`"


def update(name: str, setting: str) -> str:
    return f"`{shlex.join(['scontrol', 'update', f'JobId={name}', setting])}`"


def shorten(job: JobDetails, minutes: int) -> str:
    return update(job.name, f"TimeLimit={format_duration(timedelta(minutes=minutes))}")


def holds(other: QueuedJob, what: str, now: datetime) -> str:
    """That another job has `what`, and until when."""
    end = from_epoch(whole_number(other.end_time)) if other.state != "PENDING" else None
    until = f", at most until {words.moment(end, now)}" if end and is_foreseeable(end, now) else ""
    return f"Job {short_name(other)} of {other.user} {what}{until}."


def short_name(job: QueuedJob) -> str:
    return re.sub(r"%\d+]$", "]", job.name)
