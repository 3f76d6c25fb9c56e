"""`where="jobs"`: one job for each worker, submitted when tasks wait and cancelled when none does."""

from __future__ import annotations

import math
import os
import shlex
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from slurmkit.context.clean_env import clean_env
from slurmkit.errors import SlurmCommandError
from slurmkit.host.interpreter import python_command
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.options import Options
from slurmkit.pool.placements import sbatch_options, worker_jobs
from slurmkit.pool.placements.cleanup import SCRIPT, cancel_jobs
from slurmkit.pool.placements.placement import OnReply, WorkerGroup
from slurmkit.pool.placements.remote import FAILED_STARTS, START_SECONDS, Remote, end_of_log, logger
from slurmkit.pool.placements.scaling import default_linger, shortfall
from slurmkit.slurm import sbatch
from slurmkit.slurm.squeue import QueueEntry

DEFAULT_MAX_WORKERS = 16
SURPLUS_SECONDS = 1.0  # so that a shrinking backlog costs one scancel a second, not one a task
SUBMIT_SECONDS = 1.0
POLL_RANGE_SECONDS = (2.0, 30.0)
POLLS_FOR_A_CAUSE = 3  # a job that has ended is COMPLETING at first, which says nothing of why
UNANSWERED_SUBMISSIONS = 5


@dataclass
class ComingJob:
    """A worker's job that has not connected yet."""

    submitted: float
    array: str
    running_since: float | None = None


class BackgroundCommand:
    """One kind of Slurm command, run in a thread: a slow controller must not hold up tasks."""

    def __init__(self) -> None:
        self.future: Future[Any] | None = None
        self.due = 0.0

    def is_due(self) -> bool:
        return not self.future and time.monotonic() >= self.due

    def start(self, command: Callable[[], object]) -> None:
        future = self.future = Future()

        def run() -> None:
            try:
                future.set_result(command())
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="slurmkit-slurm", daemon=True).start()

    def collect(self) -> Future[Any] | None:
        if not (self.future and self.future.done()):
            return None
        done, self.future = self.future, None
        return done


