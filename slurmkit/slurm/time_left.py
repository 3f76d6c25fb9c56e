"""How long the job that this process is in may still run.

Only the controller knows. SLURM_JOB_END_TIME starts in 23.02, and stays as it was at the launch.
"""

from __future__ import annotations

import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

from slurmkit.context import STEP, Place, here
from slurmkit.context.ranks import worker_share
from slurmkit.errors import SlurmCommandError, SlurmkitError
from slurmkit.model.job import RUNNING, Job
from slurmkit.notation.times import NO_LIMIT_SECONDS, real_limit
from slurmkit.slurm.job_output import JobOutput
from slurmkit.slurm.own_job import OwnJob

MINUTE = 60.0
NOTICE_SECONDS = 15.0  # of a limit that was cut
LAST_SECONDS = 300.0  # in which the controller is asked every NOTICE_SECONDS
ASKERS = 64  # processes of one job, beyond which each asks less often
SUSPENSION_SECONDS = 1.0  # the shortest that is noticed at once

logger = logging.getLogger("slurmkit")


def _seconds_of(job: Job, now: float) -> float:
    limit = real_limit(job.time_limit.total_seconds() if job.time_limit else None)
    if job.state == "SUSPENDED":  # its end is moved only when it is resumed
        return limit - (job.elapsed or timedelta()).total_seconds() if limit else math.inf
    if not job.end_time or not job.start_time:
        return math.inf
    # A preemption's grace time ends even a job that has no limit.
    has_end = limit or (job.end_time - job.start_time).total_seconds() < NO_LIMIT_SECONDS
    return job.end_time.timestamp() - now if has_end else math.inf


def seconds_left(parts: Sequence[Job], now: float) -> float:
    """Return the seconds until the first of a job's running parts must end. They are negative past that."""
    if parts[0].state not in RUNNING:
        return 0.0
    return min(_seconds_of(job, now) for job in parts if job.state in RUNNING)


def seconds_to_next_question(left: float, elapsed: float, askers: int) -> float:
    """Choose when to ask the controller again.

    Limits are whole minutes, so a cut moves the end by whole minutes. One question shortly before each moment at
    which the job could end therefore misses no cut.
    """
    period = (MINUTE if left > LAST_SECONDS else NOTICE_SECONDS) * math.ceil(askers / ASKERS)
    seconds = ((-elapsed if left == math.inf else left) - NOTICE_SECONDS) % period
    return seconds if seconds >= SUSPENSION_SECONDS else seconds + period


class JobClock:
    """Counts down between questions to the controller. `parts` is its last answer, and is empty before the first."""

    def __init__(self, place: Place, job: OwnJob, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._place, self._job, self._monotonic = place, job, monotonic
        self.parts: list[Job] = []
        self._end: float | None = None
        self._due = -math.inf
        self._last_read = monotonic()
        self._longest_pause = 0.0  # between two readings, that was no suspension
        self._has_warned = False

    def _askers(self) -> int:
        """Guess how many of the job's processes may be asking."""
        if share := worker_share(self._place):
            return max(sum(job.total_cpus for job in self.parts) // share[0], 1)
        return (self._place.context == STEP and self._place.job.number("SLURM_STEP_NUM_TASKS")) or 1

    def ask(self) -> float:
        """Ask the controller now, and return the seconds left. Raises SlurmkitError if it does not tell."""
        self._due = self._monotonic() + MINUTE
        self.parts = self._job.parts()
        leader, now, self._last_read = self.parts[0], time.time(), self._monotonic()
        left, elapsed = seconds_left(self.parts, now), now - (leader.start_time.timestamp() if leader.start_time else 0)
        self._end, self._has_warned = self._last_read + left, False
        is_paused = leader.state == "SUSPENDED"  # under salloc, this process runs on meanwhile
        self._due = self._last_read + seconds_to_next_question(0.0 if is_paused else left, elapsed, self._askers())
        return left

    def refresh(self) -> float:
        """As `ask`, but if the controller does not tell, warn and go by what is known. Raises if nothing is."""
        try:
            return self.ask()
        except SlurmkitError as error:
            if self._end is None:
                self._end = self._end_at_launch(error)
            if not self._has_warned:
                self._has_warned = True
                logger.warning(f"the time left is unsure, as it may miss a changed limit or a suspension: {error}")
            self._last_read = self._monotonic()
            return self._end - self._last_read

    def _end_at_launch(self, error: SlurmkitError) -> float:
        start, end = (self._place.job.number(f"SLURM_JOB_{name}_TIME") for name in ("START", "END"))
        if not (end and isinstance(error, SlurmCommandError)):
            raise error
        return self._monotonic() + end - time.time() if real_limit(end - (start or 0)) else math.inf

    def read(self) -> float:
        """Return the seconds left, which are infinite with no limit. It seldom asks the controller."""
        now, end = self._monotonic(), self._end
        pause, self._last_read = now - self._last_read, now
        # Slurm stops a job's processes to suspend it, so they see only that an unusually long time has passed.
        if end is not None and now < self._due and pause < self._longest_pause + SUSPENSION_SECONDS:
            return end - now
        left = self.refresh()
        if end is not None and self._last_read + left <= end + SUSPENSION_SECONDS:
            self._longest_pause = max(self._longest_pause, pause)
        return left


_clocks: dict[str | None, JobClock | None] = {}  # by SLURM_JOB_ID


def _new_clock() -> JobClock | None:
    if not (job := OwnJob.of(place := here())):
        return None
    clock = JobClock(place, job)
    clock.refresh()
    if clock.parts:
        JobOutput(clock.parts[0]).put_back(place.node())
    return clock


def time_left() -> timedelta | None:
    """Return how long this job may still run, or None outside a job and in one with no time limit.

    It is cheap enough for every iteration of a loop, as it asks the controller only about once a minute.
    """
    if (key := os.environ.get("SLURM_JOB_ID")) not in _clocks:
        _clocks[key] = _new_clock()
    seconds = clock.read() if (clock := _clocks[key]) else math.inf
    return None if seconds == math.inf else timedelta(seconds=max(seconds, 0.0))
