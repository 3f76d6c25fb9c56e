"""`where="jobs"`: one job for each worker or shared GPU, submitted when tasks wait and cancelled when none does."""

from __future__ import annotations

import math
import os
import shlex
import time
from collections import deque
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from slurmkit.context import here, job_id_in
from slurmkit.context.clean_env import clean_env
from slurmkit.errors import SlurmCommandError
from slurmkit.escaping import printable
from slurmkit.host.interpreter import python_command
from slurmkit.model.job import PAUSED, Job
from slurmkit.model.resources import most_gpus
from slurmkit.pool.agent.gpus import too_many_gpus, workers_per_gpu
from slurmkit.pool.causes import RELEASED, UNRESPONSIVE, Cause
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.groups import WorkerGroup
from slurmkit.pool.options import Options
from slurmkit.pool.placements import losses, sbatch_options, worker_jobs
from slurmkit.pool.placements.background import POLL_RANGE_SECONDS, BackgroundCommand, Poll
from slurmkit.pool.placements.cleanup import SCRIPT, cancel_jobs
from slurmkit.pool.placements.job_limits import LimitChecks
from slurmkit.pool.placements.placement import Listener, logger
from slurmkit.pool.placements.remote import FAILED_STARTS, NODE_PROGRAM, NOT_CONNECTED, START_SECONDS, Remote
from slurmkit.pool.placements.scaling import default_linger, shortfall
from slurmkit.pool.signals import WARNING_SIGNALS, ignoring_in_shell
from slurmkit.pool.wire.channel import start_thread
from slurmkit.pool.wire.messages import Greeting, Order, Run
from slurmkit.slurm import sbatch
from slurmkit.slurm.controller import connect
from slurmkit.slurm.scontrol import BRIEF_TIMEOUT_SECONDS

DEFAULT_MAX_WORKERS = 16
SURPLUS_SECONDS = 1.0  # so that a shrinking backlog costs one scancel a second, not one a task
SUBMIT_SECONDS = 1.0
POLLS_FOR_A_CAUSE = 3  # a job that has ended is COMPLETING at first, which says nothing of why
UNANSWERED_SUBMISSIONS = 5
SILENT_WAIT_SECONDS = 20.0


@dataclass
class ComingJob:
    """A worker's job that has not connected yet."""

    submitted: float
    array: str
    running_since: float | None = None


def _check_gpus(per_worker: float | None) -> None:
    """Refuse more GPUs than any node has. If the controller does not tell, sbatch will."""
    with suppress(SlurmCommandError):
        if (
            per_worker
            and (most := most_gpus(connect(timeout=BRIEF_TIMEOUT_SECONDS).nodes())) is not None
            and most < per_worker
        ):
            raise too_many_gpus(per_worker, "the cluster's largest node", most, "Lower it")