class InJobs(Remote):
    def __init__(self, options: Options, on_reply: OnReply) -> None:
        threads = sbatch_options.check_options(list(options.sbatch)) or options.threads_per_worker
        self._sbatch = [*sbatch_options.resource_options(threads, options.memory_bytes), *options.sbatch]
        self._environment, self._directory = clean_env(), os.getcwd()
        self._linger, self._max_workers = options.linger, options.max_workers or DEFAULT_MAX_WORKERS
        self._coming: dict[str, ComingJob] = {}
        self._arrival_seconds: deque[float] = deque(maxlen=20)
        self._surplus_since: float | None = None
        self._to_cancel: set[str] = set()
        self._cancelled: set[str] = set()  # by the latest scancel
        self._submitting, self._polling, self._cancelling = (
            BackgroundCommand(),
            BackgroundCommand(),
            BackgroundCommand(),
        )
        self._asked = self._refusals = self._unanswered = 0
        self._largest_array = self._max_workers
        self._poll_seconds = POLL_RANGE_SECONDS[0]
        self._polled: set[str] = set()
        self._polls_while_silent: dict[str, int] = {}
        self._failed_arrays: set[str] = set()  # since a worker last connected
        self._problem = ""
        super().__init__(options, on_reply, [], threads, {})
        command = python_command("slurmkit.pool.node", "run_job", str(self.folder))
        (self.folder / SCRIPT).write_bytes(os.fsencode(f"#!/bin/sh\nexec {shlex.join(command)}\n"))

    def label(self, name: str, node: str) -> str:
        return f"job {name} on {node}"

    def rescale(self, waiting: int, closing: bool) -> list[tuple[WorkerGroup, str]]:
        self._collect_sbatch()
        for group, seconds_left in self.refresh_groups().items():
            group.ends = time.monotonic() + (seconds_left or math.inf)
            if job := self._coming.pop(group.name, None):
                self._arrival_seconds.append(time.monotonic() - job.submitted)
                self._failed_arrays.clear()
        lost = self._collect_squeue()
        self._release_idle(waiting, closing)
        self._resize(waiting)
        self._cancel()
        self._poll()
        return lost

    def _release(self, name: str) -> None:
        if name in self.groups:  # it worked, so a new one deserves a try whatever has failed since
            self._failed_arrays.clear()
            self._unanswered = 0
        self._to_cancel.add(name)
        self.disown(name)
        self._coming.pop(name, None)

    def _release_idle(self, waiting: int, closing: bool) -> None:
        linger = default_linger(self._arrival_seconds) if self._linger is None else self._linger
        for group in list(self.groups.values()):
            is_spare = not waiting and (closing or time.monotonic() - group.idle_since >= linger)
            if not group.running and (is_spare or not group.has_time()):
                self._release(group.name)

    def _resize(self, waiting: int) -> None:
        usable = [group for group in self.groups.values() if group.usable]
        free, now = sum(len(group.free) for group in usable), time.monotonic()
        wanted = shortfall(waiting, free, len(self.groups), len(self._coming), self._max_workers)
        if wanted >= 0:
            self._surplus_since = None
        elif self._surplus_since is None:
            self._surplus_since = now
        if self._surplus_since is not None and now - self._surplus_since >= self._patience():
            self._surplus_since = None
            # The latest, which are last in Slurm's queue.
            for name in list(self._coming)[wanted:]:
                self._release(name)
        if wanted <= 0:
            return
        if len(self._failed_arrays) >= FAILED_STARTS or self._unanswered >= UNANSWERED_SUBMISSIONS:
            if not self.groups and not self._coming:
                raise WorkerStartError(self._problem)
        elif self._submitting.is_due():
            self._submit(min(wanted, self._largest_array))

    def _patience(self) -> float:
        return SURPLUS_SECONDS if self._linger is None else min(self._linger, SURPLUS_SECONDS)

    def _submit(self, count: int) -> None:
        self._asked, self._submitted = count, time.monotonic()
        script, logs = self.folder / SCRIPT, self.folder
        self._submitting.start(
            lambda: worker_jobs.submit(script, count, logs, self._sbatch, self._environment, self._directory)
        )

    def _collect_sbatch(self) -> None:
        if not (done := self._submitting.collect()):
            return
        pause = SUBMIT_SECONDS
        try:
            array = done.result()
        except SlurmCommandError as error:
            pause = self._on_refusal(error)
        else:
            names = (f"{array}_{index}" for index in range(self._asked))
            self._coming |= {name: ComingJob(self._submitted, array) for name in names if name not in self.known}
            self._refusals = self._unanswered = 0
            self._poll_soon()
        self._submitting.due = time.monotonic() + pause

    def _on_refusal(self, error: SlurmCommandError) -> float:
        """Returns the seconds until the next try."""
        message = self._problem = str(error)
        kind = worker_jobs.classify_refusal(error, self._asked)
        if kind == worker_jobs.LIMIT and self._asked > 1:
            self._largest_array = self._asked // 2
            return 0.0
        if kind == worker_jobs.WRONG and not self.groups and not self._coming:
            raise WorkerStartError(message)
        self._refusals += 1
        self._unanswered += kind == worker_jobs.UNANSWERED
        self._largest_array = self._max_workers  # by the next try there may be room again
        if self._refusals == 1 and not self.groups and not self._coming:
            logger.warning(f"waiting until Slurm accepts a worker's job: {message}")
        return min(POLL_RANGE_SECONDS[0] * 2 ** min(self._refusals - 1, 10), POLL_RANGE_SECONDS[1])

    def _cancel(self) -> None:
        if (done := self._cancelling.collect()) and done.exception():
            self._to_cancel |= self._cancelled
            self._cancelling.due = time.monotonic() + 5 * SUBMIT_SECONDS
        if self._to_cancel and self._cancelling.is_due():
            names = self._cancelled = self._to_cancel
            self._to_cancel = set()
            self._cancelling.start(lambda: sbatch.cancel(sorted(names)))

    def _poll_soon(self) -> None:
        self._poll_seconds = POLL_RANGE_SECONDS[0]
        self._polling.due = min(max(self._polling.due, time.monotonic() + 1), time.monotonic() + self._poll_seconds)

    def _poll(self) -> None:
        """Only about jobs that are not connected: the engine tells us of the others for nothing."""
        silent = {name for name, group in self.groups.items() if not group.usable}
        if silent - self._polls_while_silent.keys():
            self._poll_soon()
        self._polls_while_silent = {name: self._polls_while_silent.get(name, 0) for name in silent}
        if (silent or self._coming) and self._polling.is_due():
            self._polled = silent | self._coming.keys()
            self._polling.due = math.inf
            self._polling.start(lambda: worker_jobs.read_queue(self._polled))

    def _collect_squeue(self) -> list[tuple[WorkerGroup, str]]:
        if not (done := self._polling.collect()):
            return []
        self._polling.due = time.monotonic() + self._poll_seconds
        self._poll_seconds = min(self._poll_seconds * 2, POLL_RANGE_SECONDS[1])
        entries: dict[str, QueueEntry] | None = None if done.exception() else done.result()
        lost = []
        for name in self._polled:
            entry = None if entries is None else entries.get(name, worker_jobs.FORGOTTEN)
            if entry and name in self._coming:
                self._check_coming(name, entry)
            elif name in self._polls_while_silent and (group := self.groups.get(name)):
                self._polls_while_silent[name] += 1
                has_ended = entry and worker_jobs.has_ended(entry)
                if has_ended or self._polls_while_silent[name] >= POLLS_FOR_A_CAUSE:
                    cause = worker_jobs.describe_end(entry) if entry and has_ended else "stopped answering"
                    lost.append((group, cause + end_of_log(self.log(name))))
                    self._release(name)
        return lost

    def _check_coming(self, name: str, entry: QueueEntry) -> None:
        job, now = self._coming[name], time.monotonic()
        if entry.state == "RUNNING" and job.running_since is None:
            job.running_since = now
        if worker_jobs.has_ended(entry):
            cause = worker_jobs.describe_end(entry) + end_of_log(self.log(name))
        elif worker_jobs.is_stuck(entry):
            cause = f"will never start: Slurm's reason is {entry.reason}"
        elif job.running_since is not None and now - job.running_since > START_SECONDS:
            cause = f"did not connect in {START_SECONDS} s{end_of_log(self.log(name))}"
        else:
            return
        self._release(name)
        self._failed_arrays.add(job.array)
        self._problem = f"workers cannot start: job {name} {cause}"
        if len(self._failed_arrays) == FAILED_STARTS and self.groups and not self._coming:
            logger.warning(f"going on with {len(self.groups)} workers, as more cannot start: job {name} {cause}")

    def end_workers(self) -> bool:
        if not self._asked:
            return True
        # An sbatch that takes longer is left to the cleanup process.
        unfinished = wait([self._submitting.future] if self._submitting.future else [], timeout=2).not_done
        try:
            cancel_jobs(self.folder)
        except SlurmCommandError as error:
            logger.warning(f"the workers' jobs could not be cancelled yet, but will be tried again: {error}")
            return False
        return not unfinished
