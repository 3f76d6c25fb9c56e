"""The thread that watches the job's time, winds this process's pools down, and requeues the job."""

from __future__ import annotations

import atexit
import functools
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from slurmkit.context import Place, here
from slurmkit.errors import RequeueError, SlurmkitError
from slurmkit.model.job import RUNNING
from slurmkit.pool.driver.deadline import Deadline
from slurmkit.pool.driver.pool import Pool
from slurmkit.pool.placements.driver_signals import seconds_since_warning
from slurmkit.pool.requeue.mark_file import MarkFile
from slurmkit.pool.requeue.rules import Margins, Tally, margins_of, may_get_more_time, next_mark
from slurmkit.pool.wire.channel import start_thread
from slurmkit.slurm.job_output import JobOutput
from slurmkit.slurm.own_job import OwnJob
from slurmkit.slurm.requeue import NO_JOB, NOT_BATCH, flush_output, forbidden, patiently, requeue_and_wait
from slurmkit.slurm.time_left import JobClock

TICK_SECONDS = 0.5
STUCK_SECONDS = 1.0  # in which the script may cancel what is left, or end with a task's error
LOSS_SECONDS = 5.0  # between two questions about a preemption
HEARING_SECONDS = 0.3  # for the driver to hear of a warning that has killed a task's step already
UPSET_SECONDS = 60.0  # after a warning of the user's, in which a failure may be its effect

logger = logging.getLogger("slurmkit")


class Work(NamedTuple):
    """A pool and its journal. The functions are called from another thread, and `sync` only while the pool is open."""

    pool: Pool
    tally: Callable[[], Tally]
    sync: Callable[[], None]


