"""All the worker jobs of one pool or dask cluster: their script, and one squeue and one scancel for every set."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Sequence, Set
from typing import NamedTuple

from slurmkit.errors import SlurmCommandError
from slurmkit.model.job import PAUSED, Job
from slurmkit.pool.placements import worker_jobs
from slurmkit.pool.placements.background import AwakeClock, BackgroundCommand, Poll
from slurmkit.pool.placements.cleanup import SCRIPT, PoolFolder, cancel_jobs
from slurmkit.pool.placements.job_set import JobRequest, JobSet
from slurmkit.pool.placements.placement import logger
from slurmkit.pool.signals import WARNING_SIGNALS, ignoring_in_shell
from slurmkit.slurm import sbatch

POLLS_FOR_A_CAUSE = 3  # a job that has ended is COMPLETING at first, which says nothing of why
CANCEL_AGAIN_SECONDS = 5.0
SBATCH_WAIT_SECONDS = 2.0


class PollResult(NamedTuple):
    """What squeue has said of the working jobs that are in doubt."""

    lost: dict[str, Job | None]  # None for one that is disconnected, although Slurm does not say that it has ended
    suspended: list[str]


class JobTracker:
    """Call `poll`, each set's `resize` and `cancel_released` at each tick, from one thread at a time.

    Every job runs `command`, followed by the arguments of its set.
    """

    def __init__(self, folder: PoolFolder, command: Sequence[str]) -> None:
        self._folder = folder.path
        shield = ignoring_in_shell(WARNING_SIGNALS)  # until the program handles them
        folder.write(SCRIPT, os.fsencode(f'#!/bin/sh\n{shield}exec {shlex.join(command)} "$@"\n'))
        self.sets: list[JobSet] = []
        self._clock = AwakeClock()
        self._cancelling, self._polling = BackgroundCommand(), Poll()
        self._to_cancel: set[str] = set()
        self._cancelled: set[str] = set()  # by the latest scancel
        self._polled: dict[JobSet, set[str]] = {}
        self._polls_in_doubt: dict[str, int] = {}  # since each job was disconnected
        self._arrays = 0

    def add_set(self, request: JobRequest, *arguments: str) -> JobSet:
        self.sets.append(JobSet(request, self._folder / SCRIPT, arguments))
        return self.sets[-1]

    def poll(self, quiet: Set[str], disconnected: Set[str] = frozenset()) -> PollResult:
        """Ask Slurm about the jobs that are coming, quiet or disconnected, and return its last answer if that is new.

        The caller must release those that are lost.
        """
        self._clock.tick()
        in_doubt = {name for jobs in self.sets for name in jobs.working & (quiet | disconnected)}
        result = self._collect_squeue(in_doubt, disconnected)
        in_doubt -= result.lost.keys()
        arrays = sum(jobs.arrays for jobs in self.sets)
        if in_doubt - self._polls_in_doubt.keys() or arrays > self._arrays:
            self._polling.hurry()
        self._arrays, self._polls_in_doubt = arrays, {name: self._polls_in_doubt.get(name, 0) for name in in_doubt}
        if (in_doubt or any(jobs.coming for jobs in self.sets)) and self._polling.is_due():
            self._polled = {jobs: (in_doubt & jobs.working) | jobs.coming.keys() for jobs in self.sets}
            self._polling.start(self._read_queue)
        return result

    def _read_queue(self) -> tuple[dict[str, Job], dict[str, str]]:
        """Read the queue, and why each job that a limit bars for good will never start. Runs in a background thread."""
        entries, barred = worker_jobs.read_queue(*self._polled.values()), {}
        for jobs, names in self._polled.items():
            barred.update(jobs.limits.of_pending({name: job for name, job in entries.items() if name in names}))
        return entries, barred

    def _collect_squeue(self, in_doubt: Set[str], disconnected: Set[str]) -> PollResult:
        result = PollResult({}, [])
        if not (done := self._polling.collect()):
            return result
        entries: dict[str, Job] | None = None
        barred: dict[str, str] = {}
        if not done.exception():
            entries, barred = done.result()
        for jobs, names in self._polled.items():
            for name in names:
                entry = None if entries is None else entries.get(name, worker_jobs.FORGOTTEN)
                if entry and name in jobs.coming:
                    jobs.check_coming(name, entry, barred.get(name), self._clock.seconds)
                elif name in self._polls_in_doubt and name in in_doubt:
                    self._check_silent(name, entry, name in disconnected, result)
        return result

    def _check_silent(self, name: str, entry: Job | None, is_disconnected: bool, result: PollResult) -> None:
        if entry and worker_jobs.has_ended(entry):
            result.lost[name] = entry
        elif is_disconnected:
            self._polls_in_doubt[name] += 1
            if self._polls_in_doubt[name] >= POLLS_FOR_A_CAUSE:
                result.lost[name] = None
        elif entry and entry.state in PAUSED:
            result.suspended.append(name)

    def cancel_released(self, not_yet: Set[str] = frozenset()) -> None:
        """Cancel the jobs that the sets have released, in the background. Those in `not_yet` wait for a later call."""
        for jobs in self.sets:
            self._to_cancel |= jobs.to_cancel
            jobs.to_cancel.clear()
        if (done := self._cancelling.collect()) and done.exception():
            self._to_cancel |= self._cancelled
            self._cancelling.due = time.monotonic() + CANCEL_AGAIN_SECONDS
        if (names := self._to_cancel - not_yet) and self._cancelling.is_due():
            self._cancelled = names
            self._to_cancel -= names
            self._cancelling.start(lambda: sbatch.cancel(sorted(names)))

    def cancel_all(self) -> bool:
        """Cancel every job now. False if some may be left, which the clean-up process must then see to."""
        if not any(jobs.has_submitted for jobs in self.sets):
            return True
        deadline = time.monotonic() + SBATCH_WAIT_SECONDS
        finished = [jobs.wait_for_sbatch(max(deadline - time.monotonic(), 0)) for jobs in self.sets]
        try:
            cancel_jobs(self._folder)
        except SlurmCommandError as error:
            logger.warning(f"the workers' jobs could not be cancelled yet, but will be tried again: {error}")
            return False
        return all(finished)