class InJobs(Remote):
    def __init__(self, options: Options, listener: Listener) -> None:
        self._environment, self._directory = clean_env(), os.getcwd()
        most = options.max_workers or DEFAULT_MAX_WORKERS
        each = self._workers_per_job = min(workers_per_gpu(options.gpus_per_worker), most)
        cpus = sbatch_options.check_options(list(options.sbatch)) or options.threads_per_worker * each
        memory_bytes = options.memory_bytes and options.memory_bytes * each
        self._sbatch = [*sbatch_options.resource_options(cpus, memory_bytes), *options.sbatch]
        self._sbatch += sbatch_options.gpu_options(self._sbatch, options.gpus_per_worker)
        self._sbatch += sbatch_options.signal_options(self._sbatch, self._environment)
        _check_gpus(options.gpus_per_worker)
        self._linger, self._max_jobs = options.linger, most // each
        self._coming: dict[str, ComingJob] = {}
        self._arrival_seconds: deque[float] = deque(maxlen=20)
        self._surplus_since: float | None = None
        self._to_cancel: set[str] = set()
        self._cancelled: set[str] = set()  # by the latest scancel
        self._submitting, self._cancelling, self._polling = BackgroundCommand(), BackgroundCommand(), Poll()
        self._asked = self._refusals = self._unanswered = 0
        self._largest_array = self._max_jobs
        self._polled: set[str] = set()
        self._polls_in_doubt: dict[str, int] = {}  # since each group was disconnected
        self._failed_arrays: set[str] = set()  # since a worker last connected
        self._problem = ""
        self._reasons_told = {"", "None", "Priority", "Resources"}
        self._limits, self._checking_refusal = LimitChecks(job_id_in(here().job)), BackgroundCommand()
        self._lasting_refusals = 0
        self._has_submitted = False
        self._time_limit: timedelta | None = None
        super().__init__(options, listener, self._max_jobs * each, [], max(cpus // each, 1), {})
        command = python_command(NODE_PROGRAM, "run_job", str(self.folder), str(each))
        shield = ignoring_in_shell(WARNING_SIGNALS)  # until the agent handles them
        self.write(SCRIPT, os.fsencode(f"#!/bin/sh\n{shield}exec {shlex.join(command)}\n"))

    def label(self, name: str, node: str) -> str:
        return f"job {name} on {node}"

    def on_connected(self, group: WorkerGroup, greeting: Greeting) -> None:
        group.ends = time.monotonic() + (greeting.seconds_left or math.inf)
        if job := self._coming.pop(group.name, None):
            self._arrival_seconds.append(time.monotonic() - job.submitted)
            self._failed_arrays.clear()

    def send(self, group: WorkerGroup, order: Order) -> None:
        if isinstance(order, Run):
            self.groups[group.name].last_batch_began = time.monotonic()
        super().send(group, order)

    def warn_tasks(self, number: int, steps_have_it: bool) -> None:
        def on_error(error: BaseException) -> None:
            logger.warning(f"the workers' jobs could not be sent the driver's warning signal: {error}")

        names = sorted(self.groups.keys() - self.disconnected)
        start_thread("slurm", lambda: sbatch.signal_scripts(names, number), on_error)

    def on_no_workers(self, group: WorkerGroup, cause: str) -> None:
        logger.warning(f"replacing {group.label}, as {cause}")
        self._release(group.name)

    def rescale(self, waiting: int, closing: bool) -> None:
        quiet = self.find_quiet()
        self._collect_sbatch()
        self._collect_refusal_check()
        self._collect_squeue()
        for name in quiet:
            if name in self.groups and self.is_hung(name):
                self._release(name, self.explained(name, UNRESPONSIVE))
        self._release_idle(waiting, closing)
        self._resize(waiting)
        self.on_agent_closed()  # also for those that are overdue
        self._poll(quiet)

    def on_agent_closed(self) -> None:
        super().on_agent_closed()
        self._cancel()

    def _release(self, name: str, cause: Cause = RELEASED) -> None:
        if name in self.groups:  # it worked, so a new one deserves a try whatever has failed since
            self._failed_arrays.clear()
            self._unanswered = 0
        self._to_cancel.add(name)
        self.disown(name, cause)
        self._coming.pop(name, None)

    def _release_idle(self, waiting: int, closing: bool) -> None:
        linger = default_linger(self._arrival_seconds) if self._linger is None else self._linger
        for group in list(self.groups.values()):
            is_spare = not waiting and (closing or time.monotonic() - group.idle_since >= linger)
            if not group.running and (is_spare or not group.takes_tasks):
                self.ask_to_close(group.name)
                self._release(group.name)

    def _resize(self, waiting: int) -> None:
        free, now = sum(len(group.free) for group in self.groups.values()), time.monotonic()
        wanted = shortfall(waiting, free, len(self.groups), len(self._coming), self.max_workers, self._workers_per_job)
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
        self._submitting.start(self._run_sbatch)

    def _run_sbatch(self) -> str:
        """Submit an array. In a background thread. The first array shows what time limit the site gives such jobs."""
        script, logs = self.folder / SCRIPT, self.folder
        array = worker_jobs.submit(script, self._asked, logs, self._sbatch, self._environment, self._directory)
        if not self._has_submitted:
            self._has_submitted, self._time_limit = True, worker_jobs.time_limit_of(f"{array}_0")
        return array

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
            self._refusals = self._unanswered = self._lasting_refusals = 0
            self._polling.hurry()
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
        if kind == worker_jobs.LIMIT and not self.groups and not self._coming and self._checking_refusal.is_due():
            self._checking_refusal.start(lambda: self._limits.of_refusal(sbatch.limits_named(error.stderr)))
        self._refusals += 1
        self._unanswered += kind == worker_jobs.UNANSWERED
        self._largest_array = self._max_jobs  # by the next try there may be room again
        if self._refusals == 1 and not self.groups and not self._coming:
            logger.warning(f"waiting until Slurm accepts a worker's job: {message}")
        return min(POLL_RANGE_SECONDS[0] * 2 ** min(self._refusals - 1, 10), POLL_RANGE_SECONDS[1])

    def _collect_refusal_check(self) -> None:
        """Take the result of checking a refusal.

        One finding is not enough, as a limit that was full may have had room again when it was read.
        """
        if done := self._checking_refusal.collect():
            why = done.result()
            self._lasting_refusals = self._lasting_refusals + 1 if why else 0
            if self._lasting_refusals >= FAILED_STARTS and not self.groups and not self._coming:
                raise WorkerStartError(f"workers cannot start: Slurm will never accept their jobs: {why}")

    def _cancel(self) -> None:
        if (done := self._cancelling.collect()) and done.exception():
            self._to_cancel |= self._cancelled
            self._cancelling.due = time.monotonic() + 5 * SUBMIT_SECONDS
        if (names := self._to_cancel - self.closing_agents.awaited) and self._cancelling.is_due():
            self._cancelled = names
            self._to_cancel -= names
            self._cancelling.start(lambda: sbatch.cancel(sorted(names)))

    def _poll(self, quiet: set[str]) -> None:
        """Ask Slurm about the jobs that we do not hear from."""
        in_doubt = (quiet | self.disconnected) & self.groups.keys()
        if in_doubt - self._polls_in_doubt.keys():
            self._polling.hurry()
        self._polls_in_doubt = {name: self._polls_in_doubt.get(name, 0) for name in in_doubt}
        if (in_doubt or self._coming) and self._polling.is_due():
            self._polled = in_doubt | self._coming.keys()
            self._polling.start(self._read_queue)

    def _read_queue(self) -> tuple[dict[str, Job], dict[str, str]]:
        """Read the queue, and why each job that a limit bars for good will never start. Runs in a background thread."""
        entries = worker_jobs.read_queue(self._polled)
        return entries, self._limits.of_pending(entries)

    def _collect_squeue(self) -> None:
        if not (done := self._polling.collect()):
            return
        entries: dict[str, Job] | None = None
        barred: dict[str, str] = {}
        if not done.exception():
            entries, barred = done.result()
        for name in self._polled:
            entry = None if entries is None else entries.get(name, worker_jobs.FORGOTTEN)
            if entry and name in self._coming:
                self._check_coming(name, entry, barred.get(name))
            elif name in self._polls_in_doubt and name in self.groups:
                self._check_silent(name, entry)

    def _check_silent(self, name: str, entry: Job | None) -> None:
        if entry and worker_jobs.has_ended(entry):
            group = self.groups[name]
            late_seconds, life_seconds = group.last_batch_began - group.joined, time.monotonic() - group.began
            cause = losses.of_working_job(entry, self._time_limit, late_seconds, life_seconds)
            self._release(name, self.explained(name, cause))
        elif name in self.disconnected:
            self._polls_in_doubt[name] += 1
            if self._polls_in_doubt[name] >= POLLS_FOR_A_CAUSE:
                self._release(name, self.explained(name, UNRESPONSIVE))
        elif entry and entry.state in PAUSED:
            self.excuse(name)

    def _check_coming(self, name: str, entry: Job, why_barred: str | None) -> None:
        job, now = self._coming[name], self.awake_seconds
        if entry.state in PAUSED:
            job.running_since = None
        elif entry.state == "RUNNING" and job.running_since is None:
            job.running_since = now
        if worker_jobs.has_ended(entry):
            cause = self.explained(name, losses.of_job(entry)).text
        elif why_barred:
            cause = f"will never start ({entry.why.text}): {why_barred}"
        elif worker_jobs.is_stuck(entry):
            cause = f"will never start: Slurm's reason is {entry.why.text}"
        elif job.running_since is not None and now - job.running_since > START_SECONDS:
            cause = self.explained(name, NOT_CONNECTED).text
        else:
            self._tell_of_wait(job, entry)
            return
        self._release(name)
        self._failed_arrays.add(job.array)
        self._problem = f"workers cannot start: job {name} {cause}"
        if len(self._failed_arrays) == FAILED_STARTS and self.groups and not self._coming:
            logger.warning(f"going on with {len(self.groups)} workers, as more cannot start: job {name} {cause}")

    def _tell_of_wait(self, job: ComingJob, entry: Job) -> None:
        """Warn once for each reason, if there is no worker and the reason is not the usual turn in the queue."""
        is_long = entry.state == "PENDING" and time.monotonic() - job.submitted > SILENT_WAIT_SECONDS
        if is_long and not self.groups and entry.why.text not in self._reasons_told:
            self._reasons_told.add(entry.why.text)
            logger.warning(
                f"no worker's job has started, and Slurm's reason is {printable(entry.why.text)}. "
                f"The pool goes on waiting; `slurmkit why {job.array}` says more"
            )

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
