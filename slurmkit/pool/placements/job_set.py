"""One set of worker jobs that all ask for the same: submitting them, and following each until it connects."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from slurmkit.context import here, job_id_in
from slurmkit.context.clean_env import clean_env
from slurmkit.errors import SlurmCommandError
from slurmkit.escaping import printable
from slurmkit.model.job import PAUSED, Job
from slurmkit.model.resources import most_gpus
from slurmkit.pool.agent.gpus import too_many_gpus, workers_per_gpu
from slurmkit.pool.causes import Cause
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.options import Options
from slurmkit.pool.placements import losses, sbatch_options, worker_jobs
from slurmkit.pool.placements.background import POLL_RANGE_SECONDS, BackgroundCommand
from slurmkit.pool.placements.folder import end_of_log
from slurmkit.pool.placements.job_limits import LimitChecks
from slurmkit.pool.placements.placement import logger
from slurmkit.pool.placements.remote import FAILED_STARTS, NOT_CONNECTED, START_SECONDS
from slurmkit.pool.placements.scaling import Linger
from slurmkit.pool.request import Size
from slurmkit.slurm import sbatch
from slurmkit.slurm.controller import connect
from slurmkit.slurm.scontrol import BRIEF_TIMEOUT_SECONDS

DEFAULT_MAX_WORKERS = 16
SURPLUS_SECONDS = 1.0  # so that a shrinking backlog costs one scancel a second, not one a task
SUBMIT_SECONDS = 1.0
UNANSWERED_SUBMISSIONS = 5
SILENT_WAIT_SECONDS = 20.0


def _check_gpus(per_worker: float | None) -> None:
    """Refuse more GPUs than any node has. If the controller does not tell, sbatch will."""
    with suppress(SlurmCommandError):
        if (
            per_worker
            and (most := most_gpus(connect(timeout=BRIEF_TIMEOUT_SECONDS).nodes())) is not None
            and most < per_worker
        ):
            raise too_many_gpus(per_worker, "the cluster's largest node", most, "Lower it")


class JobRequest:
    """What each job of a set asks Slurm for. Making one checks the options."""

    def __init__(self, options: Options) -> None:
        self.environment, self.directory, self._options = clean_env(), os.getcwd(), options
        self.linger, self._most_workers = options.linger, options.max_workers or DEFAULT_MAX_WORKERS
        self._ask_for(
            list(options.sbatch), Size(options.threads_per_worker, options.memory_bytes, options.gpus_per_worker)
        )
        _check_gpus(options.gpus_per_worker)

    def _ask_for(self, words: list[str], worker: Size, job_bytes: int | None = None) -> None:
        each = self.workers_per_job = min(workers_per_gpu(worker.gpus), self._most_workers)
        cpus = sbatch_options.check_options(words) or worker.cpus * each
        job_bytes = job_bytes or (worker.memory_bytes and worker.memory_bytes * each)
        self.sbatch = [*sbatch_options.resource_options(cpus, job_bytes), *words]
        self.sbatch += sbatch_options.gpu_options(self.sbatch, worker.gpus, self._options.sbatch)
        self.sbatch += sbatch_options.signal_options(self.sbatch, self.environment)
        self.threads_per_worker, self.max_jobs = max(cpus // each, 1), self._most_workers // each
        self.max_workers = self.max_jobs * each

    def resized(self, size: Size | None, job_bytes: int | None) -> JobRequest:
        """Return the request for workers of another size, or with another memory for the whole job."""
        own = Size(self.threads_per_worker, self._options.memory_bytes, self._options.gpus_per_worker)
        size, other = size or own, copy.copy(self)
        words = sbatch_options.without_sizes(self._options.sbatch, size, own, is_grown=bool(job_bytes))
        other._ask_for(words, size, job_bytes)
        return other


@dataclass
class ComingJob:
    """A worker's job that has not connected yet."""

    submitted: float
    array: str
    running_since: float | None = None


