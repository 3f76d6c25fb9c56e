"""The driver's view of a dask cluster in jobs: it submits them as the scheduler needs workers, and gives them back."""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

from slurmkit.errors import BadValueError
from slurmkit.escaping import printable
from slurmkit.host.interpreter import python_command
from slurmkit.pool.causes import UNRESPONSIVE, Cause
from slurmkit.pool.dask_cluster import scaling
from slurmkit.pool.dask_cluster.scaling import DaskJob, Load, RecentDemand
from slurmkit.pool.errors import WorkerStartError
from slurmkit.pool.options import Options
from slurmkit.pool.placements import losses
from slurmkit.pool.placements.background import AwakeClock
from slurmkit.pool.placements.cleanup import PoolFolder
from slurmkit.pool.placements.job_set import JobRequest
from slurmkit.pool.placements.job_tracker import JobTracker
from slurmkit.pool.placements.placement import logger
from slurmkit.pool.transport.dask_setup import Contact


class Jobs:
    """One thread calls `adapt`, and any may call the other methods."""

    def __init__(self, options: Options, request: JobRequest, folder: PoolFolder, contact: Contact) -> None:
        of_a_job = replace(
            options,
            max_workers=request.workers_per_job,
            threads_per_worker=request.threads_per_worker,
            sbatch=(),
            linger=None,
        )
        arguments = json.dumps(contact), json.dumps(asdict(of_a_job))
        self._tracker = JobTracker(folder, python_command("slurmkit.pool.dask_cluster.workers", "run_job", *arguments))
        self._set = self._tracker.add_set(request)
        self._request, self._folder, self._silence_seconds = request, folder, contact.silence_seconds
        self._lock = threading.Lock()
        self._clock, self._demand = AwakeClock(), RecentDemand()
        self._heard: dict[str, float] = {}  # when each working job last had a worker, by that clock
        self._unreported: list[str] = []  # released jobs, of which the scheduler has yet to hear
        self._holds: list[int] = []
        self._transitions = 0
        self._warnings: set[str] = set()
        self._had_unplaceable = self._is_cancelled = self.is_closed = False

    @contextmanager
    def holding(self, workers: int) -> Iterator[None]:
        """Ask for that many workers, and meanwhile give no idle one back."""
        if workers > self._request.max_workers:
            raise BadValueError(
                f"{workers} workers will never come, as this cluster has at most {self._request.max_workers}; "
                "give dask_client() a larger max_workers"
            )
        with self._lock:
            self._holds.append(workers)
        try:
            yield
        finally:
            with self._lock:
                self._holds.remove(workers)

    def check_room(self, workers: int) -> None:
        """Raise WorkerStartError if there are fewer workers than that, and no more can come."""
        with self._lock:
            working = len(self._set.working) * self._request.workers_per_job
            if 0 < working < workers and (why := self._set.why_no_more):
                raise WorkerStartError(f"only {working} of {workers} workers have started: {why}")

    def adapt(self, ask: Callable[..., Any]) -> None:
        """Grow or shrink by one step. Raises WorkerStartError if a worker is needed and none can come.

        `ask` calls one of the scheduler's `JobHandlers` by name, and returns None if it does not answer.
        """
        if not (report := ask("report", released=self._unreported)):
            return
        with self._lock:
            if self._is_cancelled:
                return
            self._unreported = []
            jobs = self._follow([DaskJob(*fields) for fields in report["jobs"]], report["retired"])
            retire, withdraw = self._decide(jobs, Load(*report["load"]), report["transitions"])
            self._warn_of_risks(jobs, report["why_unsaved"], report["unplaceable"])
        if last := scaling.job_without_an_heir(jobs, retire, self._arrival_seconds):
            ask("save", job=last.name)
        withdrawn = ask("shrink", retire=retire, withdraw=withdraw) if retire or withdraw else None
        with self._lock:
            for name in withdrawn or ():
                self._set.release(name)
            self._tracker.cancel_released()

    def _follow(self, jobs: Sequence[DaskJob], retired: Sequence[str]) -> list[DaskJob]:
        """Note which jobs have come and gone, and return those that are left."""
        self._clock.tick()
        now = self._clock.seconds
        for job in jobs:
            if job.name in retired or job.name in self._set.released:
                self._release(job.name)
            elif job.workers or job.name not in self._heard:
                self._set.on_connected(job.name)
                self._heard[job.name] = now
        # A job with no worker is given time, since its nanny may be starting another.
        lost, suspended = self._tracker.poll({job.name for job in jobs if not job.workers})
        self._heard.update(dict.fromkeys(suspended, now))
        for name, entry in lost.items():
            # One that has completed was closed on purpose, as by `retire_workers`.
            self._release(name, losses.of_job(entry) if entry and entry.state != "COMPLETED" else None)
        for name in [name for name, heard in self._heard.items() if now - heard > self._silence_seconds]:
            self._release(name, UNRESPONSIVE)
        return [job for job in jobs if job.name in self._set.working]

    def _release(self, name: str, loss: Cause | None = None) -> None:
        if loss:
            logger.warning(
                "dask computes a lost worker's results again, but not its actors or unsaved scattered data: "
                f"job {name} {self._set.explained(name, loss).text}"
            )
        self._set.release(name)
        self._heard.pop(name, None)
        self._unreported.append(name)

    @property
    def _arrival_seconds(self) -> float:
        return max(self._set.linger.arrival_seconds, default=0.0)

    def _decide(self, jobs: Sequence[DaskJob], load: Load, transitions: int) -> tuple[list[str], list[str]]:
        """Submit the jobs that are missing. Returns the jobs to retire, and the coming ones to withdraw."""
        request, linger, now = self._request, self._set.linger, time.monotonic()
        each, staying = request.workers_per_job, [job for job in jobs if not job.is_retiring]
        for_work = max(
            scaling.jobs_for_tasks(load, each, request.threads_per_worker),
            math.ceil(max(self._holds, default=0) / each),
        )
        wanted = min(max(for_work, scaling.jobs_for_data(load, jobs, scaling.GROW_SHARE)), request.max_jobs)
        # Short tasks may have come and gone since the last report.
        was_active, self._transitions = transitions != self._transitions, transitions
        busy = len(staying) if self._holds else sum(bool(job.tasks) for job in staying)
        self._demand.note(min(max(for_work, busy, was_active), request.max_jobs), now)
        linger.note_load(now, is_busy=load.tasks > 0, is_short=wanted > len(staying))
        recent = self._demand.most_since(now - linger.seconds)
        kept = min(max(recent, scaling.jobs_for_data(load, jobs, scaling.SHRINK_SHARE)), request.max_jobs)
        retire = scaling.jobs_to_retire(jobs, wanted, kept, self._arrival_seconds)
        if retire and kept < len(self._demand.last_wanted):
            linger.note_release(self._demand.last_wanted[kept])
        lasting = sum(not job.is_expiring(self._arrival_seconds) for job in staying)
        return retire, self._set.resize(max(wanted - lasting, 0))

    def _warn_of_risks(self, jobs: Sequence[DaskJob], why_unsaved: str | None, unplaceable: str | None) -> None:
        for job in jobs:
            if job.has_actors and job.is_expiring(self._arrival_seconds):
                self._warn_once(
                    f"job {job.name} nears its time limit, and its actors will end with it, as dask cannot move them. "
                    "Give the jobs a longer --time among the sbatch options"
                )
        if why_unsaved:
            self._warn_once(
                "the last job nears its time limit, and its scattered data may be lost if no other starts. Saving it "
                f"in {self._folder.path} failed: {printable(why_unsaved)}. If that is full, set SLURMKIT_POOL_DIR"
            )
        if unplaceable and not self._had_unplaceable:
            logger.warning(
                f"task {printable(unplaceable)} asks for resources or a worker that this cluster's jobs do not have, "
                "so it waits, and no job is submitted for it"
            )
        self._had_unplaceable = bool(unplaceable)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logger.warning(message)

    def cancel(self) -> None:
        """Cancel every job. None is submitted afterwards."""
        with self._lock:
            if not self._is_cancelled:
                self._is_cancelled, self._folder.are_workers_gone = True, False
                self._folder.are_workers_gone = self._tracker.cancel_all()

    def close(self) -> None:
        self.is_closed = True
        self.cancel()