class Requeuer:
    """One for the whole process, so that all its pools count towards progress. It lasts until the process ends.

    `noun` is what messages call a task.
    """

    def __init__(self, place: Place, own: OwnJob, clock: JobClock, journal: str, noun: str) -> None:
        self._own, self._clock, self._noun, self._job = own, clock, noun, clock.parts[0]
        self._may_get_more_time = may_get_more_time(self._job)
        self._marks = MarkFile(self._job, repr([journal, *sys.argv]))
        self._output = JobOutput(self._job)
        self._output.put_back(place.node())
        self._open: dict[Deadline, Work] = {}
        self._of_closed = Tally()
        self._lock = threading.RLock()
        self._pid, self._next_loss_check = os.getpid(), 0.0
        self._is_preempted = self.is_leaving = self._is_off = self.has_warned = False
        self._error: RequeueError | None = None
        atexit.register(self._at_exit)
        start_thread("requeue", self._watch, self._give_up)

    def add(self, pool: Pool, tally: Callable[[], Tally], sync: Callable[[], None]) -> None:
        """Watch over a pool that has no task yet. `sync` makes its journal durable."""
        with self._lock:
            deadline = Deadline(self.on_failure)
            self._open[deadline] = Work(pool, tally, sync)
            self._set_deadlines(self._clock.read())
            pool.keep_to(deadline)
            if self._error:
                pool.break_with(self._error)

    def turn_off(self) -> None:
        """Let the job end at its limit after all."""
        self._is_off = True
        for deadline in list(self._open):
            deadline.at, deadline.withholds_errors = math.inf, False

    def requeue_now(self) -> None:
        """Requeue the job for work that is left after its pool has closed. Returns only by raising RequeueError."""
        with self._lock:
            try:
                if not self._error:
                    self._leave("it has work left")
            except (SlurmkitError, OSError) as error:
                self._give_up(error)
        if self._error:
            raise self._error

    @property
    def _margins(self) -> Margins:
        limits = [job.time_limit.total_seconds() for job in self._clock.parts if job.time_limit]
        return margins_of(min(limits, default=math.inf))

    def _set_deadlines(self, left: float) -> None:
        self.has_warned &= left <= self._margins.warning + TICK_SECONDS  # the limit may have been extended since
        for deadline in () if self._is_off else self._open:
            deadline.at = time.monotonic() + left - self._margins.warning
            deadline.withholds_errors = self._is_upset

    def on_failure(self) -> bool:
        """Tell whether a failure or a lost worker may be Slurm's doing, and if so withhold it from the script.

        A warning or a preemption with a grace time kills only the steps, and Slurm requeues no script that then fails.
        """
        if time.monotonic() >= self._next_loss_check and not self._is_off:
            self._next_loss_check = time.monotonic() + LOSS_SECONDS
            self._check_preemption()
            time.sleep(0 if self._is_upset else HEARING_SECONDS)
        for deadline in list(self._open) if self._is_upset else ():
            deadline.withholds_errors = True
        return self._is_upset

    @property
    def _is_upset(self) -> bool:
        return not self._is_off and (self.has_warned or self._is_preempted or seconds_since_warning() < UPSET_SECONDS)

    def _check_preemption(self) -> bool:
        with suppress(SlurmkitError):
            self._is_preempted |= self._own.controller.requeue_terms(self._job).is_preempted
        return self._is_preempted

    def _watch(self) -> None:
        while not self._error:
            time.sleep(TICK_SECONDS)
            with self._lock:
                self._output.copy()
                if not (self._is_off or self._error):
                    self._tick()

    def _is_stuck(self) -> bool:
        """Whether some pool can start nothing more, and none is running a task."""
        late = time.monotonic() - STUCK_SECONDS
        stuck = [each for each in self._open if each.stuck_since is not None and each.stuck_since < late]
        return bool(stuck) and not any(work.pool.unfinished for each, work in self._open.items() if each not in stuck)

    def _tick(self) -> None:
        for deadline, work in list(self._open.items()):
            if work.pool.has_closed:
                self._of_closed = self._of_closed.plus(work.tally())
                del self._open[deadline]
        left = before = self._clock.read()
        is_stuck, margins = self._is_stuck(), self._margins
        if is_stuck or left <= (margins.requeue if self.has_warned else margins.warning):
            left = self._clock.refresh()  # nothing is given up on old news
        self._set_deadlines(left)
        job, margins = self._clock.parts[0], self._margins
        if job.state not in RUNNING and job.reason != "TimeLimit":
            self.turn_off()  # it has been cancelled or requeued
        elif self._is_preempted:
            self._leave("it is being preempted")
        elif left <= margins.requeue:
            self._leave("its time is up")
        elif is_stuck and left <= before + TICK_SECONDS:
            self._leave(f"no further {self._noun} can finish in its time")
        elif left <= margins.warning and not self.has_warned:
            self.has_warned = True
            self._set_deadlines(left)
            for work in self._open.values():
                work.pool.warn_tasks(signal.SIGUSR1)

    def _leave(self, why: str) -> None:
        """Requeue the job, or raise."""
        self.is_leaving, works = True, list(self._open.values())
        patience = time.monotonic() + self._margins.requeue / 2
        for halted in [work.pool.halt() for work in works if not work.pool.has_closed]:
            halted.wait(patience - time.monotonic())
        tally = functools.reduce(Tally.plus, (work.tally() for work in works), self._of_closed)
        tally = tally.plus(Tally(unfinished=sum(deadline.unfinished for deadline in self._open)))
        for work in works:
            if not work.pool.has_closed:
                work.sync()
        if not self._check_preemption():
            self._marks.write(next_mark(tally, self._marks.mark_for(tally), self._may_get_more_time, self._noun))
        flush_output()  # which comes before the line
        logger.warning(
            f"requeuing job {self._job.display_id} after its run {self._job.restarts + 1}, as {why}; "
            f"{self._noun}s done: {tally.done}, left: {tally.left}"
        )
        requeue_and_wait(self._own, self._output)

    def _give_up(self, cause: BaseException) -> None:
        with self._lock:
            self.is_leaving = False
            self._error = RequeueError(f"job {self._job.display_id} is not requeued: {cause}")
            pools = [work.pool for work in self._open.values() if not work.pool.has_closed]
            for pool in pools:
                pool.break_with(self._error)
            if not pools and threading.current_thread() is not threading.main_thread():
                logger.warning(str(self._error))

    def _at_exit(self) -> None:
        """Delete what was kept for a next run, unless this exit is a handler's answer to a requeue."""
        if os.getpid() != self._pid or self.is_leaving:
            return
        self._is_off = True
        with self._lock, suppress(SlurmkitError):
            if self._own.parts()[0].state not in RUNNING:
                self._output.copy()
                return
            self._error = self._error or RequeueError("the program has ended")
            self._output.delete_copies()
            self._marks.on_program_end()


_requeuers: dict[int, Requeuer] = {}  # by process, as a fork has no thread


def current_requeuer() -> Requeuer | None:
    return _requeuers.get(os.getpid())


def start_requeuer(journal: str, option: str, noun: str) -> Requeuer | None:
    """Return this process's requeuer. Outside a batch job, warn that `option` has no effect, and return None.

    Raises SlurmkitError if a batch job cannot be requeued, since nobody reads its warnings before its time is up.
    """
    if requeuer := current_requeuer():
        return requeuer
    if not (own := OwnJob.of(place := here())):
        logger.warning(f"{option} has no effect, as {NO_JOB}")
        return None
    clock = JobClock(place, own)
    try:
        patiently(clock.ask)
        if not (job := clock.parts[0]).is_batch:
            logger.warning(f"{option} has no effect, as {NOT_BATCH}")
            return None
        if not patiently(lambda: own.controller.requeue_terms(job)).is_allowed:
            raise forbidden(job)
    except SlurmkitError as error:
        raise RequeueError(f"{option} cannot work: {error}") from None
    return _requeuers.setdefault(os.getpid(), Requeuer(place, own, clock, journal, noun))