class JobSet:
    """Jobs of one request. `JobTracker.add_set` makes one, and one thread at a time may use it.

    A job is named as in ARRAY_INDEX. It is `coming` until its owner calls `on_connected`, and then `working`.
    """

    def __init__(self, request: JobRequest, script: Path, arguments: Sequence[str]) -> None:
        self.request, self._script, self._arguments = request, script, arguments
        self.coming: dict[str, ComingJob] = {}
        self.working: set[str] = set()
        self.released: set[str] = set()  # whatever connects under one of these names must be ignored
        self.to_cancel: set[str] = set()
        self.linger = Linger(request.linger)
        self.limits = LimitChecks(job_id_in(here().job))
        self.time_limit: timedelta | None = None  # that the site gives such jobs
        self.arrays = 0  # that Slurm has accepted
        self._submitting, self._checking_refusal = BackgroundCommand(), BackgroundCommand()
        self._asked = self._refusals = self._unanswered = self._lasting_refusals = 0
        self._largest_array = request.max_jobs
        self._surplus_since: float | None = None
        self._failed_arrays: set[str] = set()  # since a worker last connected
        self._is_refused = False
        self._problem = ""
        self._reasons_told = {"", "None", "Priority", "Resources"}

    @property
    def _is_empty(self) -> bool:
        return not self.working and not self.coming

    @property
    def _has_given_up(self) -> bool:
        return len(self._failed_arrays) >= FAILED_STARTS or self._unanswered >= UNANSWERED_SUBMISSIONS

    @property
    def why_no_more(self) -> str | None:
        """Why no further job can be expected, or None if one can."""
        return self._problem if (self._has_given_up or self._is_refused) and not self.coming else None

    def on_connected(self, name: str) -> None:
        self.working.add(name)
        if job := self.coming.pop(name, None):
            self.linger.note_arrival(time.monotonic() - job.submitted)
            self._failed_arrays.clear()

    def release(self, name: str) -> None:
        """Forget a job, and have it cancelled."""
        if name in self.working:  # it worked, so a new one deserves a try whatever has failed since
            self.working.remove(name)
            self._failed_arrays.clear()
            self._unanswered = 0
        self.coming.pop(name, None)
        self.released.add(name)
        self.to_cancel.add(name)

    def explained(self, name: str, cause: Cause) -> Cause:
        """Add what that job's log says of its end."""
        return losses.with_log(cause, end_of_log(self._script.with_name(f"{name}.log")))

    def resize(self, wanted: int) -> list[str]:
        """Submit jobs until `wanted` are coming. Call it at each tick.

        Returns the coming jobs that are too many, for the caller to release. Raises WorkerStartError if the set has no
        job and can get none.
        """
        self._collect_sbatch()
        self._collect_refusal_check()
        missing = wanted - len(self.coming)
        if missing < 0:
            return self._surplus(wanted)
        self._surplus_since = None
        if missing and self._has_given_up:
            if self._is_empty:
                raise WorkerStartError(self._problem)
        elif missing and self._submitting.is_due():
            self._asked, self._submitted = min(missing, self._largest_array), time.monotonic()
            self._submitting.start(self._run_sbatch)
        return []

    def _surplus(self, wanted: int) -> list[str]:
        now, linger = time.monotonic(), self.request.linger
        self._surplus_since = self._surplus_since or now
        if now - self._surplus_since < (SURPLUS_SECONDS if linger is None else min(linger, SURPLUS_SECONDS)):
            return []
        self._surplus_since = None
        return list(self.coming)[wanted:]  # the latest, which are last in Slurm's queue

    def _run_sbatch(self) -> str:
        """Submit an array. In a background thread. The first array shows what time limit the site gives such jobs."""
        request, script = self.request, self._script
        array = worker_jobs.submit(
            script, self._asked, script.parent, request.sbatch, request.environment, request.directory, self._arguments
        )
        if not self.arrays:
            self.time_limit = worker_jobs.time_limit_of(f"{array}_0")
        return array

    @property
    def has_submitted(self) -> bool:
        return bool(self._asked)

    @property
    def is_submitting(self) -> bool:
        return self._submitting.future is not None

    @property
    def most_jobs(self) -> int:
        """How many it has, or will have once sbatch has answered."""
        return len(self.working) + len(self.coming) + self._asked * self.is_submitting

    def wait_for_sbatch(self, seconds: float) -> bool:
        """Return whether no sbatch is running any more."""
        return not wait([self._submitting.future] if self._submitting.future else [], timeout=seconds).not_done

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
            unknown = (name for name in names if name not in self.working and name not in self.released)
            self.coming |= {name: ComingJob(self._submitted, array) for name in unknown}
            self._refusals = self._unanswered = self._lasting_refusals = 0
            self._is_refused = False
            self.arrays += 1
        self._submitting.due = time.monotonic() + pause

    def _on_refusal(self, error: SlurmCommandError) -> float:
        """Returns the seconds until the next try."""
        message = self._problem = str(error)
        kind = worker_jobs.classify_refusal(error, self._asked)
        if kind == worker_jobs.LIMIT and self._asked > 1:
            self._largest_array = self._asked // 2
            return 0.0
        self._is_refused = kind == worker_jobs.WRONG
        if self._is_refused and self._is_empty:
            raise WorkerStartError(message)
        if kind == worker_jobs.LIMIT and self._is_empty and self._checking_refusal.is_due():
            self._checking_refusal.start(lambda: self.limits.of_refusal(sbatch.limits_named(error.stderr)))
        self._refusals += 1
        self._unanswered += kind == worker_jobs.UNANSWERED
        self._largest_array = self.request.max_jobs  # by the next try there may be room again
        if self._refusals == 1 and self._is_empty:
            logger.warning(f"waiting until Slurm accepts a worker's job: {message}")
        return min(POLL_RANGE_SECONDS[0] * 2 ** min(self._refusals - 1, 10), POLL_RANGE_SECONDS[1])

    def _collect_refusal_check(self) -> None:
        """Take the result of checking a refusal.

        One finding is not enough, as a limit that was full may have had room again when it was read.
        """
        if done := self._checking_refusal.collect():
            why = done.result()
            self._lasting_refusals = self._lasting_refusals + 1 if why else 0
            if self._lasting_refusals >= FAILED_STARTS and self._is_empty:
                raise WorkerStartError(f"workers cannot start: Slurm will never accept their jobs: {why}")

    def check_coming(self, name: str, entry: Job, why_barred: str | None, now: float) -> None:
        """Take what squeue says of a coming job. `now` is by a clock that stands still while the driver does."""
        job = self.coming[name]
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
        self.release(name)
        self._failed_arrays.add(job.array)
        self._problem = f"workers cannot start: job {name} {cause}"
        if len(self._failed_arrays) == FAILED_STARTS and self.working and not self.coming:
            logger.warning(f"going on with {len(self.working)} workers, as more cannot start: job {name} {cause}")

    def _tell_of_wait(self, job: ComingJob, entry: Job) -> None:
        """Warn once for each reason, if there is no worker and the reason is not the usual turn in the queue."""
        is_long = entry.state == "PENDING" and time.monotonic() - job.submitted > SILENT_WAIT_SECONDS
        if is_long and not self.working and entry.why.text not in self._reasons_told:
            self._reasons_told.add(entry.why.text)
            logger.warning(
                f"no worker's job has started, and Slurm's reason is {printable(entry.why.text)}. "
                f"The pool goes on waiting; `slurmkit why {job.array}` says more"
            )
